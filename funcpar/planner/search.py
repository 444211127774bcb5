"""Finds the quickest schedule that fits in memory, by solving ever leaner variants of the graph."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from funcpar.core.layout import Grid
from funcpar.core.progress import report
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Graph, Node
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline import Peak, TimelineSettings, find_peak
from funcpar.planner.choices import Choices
from funcpar.planner.memory import peak_if_divided, reserved_bytes
from funcpar.planner.plan.causes import op_name, site_of
from funcpar.planner.plan.events import show_obstacle
from funcpar.planner.request import Request
from funcpar.planner.solver import solve
from funcpar.planner.tables import TableCache
from funcpar.planner.variants import Variant, Variants
from funcpar.planner.writer import write_schedule

_FEW_OPS = 1000
"""A graph of up to so many ops is solved quickly enough to try what will probably fail."""
_TIGHTENINGS = 3
_BARELY_FITS = 0.95
"""Recomputation that fills more of the limit, before any value is gathered, is not worth a large search."""
_NEAR_LIMIT = 0.8
"""A plan that fills this share of the limit may be paying for it, so recomputing more is worth a try."""
_NOTABLE_OVERHEAD = 0.02
"""A leaner variant is not tried if it could save less than this share of a plan's time."""


class NoPlanFitsError(PlanError):
    """Says that no schedule fits in the memory limit. It carries the one that came nearest, and its peak."""

    schedule: Schedule
    peak: int


class _Solution(NamedTuple):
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


def search(request: Request) -> Schedule:
    """Returns the best schedule that is found within the request's limit, or raises `NoPlanFitsError`."""
    variants, solver = Variants(request), _VariantSolver()
    is_small = len(request.graph.nodes) <= _FEW_OPS
    plain = variants.unlimited()
    limit = plain.request.memory_limit
    # The limit is ignored at first where it is sure not to bind, or where finding out costs little.
    if (plain.ideal_peak if is_small else peak_if_divided(plain.request, 1)) <= limit:
        solution = solver.solve(plain.limited_to(math.inf))
        if solution.needed_bytes <= limit:
            return solution.schedule

    best: _Solution | None = None
    for family in variants.families():
        # One device gathers nothing, so there a variant's ideal peak is close to its real one.
        found = _best_to_fit(family, solver, tries_all=is_small or math.prod(request.grid) == 1)
        if found and (best is None or found.schedule.cost < best.schedule.cost):
            best = found
        if best and best.overhead_time <= _NOTABLE_OVERHEAD * best.schedule.cost:
            break
    if best:
        return best.schedule
    return _search_for_least_memory(request, variants, solver)


def _best_to_fit(family: Iterable[Variant], solver: "_VariantSolver", tries_all: bool) -> _Solution | None:
    """Returns the solution of the first variant that fits, or of a later one if more room speeds it up.

    Args:
        tries_all: Whether to solve even the variants that would barely fit.
    """
    best: _Solution | None = None
    expected_excess = 0.0  # half of what the last failure needed beyond a perfect division
    for position, variant in enumerate(family):
        limit = variant.request.memory_limit
        is_plain = position == 0 and variant.slicing is None
        if variant.ideal_peak + expected_excess > (limit if is_plain or tries_all else _BARELY_FITS * limit):
            continue
        solution = solver.solve(variant)
        if solution.needed_bytes > limit:
            expected_excess = (solution.needed_bytes - variant.ideal_peak) / 2
            continue
        if best and best is not solution and best.schedule.cost <= solution.schedule.cost:
            break
        best = solution
        if not _may_gain_from_more_room(solution, limit):
            break
    return best


def _may_gain_from_more_room(solution: _Solution, limit: float) -> bool:
    is_near_limit = solution.needed_bytes >= _NEAR_LIMIT * limit
    return is_near_limit and solution.compute_time <= (1 - _NOTABLE_OVERHEAD) * solution.schedule.cost


def _search_for_least_memory(request: Request, variants: Variants, solver: "_VariantSolver") -> Schedule:
    """Solves the variants that should need the least memory, and raises if even those do not fit.

    The solver may miss the least peak under one limit and find it under another, so two more are tried: the
    variant's ideal peak, and one byte. Neither depends on the request's limit, so a caller who raises that to
    the peak that the error names gets the same answer again.
    """
    for variant in variants.leanest():
        for limit in (variant.request.memory_limit, variant.ideal_peak, 1):
            solution = solver.solve(variant.limited_to(limit))
            if solution.needed_bytes <= variant.request.memory_limit:
                return solution.schedule
    smallest = solver.smallest()
    error = NoPlanFitsError(_nothing_fits(request, smallest, variants.obstacle()))
    error.schedule, error.peak = smallest.schedule, smallest.peak.bytes
    raise error


class _VariantSolver:
    """Solves each variant at most once under each limit, with the tables that the variants have in common."""

    def __init__(self) -> None:
        self._tables: dict[Grid, TableCache] = defaultdict(TableCache)
        self._solutions: dict[tuple[Graph, float], _Solution] = {}

    def solve(self, variant: Variant) -> _Solution:
        request = variant.request
        key = request.graph, request.memory_limit
        if key not in self._solutions:
            self._solutions[key] = _solve(variant, self._tables[request.grid])
        return self._solutions[key]

    def smallest(self) -> _Solution:
        """Returns the solution that needs the least memory, of those that were found under a limit."""
        limited = [solution for (_, limit), solution in self._solutions.items() if limit < math.inf]
        return min(limited, key=lambda solution: solution.needed_bytes)


def _solve(variant: Variant, tables: TableCache) -> _Solution:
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
    return _Solution(request.graph, schedule, peak, needed_bytes, compute_time, overhead_time)


def _nothing_fits(request: Request, smallest: _Solution, obstacle: Node | None) -> str:
    """Returns the error message that names the smallest peak, its largest tensors, and the remedies."""
    graph, peak = smallest.graph, smallest.peak
    makers = {value: node for node in graph.nodes for value in node.results}

    def describe(value: int) -> str:
        if value < graph.input_count:
            name = graph.signature.inputs[value].name
        else:
            maker = makers[value]
            op = "constrain" if maker.pin is not None else edge_name(maker) or maker.call.op
            name = f"the result of {op} in {'recomputation' if maker.phase == RECOMPUTE else maker.phase}"
        return f"{name}, {graph.values[value]}"

    by_size = sorted(peak.allocations, key=lambda each: (each.size, each.value), reverse=True)
    largest = "".join(f"\n  {show_bytes(each.size):>9}  {describe(each.value)}" for each in by_size[:6])
    argument_bytes = sum(each.size for each in peak.allocations if each.value < graph.input_count)
    reserve = ""
    if reserved := smallest.needed_bytes - peak.bytes:
        reserve = (
            f", less the {show_bytes(reserved)} that is kept free for the optimizer's state and for "
            "the last call's gradients and results"
        )
    advice = "Raise memory_limit, use more devices, a smaller batch or a narrower dtype, or pin fewer layouts"
    replaces_arguments = any(output.like is not None for output in request.outputs)
    if replaces_arguments and request.may_donate and not request.donated:
        advice += ", and donate the arguments that the step replaces (donate_argnums)"
    if obstacle:
        site = site_of(obstacle.origin)
        advice += f". Microbatches help little, since {show_obstacle(op_name(obstacle), site)}"
    return (
        f"No plan fits in the memory limit of {show_bytes(request.memory_limit)} for each device{reserve}. "
        f"The smallest peak found is {show_bytes(peak.bytes)} ({peak.bytes} bytes), of which the arguments "
        f"take {show_bytes(argument_bytes)}. Its largest tensors, with their bytes on one device:{largest}\n"
        f"{advice}."
    )
