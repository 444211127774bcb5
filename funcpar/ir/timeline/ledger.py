"""Follows the fullest rank's memory through a timeline. This is the exact answer that limits are held to."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.ir.liveness import Access, Allocation, bytes_in_use, find_liveness
from funcpar.ir.schedule import RunOp
from funcpar.ir.timeline.tasks import COMMIT, LOOP_END, LOOP_START, RUN, START, WAIT, Action, Task, Tasks
from funcpar.rules.in_place import overwritable_operands


class Peak(NamedTuple):
    """The most memory that a timeline holds at once, and the allocations that make it up."""

    bytes: int
    allocations: list[Allocation]


class CollectiveMemory(NamedTuple):
    """Says which memory one member of a bucket needs, and when. Sizes are those of temporary buffers."""

    bytes_at_start: int
    sent: int
    received: int
    """The `sent` and `received` bytes are held from the bucket's start until it is awaited."""
    bytes_at_wait: int
    reads_operand_until_wait: bool
    """If False, the operand is copied, or overwritten, at the start."""
    makes_result_at_wait: bool
    """If False, the result is allocated at the start, and received into."""


def collective_memory(tasks: Tasks, task: Task, is_alone: bool) -> CollectiveMemory:
    """Returns the memory of a collective that is alone in its bucket, or shares it with others."""
    (operand,), (result,) = task.reads, task.writes
    sent, received, bytes_at_start = tasks.staging(task)
    dtypes, in_place = tasks.dtypes(task), task.row.in_place
    if is_alone:
        # A result that is received in the order of its dimensions is then copied into its own order.
        needs_final_copy = not received and not in_place and tasks.is_permuted(result)
    else:
        # Members are copied into one buffer and out of another. Each of those is cast as a whole.
        source_bytes, target_bytes = tasks.sent_bytes(task)
        if not in_place:
            sent = source_bytes
        received = max(received, target_bytes)
        bytes_at_start = tasks.sizes[operand] if dtypes.casts_operand else 0
        needs_final_copy = dtypes.casts_result
    return CollectiveMemory(
        bytes_at_start,
        sent,
        received,
        bytes_at_wait=tasks.sizes[result] if needs_final_copy else 0,
        reads_operand_until_wait=is_alone and not in_place and not dtypes.casts_operand,
        makes_result_at_wait=received > 0 or dtypes.casts_result,
    )


class MemoryLedger:
    """Works out what is allocated during each action, and which results are written over an operand.

    Memory is freed after its last use. The caller keeps the inputs, except that the donated ones are the
    program's from the commit on. A time is an action's index, and `len(actions)` is the return.
    """

    def __init__(self, actions: Sequence[Action], tasks: Tasks) -> None:
        self._tasks, self._end = tasks, len(actions)
        self._pause = 0
        if tasks.settings.pauses_after_forward:
            pause = tasks.first_after_forward([action.tasks for action in actions])
            self._pause = self._end if pause is None else pause
        self._overwritable = functools.cache(lambda bound: overwritable_operands(bound.call))
        self._collective_memory = functools.cache(functools.partial(collective_memory, tasks))
        liveness = find_liveness([self._access(action) for action in actions], len(tasks.slots))
        self.owner = liveness.owner
        """For each tensor, the one that allocated its memory: itself, unless it is a view."""
        self._last_use = liveness.last_use
        self._resized_views = _resized_views(tasks)
        self._keep_for_caller(actions)
        self._keep_through_loops(actions, liveness.made_at)

        self.overwrites: dict[int, int] = {}
        """For each result that is written in place, the tensor that it replaces."""
        self.in_donated: set[int] = set(tasks.donated)
        """The tensors whose memory is a donated input's."""
        self.allocations: list[Allocation] = []
        self._allocation_of: dict[int, Allocation] = {}
        self._follow(actions)
        self.live = bytes_in_use(self.allocations, self._end + 1)
        """The bytes in use during each action, and after the last."""

    @functools.cached_property
    def peak(self) -> Peak:
        most = max(self.live)
        time = self.live.index(most)
        return Peak(most, [each for each in self.allocations if each.first <= time <= each.last])

    def _access(self, action: Action) -> Access:
        if action.kind == RUN:
            (task,) = action.tasks
            return Access(task.reads, task.writes, task.is_view)
        reads: list[int] = []
        is_alone = len(action.tasks) == 1
        for task in action.tasks:
            if action.kind == START or self._collective_memory(task, is_alone).reads_operand_until_wait:
                reads += task.reads
        return Access(reads, [task.writes[0] for task in action.tasks])

    def _keep_for_caller(self, actions: Sequence[Action]) -> None:
        """Extends the lives of the inputs and outputs that the caller holds."""
        tasks, last_use = self._tasks, self._last_use
        commit = next((time for time, action in enumerate(actions) if action.kind == COMMIT), self._end)
        for tensor in range(tasks.input_count):
            if tensor in tasks.settings.released:
                last_use[tensor] = max(last_use[tensor], 0)
            elif tensor in tasks.donated:
                last_use[tensor] = max(last_use[tensor], commit)
            else:
                last_use[tensor] = self._end
        for tensor in tasks.settings.forward_only:
            last_use[tensor] = self._pause - 1
        for tensor in tasks.outputs:
            last_use[self.owner[tensor]] = self._end

    def _keep_through_loops(self, actions: Sequence[Action], made_at: Sequence[int]) -> None:
        """Extends the life of all that enters a loop to its end, since the next turn needs it again."""
        starts = [time for time, action in enumerate(actions) if action.kind == LOOP_START]
        ends = [time for time, action in enumerate(actions) if action.kind == LOOP_END]
        for start, end in zip(starts, ends):
            for tensor, last_use in enumerate(self._last_use):
                if made_at[tensor] <= start < last_use < end:
                    self._last_use[tensor] = end

    def _follow(self, actions: Sequence[Action]) -> None:
        tasks = self._tasks
        for tensor in range(tasks.input_count):
            self._allocate(tensor, 0)
        start_times: dict[tuple[int, ...], int] = {}
        loop_start = 0
        for time, (kind, members) in enumerate(actions):
            if kind == LOOP_START:
                loop_start = time
            elif kind == RUN and not tasks.totals.keys().isdisjoint(members[0].writes):
                self._allocate(members[0].writes[0], loop_start)
            elif kind == RUN and not members[0].is_view:
                self._run(members[0], time)
            elif kind == START:
                start_times[members[0].writes] = time
            elif kind == WAIT:
                for task in members:
                    self._communicate(task, len(members) == 1, start_times[members[0].writes], time)
        # An output that is a part of its owner, or repeats it, leaves as a copy.
        for tensor in tasks.outputs:
            if tasks.sizes[tensor] != tasks.sizes[self.owner[tensor]]:
                self._add_temporary(tasks.sizes[tensor], (tensor,), self._end, self._end)

    def _run(self, task: Task, time: int) -> None:
        tasks = self._tasks
        node = tasks.node(task)
        overwritable: Sequence[Sequence[int]] = ()
        if node is not None:
            overwritable = self._overwritable(node.bound_rule)
            if rule := node.bound_rule.rule:
                assert isinstance(task.instruction, RunOp)
                if rule.needs_local(factor for factor, _ in task.instruction.strategy.splits):
                    overwritable = ()  # only the op itself can work in place
                for index in rule.copies:
                    self._add_temporary(tasks.sizes[task.reads[index]], (task.reads[index],), time, time)
            if scratch := tasks.scratch(task):
                self._add_temporary(scratch, task.writes + task.reads, time, time)
        for result, indices in zip(task.writes, overwritable):
            operands = [task.reads[index] for index in indices]
            candidates = [operand for operand in operands if self._may_replace(task, operand, result, time)]
            donated = [operand for operand in candidates if self.owner[operand] in self.in_donated]
            if candidates:
                self._overwrite((donated or candidates)[0], result)
            else:
                self._allocate(result, time)
        for result in task.writes[len(overwritable) :]:
            self._allocate(result, time)

    def _communicate(self, task: Task, is_alone: bool, start: int, wait: int) -> None:
        (operand,), (result,) = task.reads, task.writes
        memory, dtypes = self._collective_memory(task, is_alone), self._tasks.dtypes(task)
        works_on_operand = (
            is_alone
            and task.row.in_place
            and not dtypes.casts_operand
            and self._is_expendable(operand, start)
        )
        staged = memory.sent if works_on_operand else memory.sent + memory.received
        self._add_temporary(memory.bytes_at_start, (operand, result), start, start)
        self._add_temporary(staged, (result, operand), start, wait)
        self._add_temporary(memory.bytes_at_wait, (result,), wait, wait)
        if not works_on_operand:
            self._allocate(result, wait if memory.makes_result_at_wait else start)
        elif dtypes.casts_result:  # the sum lies in the operand's memory until it is cast
            self.overwrites[result] = operand
            self._allocation_of[self.owner[operand]].last = wait
            self._allocate(result, wait)
        else:
            self._overwrite(operand, result)

    def _may_replace(self, task: Task, operand: int, result: int, time: int) -> bool:
        """Returns whether an op may write this result over this operand."""
        tasks = self._tasks
        if not self._is_expendable(operand, time):
            return False
        same_layout = tasks.slots[operand].layout == tasks.slots[result].layout
        same_strides = tasks.strides(operand) == tasks.strides(result)
        is_read_once = [self.owner[tensor] for tensor in task.reads].count(self.owner[operand]) == 1
        return same_layout and same_strides and is_read_once

    def _is_expendable(self, tensor: int, time: int) -> bool:
        """Returns whether the tensor spans a whole allocation, which nothing needs after this action."""
        owner = self.owner[tensor]
        if owner in self._tasks.settings.released:
            return False
        # Backward may run twice, so it leaves what forward has saved intact.
        if self._allocation_of[owner].first < self._pause <= time:
            return False
        return self._last_use[owner] == time and tensor not in self._resized_views

    def _allocate(self, tensor: int, time: int) -> None:
        tasks = self._tasks
        value = tasks.slots[tensor].value
        allocation = Allocation(tasks.sizes[tensor], time, self._last_use[tensor], value, (tensor,))
        self.allocations.append(allocation)
        self._allocation_of[tensor] = allocation

    def _add_temporary(self, size: int, tensors: Sequence[int], first: int, last: int) -> None:
        """Adds a buffer that serves these tensors. It is counted for the first one's value."""
        if size:
            value = self._tasks.slots[tensors[0]].value
            self.allocations.append(Allocation(size, first, last, value, tensors))

    def _overwrite(self, operand: int, result: int) -> None:
        self.overwrites[result] = operand
        self._allocation_of[result] = self._allocation_of[self.owner[operand]]
        self._allocation_of[result].last = self._last_use[result]
        if self.owner[operand] in self.in_donated:
            self.in_donated.add(result)


def _resized_views(tasks: Tasks) -> set[int]:
    """Returns the views that leave out or repeat elements. An expanded slice may have its owner's size."""
    found: set[int] = set()
    for task in tasks.tasks:
        if task.is_view:
            base = task.reads[0]
            found.update(x for x in task.writes if base in found or tasks.sizes[x] != tasks.sizes[base])
    return found
