"""Restates a schedule as tasks on numbered tensors. Each tensor is written once, so a task can be moved."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid, local_shape, memory_order
from funcpar.core.links import Link, link_of
from funcpar.core.meta import Meta
from funcpar.core.turns import with_turns
from funcpar.ir.graph import FORWARD, Graph, Loop, Node
from funcpar.ir.loops.edges import makes_total
from funcpar.ir.regions import Region, hardware_running, region_of_each_node
from funcpar.ir.schedule import Instruction, Move, RunOp, Schedule, Slot, loop_of, phase_of, slots
from funcpar.rules.interpreter import scratch_bytes, work
from funcpar.rules.reshard import (
    ReshardRow,
    ReshardStep,
    Staging,
    StepDtypes,
    join,
    local_bytes,
    packing_times,
    row_of,
    sent_bytes,
    step_dtypes,
    step_staging,
    step_time,
)
from funcpar.rules.scratch import has_scratch, kernel_scratch

RUN, START, WAIT, COMMIT = "run", "start", "wait", "commit"
LOOP_START, LOOP_END = "loop start", "loop end"


class TimelineSettings(NamedTuple):
    """Holds all that the order of a timeline depends on beside its schedule. Every rank must use the same."""

    grid: Grid
    hardware: Hardware
    memory_limit: float = math.inf
    pauses_after_forward: bool = False
    """Whether the caller's code runs between forward and backward. No collective may span that pause."""
    released: frozenset[int] = frozenset()
    """The positions of a backward program's inputs that it frees after their last use. Unlike donated inputs
    they are never overwritten, since backward may run twice."""
    forward_only: frozenset[int] = frozenset()
    """The positions of the cotangents that backward will probably not be given. Their memory counts during
    forward alone, where it stands for the last call's results, which a loop still holds."""


class Task(NamedTuple):
    """One instruction of a schedule, with the numbers of the tensors that it reads and writes."""

    instruction: Instruction
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_view: bool
    """Whether what it writes shares the memory of the first tensor that it reads."""

    @property
    def step(self) -> ReshardStep:
        assert isinstance(self.instruction, Move)
        return self.instruction.step

    @property
    def row(self) -> ReshardRow:
        """What the table of reshards says about its step."""
        return row_of(self.step)

    @property
    def is_collective(self) -> bool:
        return isinstance(self.instruction, Move) and self.instruction.collective is not None


class Action(NamedTuple):
    """One thing that a rank does, in the order in which it runs."""

    kind: str
    """`RUN` runs one local task. `START` and `WAIT` start and await a bucket of collectives. At `COMMIT`, the
    ranks check that none has failed, and donated inputs become the program's. The actions between a
    `LOOP_START` and a `LOOP_END` run once in each turn."""
    tasks: tuple[Task, ...] = ()


class Tasks:
    """Holds the tasks of a schedule, and gives the sizes and times of them and of their tensors.

    A tensor is one copy of a value in one layout. The first tensors are the schedule's inputs. A task's
    position is its index in `tasks`.
    """

    def __init__(self, schedule: Schedule, graph: Graph, settings: TimelineSettings) -> None:
        settings = settings._replace(grid=with_turns(settings.grid, graph.turns))
        self.graph, self.settings = graph, settings
        self.input_count = len(schedule.inputs)
        donated_values = set(schedule.donated)
        self.donated = frozenset(
            tensor for tensor, slot in enumerate(schedule.inputs) if slot.value in donated_values
        )
        self.slots: list[Slot] = list(schedule.inputs)
        """The value and the layout of each tensor."""

        # A deep model repeats its ops and its reshards, so each figure is worked out once.
        grid, hardware = settings.grid, hardware_running(graph, settings.hardware)
        self._link = functools.cache(functools.partial(link_of, hardware, grid))
        self._step_time = functools.cache(lambda step, meta: step_time(step, meta, grid, hardware))
        self._packing_times = functools.cache(functools.partial(packing_times, grid=grid, hardware=hardware))
        self._op_time = functools.cache(lambda bound, strategy: work(bound, strategy, grid, hardware).time)
        self._scratch_bytes = functools.cache(functools.partial(scratch_bytes, grid=grid))
        self._sent_bytes = functools.cache(functools.partial(sent_bytes, grid=grid))
        self._staging = functools.cache(functools.partial(step_staging, grid=grid))
        size_of = functools.cache(functools.partial(local_bytes, grid=grid))

        latest_tensor = {slot: tensor for tensor, slot in enumerate(schedule.inputs)}
        tasks = []
        for instruction in schedule.instructions:
            read_slots, written_slots = slots(instruction, graph)
            reads = tuple([latest_tensor[slot] for slot in read_slots])
            writes = tuple(range(len(self.slots), len(self.slots) + len(written_slots)))
            tasks.append(Task(instruction, reads, writes, self._is_view(instruction)))
            latest_tensor.update(zip(written_slots, writes))
            self.slots += written_slots
        self.outputs = tuple(latest_tensor[slot] for slot in schedule.outputs)
        self.tasks = self._with_joined_collectives(tasks)
        self.sizes = [size_of(graph.values[value], layout) for value, layout in self.slots]
        """The bytes of each tensor on the fullest device."""

    def meta(self, tensor: int) -> Meta:
        return self.graph.values[self.slots[tensor].value]

    def strides(self, tensor: int) -> tuple[int, ...]:
        return self.graph.strides[self.slots[tensor].value]

    def is_permuted(self, tensor: int) -> bool:
        """Returns whether the tensor's dimensions lie in memory in another order than their own."""
        strides = self.strides(tensor)
        return memory_order(strides) != list(range(len(strides)))

    def node(self, task: Task) -> Node | None:
        """Returns the node that a task runs, or None if it is a reshard."""
        return self.graph.nodes[task.instruction.node] if isinstance(task.instruction, RunOp) else None

    def phase(self, task: Task) -> str:
        return phase_of(task.instruction, self.graph)

    @functools.cached_property
    def regions(self) -> list[Region]:
        """The region of the task at each position. A reshard has that of the next op."""
        by_node = region_of_each_node(self.graph)
        region = by_node[-1]
        last_first = []
        for task in reversed(self.tasks):
            if isinstance(task.instruction, RunOp):
                region = by_node[task.instruction.node]
            last_first.append(region)
        return last_first[::-1]

    @functools.cached_property
    def loops(self) -> dict[range, Loop]:
        """The graph's loops, each by the positions of its tasks."""
        loops, start = {}, 0
        by_task = [loop_of(task.instruction, self.graph) for task in self.tasks] if self.graph.loops else []
        for _, group in itertools.groupby(by_task, id):
            loop, *others = group
            stop = start + 1 + len(others)
            if loop:
                loops[range(start, stop)] = loop
            start = stop
        return loops

    @functools.cached_property
    def totals(self) -> dict[int, str | None]:
        """The tensors into which loops put their turns' values, each with its monoid if those are terms."""
        totals = {}
        for position in itertools.chain(*self.loops):
            node = self.node(self.tasks[position])
            if node and node.in_time and makes_total(node):
                totals[self.tasks[position].writes[0]] = node.in_time.operands[0].monoid
        return totals

    def first_after_forward(self, groups: Sequence[Sequence[Task]]) -> int | None:
        """Returns the index of the first of these groups of tasks that is no part of forward."""
        for index, group in enumerate(groups):
            if group and self.phase(group[0]) != FORWARD:
                return index
        return None

    def time(self, task: Task) -> float:
        """Returns the predicted seconds of a task that runs alone."""
        instruction = task.instruction
        if isinstance(instruction, RunOp):
            return self._op_time(self.graph.nodes[instruction.node].bound_rule, instruction.strategy)
        if task.is_view:
            return 0.0
        return self._step_time(instruction.step, self.graph.values[instruction.value])

    def packing_times(self, collective: Task) -> tuple[float, float]:
        """Returns the seconds of the copies before and after a collective that is alone in its bucket."""
        return self._packing_times(collective.step, self.meta(collective.reads[0]))

    def scratch(self, task: Task) -> int:
        """Returns the bytes that an op's kernel takes as it runs, beyond the copies that its rule names."""
        instruction = task.instruction
        if not isinstance(instruction, RunOp):
            return 0
        node = self.graph.nodes[instruction.node]
        size = self._scratch_bytes(node.bound_rule, instruction.strategy)
        if has_scratch(node.call.op):
            operands, results = list(map(self._piece, task.reads)), list(map(self._piece, task.writes))
            size += kernel_scratch(node.call, operands, results, self.settings.hardware)
        return size

    def link(self, collective: Task) -> Link:
        assert collective.row.collective
        return self._link(collective.step.axes, collective.row.collective)

    def dtypes(self, collective: Task) -> StepDtypes:
        return step_dtypes(collective.step, self.meta(collective.reads[0]))

    def sent_bytes(self, collective: Task) -> tuple[int, int]:
        """Returns the sizes of a collective's input and output, in the dtype that it sends."""
        return self._sent_bytes(collective.step, self.meta(collective.reads[0]))

    def staging(self, collective: Task) -> Staging:
        """Returns the temporary buffers of a collective that is alone in its bucket."""
        (operand,) = collective.reads
        return self._staging(collective.step, self.meta(operand), self.is_permuted(operand))

    def _is_view(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Move):
            return row_of(instruction.step).is_view(instruction.step)
        return self.graph.nodes[instruction.node].is_view

    def _piece(self, tensor: int) -> Meta:
        meta = self.meta(tensor)
        shape = local_shape(meta.shape, self.slots[tensor].layout, self.settings.grid)
        return Meta(shape, meta.dtype, meta.device)

    def _with_joined_collectives(self, tasks: list[Task]) -> list[Task]:
        """Replaces a collective and the next by one over all their axes, if only the next reads the first."""
        reader_counts = Counter([tensor for task in tasks for tensor in task.reads] + list(self.outputs))
        result: list[Task] = []
        for task in tasks:
            if result and task.is_collective and result[-1].is_collective:
                previous = result[-1]
                is_only_reader = previous.writes == task.reads and reader_counts[task.reads[0]] == 1
                if is_only_reader and (joined := self._joined(previous, task)):
                    result[-1] = joined
                    continue
            result.append(task)
        return result

    def _joined(self, first: Task, second: Task) -> Task | None:
        """Returns one collective for these two, unless it would take longer, as over a slower link."""
        value = self.slots[second.reads[0]].value
        meta = self.graph.values[value]
        step = join(first.step, second.step, meta.shape, self.settings.grid)

        def seconds(step: ReshardStep) -> float:
            return self._step_time(step, meta) + sum(self._packing_times(step, meta))

        if step is None or seconds(step) > seconds(first.step) + seconds(second.step):
            return None
        return Task(Move(value, step, self.phase(second)), first.reads, second.writes, is_view=False)
