"""All that a plan tells its reader, as plain data."""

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
from funcpar.report.course import Course
from funcpar.report.retelling import course_of
from funcpar.rules.reshard import RESHARDS, Step, step_bytes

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


class Exchange(NamedTuple):
    phase: str
    collective: Collective
    time: float


class Labelled(NamedTuple):
    """An argument's or a result's tensor, by the name that the user knows it by."""

    name: str
    shape: str
    spec: P


class Summary(NamedTuple):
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
    course: Course

    @property
    def exchanges(self) -> tuple[Exchange, ...]:
        return tuple(
            Exchange(x.phase, Collective(x.kind, x.axes, x.bytes), x.end - x.start)
            for x in self.course.transfers
        )


class Places(NamedTuple):
    """Where the caller's tensors stand among a program's inputs and outputs."""

    first_argument: int
    first_result: int
    differentiated: tuple[int, ...] = ()
    """The inputs whose gradients follow the results. Cotangents then follow the arguments."""


def collective_of(step: Step, meta: Meta, axes: Mapping[str, int]) -> Collective | None:
    if (kind := RESHARDS[step.kind].collective) is None:
        return None
    return Collective(
        kind, tuple(list(axes)[i] for i in step.axes), step_bytes(step, meta, tuple(axes.values()))
    )


def summarise(
    title: str,
    timeline: Timeline,
    gap: float,
    axes: Mapping[str, int],
    boundary: Sequence[tuple[Labelled, ...]],
    places: Places,
) -> Summary:
    tasks, graph = timeline.tasks, timeline.tasks.graph
    again = (e for e in timeline.events if e.act.kind == RUN and tasks.phase(e.act.tasks[0]) == RECOMPUTE)
    closed_over = _closed_over(tasks, places.first_argument, axes)
    return Summary(
        title=title,
        axes=dict(axes),
        hardware=tasks.setting.hardware,
        memory_limit=int(tasks.setting.memory_limit),
        time=timeline.time,
        peak_memory=timeline.ledger.peak.bytes,
        recomputation=float(sum(event.end - event.start for event in again)),
        gap=gap,
        kernels=dict(Counter(filter(None, map(_kernel, graph.nodes)))),
        fallbacks=tuple(
            sorted({str(node.call.op) for node in graph.nodes if node.bound.rule is None and node.results})
        ),
        arguments=boundary[0],
        results=boundary[1],
        closed_over=tuple(closed_over.values()),
        course=course_of(timeline, axes, _names(tasks, boundary, closed_over, places)),
    )


def _names(
    tasks: Tasks, boundary: Sequence[Sequence[Labelled]], closed_over: Mapping[int, Labelled], places: Places
) -> dict[int, str]:
    """The names of the graph's inputs and outputs, by value. A gradient goes by its input's."""
    first, (arguments, results) = places.first_argument, ([x.name for x in each] for each in boundary)
    inputs = [closed_over[at].name if at in closed_over else "closed over" for at in range(first)] + arguments
    inputs += ["cotangents"] * (tasks.inputs - len(inputs))
    outputs = results + [inputs[at] for at in places.differentiated]
    values = (tasks.slots[tensor].value for tensor in tasks.outputs[places.first_result :])
    return dict(zip(values, outputs)) | dict(enumerate(inputs))


def _closed_over(tasks: Tasks, count: int, axes: Mapping[str, int]) -> dict[int, Labelled]:
    """Those of the first inputs that a module reads, by value. They have no names, so they go by its name."""
    readers = {value: node.origin for node in reversed(tasks.graph.nodes) for value in node.operands}
    found, seen = {}, Counter[str]()
    for value, layout in tasks.slots[:count]:
        if (origin := readers.get(value)) and origin.type:
            seen[module := origin.module or origin.type] += 1
            key = f"{module} #{seen[module]}" if seen[module] > 1 else module
            meta = str(tasks.graph.values[value])
            found[value] = Labelled(f'closed over["{key}"]', meta, spec_of(layout, list(axes)))
    return found


def _kernel(node: Node) -> str | None:
    """Plain dropout shares `bias_dropout_add`'s op, but is no use of the fusion."""
    plain = node.call.op is fused.bias_dropout_add.default and not node.call.residual
    return None if plain or node.phase == RECOMPUTE else _KERNELS.get(node.call.op)
