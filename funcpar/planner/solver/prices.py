"""Searches for the price of memory at each time, which turns the limit on memory into a cost."""

import numpy as np

from funcpar.planner.solver.packed import Packed, Trial, cheapest

_FIRST_FACTOR, _LARGEST_FACTOR = 4.0, 300.0
_MOST_PEAKS = 500


class Prices:
    """The price of a byte at each time, and a cutting-plane search for better prices within a trust region.

    Each choice that has been tried limits the lower bound that any prices can give. The next prices are the
    most promising under those limits, within a factor of the current ones. That factor grows while a price
    keeps running into it, and shrinks when the price turns back.
    """

    def __init__(self, packed: Packed, start: np.ndarray) -> None:
        self.current, self._packed = start, packed
        # At the highest prices an allowed choice still costs less than a forbidden one.
        self._ceiling = packed.forbidden_cost / 4 / max(packed.extreme_usage(np.maximum).max(), 1e-9)
        self._factors, self._directions = np.full(len(start), _FIRST_FACTOR), np.zeros(len(start))
        if packed.least_overflow.max() > 0:
            # Nothing fits, so only the fullest time matters.
            self.current = np.zeros(len(start))
            self.current[packed.least_overflow.argmax()] = self._ceiling

    @property
    def are_at_ceiling(self) -> bool:
        """Whether the prices are so high that costs count for nothing beside memory."""
        return bool(self.current.sum() >= self._ceiling / 2)

    def advance(self, trials: list[Trial], bound: float) -> float:
        """Moves the prices, and returns the most that this can add to the bound."""
        from scipy import optimize  # here, to keep `import funcpar` quick

        previous = self.current
        best = cheapest(trials, previous)
        high = self._capped(np.maximum(previous * self._factors, self._starting_prices(best, bound)))
        low = np.minimum(previous / self._factors, high)
        low[low < 1e-2 * previous.max()] = 0
        times = np.flatnonzero(high)

        # The variables are the gain, then each price as a share of its highest.
        slopes = np.array([trial.overflow[times] * high[times] for trial in trials])
        heights = np.array([trial.cost for trial in trials]) - best.priced_cost(previous)
        unit = np.abs(best.overflow) @ high or 1.0
        scales = np.maximum(np.abs(slopes).sum(1), unit)
        result = optimize.linprog(
            np.concatenate([[-1], np.zeros(len(times))]),
            np.column_stack([np.full(len(trials), unit), -slopes]) / scales[:, None],
            heights / scales,
            bounds=[(None, None), *((share, 1) for share in low[times] / high[times])],
        )
        if result.x is None:
            return 0.0
        self.current = np.zeros(len(previous))
        self.current[times] = np.clip(result.x[1:], 0, 1) * high[times]
        directions = np.sign(self.current - previous)
        at_edge = np.isclose(self.current, np.where(directions > 0, high, low), atol=0) & (self.current > 0)
        turned_back = directions * self._directions < 0
        power = np.where(turned_back, 0.5, np.where(at_edge & (previous > 0), 1.4, 1))
        self._factors, self._directions = np.clip(self._factors**power, 1.1, _LARGEST_FACTOR), directions
        return np.inf if (at_edge & (directions > 0)).any() else float(result.x[0] * unit)

    def raise_overfull(self, trial: Trial, factor: float, bound: float) -> None:
        """Raises the prices by about `factor` at the times at which the trial is over the limit."""
        if self.are_at_ceiling:  # only the smallest peak is left to find
            added = np.zeros(len(self.current))
            added[trial.overflow.argmax()] = self.current.sum()
        else:
            overfull = np.where(trial.overflow > 0, self.current, 0.0)
            added = (factor - 1) * np.maximum(overfull, self._starting_prices(trial, bound))
        self.current = self._capped(self.current + added)

    def _starting_prices(self, trial: Trial, bound: float) -> np.ndarray:
        """Returns prices for the times of the trial's peaks, which may have none so far.

        They are as high as the highest current price. If all prices are zero, they are such that memory adds
        a tenth to the cost.
        """
        packed, overflow = self._packed, peaks(self._packed, trial)
        cost = bound if bound > 0 else packed.forbidden_cost / 1e9
        first = 0.1 * cost / max(packed.capacity.max(), trial.overflow.max() / 30, 1e-9)
        return (self.current.max() or first) * overflow / (overflow.max() or 1)

    def _capped(self, prices: np.ndarray) -> np.ndarray:
        """Scales the prices down, if need be, so that their sum is at most the ceiling."""
        return prices * (self._ceiling / max(prices.sum(), self._ceiling))


def peaks(packed: Packed, trial: Trial) -> np.ndarray:
    """Returns the trial's overflow at a few times that account for all of it, and zero at the others.

    Neighbouring times hold much the same memory. So after the fullest time comes the one that would still be
    the fullest if everything held at the first were as small as it can be.
    """
    holds = packed.holds
    unexplained = trial.overflow.copy()
    found = np.zeros(len(packed.capacity))
    shrinkable = packed.hold_sizes(trial.choice) - packed.tables.extremes(np.minimum)[holds.table_index]
    holds, shrinkable = holds.take(shrinkable > 0), shrinkable[shrinkable > 0]
    for _ in range(_MOST_PEAKS):
        if unexplained.max(initial=0) <= 0:
            break
        time = unexplained.argmax()
        live = (holds.start <= time) & (time < holds.end)
        found[time], unexplained[time] = unexplained[time], 0
        unexplained -= holds.take(live).over_time(shrinkable[live], len(unexplained))
        shrinkable[live] = 0
    return found
