"""Finds the quickest schedule that fits in memory, by solving ever leaner variants of the graph."""

import math
from collections.abc import Iterable

from funcpar.ir.schedule import Schedule
from funcpar.planner.least_memory import search_for_least_memory
from funcpar.planner.memory import peak_if_divided
from funcpar.planner.request import Request
from funcpar.planner.solutions import Solution, VariantSolver
from funcpar.planner.variants import Variant, Variants

_FEW_OPS = 1000
"""A graph of up to so many ops is solved quickly enough to try what will probably fail."""
_BARELY_FITS = 0.95
"""Recomputation that fills more of the limit, before any value is gathered, is not worth a large search."""
_NEAR_LIMIT = 0.8
"""A plan that fills this share of the limit may be paying for it, so recomputing more is worth a try."""
_NOTABLE_OVERHEAD = 0.02
"""A leaner variant is not tried if it could save less than this share of a plan's time."""


def search(request: Request) -> Schedule:
    """Returns the best schedule that is found within the request's limit, or raises `NoPlanFitsError`."""
    variants, solver = Variants(request), VariantSolver()
    is_small = len(request.graph.nodes) <= _FEW_OPS
    plain = variants.unlimited()
    limit = plain.request.memory_limit
    # The limit is ignored at first where it is sure not to bind, or where finding out costs little.
    if (plain.ideal_peak if is_small else peak_if_divided(plain.request, 1)) <= limit:
        solution = solver.solve(plain.limited_to(math.inf))
        if solution.needed_bytes <= limit:
            return solution.schedule

    best: Solution | None = None
    for family in variants.families():
        # One device gathers nothing, so there a variant's ideal peak is close to its real one.
        found = _best_to_fit(family, solver, tries_all=is_small or math.prod(request.grid) == 1)
        if found and (best is None or found.schedule.cost < best.schedule.cost):
            best = found
        if best and best.overhead_time <= _NOTABLE_OVERHEAD * best.schedule.cost:
            break
    if best:
        return best.schedule
    return search_for_least_memory(request, variants, solver)


def _best_to_fit(family: Iterable[Variant], solver: VariantSolver, tries_all: bool) -> Solution | None:
    """Returns the solution of the first variant that fits, or of a later one if more room speeds it up.

    Args:
        tries_all: Whether to solve even the variants that would barely fit.
    """
    best: Solution | None = None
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


def _may_gain_from_more_room(solution: Solution, limit: float) -> bool:
    is_near_limit = solution.needed_bytes >= _NEAR_LIMIT * limit
    return is_near_limit and solution.compute_time <= (1 - _NOTABLE_OVERHEAD) * solution.schedule.cost
