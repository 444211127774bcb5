"""Finds choices that lie between two others.

Prices on memory tend to give one choice that is over the limit and one that leaves memory unused. A mixture
of the two can fill the limit.
"""

from collections.abc import Iterator

import numpy as np

from funcpar.planner.solver.effort import NODE_WORK, Effort
from funcpar.planner.solver.packed import Packed, Trial, offsets

_PARTNERS = 6
"""The number of trials that the best one is mixed with."""
_FEW_HOLDS = 16
"""Up to so many holds are added to the bytes at each time more quickly one by one than all at once."""


def mix(packed: Packed, trials: list[Trial], prices: np.ndarray, effort: Effort) -> Trial:
    """Improves the best trial with parts of the trials that are cheapest at these prices."""
    best, distinct = min(trials), {trial.choice.tobytes(): trial for trial in trials}
    for other in sorted(distinct.values(), key=lambda trial: trial.priced_cost(prices))[:_PARTNERS]:
        best = _best_mixture(packed, best, other, prices)
        effort.spend(NODE_WORK / 20 * len(packed.state_counts))
    return best


def _best_mixture(packed: Packed, base: Trial, other: Trial, prices: np.ndarray) -> Trial:
    """Returns the best mixture found of two trials, which may be one of them.

    The nodes in which they differ form connected parts, and each part can take either trial's states
    whatever the others do. That is a knapsack problem, which is solved greedily from two starts.
    """
    parts = _connected_parts(packed, base.choice != other.choice)
    part_count = parts.max() + 1
    if part_count < 2:
        return min(base, other)

    # What changes, for each part, if it takes `other`'s states. Terms outside all parts are in part -1.
    term_parts = np.maximum(parts[packed.u], parts[packed.v])
    added_cost = np.bincount(term_parts + 1, packed.costs(other.choice) - packed.costs(base.choice))[1:]
    growth = packed.hold_sizes(other.choice) - packed.hold_sizes(base.choice)
    changed = np.flatnonzero(growth)
    changed = changed[np.argsort(term_parts[packed.holds.term[changed]], kind="stable")]
    hold_parts = term_parts[packed.holds.term[changed]]
    holds_by_part = np.split(changed, offsets(np.bincount(hold_parts, minlength=part_count))[1:-1])

    def price_of_growth(prices: np.ndarray) -> np.ndarray:
        return np.bincount(hold_parts, (packed.hold_prices(prices) * growth)[changed], part_count)

    added_price = price_of_growth(prices)

    def overflow_after_flip(overflow: np.ndarray, part: int, sign: float) -> np.ndarray:
        holds = holds_by_part[part]
        if len(holds) > _FEW_HOLDS:
            return overflow + packed.holds.take(holds).over_time(sign * growth[holds], len(overflow))
        after = overflow.copy()
        for hold in holds.tolist():
            after[packed.holds.start[hold] : packed.holds.end[hold]] += sign * growth[hold]
        return after

    def mixture(from_other: np.ndarray) -> Trial:
        return packed.evaluate(np.where((parts >= 0) & from_other[parts], other.choice, base.choice))

    def improved(from_other: np.ndarray) -> Trial:
        # First shed the overflow, by the flips that cost least for each byte that they save.
        overflow = mixture(from_other).overflow
        signs = np.where(from_other, -1.0, 1.0)
        relief = -signs * price_of_growth(np.maximum(overflow, 0))
        useful = np.flatnonzero(relief > 0)
        for part in useful[np.argsort((signs * added_cost)[useful] / relief[useful], kind="stable")]:
            if overflow.max(initial=0) <= 0:
                break
            after = overflow_after_flip(overflow, part, signs[part])
            if after.clip(0).sum() < overflow.clip(0).sum():
                overflow = after
                from_other[part] = not from_other[part]

        # Then take the savings that still fit, first those that need least memory for what they save.
        allowed = overflow.max(initial=0)
        signs = np.where(from_other, -1.0, 1.0)
        savings = -(signs * added_cost)
        useful = np.flatnonzero(savings > 0)
        for part in useful[np.argsort((signs * added_price)[useful] / savings[useful], kind="stable")]:
            after = overflow_after_flip(overflow, part, signs[part])
            if after.max(initial=0) <= allowed:
                overflow = after
                from_other[part] = not from_other[part]
        return mixture(from_other)

    return min(base, other, improved(np.zeros(part_count, bool)), improved(added_cost + added_price < 0))


def splice(packed: Packed, base: Trial, other: Trial, depths: np.ndarray) -> Iterator[Trial]:
    """Yields mixtures in which the first blocks of a chain, or the last, take `other`'s states.

    `base` fits the limit and `other` does not. `depths` says how far along the chain each node lies. From
    each end, a bisection finds the most blocks that fit; it yields that mixture, and the one with one more
    block.
    """
    cuts = np.unique(depths[base.choice != other.choice])
    for sign in (1, -1):
        low, high = -1, len(cuts) - 1
        fitting, overfull = base, other
        while high - low > 1:
            middle = (low + high) // 2
            trial = packed.evaluate(
                np.where(sign * depths <= sign * cuts[::sign][middle], other.choice, base.choice)
            )
            if trial.peak_overflow == 0:
                low, fitting = middle, trial
            else:
                high, overfull = middle, trial
        yield from (fitting, overfull)


def _connected_parts(packed: Packed, inside: np.ndarray) -> np.ndarray:
    """Numbers the connected parts of the nodes that the mask marks. Returns each node's part, or -1."""
    unvisited = -2
    parts, count = np.where(inside, unvisited, -1).tolist(), 0
    for root in np.flatnonzero(inside).tolist():
        if parts[root] == unvisited:
            parts[root], queue = count, [root]
            for u in queue:
                for v in packed.neighbours[u]:
                    if parts[v] == unvisited:
                        parts[v] = count
                        queue.append(v)
            count += 1
    return np.array(parts)
