"""Finds the quickest schedule that fits in memory, by solving ever leaner variants of the graph."""

import math
from collections.abc import Iterable

from funcpar.ir.schedule import Schedule
from funcpar.planner.budget import budget_for
from funcpar.planner.least_memory import lean_solution
from funcpar.planner.memory import peak_if_divided
from funcpar.planner.pruning import single_axes
from funcpar.planner.ranking import quickest_in_timeline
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
_SAFE_EXCESS = 1.25
"""With little work left, a variant is solved only if it has room for so many times the last one's excess."""


def search(request: Request) -> Schedule:
    """Returns the best schedule that is found within the request's limit, or raises `NoPlanFitsError`."""
    variants, solver = Variants(request), VariantSolver(budget_for(len(request.graph.nodes)))
    return quickest_in_timeline(_solutions_that_fit(request, variants, solver), solver).schedule


def _solutions_that_fit(request: Request, variants: Variants, solver: VariantSolver) -> list[Solution]:
    is_small = len(request.graph.nodes) <= _FEW_OPS
    plain = variants.unlimited()
    unlimited_cost = math.inf
    # The limit is ignored at first where it is sure not to bind, or where finding out costs little.
    if (plain.ideal_peak if is_small else peak_if_divided(plain.request, 1)) <= plain.request.memory_limit:
        solution = solver.solve(plain, math.inf)
        if solution.fits:
            return [solution]
        unlimited_cost = solution.schedule.cost
    # On a small graph, solutions that do not depend on the limit decide whether it is refused.
    lean = [lean_solution(request, variants, solver, tries_hard=True)] if is_small else []
    # Variants that barely fit are worth solving on one device, which gathers nothing, or if that is quick.
    tries_all = len(single_axes(request.grid)) <= (1 if is_small else 0)
    found = _within_limit(variants, solver, unlimited_cost, tries_all)
    found = found or _last_tries([each.variant for each in lean] or variants.leanest(), solver)
    return found + lean or [lean_solution(request, variants, solver, tries_hard=False)]


def _last_tries(lean_variants: list[Variant], solver: VariantSolver) -> list[Solution]:
    """Returns the first of these variants' solutions that fits. Unlike a lean one, it uses the limit."""
    for variant in lean_variants:
        limit = variant.request.memory_limit
        if variant.ideal_peak <= limit and (solution := solver.solve(variant, limit)).fits:
            return [solution]
    return []


def _within_limit(
    variants: Variants, solver: VariantSolver, unlimited_cost: float, tries_all: bool
) -> list[Solution]:
    """Returns the solutions that fit, of each family in turn until a later one could gain little.

    Args:
        unlimited_cost: The cost without a limit, or infinity if that is not known.
    """
    solver.begin_stage(solver.budget.within_limit - solver.overrun)
    found: list[Solution] = []
    for family in variants.families():
        cost_to_beat = min((solution.schedule.cost for solution in found), default=math.inf)
        found += _first_to_fit(family, solver, tries_all, cost_to_beat)
        if best := min(found, key=lambda solution: solution.schedule.cost, default=None):
            paid_for_limit = max(best.overhead_time, best.schedule.cost - unlimited_cost)
            if paid_for_limit <= _NOTABLE_OVERHEAD * best.schedule.cost:
                break
        if _must_stop(solver, found):
            break
    return found


def _must_stop(solver: VariantSolver, found: list[Solution]) -> bool:
    """While nothing fits, the stage may also use the work that is meant for ranking."""
    return solver.work_left <= (0 if found else -solver.budget.ranking)


def _first_to_fit(
    family: Iterable[Variant], solver: VariantSolver, tries_all: bool, cost_to_beat: float
) -> list[Solution]:
    """Returns the solution of the first variant that fits, and of later ones while more room speeds them up.

    Args:
        tries_all: Whether to solve even the variants that would barely fit.
        cost_to_beat: The least cost that an earlier family has reached.
    """
    found: list[Solution] = []
    expected_excess, failures = 0.0, 0
    for position, variant in enumerate(family):
        limit = variant.request.memory_limit
        is_plain = position == 0 and variant.slicing is None
        if variant.ideal_peak + expected_excess > (limit if is_plain or tries_all else _BARELY_FITS * limit):
            continue
        if found and found[-1].variant.request.graph is variant.request.graph:
            continue
        solution = solver.solve(variant, limit)
        if solution.fits:
            is_slower = bool(found) and found[-1].schedule.cost <= solution.schedule.cost
            found.append(solution)
            is_hopeless = solution.compute_time >= cost_to_beat
            if is_slower or is_hopeless or not _may_gain_from_more_room(solution, limit):
                break
        else:
            # The next variant is taken to need half, then more, of what this one needed beyond its ideal.
            failures += 1
            share = 1 - 0.5**failures if solver.has_work_left else _SAFE_EXCESS
            expected_excess = share * (solution.needed_bytes - variant.ideal_peak)
        if _must_stop(solver, found):
            break
    return found


def _may_gain_from_more_room(solution: Solution, limit: float) -> bool:
    is_near_limit = solution.needed_bytes >= _NEAR_LIMIT * limit
    return is_near_limit and solution.compute_time <= (1 - _NOTABLE_OVERHEAD) * solution.schedule.cost
