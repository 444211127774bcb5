"""Decides which collectives share a bucket, and when each bucket is started and awaited."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np

from funcpar.ir.graph import FORWARD
from funcpar.ir.timeline.order import Bucket, Dependencies
from funcpar.ir.timeline.tasks import Task, Tasks
from funcpar.rules.reshard import RESHARDS

SMALL, _FULL = 2, 16
"""The sizes, in bytes that the link carries during one latency, of the largest collective that is worth
copying into a bucket, and of a full bucket."""
_MARGIN = 2
"""A collective is given this many times its predicted time to finish behind the ops."""


class Placement:
    """`room` is the free memory at each position while no collective is moved. The tensors `in_place` then
    need no buffer of their own."""

    def __init__(self, dependencies: Dependencies, room: np.ndarray, in_place: Container[int]) -> None:
        tasks, maker, floats = dependencies.tasks, dependencies.maker, dependencies.floats
        self._tasks, self._maker, self._floats = tasks, maker, floats
        self._collectives = dependencies.collectives
        self._room, self._in_place = room, in_place
        every = tasks.tasks
        times = (0.0 if light else tasks.time(task) for task, light in zip(every, floats))
        self._clock = list(itertools.accumulate(times, initial=0.0))
        self._waits: dict[int, int] = {}
        self._floors: dict[int, int] = {}

        later = (at for at, task in enumerate(every) if tasks.phase(task) != FORWARD)
        self._pause = next(later, 0) if tasks.setting.pauses else 0
        self._needed = [self._pause] * self._pause + [len(every)] * (len(every) - self._pause)
        """The position of the first op that depends on each floating task."""
        self._tail = [0.0] * len(every)
        """The time of the collectives that must follow it before that op."""
        for at in reversed(range(len(every))):
            task = every[at]
            needed = self._needed[at] if floats[at] else at
            tail = self._tail[at] + tasks.time(task) if floats[at] else 0.0
            for source in map(maker.get, task.reads):
                if source is not None:
                    self._needed[source] = min(self._needed[source], needed)
                    self._tail[source] = max(self._tail[source], tail)

    def _origin(self, at: int) -> int | None:
        """The op or the collective that a collective's operand comes from; None for an input."""
        every = self._tasks.tasks
        source = self._maker.get(every[at].reads[0])
        while source is not None and self._floats[source] and not every[source].is_collective:
            source = self._maker.get(every[source].reads[0])
        return source

    def buckets(self) -> list[Bucket]:
        """A collective that follows another is placed in a later round, so buckets cannot form a cycle."""
        origins = {at: self._origin(at) for at in self._collectives}
        depth: dict[int | None, int] = {}
        rounds: dict[int, list[int]] = defaultdict(list)
        for at, origin in origins.items():
            depth[at] = depth.get(origin, -1) + 1
            rounds[depth[at]].append(at)
        self._find_floors(origins)
        placed: list[Bucket] = []
        for members in rounds.values():
            ready = {
                at: 0 if (x := origins[at]) is None else min(self._waits.get(x, x + 1), self._needed[at])
                for at in members
            }
            ready.update({at: max(ready[at], self._pause) for at in members if at >= self._pause})
            for wanted in self._timed(self._windows(ready)):
                for bucket in self._affordable(wanted, ready):
                    placed.append(bucket)
                    self._waits.update(dict.fromkeys(bucket.members, bucket.wait))
        return placed

    def _find_floors(self, origins: dict[int, int | None]) -> None:
        """An axis serves its collectives in order. So a gather does not start ahead of one that is needed
        sooner and that must wait for an op."""
        waits_for_op: set[int | None] = set()
        latest: dict[int, int] = defaultdict(int)
        for at, origin in origins.items():
            if origin is not None and (origin not in origins or origin in waits_for_op):
                waits_for_op.add(at)
        for at in sorted(origins, key=self._needed.__getitem__):
            axes = self._tasks.tasks[at].step.axes
            self._floors[at] = max(latest[axis] for axis in axes)
            if at in waits_for_op:
                latest.update((axis, max(latest[axis], at + 1)) for axis in axes)

    def _bytes(self, task: Task) -> int:
        return max(self._tasks.sent_bytes(task))

    def _windows(self, ready: dict[int, int]) -> list[Bucket]:
        """The buckets, each with the earliest start and the latest wait that its members allow."""
        tasks, (grid, hardware, *_) = self._tasks, self._tasks.setting
        buckets: list[Bucket] = []
        filling: dict[object, tuple[int, int]] = {}
        for at in sorted(ready, key=lambda at: (self._needed[at], ready[at])):
            task = tasks.tasks[at]
            meta, size = tasks.meta(task.reads[0]), self._bytes(task)
            unit = math.prod(hardware.link(grid, task.step.axes))
            if size <= SMALL * unit:
                key = task.step.kind, task.step.axes, tasks.dtypes(task), meta.device, at < self._pause
                number, filled = filling.get(key, (None, 0))
                if number is not None and ready[at] <= buckets[number].wait and filled + size <= _FULL * unit:
                    members, start, wait = buckets[number]
                    buckets[number] = Bucket((*members, at), max(start, ready[at]), wait)
                    filling[key] = number, filled + size
                    continue
                filling[key] = len(buckets), size
            buckets.append(Bucket((at,), ready[at], self._needed[at]))
        return buckets

    def _timed(self, windows: list[Bucket]) -> list[Bucket]:
        """A gather starts just early enough to be hidden, and anything else at once. One that frees memory
        when it ends, or that another waits for, is awaited once it should be over; the rest when needed."""
        every, clock = self._tasks.tasks, self._clock
        spans = {b: _MARGIN * bucket_time(self._tasks, [every[at] for at in b.members]) for b in windows}
        starts, booked = {}, defaultdict[tuple[int, ...], float](lambda: math.inf)
        for bucket in sorted(windows, key=lambda bucket: bucket.wait, reverse=True):
            step, starts[bucket] = every[bucket.members[0]].step, bucket.start
            if step.kind == "all_gather":
                deadline = clock[bucket.wait] - _MARGIN * max(self._tail[at] for at in bucket.members)
                booked[step.axes] = min(deadline, booked[step.axes]) - spans[bucket]
                in_time = bisect.bisect_right(clock, booked[step.axes]) - 1
                floor = min(self._floors[at] for at in bucket.members)
                starts[bucket] = max(bucket.start, min(max(in_time, floor), *bucket.members))
        timed, free = [], defaultdict[tuple[int, ...], float](float)
        for bucket in sorted(windows, key=starts.__getitem__):
            step, start, wait = every[bucket.members[0]].step, starts[bucket], bucket.wait
            free[step.axes] = max(clock[start], free[step.axes]) + spans[bucket]
            if step.kind in ("reduce_scatter", "all_to_all") or any(self._tail[at] for at in bucket.members):
                wait = min(wait, bisect.bisect_left(clock, free[step.axes], start))
            timed.append(Bucket(bucket.members, start, wait))
        return timed

    def _affordable(self, bucket: Bucket, ready: dict[int, int]) -> Iterator[Bucket]:
        """The bucket if its buffers fit; otherwise its members, each as near to that as memory allows."""
        if self._claim(bucket):
            yield bucket
            return
        for at in bucket.members:
            home = max(at, ready[at])
            start, wait = max(min(bucket.start, home), ready[at]), max(bucket.wait, ready[at])
            trials = [Bucket((at,), start, wait), Bucket((at,), start, start)]
            trials += [Bucket((at,), home - (home - start) // k, home) for k in (1, 2, 4, 8)]
            yield next(filter(self._claim, trials), Bucket((at,), home, home))

    def _claim(self, bucket: Bucket) -> bool:
        """Takes from the room what the bucket holds beyond what its members held in place, if there is so
        much."""
        tasks, (members, start, wait) = self._tasks, bucket
        first, last = min(start, *members), max(wait, *members)
        extra = np.zeros(last - first + 1)
        for at in members:
            task = tasks.tasks[at]
            old, new = (tasks.sizes[tensor] for tensor in task.reads + task.writes)
            if len(members) == 1 and task.writes[0] in self._in_place:
                old = new = 0
            held = sum(tasks.staging(task)) + (old + new) * (len(members) > 1)
            early, ended, home = start - first, wait - first + 1, at - first
            extra[early:home] += new
            extra[early:ended] += held
            extra[home + 1 : ended] += old
            if ended <= home and RESHARDS[task.step.kind].collective != "all_gather":
                extra[ended:home] -= min(old, new)  # a reduced value replaces the partial one
        room = self._room[first : last + 1]
        if fits := bool(np.all((extra <= room) | (extra <= 0))):
            room -= extra
        return fits


def bucket_time(tasks: Tasks, bucket: Sequence[Task]) -> float:
    """Members share one latency, and are copied in and out."""
    total, (grid, hardware, *_) = sum(map(tasks.time, bucket)), tasks.setting
    if len(bucket) == 1:
        return total
    latency, _ = hardware.link(grid, bucket[0].step.axes)
    copied = sum(tasks.sizes[tensor] for task in bucket for tensor in task.reads + task.writes)
    return total - (len(bucket) - 1) * latency + copied / hardware.memory_bandwidth
