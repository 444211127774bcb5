"""Gathers all that a plan tells its reader into plain data, from which the text and the page are made."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from funcpar.core.hardware import Hardware
from funcpar.core.meta import Meta
from funcpar.core.spec import P, spec_of
from funcpar.ir.graph import RECOMPUTE, Node
from funcpar.ir.timeline import RUN, Timeline
from funcpar.ir.timeline.tasks import Tasks
from funcpar.report.course import CallEvents
from funcpar.report.trace_events import events_of
from funcpar.rules.reshard import ReshardStep, row_of, step_bytes

fused = torch.ops.funcpar
_KERNELS = {
    fused.bias_gelu.default: "bias_gelu",
    fused.bias_dropout_add.default: "bias_dropout_add",
    fused.add_relu.default: "add_relu",
    fused.batch_norm.default: "batch_norm",
}


class Collective(NamedTuple):
    kind: str
    """`"all_reduce"`, `"all_gather"`, `"reduce_scatter"` or `"all_to_all"`."""
    axes: tuple[str, ...]
    bytes: int
    """The larger of one device's input and output."""


class TimedCollective(NamedTuple):
    """A collective, with the phase in which it runs and its predicted seconds."""

    phase: str
    collective: Collective
    time: float


class Labelled(NamedTuple):
    """An argument's or a result's tensor, by the name that the user knows it by."""

    name: str
    shape: str
    """Its dtype and shape, as in `float32[8, 16]`."""
    spec: P


class Summary(NamedTuple):
    """Holds what was planned for, the predictions, the boundary's layouts and the events of a call."""

    title: str
    axes: Mapping[str, int]
    hardware: Hardware
    memory_limit: int
    time: float
    peak_memory: int
    recomputation: float
    """The part of `time` that is spent on running forward ops again."""
    gap: float
    kernels: Mapping[str, int]
    fallbacks: tuple[str, ...]
    arguments: tuple[Labelled, ...]
    results: tuple[Labelled, ...]
    closed_over: tuple[Labelled, ...]
    course: CallEvents

    @property
    def exchanges(self) -> tuple[TimedCollective, ...]:
        return tuple(
            TimedCollective(
                event.phase, Collective(event.kind, event.axes, event.bytes), event.end - event.start
            )
            for event in self.course.transfers
        )


class Places(NamedTuple):
    """Says where the caller's tensors stand among a program's inputs and outputs."""

    first_argument: int
    first_result: int
    differentiated: tuple[int, ...] = ()
    """The inputs whose gradients follow the results. Cotangents then follow the arguments."""


def collective_of(step: ReshardStep, meta: Meta, axes: Mapping[str, int]) -> Collective | None:
    """Returns the collective that a step runs on a tensor like `meta`, or None if it runs none."""
    kind = row_of(step).collective
    if kind is None:
        return None
    names, grid = list(axes), tuple(axes.values())
    return Collective(kind, tuple(names[axis] for axis in step.axes), step_bytes(step, meta, grid))


def summarise(
    title: str,
    timeline: Timeline,
    gap: float,
    axes: Mapping[str, int],
    boundary: Sequence[tuple[Labelled, ...]],
    places: Places,
) -> Summary:
    """Returns the summary of a timeline. `boundary` is the pair of the call's arguments and its results."""
    tasks, graph = timeline.tasks, timeline.tasks.graph
    arguments, results = boundary
    closed_over = _closed_over(tasks, places.first_argument, axes)
    recomputation = 0.0
    for action, start, end, _ in timeline.events:
        if action.kind == RUN and tasks.phase(action.tasks[0]) == RECOMPUTE:
            recomputation += end - start
    fallbacks = {str(node.call.op) for node in graph.nodes if node.bound.rule is None and node.results}
    return Summary(
        title=title,
        axes=dict(axes),
        hardware=tasks.setting.hardware,
        memory_limit=int(tasks.setting.memory_limit),
        time=timeline.time,
        peak_memory=timeline.ledger.peak.bytes,
        recomputation=recomputation,
        gap=gap,
        kernels=dict(Counter(filter(None, map(_kernel_name, graph.nodes)))),
        fallbacks=tuple(sorted(fallbacks)),
        arguments=arguments,
        results=results,
        closed_over=tuple(closed_over.values()),
        course=events_of(timeline, axes, _boundary_names(tasks, arguments, results, closed_over, places)),
    )


def _boundary_names(
    tasks: Tasks,
    arguments: Sequence[Labelled],
    results: Sequence[Labelled],
    closed_over: Mapping[int, Labelled],
    places: Places,
) -> dict[int, str]:
    """Returns the names of the graph's inputs and outputs, by value. A gradient goes by its input's name."""
    input_names = [
        closed_over[value].name if value in closed_over else "closed over"
        for value in range(places.first_argument)
    ]
    input_names += [argument.name for argument in arguments]
    input_names += ["cotangents"] * (tasks.inputs - len(input_names))
    output_names = [result.name for result in results]
    output_names += [input_names[value] for value in places.differentiated]
    output_values = [tasks.slots[tensor].value for tensor in tasks.outputs[places.first_result :]]
    return dict(zip(output_values, output_names)) | dict(enumerate(input_names))


def _closed_over(tasks: Tasks, count: int, axes: Mapping[str, int]) -> dict[int, Labelled]:
    """Returns those of the first `count` inputs that a module reads. Each is named for its first reader."""
    first_readers = {value: node.origin for node in reversed(tasks.graph.nodes) for value in node.operands}
    labelled = {}
    counts: Counter[str] = Counter()
    for value, layout in tasks.slots[:count]:
        origin = first_readers.get(value)
        if origin is None or not origin.type:
            continue
        module = origin.module or origin.type
        counts[module] += 1
        key = f"{module} #{counts[module]}" if counts[module] > 1 else module
        shape = str(tasks.graph.values[value])
        labelled[value] = Labelled(f'closed over["{key}"]', shape, spec_of(layout, list(axes)))
    return labelled


def _kernel_name(node: Node) -> str | None:
    """Returns the name under which a node counts as a use of a fused op, if it does."""
    if node.phase == RECOMPUTE:
        return None
    if node.call.op is fused.bias_dropout_add.default and not node.call.residual:
        return None  # plain dropout shares this op, but is no use of the fusion
    return _KERNELS.get(node.call.op)
