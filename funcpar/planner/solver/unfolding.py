"""Gives a lower bound for the whole problem, from messages that were passed on a folded one.

Folding forces repeated nodes to take the same state, so a folded problem's own bound proves nothing. But any
messages give a true bound if every copy of an edge takes them. That bound can be computed, and raised,
without going back to the whole problem.
"""

from dataclasses import replace

import numpy as np

from funcpar.planner.solver.descent import candidates, descend
from funcpar.planner.solver.effort import CLOSE_GAP, Effort
from funcpar.planner.solver.folding import FoldedProblem, even_edges, fold, refine
from funcpar.planner.solver.messages import Messages
from funcpar.planner.solver.packed import Packed, Trial

_END_REACH = 5
"""Nodes within this many edges of the end of a chain of blocks get messages of their own."""


def unfold(
    whole: Packed, coarse: FoldedProblem, messages: Messages, prices: np.ndarray, best: Trial, effort: Effort
) -> tuple[Trial, float]:
    """Returns a choice for the whole problem, and a lower bound on any choice's cost.

    It refines the coarse fold, so that the nodes near the ends of a chain of blocks have messages of their
    own. An edge that only some nodes of a class have keeps the coarse `messages`. After refinement those add
    up to the same at every node of the class. So the rest of the problem is symmetric, and its bound holds
    for the whole. The choice comes from a descent that starts at `best`, a trial of the coarse fold.
    """
    fine = fold(whole, refine(whole, coarse.nodes, prices, _END_REACH), prices)
    packed, node_count = fine.packed, len(fine.packed.state_counts)
    coarse_nodes, coarse_edges = fine.within(coarse)
    even = even_edges(whole, fine)
    priced = packed.priced_tables(prices)
    tables, bound = list(priced), 0.0
    for edge in np.flatnonzero(~even):
        term = node_count + edge
        u_message, v_message = messages.sent(coarse_edges[edge])
        bound += packed.weight[term] * ((tables[term] - v_message).min(1) - u_message).min()
        for node, message in ((packed.u[term], u_message), (packed.v[term], v_message)):
            tables[node] = tables[node] + packed.weight[term] / packed.weight[node] * message

    kept = np.concatenate([np.arange(node_count), node_count + np.flatnonzero(even)])
    even_messages = Messages(
        replace(
            packed,
            u=packed.u[kept],
            v=packed.v[kept],
            table_index=packed.table_index[kept],
            weight=packed.weight[kept],
        ),
        effort,
    )
    even_messages.load([tables[term] for term in kept])
    even_messages.inherit(messages, coarse_edges[even])
    capacity_price = float(prices @ whole.capacity)
    bound += even_messages.ascend(CLOSE_GAP / 2, capacity_price)
    states = candidates(
        packed, even_messages.excess(), best.priced_cost(prices) - bound, [best.choice[coarse_nodes]]
    )
    return whole.evaluate(descend(packed, priced, states, 0, effort)[fine.nodes]), bound
