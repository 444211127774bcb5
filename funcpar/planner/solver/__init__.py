"""Picks one state for each node of a graph, at the least total cost, under a limit on memory.

The solver sees only arrays of costs that are not negative, and knows nothing of tensors. It also gives a
lower bound on the best cost. The *gap* is the share of the cost found by which the bound falls short of it.

    problem      the question and the answer, as the caller sees them
    packed       the same problem as flat arrays
    search       runs the methods below in turn, for as much `effort` as the gap justifies
    elimination  solves a small problem exactly, without the limit
    branching    solves a small problem exactly, with the limit, by way of `linear` programs
    folding      shrinks a large problem to one copy of each repeated block
    lagrange     replaces the limit by a price on memory at each time, which `prices` searches for
    messages     bounds the cost at given prices from below, by message passing
    descent      finds cheap choices at given prices
    unfolding    turns the messages of a folded problem into a bound for the whole one
    mixing       combines two choices into one that just fills the limit
"""

import math

from funcpar.planner.solver.effort import EXACT_GAP, Effort
from funcpar.planner.solver.packed import pack
from funcpar.planner.solver.problem import Answer, Hold, Problem
from funcpar.planner.solver.search import Search

__all__ = ["Answer", "Effort", "Hold", "Problem", "solve"]


def solve(problem: Problem, effort: Effort | None = None) -> Answer:
    """Returns the cheapest choice found that fits the limit, or else the one with the smallest peak.

    The cost is infinite if every choice that was found is forbidden. `effort` limits the work, and counts it.
    """
    if not problem.nodes:
        return Answer({}, problem.constant, problem.constant, float(problem.usage({}).max()))
    search = Search(pack(problem), effort or Effort())
    search.run()
    choice = dict(zip(problem.nodes, search.best.choice.tolist()))
    cost = problem.constant + (math.inf if search.best.forbidden else search.best.cost)
    if search.best.gap(search.bound) <= EXACT_GAP:
        bound = cost
    else:
        bound = min(problem.constant + search.bound, math.nextafter(cost, 0))
    return Answer(choice, cost, bound, float(problem.usage(choice).max()))
