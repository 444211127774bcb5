"""Minimises over some states of each node by variable elimination.

That is exact if the graph's treewidth is small. Otherwise some nodes keep their first state, and the result
is still no worse than the choice of every node's first state.
"""

import heapq
import math
import random
from typing import NamedTuple

import numpy as np

from funcpar.planner.solver.packed import Packed

Scope = tuple[int, ...]
"""The nodes that a table depends on, each as its position in the order of elimination."""


class Eliminated(NamedTuple):
    """The result of variable elimination."""

    choice: np.ndarray
    exact: bool
    """Whether it is the best choice among the given states."""


def restrict(table: np.ndarray, rows: np.ndarray, columns: np.ndarray, loop: bool) -> np.ndarray:
    """Returns a term's table over these states only. Of a `loop`, from a node to itself, that is a
    diagonal."""
    if table.ndim == 1:
        return table[rows]
    return table[rows, columns] if loop else table.take(rows, 0).take(columns, 1)


def eliminate(
    packed: Packed, tables: list[np.ndarray], states: list[np.ndarray], largest: int, seed: int = 0
) -> Eliminated:
    """Minimises the sum of the terms' tables, where node `u` may take one of `states[u]`.

    No table that it builds has more than `largest` entries: to that end some nodes, which `seed` helps to
    pick, keep their first state.
    """
    sizes = [len(each) for each in states]
    neighbours: dict[int, set[int]] = {u: set() for u, size in enumerate(sizes) if size > 1}
    is_free = np.array(sizes) > 1
    terms = np.flatnonzero(is_free[packed.u] | is_free[packed.v])
    ends = list(zip(packed.u[terms].tolist(), packed.v[terms].tolist()))
    for u, v in ends:
        if u != v and u in neighbours and v in neighbours:
            neighbours[u].add(v)
            neighbours[v].add(u)
    order = _elimination_order(neighbours, sizes, largest, random.Random(seed))
    position = {u: i for i, u in enumerate(order)}

    # A table's axes are in the order of elimination, and it waits in the bucket of its first axis.
    buckets: list[list[tuple[Scope, np.ndarray]]] = [[] for _ in order]
    for term, weight, (u, v) in zip(terms.tolist(), packed.weight[terms].tolist(), ends):
        if u in position and v in position:
            table = restrict(tables[term], states[u], states[v], u == v)
            scope = (position[u],) if u == v else (position[u], position[v])
            if scope[0] > scope[-1]:
                scope, table = scope[::-1], table.T
        elif u in position:
            scope, table = (position[u],), tables[term][:, states[v][0]][states[u]]
        elif v in position:
            scope, table = (position[v],), tables[term][states[u][0]][states[v]]
        else:
            continue
        buckets[scope[0]].append((scope, table if weight == 1 else weight * table))

    choice = np.array([each[0] for each in states], np.intp)
    for u, best in zip(order, _minimise_buckets(buckets, [sizes[u] for u in order])):
        choice[u] = states[u][best]
    return Eliminated(choice, len(order) == np.count_nonzero(is_free))


def _minimise_buckets(buckets: list[list[tuple[Scope, np.ndarray]]], sizes: list[int]) -> list[int]:
    """Returns the index along each axis that minimises the sum of the buckets' tables, and empties them."""
    best_given_later = []
    for bucket in buckets:
        axes = sorted({i for scope, _ in bucket for i in scope})
        bucket.sort(key=lambda factor: factor[1].size)
        total, *rest = (
            table.reshape([sizes[i] if i in scope else 1 for i in axes]) for scope, table in bucket
        )
        for table in rest:
            total = total + table
        if len(axes) > 1:
            buckets[axes[1]].append((tuple(axes[1:]), np.minimum.reduce(total)))
        best_given_later.append((axes[1:], total.argmin(0).astype(np.min_scalar_type(len(total)))))
        bucket.clear()

    indices = [0] * len(buckets)
    for i in reversed(range(len(buckets))):
        later_axes, best = best_given_later[i]
        indices[i] = best.item(*[indices[j] for j in later_axes])
    return indices


def _elimination_order(
    neighbours: dict[int, set[int]], sizes: list[int], largest: int, rng: random.Random
) -> list[int]:
    """Returns the nodes to eliminate, the one with the smallest table first. It uses up `neighbours`.

    When even the smallest table would be too large, a neighbour with many edges is left out of the order.
    """

    def width(u: int) -> float:
        return math.prod([sizes[v] for v in neighbours[u]]) if len(neighbours[u]) < 32 else math.inf

    widths, order = {u: width(u) for u in neighbours}, []
    queue = sorted((each, u) for u, each in widths.items())
    while queue:
        entries, u = heapq.heappop(queue)
        if u not in neighbours or entries != widths[u]:
            continue
        is_eliminated = not neighbours[u] or entries * sizes[u] <= largest
        if is_eliminated:
            order.append(u)
        else:
            u = max(sorted(neighbours[u]), key=lambda v: len(neighbours[v]) * rng.random())
        others = neighbours.pop(u)
        for v in others:
            if is_eliminated:
                neighbours[v] |= others
            neighbours[v] -= {u, v}
            widths[v] = width(v)
            heapq.heappush(queue, (widths[v], v))
    return order
