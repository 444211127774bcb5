"""Measures the solver's work, and says how much of it a gap between cost and bound justifies.

Work is counted in array entries touched, never in seconds, so that a problem always gets the same answer.
"""

import contextlib
from collections.abc import Callable, Iterator

EXACT_GAP = 1e-9
"""A relative gap below this is only rounding."""
CLOSE_GAP = 5e-4
"""A relative gap this small justifies only a little more work."""
NODE_WORK = 40_000
"""The work that Python's overhead for one node counts as. A second is about 1e9 entries."""
MOST_WORK = 3.5e10
"""The largest budget that is of use to one search."""


def justified_work(gap: float) -> float:
    """Returns the optional work to spend on a relative gap: little up to 1%, and the whole budget from 5%."""
    if gap > EXACT_GAP:
        return min(2e8 + 5e10 * gap + 2e13 * max(gap - 0.01, 0) ** 2, MOST_WORK)
    return 0.0


class Effort:
    """Counts the work that one search has done, and reports its progress.

    Args:
        budget: The work after which the search starts nothing optional.
        progress: Is called with rising fractions between 0 and 1.
    """

    def __init__(self, budget: float = MOST_WORK, progress: Callable[[float], None] | None = None) -> None:
        self.spent, self._budget, self._progress = 0.0, min(budget, MOST_WORK), progress
        self._expected, self._share_left = min(budget, 1e9), 1.0

    @property
    def left(self) -> float:
        return self._budget - self.spent

    @property
    def used(self) -> float:
        """The share of the budget that has been spent. It may pass 1."""
        return self.spent / self._budget

    @contextlib.contextmanager
    def limited_to(self, work: float) -> Iterator[None]:
        """Within the block, at most so much work is left."""
        budget, self._budget = self._budget, min(self._budget, self.spent + work)
        yield
        self._budget = budget

    def expect(self, work: float) -> None:
        """Announces that about this much work is to come, which slows the reported progress to match."""
        self._expected = max(self._expected, work)

    def spend(self, work: float) -> None:
        """Counts work that has been done. The end is not known ahead, so progress nears 1 but never reaches
        it."""
        self.spent += work
        self._share_left *= 0.25 ** (work / self._expected)
        if self._progress:
            self._progress(1 - self._share_left)
