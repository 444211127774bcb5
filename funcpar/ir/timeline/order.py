"""Turns a choice of when each collective starts and is awaited into the list of actions that a rank runs.

Ops keep the schedule's order, and a position is a task's index in it. Collectives and views are
*movable*: they run anywhere between the op that makes their operand and the first op that needs them.
Nothing moves across the edge of a loop.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.ir.graph import UPDATE
from funcpar.ir.regions import commit_region
from funcpar.ir.schedule import is_check
from funcpar.ir.timeline.tasks import COMMIT, LOOP_END, LOOP_START, RUN, START, WAIT, Action, Tasks


class Bucket(NamedTuple):
    """Collectives that are sent as one. All three fields are positions."""

    members: tuple[int, ...]
    start: int
    wait: int


class Order(NamedTuple):
    """The actions in the order in which they run, and the position at which each was taken."""

    actions: list[Action]
    positions: list[int]


class Dependencies:
    """Records which task makes each tensor, and which tasks are movable."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.maker = {tensor: position for position, task in enumerate(tasks.tasks) for tensor in task.writes}
        """The position of the task that writes each tensor. Inputs have none."""
        self.collectives = [position for position, task in enumerate(tasks.tasks) if task.is_collective]
        self.is_movable = [task.is_view or task.is_collective for task in tasks.tasks]
        self._make_ops_on_inputs_movable()
        self.followers = self._find_followers()
        """For each collective whose result goes straight into a loop's total, the task that puts it there."""
        for position in self.followers.values():
            self.is_movable[position] = True
        self.commit = self._find_commit()
        """The position from which donated inputs may be overwritten, or None if there are none."""

    def unmoved(self) -> list[Bucket]:
        """Returns a bucket for each collective, started and awaited where the schedule has it."""
        return [Bucket((position,), position, position) for position in self.collectives]

    def order(self, buckets: Sequence[Bucket]) -> Order:
        """Lists the actions, each after those that it depends on. So the order is valid for any buckets."""
        due: dict[int, list[_Pending]] = defaultdict(list)
        for bucket in sorted(buckets, key=lambda bucket: bucket.wait):
            due[bucket.start].append((START, bucket.members))
        for bucket in buckets:
            if bucket.wait == bucket.start:
                due[bucket.wait].append((WAIT, bucket.members))
            else:  # waiting before other buckets start frees its buffers sooner
                due[bucket.wait].insert(0, (WAIT, bucket.members))

        writer = _ActionWriter(self, buckets)
        positions: list[int] = []
        end = len(self.tasks.tasks)
        edges = [(loop.start, LOOP_START) for loop in self.tasks.loops]
        edges += [(loop.stop, LOOP_END) for loop in self.tasks.loops]
        edges.sort(key=lambda edge: (edge[0], edge[1] == LOOP_START))
        for position in range(end + 1):
            while edges and edges[0][0] == position:
                writer.write_all_before(position)
                writer.actions.append(Action(edges.pop(0)[1]))
            if position == self.commit:
                writer.actions.append(Action(COMMIT))
            for action in due.get(position, ()):
                writer.write(action)
            if position == end:
                for action in writer.makers_of(self.tasks.outputs):
                    writer.write(action)
            elif not self.is_movable[position]:
                writer.write((RUN, (position,)))
            positions += [position] * (len(writer.actions) - len(positions))
        return Order(writer.actions, positions)

    def _make_ops_on_inputs_movable(self) -> None:
        """Lets an op on one input, such as a weight's cast, move with the collectives that alone read it."""
        tasks = self.tasks
        read_locally = {tensor for task in tasks.tasks if not task.is_collective for tensor in task.reads}
        read_locally.update(tasks.outputs)
        for position in self.collectives:
            (operand,) = tasks.tasks[position].reads
            if operand not in self.maker or operand in read_locally:
                continue
            maker = tasks.tasks[self.maker[operand]]
            if len(maker.reads) == len(maker.writes) == 1 and maker.reads[0] < tasks.input_count:
                self.is_movable[self.maker[operand]] = True

    def _find_followers(self) -> dict[int, int]:
        tasks, followers = self.tasks, {}
        for total in tasks.totals:
            maker = self.maker.get(tasks.tasks[self.maker[total]].reads[0])
            if maker is not None and tasks.tasks[maker].is_collective:
                followers[maker] = self.maker[total]
        return followers

    def _find_commit(self) -> int | None:
        tasks = self.tasks
        if not tasks.donated:
            return None
        region = commit_region(tasks.graph)
        update = [
            position
            for position, task in enumerate(tasks.tasks)
            if tasks.regions[position] == region and tasks.phase(task) == UPDATE
            if not self.is_movable[position]
        ]
        commit = update[0] if update else 0
        # A check of the loss or the gradients can fail before the update has need of any donated value.
        donated_values = {tasks.slots[tensor].value for tensor in tasks.donated}
        for position in update:
            task = tasks.tasks[position]
            if any(tasks.slots[tensor].value in donated_values for tensor in task.reads):
                break
            if is_check(task.instruction, tasks.graph):
                commit = position + 1
        return max([commit, *(loop.stop for loop in tasks.loops)])


_Pending = tuple[str, tuple[int, ...]]
"""An action that is yet to be written: its kind, and the positions of its tasks."""


class _ActionWriter:
    """Appends actions to a list, each once, and each after the actions that it depends on."""

    def __init__(self, dependencies: Dependencies, buckets: Sequence[Bucket]) -> None:
        self._tasks, self._maker = dependencies.tasks.tasks, dependencies.maker
        self._followers = dependencies.followers
        self._bucket_of = {member: bucket for bucket in buckets for member in bucket.members}
        self._written: set[_Pending] = set()
        self._written_before = 0
        self.actions: list[Action] = []

    def write(self, action: _Pending) -> None:
        stack = [action]  # a chain of views can be too long for recursion
        while stack:
            action = stack[-1]
            if action in self._written:
                stack.pop()
            elif missing := [needed for needed in self._needed_by(action) if needed not in self._written]:
                stack += reversed(missing)
            else:
                kind, members = stack.pop()
                self._written.add(action)
                self.actions.append(Action(kind, tuple([self._tasks[member] for member in members])))
                if kind == WAIT:
                    stack += [(RUN, (self._followers[each],)) for each in members if each in self._followers]

    def write_all_before(self, stop: int) -> None:
        """Writes the tasks before this position that are still to be run or awaited."""
        for position in range(self._written_before, stop):
            bucket = self._bucket_of.get(position)
            self.write((WAIT, bucket.members) if bucket else (RUN, (position,)))
        self._written_before = stop

    def makers_of(self, tensors: Sequence[int]) -> list[_Pending]:
        """Returns the actions after which these tensors exist."""
        makers: list[_Pending] = []
        for tensor in tensors:
            position = self._maker.get(tensor)
            if position in self._bucket_of:
                makers.append((WAIT, self._bucket_of[position].members))
            elif position is not None:
                makers.append((RUN, (position,)))
        return makers

    def _needed_by(self, action: _Pending) -> list[_Pending]:
        kind, members = action
        if kind == WAIT:
            return [(START, members)]
        return self.makers_of([tensor for member in members for tensor in self._tasks[member].reads])
