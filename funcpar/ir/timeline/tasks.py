"""A schedule as tasks that read and write numbered tensors, each written once, so that they can be moved."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from funcpar._torch.ops import may_alias
from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid, Layout, is_even, local_shape, memory_order
from funcpar.core.meta import Meta
from funcpar.ir.graph import Graph, Node
from funcpar.ir.schedule import Move, Run, Schedule, Slot, slots
from funcpar.rules.interpreter import float32_copies, work
from funcpar.rules.joined import in_rank_order, is_joined, join
from funcpar.rules.reshard import (
    Place,
    Step,
    StepDtypes,
    local_bytes,
    sent_bytes,
    step_dtypes,
    step_time,
    sums_by_gathering,
)
from funcpar.rules.scratch import CUDA_SCRATCH

RUN, START, WAIT, COMMIT = "run", "start", "wait", "commit"


class Setting(NamedTuple):
    """All that the order depends on beside the schedule. Every rank must use the same."""

    grid: Grid
    hardware: Hardware
    memory_limit: float = math.inf
    pauses: bool = False
    """Whether the caller runs between forward and backward, so that no collective may span the two."""
    released: frozenset[int] = frozenset()
    """The inputs, by position, that are freed after their last use but never overwritten."""
    forward_only: frozenset[int] = frozenset()
    """The inputs, by position, whose memory counts only until the pause."""


class Task(NamedTuple):
    instruction: Run | Move
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_view: bool
    """Whether it allocates nothing, because what it writes shows what it reads first."""

    @property
    def step(self) -> Step:
        assert isinstance(self.instruction, Move)
        return self.instruction.step

    @property
    def is_collective(self) -> bool:
        return isinstance(self.instruction, Move) and self.instruction.collective is not None


class Act(NamedTuple):
    """Runs one local task, or starts or awaits a bucket of collectives. At the commit, the ranks check that
    none has failed, and donated inputs become the program's."""

    kind: str
    tasks: tuple[Task, ...] = ()


class Staging(NamedTuple):
    """The bytes of the buffers that a collective holds from its start until it is awaited."""

    sent: int
    received: int
    """0 if it receives straight into its result."""
    packed: int = 0
    """A copy in the order of the ranks that lives only until it is cast to the dtype that is sent."""


class Tasks:
    """The first tensors are the schedule's inputs."""

    def __init__(self, schedule: Schedule, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting, self.inputs = graph, setting, len(schedule.inputs)
        self.donated = frozenset(
            i for i, slot in enumerate(schedule.inputs) if slot.value in schedule.donated
        )
        self.slots: list[Slot] = list(schedule.inputs)
        grid, hardware = setting.grid, setting.hardware
        self.step_time = functools.cache(lambda step, meta: step_time(step, meta, grid, hardware))
        self._op_time = functools.cache(lambda bound, strategy: work(bound, strategy, grid, hardware).time)
        self._float32_copies = functools.cache(functools.partial(float32_copies, grid=grid))
        self._sent_bytes = functools.cache(functools.partial(sent_bytes, grid=grid))
        self._staging = functools.cache(functools.partial(_staging, grid=grid))

        latest = {slot: i for i, slot in enumerate(schedule.inputs)}
        tasks = []
        for each in schedule.instructions:
            reads, writes = slots(each, graph)
            numbers = range(len(self.slots), len(self.slots) + len(writes))
            is_view = _takes_rows(each.step) if isinstance(each, Move) else _is_view(graph.nodes[each.node])
            tasks.append(Task(each, tuple([latest[slot] for slot in reads]), tuple(numbers), is_view))
            latest.update(zip(writes, numbers))
            self.slots += writes
        self.outputs = tuple(latest[slot] for slot in schedule.outputs)
        self.tasks = self._joined(tasks)
        size = functools.cache(lambda meta, layout: local_bytes(meta, layout, grid))
        self.sizes = [size(graph.values[value], layout) for value, layout in self.slots]

    def meta(self, tensor: int) -> Meta:
        return self.graph.values[self.slots[tensor].value]

    def strides(self, tensor: int) -> tuple[int, ...]:
        return self.graph.strides[self.slots[tensor].value]

    def phase(self, task: Task) -> str:
        each = task.instruction
        return each.phase if isinstance(each, Move) else self.graph.nodes[each.node].phase

    def time(self, task: Task) -> float:
        if isinstance(each := task.instruction, Run):
            return self._op_time(self.graph.nodes[each.node].bound, each.strategy)
        return 0.0 if task.is_view else self.step_time(each.step, self.graph.values[each.value])

    def scratch(self, task: Task) -> int:
        """The bytes that an op's kernel takes while it runs, beyond the copies that its rule names."""
        if not isinstance(each := task.instruction, Run):
            return 0
        node = self.graph.nodes[each.node]
        widened = sum(self._float32_copies(node.bound, each.strategy))
        formula = CUDA_SCRATCH.get(node.call.op)
        if formula is None or self.meta(task.reads[0]).device.type != "cuda":
            return widened
        return widened + formula(list(map(self._piece, task.reads)), list(map(self._piece, task.writes)))

    def _piece(self, tensor: int) -> Meta:
        meta = self.meta(tensor)
        return Meta(
            local_shape(meta.shape, self.slots[tensor].layout, self.setting.grid), meta.dtype, meta.device
        )

    def dtypes(self, task: Task) -> StepDtypes:
        return step_dtypes(task.step, self.meta(task.reads[0]))

    def sent_bytes(self, task: Task) -> tuple[int, int]:
        """A collective's input and output, in the dtype that it sends."""
        return self._sent_bytes(task.step, self.meta(task.reads[0]))

    def staging(self, task: Task) -> Staging:
        return self._staging(task.step, self.meta(task.reads[0]), self.strides(task.reads[0]))

    def _joined(self, tasks: list[Task]) -> list[Task]:
        """Two steps in a row become one, unless that would send more over a slower link."""
        uses = Counter([tensor for task in tasks for tensor in task.reads] + list(self.outputs))
        joined: list[Task] = []
        for task in tasks:
            last = joined[-1] if joined and task.is_collective else None
            if last and last.is_collective and last.writes == task.reads and uses[task.reads[0]] == 1:
                meta = self.meta(task.reads[0])
                step = join(last.step, task.step, meta.shape, self.setting.grid)
                if step and self.step_time(step, meta) <= self.time(last) + self.time(task):
                    move = Move(self.slots[task.reads[0]].value, step, self.phase(task))
                    joined[-1] = Task(move, last.reads, task.writes, False)
                    continue
            joined.append(task)
        return joined


def _is_view(node: Node) -> bool:
    return node.is_view or (bool(node.operands) and may_alias(node.call.op))


def is_permuted(strides: tuple[int, ...]) -> bool:
    return memory_order(strides) != list(range(len(strides)))


def _takes_rows(step: Step) -> bool:
    """Any other slice has gaps, and is copied."""
    return (
        step.kind == "slice" and step.splits is not None and (step.splits[0], step.splits[1].outer) == (0, 1)
    )


def _staging(step: Step, meta: Meta, strides: tuple[int, ...], grid: Grid) -> Staging:
    """A cast before the collective makes the buffer that is sent, and one after it reads a received one."""
    dtypes, (source, target) = step_dtypes(step, meta), sent_bytes(step, meta, grid)
    sent, received, _ = _staging_without_casts(step, meta, strides, grid)
    if step.kind == "all_reduce":  # one buffer is both
        return Staging(sent, source if dtypes.sent != dtypes.target else 0)
    if dtypes.sent != dtypes.target:
        received = max(received, target)
    if dtypes.source == dtypes.sent:
        return Staging(sent, received)
    return Staging(max(sent, source), received, local_bytes(meta, step.source, grid) if sent else 0)


def _staging_without_casts(step: Step, meta: Meta, strides: tuple[int, ...], grid: Grid) -> Staging:
    source, target = sent_bytes(step, meta, grid)
    ranks = math.prod(grid[axis] for axis in step.axes)
    if step.kind == "all_reduce":
        return Staging(ranks * source * (meta.device.type == "cpu" and sums_by_gathering(source, ranks)), 0)

    def is_shuffled(place: Place | None, layout: Layout) -> bool:
        if is_joined(step):
            return not in_rank_order(step, meta.shape, grid)
        assert place is not None
        return math.prod(local_shape(meta.shape, layout, grid)[: place[0]]) * place[1].outer > 1

    # NCCL needs equal shares, so uneven ones are padded.
    dims = (step.source if step.kind == "all_gather" else step.target).dims
    padded = meta.device.type == "cuda" and not all(is_even(n, x, grid) for n, x in zip(meta.shape, dims))
    sends = step.kind in ("reduce_scatter", "all_to_all") and is_shuffled(step.splits, step.source)
    sent = source * (is_permuted(strides) or sends or padded)
    if step.kind == "reduce_scatter":  # gloo's receives every other rank's share, and adds them to the first
        return Staging(sent + (meta.device.type == "cpu" and ranks > 2) * (ranks - 2) * target, 0)
    if step.kind == "fold":
        return Staging(sent, ranks * source)
    return Staging(sent, target * (padded or is_shuffled(step.joins, step.target)))
