"""Solves a small problem exactly, with its limit on memory, by branch and bound over linear programs.

HiGHS has a solver for integer programs too, but only a clock can stop that one before its first branch.
"""

import heapq
import itertools

import numpy as np

from funcpar.planner.solver.effort import EXACT_GAP, Effort
from funcpar.planner.solver.linear import LinearProgram, Mixture
from funcpar.planner.solver.mixing import mix
from funcpar.planner.solver.packed import Packed, Trial


def branch_and_bound(
    packed: Packed, states: list[np.ndarray], times: np.ndarray, best: Trial, effort: Effort
) -> tuple[Trial, float]:
    """Searches among these states until the effort runs out. The limit is expected to bind at `times`.

    Returns `best` or a better trial, and a bound below which no choice among the states fits.
    """
    cost_limit = best.cost * (1 + EXACT_GAP) if best.fits else packed.forbidden_cost / 2
    program = LinearProgram(packed, states, times, cost_limit, effort)
    cost_unit = min(best.cost, packed.forbidden_cost / 1e3) / 1e6 or 1.0
    # A branch is its parent's bound, a number that puts the newer of two first, and the columns left to it.
    numbers = itertools.count(step=-1)
    branches = [(-np.inf, next(numbers), np.packbits(program.allowed))]
    unsettled_bound = np.inf
    while branches and effort.left > 0:
        bound, _, bits = heapq.heappop(branches)
        if bound >= _cost_to_beat(best):
            continue
        is_open = np.unpackbits(bits, count=len(program.allowed)).astype(bool)
        mixture = program.solve(is_open, cost_unit)
        if not isinstance(mixture, Mixture):
            unsettled_bound = min(unsettled_bound, max(bound, mixture))
            continue
        if mixture.bound < _cost_to_beat(best):
            best = mix(packed, [best, *_roundings(packed, program, mixture)], mixture.prices, effort)
        if mixture.bound >= _cost_to_beat(best):
            continue
        is_open &= mixture.bound + mixture.excess < _cost_to_beat(best)
        parts = [is_open] if program.limit_fullest_time(mixture) else _halves(program, mixture, is_open)
        if not parts:  # it is a choice, but over the limit by less than HiGHS can tell
            unsettled_bound = min(unsettled_bound, mixture.bound)
        for part in parts:
            heapq.heappush(branches, (mixture.bound, next(numbers), np.packbits(part)))
    return best, min(_cost_to_beat(best, margin=0), unsettled_bound, *(bound for bound, _, _ in branches))


def _cost_to_beat(best: Trial, margin: float = EXACT_GAP) -> float:
    return best.cost * (1 - margin) if best.fits else np.inf


def _roundings(packed: Packed, program: LinearProgram, mixture: Mixture) -> list[Trial]:
    """Returns the choices of each node's largest share and of its smallest. Often it mixes just those two."""
    scores = mixture.shares, np.where(mixture.shares > 0, 2 - mixture.shares, 0)
    return [packed.evaluate(program.choice(each)) for each in scores]


def _halves(program: LinearProgram, mixture: Mixture, is_open: np.ndarray) -> list[np.ndarray]:
    """Divides the open columns in two ways, neither of which allows the mixture. Returns none for a choice.

    It takes the node or edge whose mixed states differ most in their memory, and parts its large states from
    its small ones. That keeps states together that differ only in which of two equal axes they use.
    """
    owners, shares = program.owners, mixture.shares
    rent = program.rent(mixture.prices)
    mean_rent = np.bincount(owners, shares * rent)
    spread = np.bincount(owners, shares * np.abs(rent - mean_rent[owners]))
    if spread.max() > 1e-5 * mixture.bound:
        owner = spread.argmax()
        in_first = rent > mean_rent[owner]
    else:
        is_mixed = np.bincount(owners, shares > 0)[owners] > 1
        column = np.where(is_mixed, shares * (1 - shares), 0).argmax()
        if not is_mixed[column]:
            return []
        owner, in_first = owners[column], np.arange(len(shares)) == column
    return [is_open & ((owners != owner) | half) for half in (in_first, ~in_first)]
