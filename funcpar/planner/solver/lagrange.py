"""Solves one problem, folded or whole, by Lagrangian relaxation of its limit on memory.

An outer loop searches for a price of memory at each time. At each set of prices, message passing bounds the
cost and descents find choices.
"""

import contextlib

import numpy as np

from funcpar.planner.solver.descent import candidates, decode, descend
from funcpar.planner.solver.effort import CLOSE_GAP, EXACT_GAP, Effort, justified_work
from funcpar.planner.solver.messages import Messages
from funcpar.planner.solver.mixing import mix
from funcpar.planner.solver.packed import Packed, Trial, cheapest
from funcpar.planner.solver.prices import Prices

_PRICE_STEPS = 16
"""The most sets of prices that are tried in search of the best bound."""
_MOST_RAISES, _RAISES_AT_CEILING = 6, 2
"""How often the prices may be raised until a choice fits: in all, and once they can go no higher."""
_ATTEMPTS = 8
"""The most rounds of message passing and descent at the final prices."""


class Relaxation:
    """The state of the search on one problem: its messages, its best prices and every choice that was
    tried."""

    def __init__(self, packed: Packed, prices: np.ndarray, trials: list[Trial], effort: Effort) -> None:
        self.packed, self.trials, self._effort = packed, trials, effort
        self.messages = Messages(packed, effort)
        self.prices, self.bound = prices, -np.inf
        """The best prices so far, and what they prove for `packed`."""
        self._tables: list[np.ndarray] = []
        self._loaded_prices: np.ndarray | None = None
        self._rng = np.random.default_rng(0)

    def search(self) -> None:
        """Searches for prices and choices. If something fits, the messages end as those of the best
        prices."""
        if len(self.packed.capacity):
            prices = Prices(self.packed, self.prices)
            if self.packed.least_overflow.max() > 0:
                self._minimise(prices.current)
            else:
                self._find_prices(prices)
            self._raise_until_it_fits(prices)
            if not min(self.trials).fits and prices.are_at_ceiling:
                return
        self._minimise(self.prices, thorough=True)
        self._mix(self.prices)

    def unload(self) -> None:
        """Frees the tables with prices added, to make room for another problem's."""
        self._tables, self._loaded_prices = [], None
        self.messages.unload()

    def _find_prices(self, prices: Prices) -> None:
        """Moves the prices until the bound stops rising, the gap is small or the effort runs low."""
        for _ in range(_PRICE_STEPS):
            cheapest_trial = self._minimise(prices.current)
            self._mix(prices.current)
            best = min(self.trials)
            if best.gap(self.bound) < CLOSE_GAP or (cheapest_trial.fits and not prices.current.any()):
                return
            if (prices.are_at_ceiling and not best.fits) or self._effort.used > (0.85 if best.fits else 0.6):
                return
            if prices.advance(self.trials, self.bound) < 2 * CLOSE_GAP * self.bound:
                return

    def _raise_until_it_fits(self, prices: Prices) -> None:
        """Raises the prices until a choice fits, or else has the least peak.

        The prices that give the best bound need not give any choice that fits.
        """
        chances = _RAISES_AT_CEILING
        for step in range(_MOST_RAISES):
            if prices.are_at_ceiling:
                chances -= 1
            if min(self.trials).peak_overflow == 0 or chances < 0 or self._effort.used > 1.3:
                return
            # With little effort left, fitting at all comes before fitting cheaply.
            factor = 1.3 if self._effort.used < 0.5 else 8
            prices.raise_overfull(self._cheapest(prices.current), factor ** (2**step), self.bound)
            self._minimise(prices.current)
            self._mix(prices.current)

    def _cheapest(self, prices: np.ndarray) -> Trial:
        return cheapest(self.trials, prices)

    def _minimise(self, prices: np.ndarray, thorough: bool = False) -> Trial:
        """Adds the best choices that it finds at these prices to the trials, and returns the cheapest one.

        Each attempt passes messages, decodes a choice from them and descends from it. Every second attempt
        perturbs the messages first. With `thorough` there are more attempts, with a tighter tolerance.
        """
        if self._loaded_prices is not prices:
            self.unload()
            self._tables, self._loaded_prices = self.packed.priced_tables(prices), prices
            self.messages.load(self._tables)
        capacity_price = float(prices @ self.packed.capacity)
        spent_before = self._effort.spent
        bound = -np.inf
        tolerance = CLOSE_GAP / 2 if thorough else 2 * CLOSE_GAP

        def gap() -> float:
            if not self.trials:
                return 1.0
            reached = self._cheapest(prices).priced_cost(prices)
            return (reached - bound) / (max(abs(reached), capacity_price / 10) or 1.0)

        def done() -> bool:
            return gap() <= (EXACT_GAP if thorough and not prices.any() else 6 * CLOSE_GAP)

        def descend_from(start: np.ndarray, *others: np.ndarray) -> Trial:
            slack = self.packed.evaluate(start).priced_cost(prices) - bound
            states = candidates(self.packed, self.messages.excess(), slack, [start, *others])
            choice = descend(self.packed, self._tables, states, len(self.trials), self._effort)
            self.trials.append(self.packed.evaluate(choice))
            return self.trials[-1]

        for attempt in range(_ATTEMPTS if thorough else 2):
            bound = self.messages.ascend(tolerance / 2**attempt, capacity_price)
            if done():
                break
            with self.messages.perturbed(self._rng) if attempt % 2 else contextlib.nullcontext():
                start = decode(self.packed, self._tables, self.messages, self._effort)
            earlier_best = [self._cheapest(prices).choice] if self.trials else []
            found = descend_from(start, *earlier_best)
            if found is not self._cheapest(prices) and (thorough or attempt):
                descend_from(*earlier_best, found.choice)
            allowance = min(justified_work(gap()), self._effort.left / 3) / (1 if thorough else 6)
            if done() or self._effort.spent - spent_before > allowance:
                break
        if bound > self.bound:
            self.prices, self.bound = prices, bound
        return self._cheapest(prices)

    def _mix(self, prices: np.ndarray) -> None:
        self.trials.append(mix(self.packed, self.trials, prices, self._effort))
