"""Proposes the dimensions along which a graph's loops may go: its batch, or the rows of its largest value."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from funcpar.core.layout import Grid
from funcpar.ir.dimensions import DimensionClasses, PinnedCut
from funcpar.ir.graph import BACKWARD, FORWARD, Graph
from funcpar.ir.liveness import liveness_of
from funcpar.ir.loops import Slicing
from funcpar.ir.loops.early_backward import early_nodes
from funcpar.ir.loops.placement import is_loop, place_nodes

_MOST_TURNS = 4096
_MOST_CANDIDATES = 12
_NEARLY_ALL = 0.9
"""A dimension may be the batch if it reaches this share of the bytes that the most far-reaching one does."""
_WEIGHT_OF_CASTS = 1e-3
"""What is made from one input alone counts for little, since it may be a weight's cast."""
_LARGE_SHARE = 4
"""A loop around the largest value takes in those that are at most so many times smaller."""


class SliceableDimension(NamedTuple):
    """Dimensions of one size that are sliced together. Each is a value, and one of its dimensions."""

    dims: tuple[tuple[int, int], ...]
    size: int
    least_bytes: int = 0

    def into(self, turns: int, grid: Grid) -> Slicing:
        """Returns the slicing into so many turns, or as many as there can be. Where it can, it gives each
        rank a part of every slice."""
        turns = min(turns, self.size, _MOST_TURNS)
        outer = max(parts for parts in self.part_counts(grid) if self.size // parts >= turns)
        return Slicing(turns, self.dims, outer, self.least_bytes)

    def part_counts(self, grid: Grid) -> list[int]:
        """Returns the numbers of equal parts into which some of the mesh's axes divide it, sorted."""
        subsets = (axes for count in range(len(grid) + 1) for axes in itertools.combinations(grid, count))
        return sorted(parts for parts in set(map(math.prod, subsets)) if self.size % parts == 0)


class _Candidate(NamedTuple):
    """A dimension of the first value in its class, and the values of forward that a cut of it reaches."""

    value: int
    dim: int
    size: int
    reached: frozenset[int]


def batch_of(graph: Graph) -> SliceableDimension | None:
    """Returns the batch: a dimension that nearly all of forward's values have, with the fewest loops.

    A model with several towers has such a dimension in each.
    """
    weights = _weights(graph)
    candidates = list(_candidates(graph, weights))
    if not candidates:
        return None

    def bytes_reached(candidate: _Candidate) -> float:
        return sum(weights[value] for value in candidate.reached)

    def rank_of(candidate: _Candidate) -> tuple[int, int, bool, int]:
        depths = place_nodes(graph, Slicing(2, ((candidate.value, candidate.dim),)), pauses=False).depths
        loops = len(set(filter(is_loop, depths)))
        # A sequence is the first dimension too, but only of a vector such as its positions.
        is_of_vector = graph.values[candidate.value].ndim == 1
        return loops or len(depths), candidate.dim, is_of_vector, candidate.size

    most = max(map(bytes_reached, candidates))
    best = min((each for each in candidates if bytes_reached(each) >= _NEARLY_ALL * most), key=rank_of)
    dims, reached = [(best.value, best.dim)], set(best.reached)
    for each in candidates:
        if (each.dim, each.size) == (best.dim, best.size) and reached.isdisjoint(each.reached):
            dims.append((each.value, each.dim))
            reached |= each.reached
    return SliceableDimension(tuple(dims), best.size)


def _weights(graph: Graph) -> dict[int, float]:
    """Returns the bytes that slicing each value of forward is worth."""
    # For each value, the one input that it is made from, or None if there are several.
    source: dict[int, int | None] = {value: value for value in range(graph.input_count)}
    weights = {}
    # A gradient may need nothing of forward, as that of a linear function does not.
    has_forward = any(node.phase == FORWARD and node.operands and not node.is_view for node in graph.nodes)
    phase = FORWARD if has_forward else BACKWARD
    for node in graph.nodes:
        sources = {source[value] for value in node.operands}
        only_source = sources.pop() if len(sources) == 1 else None
        source.update(dict.fromkeys(node.results, only_source))
        if node.phase == phase and not node.is_view:
            for value in node.results:
                weights[value] = graph.values[value].nbytes * (1 if only_source is None else _WEIGHT_OF_CASTS)
    return weights


def _candidates(graph: Graph, weights: dict[int, float]) -> Iterator[_Candidate]:
    classes = DimensionClasses(graph, (2,))
    members: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for value in weights:
        for dim, size in enumerate(graph.values[value].shape):
            if size > 1:
                members[classes.of_dims(value)[dim]].append((value, dim))
    own_bytes = Counter({root: sum(weights[value] for value, _ in dims) for root, dims in members.items()})
    # An input's first dimension may be the batch even if only views of it are, as when rows are flattened.
    firsts = {
        classes.of_dims(value)[0]: (value, 0)
        for value in range(graph.input_count)
        if graph.values[value].ndim
    }
    roots = {root: members[root][0] for root, _ in own_bytes.most_common(_MOST_CANDIDATES)} | firsts
    for value, dim in roots.values():
        cuts = classes.cuts([PinnedCut(value, dim, (1, 1))], with_plain_splits=False)
        reached = frozenset(each for root in cuts for each, _ in members.get(root, ()))
        if reached:
            yield _Candidate(value, dim, graph.values[value].shape[dim], reached)


def dimensions_of_largest(graph: Graph, least_bytes: float) -> list[SliceableDimension]:
    """Returns the dimensions of forward's largest value and of its views, if it has so many bytes."""
    made = [
        value for node in graph.nodes if node.phase == FORWARD and not node.is_view for value in node.results
    ]
    largest = max((graph.values[value] for value in made), key=lambda meta: meta.nbytes, default=None)
    if largest is None or largest.nbytes < least_bytes:
        return []
    found: dict[tuple[int, int], SliceableDimension] = {}
    for node in graph.nodes:
        for value in node.results:
            meta = graph.values[value]
            if meta.numel == largest.numel:
                for dim, size in enumerate(meta.shape):
                    if size > 1:
                        sliceable = SliceableDimension(((value, dim),), size, largest.nbytes // _LARGE_SHARE)
                        found.setdefault((dim, size), sliceable)
    return list(found.values())


def made_for_later_loops(graph: Graph, slicing: Slicing) -> frozenset[int]:
    """Returns the forward nodes to recompute, so that a loop keeps nothing whole for a later one.

    What a stretch between the loops reads is kept all the same, and so is not made again.
    """
    pauses = graph.signature.has_backward and not early_nodes(graph, slicing)
    depths, owner = place_nodes(graph, slicing, pauses).depths, liveness_of(graph).owner
    made_at = {value: depth for node, depth in zip(graph.nodes, depths) for value in node.results}
    kept, cut_off = {owner[value] for value in graph.outputs}, set()
    for node, depth in zip(graph.nodes, depths):
        for value in node.operands:
            if made_at.get(owner[value], depth) == depth:
                continue
            if node.phase != FORWARD and is_loop(depth):
                cut_off.add(made_at[owner[value]])
            else:
                kept.add(owner[value])
    return frozenset(
        number
        for number, (node, depth) in enumerate(zip(graph.nodes, depths))
        if node.phase == FORWARD and is_loop(depth) and depth in cut_off
        if node.is_repeatable and kept.isdisjoint(node.results)
    )
