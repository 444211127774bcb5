"""The planner picks one strategy for each op, so that a call takes the least time that fits in memory.

`search.py` drives it. `variants.py` makes graphs with the recomputation that `recompute.py` proposes, and
with the loops of `slicings.py`. For each, `choices.py` states a problem in arrays, `solver/` solves that, and
`writer.py` writes the answer as a schedule. `least_memory.py` decides whether a limit is refused, and
`ranking.py` compares the last few answers by their timelines. `budget.py` bounds the work of each stage, and
`pruning.py` keeps the strategies within that.
"""

from funcpar.planner.request import Output, Request, check_size, resolve_pins
from funcpar.planner.search import search

__all__ = ["Output", "Request", "check_size", "resolve_pins", "search"]
