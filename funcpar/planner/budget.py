"""Limits the work of one search by counting it, so that the same call always gets the same plan.

Work is counted in the solver's unit, one array entry touched. A second is about 1e9 of them.
"""

from typing import NamedTuple

OP_WORK = 150_000
"""The work, for each op of a variant, of stating its problem, or of checking an answer."""

_SMALL_GRAPH_OPS = 500
_MOST_GROWTH = 50
_MOST_SOLVING = 6e9
"""The solver folds repeated blocks, so a deeper model needs no more of it."""
_OPS_IN_ALL_GUESSES = 10_000
"""Another guess gains a few percent at most, so a large graph gets fewer."""


class Budget(NamedTuple):
    """The work that each part of a search may take. A stage starts nothing new once it has used its part."""

    listing: float
    """For the strategies and reshards of one variant, which are pruned to stay within this."""
    solving: float
    """For one run of the solver."""
    least_memory: float
    """For the stage that looks for the smallest peak."""
    within_limit: float
    """For the stage that looks for the quickest plan that fits."""
    ranking: float
    """For the stage that solves the winner again under other guesses about overlap."""
    guesses: int
    """The most guesses under which this stage solves, the first included."""


def budget_for(ops: int) -> Budget:
    """Returns the budget for a graph of so many ops. It rises steeply: a large model is worth a wait."""
    growth = min(max(ops / _SMALL_GRAPH_OPS, 1) ** 2, _MOST_GROWTH)
    return Budget(
        listing=2e9 * growth,
        solving=min(5e8 * growth, _MOST_SOLVING),
        least_memory=1.5e9 * growth,
        within_limit=3e9 * growth,
        ranking=2e9 * growth,
        guesses=_OPS_IN_ALL_GUESSES // max(ops, 1),
    )
