"""Decides which collectives share a bucket, and when each bucket is started and awaited.

Times are positions in the schedule's list of tasks. A collective's home is the position that it has there.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

import numpy as np

from funcpar.core.kernel_time import traffic_time
from funcpar.ir.graph import FORWARD
from funcpar.ir.liveness import Allocation
from funcpar.ir.timeline.ledger import collective_memory
from funcpar.ir.timeline.order import Bucket, Dependencies
from funcpar.ir.timeline.tasks import Task, Tasks

MAX_BUCKETED_SIZE = 2
"""The size of the largest collective that is worth copying into a bucket, in units of the link's
`small_bytes`."""
_FULL_BUCKET_SIZE = 16
"""The size of a full bucket, in the same unit."""
_MARGIN = 2
"""A collective is given this many times its predicted time to finish behind the ops."""


class BucketPlacer:
    """Moves collectives into buckets and behind ops, as far as the free memory allows.

    Args:
        room: The free bytes at each position while no collective is moved. It is used up as they are.
        in_place: The tensors that are then written over an operand, and so need no memory of their own.
    """

    def __init__(self, dependencies: Dependencies, room: np.ndarray, in_place: Container[int]) -> None:
        tasks = self._tasks = dependencies.tasks
        self._maker, self._is_movable = dependencies.maker, dependencies.is_movable
        self._room, self._in_place = room, in_place
        op_times = [
            0.0 if is_movable else tasks.time(task) for task, is_movable in zip(tasks.tasks, self._is_movable)
        ]
        self._clock = list(itertools.accumulate(op_times, initial=0.0))
        """The seconds of computing before each position."""
        edges = {0, len(tasks.tasks), *(edge for loop in tasks.loops for edge in (loop.start, loop.stop))}
        if tasks.settings.pauses_after_forward:
            edges.add(tasks.first_after_forward([(task,) for task in tasks.tasks]) or 0)
        stretches = itertools.starmap(range, itertools.pairwise(sorted(edges)))
        self._stretch_of = [stretch for stretch in stretches for _ in stretch]
        """For each position, those that a collective may span. They end with a loop, and with a pause."""
        self._needed_at, self._tail_time = self._find_deadlines()
        self._producers = {position: self._find_producer(position) for position in dependencies.collectives}
        self._queue_floors = self._find_queue_floors()
        self._region_floors = self._find_region_floors()
        self._forward_starts = self._find_forward_starts()
        self._awaited_at: dict[int, int] = {}

    def buckets(self) -> list[Bucket]:
        # A collective that reads another's result is placed in a later round, so buckets cannot form a cycle.
        depths: dict[int | None, int] = {}
        rounds: dict[int, list[int]] = defaultdict(list)
        for position, producer in self._producers.items():
            depths[position] = depths[producer] + 1 if producer in depths else 0
            rounds[depths[position]].append(position)
        placed: list[Bucket] = []
        for collectives in rounds.values():
            ready_at = {position: self._earliest_start(position) for position in collectives}
            for wanted in self._overlapped(self._grouped(ready_at)):
                for bucket in self._within_memory(wanted, ready_at):
                    placed.append(bucket)
                    self._awaited_at.update(dict.fromkeys(bucket.members, bucket.wait))
        return placed

    def _find_deadlines(self) -> tuple[list[int], list[float]]:
        """Returns two figures for each movable task.

        One is the position of the first op that depends on it. The other is the seconds of the movable tasks
        that must run between it and that op.
        """
        tasks = self._tasks
        count = len(tasks.tasks)
        needed_at = [stretch.stop for stretch in self._stretch_of]
        tail_time = [0.0] * count
        for position in reversed(range(count)):
            task = tasks.tasks[position]
            if self._is_movable[position]:
                deadline, tail = needed_at[position], tail_time[position] + tasks.time(task)
            else:
                deadline, tail = position, 0.0
            for maker in map(self._maker.get, task.reads):
                if maker is not None:
                    needed_at[maker] = min(needed_at[maker], deadline)
                    tail_time[maker] = max(tail_time[maker], tail)
        return needed_at, tail_time

    def _find_producer(self, position: int) -> int | None:
        """Returns the fixed op or the collective that makes a collective's operand; None for an input."""
        tasks = self._tasks.tasks
        maker = self._maker.get(tasks[position].reads[0])
        while maker is not None and self._is_movable[maker] and not tasks[maker].is_collective:
            maker = self._maker.get(tasks[maker].reads[0])
        return maker

    def _find_queue_floors(self) -> dict[int, int]:
        """Returns, for each collective, the earliest position at which prefetching it delays no other.

        An axis serves its collectives in order. So a prefetch must not start ahead of a collective that is
        needed sooner, and that has to wait for an op.
        """
        waits_for_op: set[int] = set()
        for position, producer in self._producers.items():
            if producer is not None and (producer not in self._producers or producer in waits_for_op):
                waits_for_op.add(position)
        floors = {}
        floor_of_axis: dict[int, int] = defaultdict(int)
        for position in sorted(self._producers, key=self._needed_at.__getitem__):
            axes = self._tasks.tasks[position].step.axes
            floors[position] = max(floor_of_axis[axis] for axis in axes)
            if position in waits_for_op:
                for axis in axes:
                    floor_of_axis[axis] = max(floor_of_axis[axis], position + 1)
        return floors

    def _find_region_floors(self) -> list[int]:
        """Returns, for each position, where the previous region of the same kind ended, or 0.

        Nothing is prefetched from before there, so the copies for later microbatches cannot pile up.
        """
        floors: list[int] = []
        end_of_kind: dict[str, int] = defaultdict(int)
        for region, group in itertools.groupby(self._tasks.regions):
            floors += [end_of_kind[region.kind]] * len(list(group))
            end_of_kind[region.kind] = len(floors)
        return floors

    def _find_forward_starts(self) -> list[int]:
        """Returns the first position of each forward region."""
        regions = self._tasks.regions
        return [regions.index(region) for region in dict.fromkeys(regions) if region.kind == FORWARD]

    def _earliest_start(self, position: int) -> int:
        producer = self._producers[position]
        earliest = 0
        if producer is not None:
            earliest = min(self._awaited_at.get(producer, producer + 1), self._needed_at[position])
        earliest = max(earliest, self._stretch_of[position].start)
        if self._tasks.tasks[position].row.prefetched:
            earliest = max(earliest, self._region_floors[position])
        return earliest

    def _grouped(self, ready_at: Mapping[int, int]) -> list[Bucket]:
        """Groups small collectives. Each bucket gets its earliest possible start and its latest wait."""
        tasks = self._tasks
        buckets: list[Bucket] = []
        sizes: list[int] = []
        open_buckets: dict[Hashable, int] = {}  # the bucket that each sort of collective may still join
        for position in sorted(ready_at, key=lambda each: (self._needed_at[each], ready_at[each])):
            task, ready = tasks.tasks[position], ready_at[position]
            size = max(tasks.sent_bytes(task))
            small_bytes = tasks.link(task).small_bytes
            if size <= MAX_BUCKETED_SIZE * small_bytes:
                sort = self._sort_of(position)
                index = open_buckets.get(sort)
                if index is not None:
                    members, start, wait = buckets[index]
                    if ready <= wait and sizes[index] + size <= _FULL_BUCKET_SIZE * small_bytes:
                        buckets[index] = Bucket((*members, position), max(start, ready), wait)
                        sizes[index] += size
                        continue
                open_buckets[sort] = len(buckets)
            buckets.append(Bucket((position,), ready, self._needed_at[position]))
            sizes.append(size)
        return buckets

    def _sort_of(self, position: int) -> Hashable:
        """Returns a key that is equal for the collectives that may share a bucket."""
        tasks, task = self._tasks, self._tasks.tasks[position]
        device = tasks.meta(task.reads[0]).device
        # Reduce-scatters of different microbatches stay apart, or all their operands would pile up.
        microbatch, producer = 0, self._producers[position]
        if task.row.awaited_early and producer is not None:
            microbatch = bisect.bisect_right(self._forward_starts, producer)
        stretch = self._stretch_of[position]
        return task.step.kind, task.step.axes, tasks.dtypes(task), device, stretch, microbatch

    def _overlapped(self, buckets: list[Bucket]) -> list[Bucket]:
        """Narrows each bucket's span to what it needs to run behind the ops, where that saves memory."""
        tasks, clock = self._tasks.tasks, self._clock
        durations = {
            bucket: _MARGIN * bucket_time(self._tasks, [tasks[member] for member in bucket.members])
            for bucket in buckets
        }
        starts = self._starts(buckets, durations)
        narrowed = []
        link_free_at: dict[tuple[int, ...], float] = defaultdict(float)
        for bucket in sorted(buckets, key=starts.__getitem__):
            first = tasks[bucket.members[0]]
            axes, start, wait = first.step.axes, starts[bucket], bucket.wait
            link_free_at[axes] = max(clock[start], link_free_at[axes]) + durations[bucket]
            holds_up_another = any(self._tail_time[member] for member in bucket.members)
            if first.row.awaited_early or holds_up_another:
                wait = min(wait, bisect.bisect_left(clock, link_free_at[axes], start))
            narrowed.append(Bucket(bucket.members, start, wait))
        return narrowed

    def _starts(self, buckets: list[Bucket], durations: Mapping[Bucket, float]) -> dict[Bucket, int]:
        """Returns each bucket's start: just in time for a prefetch, and otherwise as early as can be."""
        starts = {}
        # The link is booked backwards in time, from the bucket that is needed last.
        link_booked_from: dict[tuple[int, ...], float] = defaultdict(lambda: math.inf)
        for bucket in sorted(buckets, key=lambda bucket: bucket.wait, reverse=True):
            first = self._tasks.tasks[bucket.members[0]]
            if not first.row.prefetched:
                starts[bucket] = bucket.start
                continue
            axes = first.step.axes
            tail_time = max(self._tail_time[member] for member in bucket.members)
            deadline = self._clock[bucket.wait] - _MARGIN * tail_time
            link_booked_from[axes] = min(deadline, link_booked_from[axes]) - durations[bucket]
            just_in_time = bisect.bisect_right(self._clock, link_booked_from[axes]) - 1
            queue_floor = min(self._queue_floors[member] for member in bucket.members)
            no_later_than_home = min(max(just_in_time, queue_floor), min(bucket.members))
            starts[bucket] = max(bucket.start, no_later_than_home)
        return starts

    def _within_memory(self, bucket: Bucket, ready_at: Mapping[int, int]) -> Iterator[Bucket]:
        """Yields the bucket if it fits. Otherwise yields its members alone, each moved as far as fits."""
        if self._reserve(bucket):
            yield bucket
            return
        for member in bucket.members:
            ready = ready_at[member]
            home = max(member, ready)
            start, wait = max(min(bucket.start, home), ready), max(bucket.wait, ready)
            spans = [(start, wait), (start, start)]
            spans += [(home - (home - start) // divisor, home) for divisor in (1, 2, 4, 8)]
            for span in spans:
                if self._reserve(Bucket((member,), *span)):
                    break
            else:
                span = (home, home)
            yield Bucket((member,), *span)

    def _reserve(self, bucket: Bucket) -> bool:
        """Takes the memory that the bucket adds from the room, and returns True, if there is so much."""
        first, last = min(bucket.start, *bucket.members), max(bucket.wait, *bucket.members)
        added = np.zeros(last - first + 1)
        for member in bucket.members:
            for allocation in self._added_allocations(member, bucket):
                if allocation.first <= allocation.last:
                    added[allocation.first - first : allocation.last - first + 1] += allocation.size
        room = self._room[first : last + 1]
        if np.any((added > room) & (added > 0)):
            return False
        room -= added
        return True

    def _added_allocations(self, home: int, bucket: Bucket) -> Iterator[Allocation]:
        """Yields what the collective at `home` holds in this bucket, beyond what it held there."""
        tasks, (members, start, wait) = self._tasks, bucket
        task, is_alone = tasks.tasks[home], len(members) == 1
        memory = collective_memory(tasks, task, is_alone)
        yield Allocation(memory.bytes_at_start, start, start)
        yield Allocation(memory.sent + memory.received, start, wait)
        yield Allocation(memory.bytes_at_wait, wait, wait)

        (operand,), (result,) = task.reads, task.writes
        if is_alone and result in self._in_place:
            return
        operand_size, result_size = tasks.sizes[operand], tasks.sizes[result]
        operand_freed_after = wait if memory.reads_operand_until_wait else start
        yield Allocation(result_size, wait if memory.makes_result_at_wait else start, home - 1)
        yield Allocation(operand_size, home + 1, operand_freed_after)
        maker = self._maker.get(operand)
        if maker is not None and self._is_movable[maker] and not tasks.tasks[maker].is_view:
            # The operand is now made earlier too.
            yield Allocation(operand_size, start, min(operand_freed_after, home - 1))
        elif not task.row.prefetched:
            # The result replaces the operand. A larger operand frees more, which is not counted on.
            yield Allocation(-min(operand_size, result_size), wait + 1, home - 1)


def bucket_time(tasks: Tasks, members: Sequence[Task]) -> float:
    """Returns the predicted seconds of a bucket. Its members are copied in and out, and sent as one."""
    total = sum(map(tasks.time, members))
    if len(members) == 1:
        return total
    first, link = members[0], tasks.link(members[0])
    share_sent = first.row.sent(first.step.ranks(tasks.settings.grid))
    sent = [share_sent * max(tasks.sent_bytes(task)) for task in members]
    saved = sum(map(link.time, sent)) - link.time(sum(sent))
    copied = sum(tasks.sizes[tensor] for task in members for tensor in task.reads + task.writes)
    return total - saved + traffic_time(tasks.settings.hardware, copied)
