"""Solves one variant of a graph, and checks the answer against the exact peak of its schedule."""

import dataclasses
import math
from collections import defaultdict
from typing import NamedTuple

from funcpar.core.layout import Grid
from funcpar.core.progress import report
from funcpar.ir.graph import RECOMPUTE, Graph
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline import Peak, TimelineSettings, find_peak
from funcpar.planner.choices import Choices
from funcpar.planner.memory import reserved_bytes
from funcpar.planner.solver import solve
from funcpar.planner.tables import TableCache
from funcpar.planner.variants import Variant
from funcpar.planner.writer import write_schedule

_TIGHTENINGS = 3


class Solution(NamedTuple):
    """A schedule that the solver found, whether or not it fits, with the graph that it refers to."""

    graph: Graph
    schedule: Schedule
    peak: Peak
    needed_bytes: int
    """The peak, and the caller's copies of inputs and outputs."""
    compute_time: float
    """The sum of each op's quickest strategy."""
    overhead_time: float
    """The part of that which only saves memory: the ops that run again, and those at the edges of loops."""


class VariantSolver:
    """Solves each variant at most once under each limit, with the tables that the variants have in common."""

    def __init__(self) -> None:
        self._tables: dict[Grid, TableCache] = defaultdict(TableCache)
        self._solutions: dict[tuple[Graph, float], Solution] = {}

    def solve(self, variant: Variant) -> Solution:
        request = variant.request
        key = request.graph, request.memory_limit
        if key not in self._solutions:
            self._solutions[key] = _solve(variant, self._tables[request.grid])
        return self._solutions[key]

    def smallest(self) -> Solution:
        """Returns the solution that needs the least memory, of those that were found under a limit."""
        limited = [solution for (_, limit), solution in self._solutions.items() if limit < math.inf]
        return min(limited, key=lambda solution: solution.needed_bytes)


def _solve(variant: Variant, tables: TableCache) -> Solution:
    """Solves one graph. If the exact peak is over the limit, the solver tries again under a lower one."""
    request = variant.request
    report(f"listing the strategies of {len(request.graph.nodes):,} ops")
    choices = Choices(request, tables)
    settings = TimelineSettings(
        request.grid, request.hardware, pauses_after_forward=request.graph.signature.has_backward
    )
    problem, bound = choices.problem, 0.0
    for attempt in range(_TIGHTENINGS + 1):
        answer = solve(problem, lambda done: report(f"searching, {done:.0%}"))
        if attempt == 0:  # later bounds hold only under the lowered limits
            bound = answer.bound
        schedule = write_schedule(choices, answer._replace(bound=bound))
        schedule = schedule._replace(
            recomputed=tuple(sorted(variant.recomputed)),
            donated=request.donated,
            slicing=variant.slicing if request.graph.loops else None,
        )
        peak = find_peak(schedule, request.graph, settings)
        needed_bytes = peak.bytes + reserved_bytes(request, schedule)
        excess = needed_bytes - request.memory_limit
        solver_found_no_fit = answer.peak > problem.limit
        if excess <= 0 or solver_found_no_fit:
            break
        is_last_tightening = attempt >= _TIGHTENINGS - 1
        lowered = 0 if is_last_tightening else max(answer.peak - excess * 2**attempt, 0)
        problem = dataclasses.replace(problem, limit=lowered)
    compute_time = sum(op.options.least_cost for op in choices.ops)
    overhead_time = sum(
        op.options.least_cost
        for op, node in zip(choices.ops, request.graph.nodes)
        if node.phase == RECOMPUTE or edge_name(node)
    )
    return Solution(request.graph, schedule, peak, needed_bytes, compute_time, overhead_time)
