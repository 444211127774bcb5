"""`Planned`: a traced graph with a layout for each value, and the order in which its ranks will run it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from funcpar.api.planning.query import PlanQuery
from funcpar.core.spec import P, spec_of
from funcpar.ir.graph import Graph
from funcpar.ir.schedule import SavedSchedule, Schedule, Slot
from funcpar.ir.signature import Signature
from funcpar.ir.timeline import Setting, Timeline, arrange
from funcpar.report.plan import Plan
from funcpar.report.summary import Labelled, Places, summarise


@dataclass(frozen=True, eq=False)
class Planned:
    """A query and its answer. It is the same on every rank, and refers to none."""

    query: PlanQuery
    saved_schedule: SavedSchedule
    """The answer in the form that rank 0 sends to the others."""
    timeline: Timeline
    plan: Plan
    """The answer in the form that users see."""

    @property
    def signature(self) -> Signature:
        return self.query.signature

    @property
    def schedule(self) -> Schedule:
        return self.saved_schedule.schedule

    @property
    def graph(self) -> Graph:
        """The graph that the schedule refers to. Unlike the traced one, it has the recomputed ops."""
        return self.timeline.tasks.graph

    @cached_property
    def schedule_hash(self) -> int:
        """A number, never 0, by which ranks tell that they follow the same schedule."""
        return int(hashlib.sha256(repr(self.saved_schedule).encode()).hexdigest()[:15], 16) or 1


def make_planned(query: PlanQuery, saved: SavedSchedule) -> Planned:
    """Puts a schedule for the query in order, and predicts its time and memory."""
    traced, signature, mesh = query.traced, query.signature, query.function.mesh
    schedule, graph = saved.schedule, saved.graph(traced.graph)
    setting = Setting(
        mesh.grid,
        saved.hardware,
        saved.memory_limit,
        pauses=signature.has_backward,
        forward_only=query.unlikely_cotangents,
    )
    timeline = arrange(schedule, graph, setting)

    def labelled(name: str, slot: Slot, fixed_spec: P | None) -> Labelled:
        spec = spec_of(slot.layout, mesh.axis_names) if fixed_spec is None else fixed_spec
        return Labelled(name, str(graph.values[slot.value]), spec)

    arguments: Sequence[Labelled] = tuple(
        labelled(each.name, schedule.inputs[each.position], spec)
        for each, spec in zip(signature.arguments, query.argument_specs, strict=True)
    )
    results = tuple(
        labelled(each.name, schedule.outputs[each.position], spec)
        for each, spec in zip(signature.results, query.result_specs, strict=True)
    )
    captured = traced.captured
    places = Places(captured.arguments.start, captured.results.start, captured.pullback.wrt)
    summary = summarise(
        query.function.title, timeline, schedule.gap, mesh.shape, (tuple(arguments), results), places
    )
    in_specs = traced.like_arguments([each.spec for each in arguments])
    out_specs = traced.like_result([each.spec for each in results])
    plan = Plan(summary, saved, in_specs, out_specs, captured.program, timeline)
    return Planned(query, saved, timeline, plan)
