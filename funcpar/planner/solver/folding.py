"""Finds the nodes that play the same part in repeated blocks, and merges each class of them into one.

Classes come from colour refinement. A node's colour is a hash, at first of its tables, and after each round
also of its neighbours' colours.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from funcpar.planner.solver.packed import Packed, offsets

_MOST_ROUNDS = 64


class FoldedProblem(NamedTuple):
    """A smaller problem in which all the nodes of a class must take the same state.

    A choice for `packed` costs and holds what `choice[nodes]` does in the whole problem.
    """

    packed: Packed
    nodes: np.ndarray
    """For each node of the whole problem, the node of `packed` that stands for it."""
    terms: np.ndarray
    """For each term of the whole problem, the term of `packed` that stands for it."""

    def within(self, coarser: "FoldedProblem") -> tuple[np.ndarray, np.ndarray]:
        """Maps each node and each edge of `packed` to the one of a coarser fold that includes it."""
        node_count = len(self.packed.state_counts)
        terms = np.empty(len(self.packed.table_index), np.intp)
        terms[self.terms] = coarser.terms
        return terms[:node_count], terms[node_count:] - len(coarser.packed.state_counts)


def fold(whole: Packed, colours: np.ndarray, prices: np.ndarray) -> FoldedProblem:
    """Merges the nodes of each colour, and the edges between them whose tables and prices are equal."""
    nodes, _ = _classes(colours)
    terms, first = _classes(_hash_rows(_term_colours(whole, prices), nodes[whole.u], nodes[whole.v]))
    packed = replace(
        whole,
        state_counts=whole.state_counts[first[: nodes.max() + 1]],
        u=nodes[whole.u[first]],
        v=nodes[whole.v[first]],
        table_index=whole.table_index[first],
        weight=np.bincount(terms).astype(float),
        holds=whole.holds._replace(term=terms[whole.holds.term]),
    )
    return FoldedProblem(packed, nodes, terms)


def even_edges(whole: Packed, folded: FoldedProblem) -> np.ndarray:
    """Says for each folded edge whether its copies are spread evenly over the nodes at each of its ends."""
    packed, node_count = folded.packed, len(whole.state_counts)
    even = np.ones(len(packed.table_index), bool)
    for ends, classes in ((whole.u, packed.u), (whole.v, packed.v)):
        pairs, copies = np.unique(
            folded.terms[node_count:] * node_count + ends[node_count:], return_counts=True
        )
        terms = pairs // node_count
        even[terms[copies * packed.weight[classes[terms]] != packed.weight[terms]]] = False
    return even[len(packed.state_counts) :]


def repeated_classes(whole: Packed) -> np.ndarray:
    """Returns a class for each node, shared by the nodes that play the same part in a repeated block.

    Plain refinement would go on to tell all the blocks of a chain apart, by their distance from its ends. So
    a class is only split if two of its parts are large, and the few nodes next to an end stay in it.
    """
    term_colours = _term_colours(whole, np.zeros(len(whole.capacity)))
    colours, first = _classes(term_colours[: len(whole.state_counts)])
    for _ in range(_MOST_ROUNDS):
        parts, members = _classes(_refine_once(whole, colours, term_colours))
        sizes, parent = np.bincount(parts), colours[members]
        largest = np.zeros(len(first), np.intp)
        np.maximum.at(largest, parent, sizes)
        is_large = (sizes > 2) & (8 * sizes > largest[parent])
        split = np.bincount(parent[is_large], minlength=len(first)) > 1
        if not split.any():
            break
        colours, first = _classes(_hash_rows(colours, np.where(split[colours], parts, 0)))
    return colours


def refine(whole: Packed, colours: np.ndarray, prices: np.ndarray, rounds: int) -> np.ndarray:
    """Returns colours that also tell apart nodes whose tables or prices differ within `rounds` edges of
    them."""
    term_colours = _term_colours(whole, prices)
    colours = _hash_rows(colours, term_colours[: len(colours)])
    for _ in range(rounds):
        colours = _refine_once(whole, colours, term_colours)
    return colours


def depths(whole: Packed, classes: np.ndarray) -> np.ndarray:
    """Returns how far along the chain of repeated blocks each node lies, between 0 and 1.

    A block's forward and backward nodes are far apart in number, but about equally many edges from the first
    block. Nodes that do not repeat are left out of the walk, since some touch every block. Each takes the
    depth of the nearest node that does repeat.
    """
    sizes = np.bincount(classes)
    distance = distances(whole.neighbours, sizes[classes] > 2)
    order = np.lexsort((distance, classes))
    rank = np.empty(len(classes))
    rank[order] = np.arange(len(classes)) - offsets(sizes)[classes[order]]
    depth = np.where(sizes[classes] > 2, (rank + 0.5) / sizes[classes], -1).tolist()
    queue = [u for u in range(len(depth)) if depth[u] >= 0]
    for u in queue:
        for v in whole.neighbours[u]:
            if depth[v] < 0:
                depth[v] = depth[u]
                queue.append(v)
    return np.array(depth)


def distances(neighbours: list[list[int]], open_nodes: np.ndarray) -> np.ndarray:
    """Returns each open node's distance in edges from the first node of its connected part.

    Paths pass only through the nodes that the mask `open_nodes` marks. The others get 0.
    """
    distance = np.where(open_nodes, -1, 0).tolist()
    for root in range(len(distance)):
        if distance[root] < 0:
            distance[root], queue = 0, [root]
            for u in queue:
                for v in neighbours[u]:
                    if distance[v] < 0:
                        distance[v] = distance[u] + 1
                        queue.append(v)
    return np.array(distance, np.intp)


def _term_colours(whole: Packed, prices: np.ndarray) -> np.ndarray:
    """Returns for each term a hash of its table of costs, and of its holds' tables and prices."""
    of_holds = np.zeros(len(whole.table_index), np.uint64)
    np.add.at(
        of_holds,
        whole.holds.term,
        _hash_rows(whole.holds.table_index, whole.hold_prices(prices).view(np.uint64)),
    )
    return _hash_rows(whole.table_index, of_holds)


def _refine_once(whole: Packed, colours: np.ndarray, term_colours: np.ndarray) -> np.ndarray:
    """Returns new colours, each a hash of a node's colour and of its edges' and neighbours' colours."""
    u, v, edges = (column[len(colours) :] for column in (whole.u, whole.v, term_colours))
    surroundings = np.zeros(len(colours), np.uint64)
    np.add.at(surroundings, u, _hash_rows(edges, colours[v]))
    np.add.at(surroundings, v, _hash_rows(~edges, colours[u]))
    return _hash_rows(colours, surroundings)


def _hash_rows(*columns: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each row of these columns. A sum of such hashes stands for a multiset."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mixed += column.astype(np.uint64) + np.uint64(1)
        for _ in range(2):
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
    return mixed


def _classes(colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each item's class, numbered in order of appearance, and the first item of each class."""
    _, first, classes = np.unique(colours, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return np.argsort(order)[classes], first[order]
