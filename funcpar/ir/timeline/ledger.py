"""Follows memory through an order of acts: which results overwrite an operand, and what is alive when."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.ir.graph import FORWARD
from funcpar.ir.schedule import Run
from funcpar.ir.timeline.tasks import COMMIT, RUN, START, WAIT, Act, Task, Tasks, is_permuted
from funcpar.rules.in_place import targets


class Peak(NamedTuple):
    bytes: int
    buffers: list[tuple[int, int]]
    """The size and the value of each buffer that is alive then."""


class Ledger:
    """What the fullest rank holds. It frees a buffer after its last use. The caller keeps the inputs, except
    that the donated ones are the program's from the commit on."""

    def __init__(self, acts: Sequence[Act], tasks: Tasks) -> None:
        self._tasks, self._end = tasks, len(acts)
        self._commit = next((at for at, act in enumerate(acts) if act.kind == COMMIT), self._end)
        later = (at for at, act in enumerate(acts) if act.tasks and tasks.phase(act.tasks[0]) != FORWARD)
        self._pause = next(later, self._end) if tasks.setting.pauses else 0
        self.owner, self._last = self._lifetimes(acts)
        self._targets = functools.cache(lambda bound: targets(bound.call))
        self._buffers: list[list[int]] = []  # size, value, first act, last act
        self._buffer_of: dict[int, list[int]] = {}
        self.overwrites: dict[int, int] = {}
        """For each result that is written in place, the tensor that it replaces."""
        self.in_donated: set[int] = set(tasks.donated)
        """The tensors whose memory is a donated input's."""

        for tensor in range(tasks.inputs):
            self._allocate(tensor, 0)
        started: dict[int, int] = {}
        for at, (kind, its) in enumerate(acts):
            if kind == RUN and not its[0].is_view:
                self._run(its[0], at)
            elif kind == START:
                started[its[0].writes[0]] = at
            elif kind == WAIT:
                self._exchange(its, started[its[0].writes[0]], at)

        for tensor in tasks.outputs:  # a result that is a part of a buffer, or repeats it, leaves as a copy
            if tasks.sizes[tensor] != tasks.sizes[self.owner[tensor]]:
                self._hold(tasks.sizes[tensor], tensor, self._end, self._end)

        changes = [0] * (self._end + 2)
        for size, _, first, last in self._buffers:
            changes[first] += size
            changes[last + 1] -= size
        self.live = list(itertools.accumulate(changes))[:-1]
        """The bytes during each act, and after the last."""

    @property
    def peak(self) -> Peak:
        at = self.live.index(max(self.live))
        return Peak(self.live[at], [(size, value) for size, value, a, b in self._buffers if a <= at <= b])

    def _lifetimes(self, acts: Sequence[Act]) -> tuple[list[int], list[int]]:
        """The tensor whose memory each one shows, and the last act that needs each such owner."""
        tasks = self._tasks
        owner, last = list(range(len(tasks.slots))), [0] * len(tasks.slots)
        for at, (kind, its) in enumerate(acts):
            for task in its:
                # A bucket copies what it sends, and an all-reduce works on a copy unless it takes its source.
                if kind != WAIT or (len(its) == 1 and self._sends_its_source(task)):
                    for tensor in task.reads:
                        last[owner[tensor]] = at
                for tensor in task.writes:
                    if task.is_view:
                        owner[tensor] = owner[task.reads[0]]
                    last[owner[tensor]] = at
        for tensor in range(tasks.inputs):
            if tensor not in tasks.setting.released:
                last[tensor] = max(last[tensor], self._commit) if tensor in tasks.donated else self._end
        for tensor in tasks.setting.forward_only:
            last[tensor] = self._pause - 1
        for tensor in tasks.outputs:
            last[owner[tensor]] = self._end
        return owner, last

    def _sends_its_source(self, task: Task) -> bool:
        dtypes = self._tasks.dtypes(task)
        return task.step.kind != "all_reduce" and dtypes.source == dtypes.sent

    def _hold(self, size: int, tensor: int, first: int, last: int) -> list[int]:
        self._buffers.append([size, self._tasks.slots[tensor].value, first, last])
        return self._buffers[-1]

    def _allocate(self, tensor: int, at: int) -> None:
        self._buffer_of[tensor] = self._hold(self._tasks.sizes[tensor], tensor, at, self._last[tensor])

    def _is_spent(self, tensor: int, at: int) -> bool:
        """Whether this act is the last to need the tensor's buffer, and the tensor fills it."""
        owner = self.owner[tensor]
        if owner in self._tasks.setting.released:
            return False
        first = self._buffer_of[owner][2]
        if first < self._pause <= at:  # backward may run twice, so it keeps what forward has saved intact
            return False
        return self._last[owner] == at and self._tasks.sizes[tensor] == self._tasks.sizes[owner]

    def _overwrite(self, old: int, new: int) -> None:
        self.overwrites[new] = old
        self._buffer_of[new] = self._buffer_of[self.owner[old]]
        self._buffer_of[new][3] = self._last[new]
        if self.owner[old] in self.in_donated:
            self.in_donated.add(new)

    def _run(self, task: Task, at: int) -> None:
        tasks, each = self._tasks, task.instruction
        bound = tasks.graph.nodes[each.node].bound if isinstance(each, Run) else None
        for copied in bound.rule.copies if bound and bound.rule else ():
            self._hold(tasks.sizes[task.reads[copied]], task.reads[copied], at, at)
        if scratch := tasks.scratch(task):
            self._hold(scratch, task.writes[0], at, at)
        options = self._targets(bound) if bound else ()
        for new, places in itertools.zip_longest(task.writes, options, fillvalue=()):
            assert isinstance(new, int)
            spent = [
                old
                for old in (task.reads[i] for i in places)
                if self._is_spent(old, at)
                and (tasks.slots[old].layout, tasks.strides(old))
                == (tasks.slots[new].layout, tasks.strides(new))
                and sum(self.owner[other] == self.owner[old] for other in task.reads) == 1
            ]
            if spent:
                self._overwrite(max(spent, key=lambda old: self.owner[old] in self.in_donated), new)
            else:
                self._allocate(new, at)

    def _exchange(self, bucket: Sequence[Task], start: int, wait: int) -> None:
        tasks = self._tasks
        for task in bucket:
            (old,), (new,), (sent, received, packed) = task.reads, task.writes, tasks.staging(task)
            dtypes = tasks.dtypes(task)
            if len(bucket) > 1:
                sums = task.step.kind == "all_reduce"
                source, target = tasks.sent_bytes(task)
                sent, received = sent if sums else source, max(received, target)
                # The whole bucket is cast at once, after it is packed and before it is unpacked.
                packed = tasks.sizes[old] if dtypes.source != dtypes.sent else 0
                if dtypes.sent != dtypes.target:
                    self._hold(tasks.sizes[new], new, wait, wait)
            if packed:
                self._hold(packed, old, start, start)
            takes_source = len(bucket) == 1 and task.step.kind == "all_reduce" and self._is_spent(old, start)
            if takes_source and dtypes.source == dtypes.sent != dtypes.target:  # it is cast once it is summed
                self.overwrites[new] = old
                self._buffer_of[self.owner[old]][3], received = wait, 0
            if sent + received:
                self._hold(sent + received, new, start, wait)
            if not received and task.step.kind != "all_reduce" and is_permuted(tasks.strides(new)):
                self._hold(tasks.sizes[new], new, wait, wait)  # it is copied back into its order in memory
            if takes_source and not dtypes.casts:
                self._overwrite(old, new)
            else:
                self._allocate(new, wait if received or dtypes.sent != dtypes.target else start)
