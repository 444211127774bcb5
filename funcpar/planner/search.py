"""Finds the quickest schedule that fits in memory, by solving the graph with more and more recomputation."""

import dataclasses
import math
from typing import NamedTuple

from funcpar.core.progress import report
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Graph
from funcpar.ir.merges import with_merges
from funcpar.ir.passes import with_recomputation
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline import Peak, TimelineSettings, find_peak
from funcpar.planner.choices import Choices
from funcpar.planner.memory import peak_if_divided, reserved_bytes
from funcpar.planner.recompute import recomputation_levels
from funcpar.planner.request import Request
from funcpar.planner.solver import solve
from funcpar.planner.tables import TableCache
from funcpar.planner.writer import write_schedule

_FEW_OPS = 1000
"""A graph of up to so many ops is solved quickly enough to try what will probably fail."""
_TIGHTENINGS = 3
_BARELY_FITS = 0.95
"""Recomputation that fills more of the limit, before any value is gathered, is not worth a large search."""
_NEAR_LIMIT = 0.8
"""A plan that fills this share of the limit may be paying for it, so recomputing more is worth a try."""
_NOTABLE_OVERHEAD = 0.02
"""Recomputing more is not tried if less than this share of a plan's time goes to anything but computing."""


class NoPlanFitsError(PlanError):
    """Says that no schedule fits in the memory limit. It carries the one that came nearest, and its peak."""

    schedule: Schedule
    peak: int


class _RecomputingRequest(NamedTuple):
    """A request whose graph has these forward nodes recomputed."""

    request: Request
    recomputed: frozenset[int]

    def limited_to(self, limit: float) -> "_RecomputingRequest":
        return self._replace(request=dataclasses.replace(self.request, memory_limit=limit))


class _Solution(NamedTuple):
    """A schedule that the solver found, whether or not it fits, with the graph that it refers to."""

    graph: Graph
    schedule: Schedule
    peak: Peak
    needed_bytes: int
    """The peak, and the caller's copies of inputs and outputs."""
    compute_time: float
    """The sum of each op's quickest strategy."""


def search(request: Request) -> Schedule:
    """Returns the best schedule that is found within the request's limit, or raises `NoPlanFitsError`."""
    limit, ranks, tables = request.memory_limit, math.prod(request.grid), TableCache()
    is_small = len(request.graph.nodes) <= _FEW_OPS
    plain = _recomputing(request, frozenset())
    # The limit is ignored at first where it is sure not to bind, or where finding out costs little.
    if peak_if_divided(request, ranks if is_small else 1) <= limit:
        solution = _solve(plain.limited_to(math.inf), tables)
        if solution.needed_bytes <= limit:
            return solution.schedule

    best: _Solution | None = None
    too_large: list[_Solution] = []
    leanest, leanest_peak = plain, math.inf
    expected_excess = 0.0  # half of what the last failure needed beyond a perfect division
    for level, recomputed in enumerate(recomputation_levels(request)):
        variant = _recomputing(request, recomputed)
        ideal_peak = peak_if_divided(variant.request, ranks)
        if ideal_peak < leanest_peak:
            leanest, leanest_peak = variant, ideal_peak
        room = limit if level == 0 or is_small else _BARELY_FITS * limit
        if ideal_peak + expected_excess > room:
            continue
        solution = _solve(variant, tables)
        if solution.needed_bytes > limit:
            too_large.append(solution)
            expected_excess = (solution.needed_bytes - ideal_peak) / 2
            continue
        if best and best.schedule.cost <= solution.schedule.cost:
            break
        best = solution
        if not _may_gain_from_more_room(solution, limit):
            break
    if best:
        return best.schedule
    return _search_for_least_memory(request, leanest, leanest_peak, too_large, tables)


def _recomputing(request: Request, recomputed: frozenset[int]) -> _RecomputingRequest:
    graph = with_merges(with_recomputation(request.graph, recomputed))
    return _RecomputingRequest(dataclasses.replace(request, graph=graph), recomputed)


def _may_gain_from_more_room(solution: _Solution, limit: float) -> bool:
    is_near_limit = solution.needed_bytes >= _NEAR_LIMIT * limit
    return is_near_limit and solution.compute_time <= (1 - _NOTABLE_OVERHEAD) * solution.schedule.cost


def _search_for_least_memory(
    request: Request,
    leanest: _RecomputingRequest,
    ideal_peak: float,
    too_large: list[_Solution],
    tables: TableCache,
) -> Schedule:
    """Solves the variant that should need the least memory, and raises if even that does not fit.

    The solver may miss the least peak under one limit and find it under another, so two more are tried:
    `ideal_peak`, which is the variant's under a perfect division, and one byte. Neither depends on the
    request's limit, so a caller who raises that to the peak that the error names gets the same answer again.
    """
    limit, solutions = request.memory_limit, list(too_large)
    is_solved = any(solution.graph is leanest.request.graph for solution in too_large)
    if not is_solved:
        solutions.append(_solve(leanest, tables))
    for other_limit in (ideal_peak, 1):
        if solutions[-1].needed_bytes > limit and other_limit != limit:
            solutions.append(_solve(leanest.limited_to(other_limit), tables))
    smallest = min(solutions, key=lambda solution: solution.needed_bytes)
    if smallest.needed_bytes <= limit:
        return smallest.schedule
    error = NoPlanFitsError(_nothing_fits(request, smallest))
    error.schedule, error.peak = smallest.schedule, smallest.peak.bytes
    raise error


def _solve(variant: _RecomputingRequest, tables: TableCache) -> _Solution:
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
        schedule = schedule._replace(recomputed=tuple(sorted(variant.recomputed)), donated=request.donated)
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
    return _Solution(request.graph, schedule, peak, needed_bytes, compute_time)


def _nothing_fits(request: Request, smallest: _Solution) -> str:
    """Returns the error message that names the smallest peak, its largest tensors, and the remedies."""
    graph, peak = smallest.graph, smallest.peak
    makers = {value: node for node in graph.nodes for value in node.results}

    def describe(value: int) -> str:
        if value < graph.input_count:
            name = graph.signature.inputs[value].name
        else:
            maker = makers[value]
            op = "constrain" if maker.pin is not None else maker.call.op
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
    return (
        f"No plan fits in the memory limit of {show_bytes(request.memory_limit)} for each device{reserve}. "
        f"The smallest peak found is {show_bytes(peak.bytes)} ({peak.bytes} bytes), of which the arguments "
        f"take {show_bytes(argument_bytes)}. Its largest tensors, with their bytes on one device:{largest}\n"
        f"{advice}."
    )
