"""Builds a `Plan` from a schedule and its timeline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from funcpar.core.spec import P, spec_of
from funcpar.ir.graph import RECOMPUTE, Graph
from funcpar.ir.schedule import SavedSchedule, Slot
from funcpar.ir.signature import GraphInput, GraphOutput, InputRole
from funcpar.ir.timeline import Timeline
from funcpar.ops.table import counted_name
from funcpar.planner.plan.advice import advise
from funcpar.planner.plan.attention import describe_attention
from funcpar.planner.plan.plan import Plan
from funcpar.planner.plan.tensors import PlannedTensor
from funcpar.planner.plan.timeline_events import events_of


def make_plan(
    title: str,
    axes: Mapping[str, int],
    saved: SavedSchedule,
    timeline: Timeline,
    *,
    program: ExportedProgram,
    arguments: tuple[PlannedTensor, ...],
    results: tuple[PlannedTensor, ...],
    in_specs: tuple[Any, ...],
    out_specs: Any,
) -> Plan:
    """Returns the plan whose schedule is `saved`, and which runs as `timeline` says.

    The keyword arguments become the plan's fields of the same names.
    """
    graph, schedule = timeline.tasks.graph, saved.schedule
    closed_over_names = _closed_over_names(graph)
    closed_over = tuple(
        _planned_tensor(name, schedule.inputs[position], graph, axes)
        for position, name in closed_over_names.items()
    )
    fallbacks = {str(node.call.op) for node in graph.nodes if node.bound_rule.rule is None and node.results}
    events = events_of(timeline, axes, _boundary_names(graph, closed_over_names), schedule.slicing)
    recomputed = [op for op in events.ops if op.phase == RECOMPUTE]
    return Plan(
        title=title,
        axes=dict(axes),
        program=program,
        in_specs=in_specs,
        out_specs=out_specs,
        arguments=arguments,
        results=results,
        closed_over=closed_over,
        saved_schedule=saved,
        timeline=timeline,
        time=timeline.time,
        recomputation_time=sum((op.end - op.start) * events.turns_of(op) for op in recomputed),
        peak_memory=timeline.ledger.peak.bytes,
        kernel_counts=_kernel_counts(graph),
        fallbacks=tuple(sorted(fallbacks)),
        attention=describe_attention(graph, schedule, list(axes)),
        advice=advise(timeline, axes),
        events=events,
    )


def planned_tensors(
    tensors: Sequence[GraphInput | GraphOutput],
    users_specs: Sequence[P | None],
    slots: Sequence[Slot],
    graph: Graph,
    axes: Mapping[str, int],
) -> tuple[PlannedTensor, ...]:
    """Returns a plan's records of some of a graph's inputs, or of some of its outputs.

    Args:
        users_specs: For each tensor, the spec that the user wrote, if that fixes its layout.
        slots: All of the schedule's inputs, or all of its outputs.
    """
    return tuple(
        _planned_tensor(each.name, slots[each.position], graph, axes, spec)
        for each, spec in zip(tensors, users_specs, strict=True)
    )


def _planned_tensor(
    name: str, slot: Slot, graph: Graph, axes: Mapping[str, int], users_spec: P | None = None
) -> PlannedTensor:
    meta = graph.values[slot.value]
    spec = spec_of(slot.layout, list(axes)) if users_spec is None else users_spec
    return PlannedTensor(name, meta.shape, meta.dtype, spec)


def _closed_over_names(graph: Graph) -> dict[int, str]:
    """Maps the position of each closed-over input to a name, taken from the first module that reads it."""
    first_readers = {value: node.origin for node in reversed(graph.nodes) for value in node.operands}
    names = {}
    counts: Counter[str] = Counter()
    for each in graph.signature.closed_over:
        origin = first_readers.get(each.position)
        if origin is None or not origin.type:
            continue
        module = origin.module or origin.type
        counts[module] += 1
        key = f"{module} #{counts[module]}" if counts[module] > 1 else module
        names[each.position] = f'closed over["{key}"]'
    return names


def _boundary_names(graph: Graph, closed_over_names: Mapping[int, str]) -> dict[int, str]:
    """Returns the names of the graph's inputs and outputs, by value. A gradient goes by its input's name."""
    signature = graph.signature
    input_names = {}
    for each in signature.inputs:
        if each.role is InputRole.ARGUMENT:
            input_names[each.position] = each.name
        elif each.role is InputRole.COTANGENT:
            input_names[each.position] = "cotangents"
        else:
            input_names[each.position] = closed_over_names.get(each.position, "closed over")
    output_names = {graph.outputs[result.position]: result.name for result in signature.results}
    for gradient in signature.backward_outputs:
        assert gradient.input
        output_names[graph.outputs[gradient.position]] = input_names[gradient.input.position]
    return output_names | input_names


def _kernel_counts(graph: Graph) -> tuple[tuple[str, int], ...]:
    """Counts the uses of each fused op. Running one again for backward is no new use."""
    names = [counted_name(node.call) for node in graph.nodes if node.phase != RECOMPUTE]
    return tuple(Counter(name for name in names if name).items())
