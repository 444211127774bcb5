"""Defines the problem that the solver is given, and its answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Choice = dict[int, int]
"""The state of each node, by the node's number."""


class Hold(NamedTuple):
    """An amount of memory that is held at the times `start <= t < end`, and may depend on nodes' states."""

    scope: tuple[int, ...]
    """The nodes that the amount depends on: none, one, or the two nodes of an edge in either order."""
    sizes: np.ndarray
    """The bytes for each state, with one dimension for each node of the scope."""
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Problem:
    """Asks for one state of each node, at the least total cost, with at most `limit` bytes held at once.

    `nodes[u][s]` is paid when node `u` takes state `s`, and `edges[u, v][s, t]` when `v` takes `t` as well.
    An infinite cost forbids a state or a pair.
    """

    nodes: Mapping[int, np.ndarray]
    edges: Mapping[tuple[int, int], np.ndarray]
    constant: float = 0.0
    holds: Sequence[Hold] = ()
    limit: float = math.inf

    def cost(self, choice: Choice) -> float:
        nodes = sum(costs[choice[u]] for u, costs in self.nodes.items())
        edges = sum(costs[choice[u], choice[v]] for (u, v), costs in self.edges.items())
        return float(self.constant + nodes + edges)

    def usage(self, choice: Choice) -> np.ndarray:
        """Returns the bytes that the choice holds at each time."""
        changes = [0.0] * (max((hold.end for hold in self.holds), default=0) + 1)
        for scope, sizes, start, end in self.holds:
            if start < end:
                size = np.asarray(sizes).item(*[choice[u] for u in scope])
                changes[start] += size
                changes[end] -= size
        return np.cumsum(changes)


class Answer(NamedTuple):
    """The best choice that the solver found, and how near to optimal it is."""

    choice: Choice
    cost: float
    bound: float
    """No choice that fits the limit costs less. It equals `cost` only if this one is proved the best."""
    peak: float = 0.0
    """The most bytes that the choice holds at once. It is above the limit if nothing that fits was found."""
