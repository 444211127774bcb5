"""`Planned`: a traced graph with a layout for each value, and the order in which its ranks will run it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.size_range import SizeRange
from funcpar.core.symbols import SymbolValues
from funcpar.ir.graph import Graph
from funcpar.ir.schedule import SavedSchedule
from funcpar.ir.signature import Signature
from funcpar.ir.sizes import Resized
from funcpar.ir.timeline import Timeline, TimelineSettings, arrange
from funcpar.planner.plan import Plan, make_plan, planned_tensors


@dataclass(frozen=True, eq=False)
class Planned:
    """A query and its answer. It is the same on every rank, and refers to none."""

    query: PlanQuery
    plan: Plan

    @property
    def signature(self) -> Signature:
        return self.query.signature

    @property
    def timeline(self) -> Timeline:
        assert self.plan.timeline  # only a plan from a file lacks one
        return self.plan.timeline

    @property
    def graph(self) -> Graph:
        """The graph that the schedule refers to. Unlike the traced one, it has the recomputed ops."""
        return self.timeline.tasks.graph

    @cached_property
    def size_range(self) -> SizeRange:
        return SizeRange(self.plan.saved_schedule, self.timeline)

    def peak_bytes(self, resized: Resized) -> int:
        """The most that the whole call holds on one device, at sizes that the plan serves."""
        if resized.values.has_symbols:
            return self.size_range.peak_bytes(resized)
        return self.timeline.ledger.peak.bytes

    def spare_bytes(self, resized: Resized) -> int:
        """What that leaves of the memory limit."""
        return self.plan.saved_schedule.memory_limit - self.peak_bytes(resized)

    @cached_property
    def schedule_hash(self) -> int:
        """A number, never 0, by which ranks tell that they follow the same schedule."""
        return int(hashlib.sha256(repr(self.plan.saved_schedule).encode()).hexdigest()[:15], 16) or 1


def make_planned(query: PlanQuery, saved: SavedSchedule, graph: Graph | None = None) -> Planned:
    """Puts a schedule for the query in order, and predicts its time and memory.

    `graph` is the one that the schedule refers to, if that is already known.
    """
    traced, signature, mesh = query.traced, query.signature, query.function.mesh
    schedule, graph = saved.schedule, graph or saved.graph(traced.graph)
    settings = TimelineSettings(
        mesh.grid,
        saved.hardware,
        saved.memory_limit,
        pauses_after_forward=signature.has_backward,
        forward_only=query.request.unlikely_cotangents,
    )
    timeline = arrange(schedule, graph, settings)
    arguments = planned_tensors(signature.arguments, query.argument_specs, schedule.inputs, graph, mesh.shape)
    results = planned_tensors(signature.results, query.result_specs, schedule.outputs, graph, mesh.shape)
    plan = make_plan(
        query.function.title,
        mesh.shape,
        saved,
        timeline,
        program=traced.captured.program,
        arguments=arguments,
        results=results,
        in_specs=traced.like_arguments([each.spec for each in arguments]),
        out_specs=traced.like_result([each.spec for each in results]),
    )
    return Planned(query, plan)


def planned_at(planned: Planned, query: PlanQuery, sizes: SymbolValues) -> Planned:
    """The plan at other sizes that it serves, given the query for those."""
    saved = planned.plan.saved_schedule
    resized = planned.size_range.at(sizes)
    schedule = resized.schedule(saved.schedule, planned.graph)
    fingerprint = query.traced.graph.fingerprint
    saved = saved._replace(fingerprint=fingerprint, schedule=schedule, sizes=sizes.sizes)
    return make_planned(query, saved, resized.graph(planned.graph))
