"""Turns messages into choices: by a greedy pass, and by elimination over the states that look likely."""

import heapq
import itertools

import numpy as np

from funcpar.planner.solver.effort import NODE_WORK, Effort
from funcpar.planner.solver.elimination import eliminate
from funcpar.planner.solver.messages import Messages
from funcpar.planner.solver.packed import Packed, offsets

_CANDIDATES = (12, 5, 24, 8)
"""The states that a descent considers for each node. With fewer, more nodes can move together, so successive
descents use each of these numbers in turn."""
_LARGEST_TABLE = 30_000


def decode(packed: Packed, tables: list[np.ndarray], messages: Messages, effort: Effort) -> np.ndarray:
    """Returns a choice that is made greedily: the next node is the surest one beside those decided.

    Equally good states tie, and two nodes that break a tie separately may clash where their branches meet. In
    this order a tie is broken only once all that follows from the earlier ones has been decided.
    """
    node_count, sent = len(packed.state_counts), messages.collected()
    beliefs = np.split(messages.excess(), offsets(packed.state_counts)[1:-1])
    weights = packed.weight.tolist()
    edges: list[list[tuple[int, np.ndarray, np.ndarray, float]]] = [[] for _ in range(node_count)]
    for e, (u, v) in enumerate(zip(packed.u[node_count:].tolist(), packed.v[node_count:].tolist())):
        edges[u].append((v, tables[node_count + e], sent[2 * e + 1], weights[node_count + e]))
        edges[v].append((u, tables[node_count + e].T, sent[2 * e], weights[node_count + e]))

    def doubt(u: int) -> float:
        """Is lower the further the node's best state leads its next few."""
        best = np.sort(beliefs[u])[:4].tolist()
        return (1.1 * best[0] - best[1] - 0.1 * best[-1]) / weights[u] if len(best) > 1 else -np.inf

    choice, doubts = [-1] * node_count, [doubt(u) for u in range(node_count)]
    # An entry starts with False if a neighbour that had several states has been decided, and so comes first.
    queue = sorted((True, queued_doubt, u) for u, queued_doubt in enumerate(doubts))
    while queue:
        _, queued_doubt, u = heapq.heappop(queue)
        if choice[u] >= 0 or queued_doubt != doubts[u]:  # the entry is out of date
            continue
        choice[u] = state = int(beliefs[u].argmin())
        for v, table, message, weight in edges[u]:
            if choice[v] < 0:
                beliefs[v] += weight * (table[state] - message)
                doubts[v] = doubt(v)
                heapq.heappush(queue, (len(table) == 1, doubts[v], v))
    effort.spend(NODE_WORK / 2 * node_count)
    return np.array(choice, np.intp)


def candidates(
    packed: Packed, excess: np.ndarray, slack: float, choices: list[np.ndarray]
) -> list[np.ndarray]:
    """Lists the states of each node that are worth trying, the likeliest first.

    Those are its states in `choices`, and then the ones whose excess (by how much they must raise the lower
    bound) is at most `slack`.
    """
    first, owner = (
        offsets(packed.state_counts),
        np.repeat(np.arange(len(packed.state_counts)), packed.state_counts),
    )
    keys = excess.copy()
    for i, choice in enumerate(reversed(choices)):
        keys[first[:-1] + choice] = -1 - i
    kept = np.flatnonzero(keys <= max(slack, 0))
    kept = kept[np.lexsort((keys[kept], owner[kept]))]
    states, ends = kept - first[owner[kept]], offsets(np.bincount(owner[kept])).tolist()
    return [states[start:end] for start, end in itertools.pairwise(ends)]


def descend(
    packed: Packed, tables: list[np.ndarray], states: list[np.ndarray], turn: int, effort: Effort
) -> np.ndarray:
    """Returns a choice among `states` that costs no more, by these tables, than each node's first state.

    Calls with different values of `turn` move different sets of nodes.
    """
    states = [each[: _CANDIDATES[turn % len(_CANDIDATES)]] for each in states]
    effort.spend(NODE_WORK * sum(len(each) > 1 for each in states))
    return eliminate(packed, tables, states, _LARGEST_TABLE, seed=turn).choice
