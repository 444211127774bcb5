"""Finds the cuts that are worth trying for each dimension. A cut is a split's `outer` and `inner`.

A matmul cannot know that its columns are three projections of twelve heads; the `split` and `view` that
follow it do. So dimensions that share a factor of some op's rule are put in one class, and cuts flow between
classes wherever a dimension merges several factors.
"""

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from funcpar.core.layout import Grid, Layout
from funcpar.core.turns import without_turns
from funcpar.ir.graph import Graph
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Cut, widen

_MAX_CUTS_PER_CLASS = 8
"""Reshapes that feed each other could otherwise produce every pair of divisors."""
_PLAIN: Cut = (1, 1)


class PinnedCut(NamedTuple):
    """A cut that the caller asked for, of one dimension of one value."""

    value: int
    dim: int
    cut: Cut


class _Merge(NamedTuple):
    """Says that the dimension `whole` is a product of factors of these lengths, one of which is `part`."""

    whole: int
    part: int
    lengths: tuple[int, ...]
    part_index: int


class _Filling(NamedTuple):
    """Says that one of an op's splittable factors lies in one dimension of an operand or a result."""

    tensor: int
    dim: int
    factor: int
    lengths: tuple[int, ...]
    """The lengths of all the dimension's factors, or none if this one fills it."""
    part_index: int


class DimensionClasses:
    """Groups a graph's dimensions and its ops' splittable factors. A class is a number.

    All the dimensions are numbered, and then all the factors. A class takes the number of its first member.
    """

    def __init__(self, graph: Graph, grid: Grid) -> None:
        self._ranks = math.prod(grid)
        bounds = [node.bound_rule for node in graph.nodes]
        self._sizes = [size for meta in graph.values for size in meta.shape]
        self._first_dim = list(itertools.accumulate((meta.ndim for meta in graph.values), initial=0))
        factor_counts = (len(bound.splittable) for bound in bounds)
        self._first_factor = list(itertools.accumulate(factor_counts, initial=len(self._sizes)))
        self._sizes += [bound.sizes[factor] for bound in bounds for factor in bound.splittable]

        equal: list[tuple[int, int]] = []
        merges = []
        fillings_of = functools.cache(_fillings)
        for node, first_factor in zip(graph.nodes, self._first_factor):
            values = node.operands + node.results
            for tensor, dim, factor, lengths, index in fillings_of(node.bound_rule):
                pair = self._first_dim[values[tensor]] + dim, first_factor + factor
                if lengths:
                    merges.append((*pair, lengths, index))
                else:
                    equal.append(pair)
        self._classes = _first_of_connected(equal, len(self._sizes))
        self._stripes = self._find_stripes(graph, math.prod(without_turns(grid)))

        self._merges_by_part: dict[int, list[_Merge]] = defaultdict(list)
        self._merges_by_whole: dict[int, list[_Merge]] = defaultdict(list)
        classes = self._classes
        of_classes = (
            (classes[whole], classes[part], lengths, index) for whole, part, lengths, index in merges
        )
        for merge in map(_Merge._make, dict.fromkeys(of_classes)):
            self._merges_by_part[merge.part].append(merge)
            self._merges_by_whole[merge.whole].append(merge)

    def of_dims(self, value: int) -> list[int]:
        """Returns the class of each of a value's dimensions."""
        return self._classes[self._first_dim[value] : self._first_dim[value + 1]]

    def of_factors(self, number: int) -> list[int]:
        """Returns the class of each of a node's splittable factors."""
        return self._classes[self._first_factor[number] : self._first_factor[number + 1]]

    def cuts(
        self, pinned: Iterable[PinnedCut], with_plain_splits: bool, with_stripes: bool = False
    ) -> dict[int, tuple[Cut, ...]]:
        """Returns each class's cuts: all that follow from the pinned ones, and from plain splits if asked.

        `with_stripes` adds those that even out an op's work, wherever its factor may be split plainly.
        """
        queue: deque[tuple[int, Cut]] = deque()
        if with_plain_splits:
            queue.extend((root, _PLAIN) for root in dict.fromkeys(self._classes))
        queue.extend((self.of_dims(value)[dim], cut) for value, dim, cut in pinned)
        found: dict[int, list[Cut]] = defaultdict(list)
        while queue:
            root, (outer, inner) = queue.popleft()
            chunked_length, remainder = divmod(self._sizes[root], outer * inner)
            if chunked_length % self._ranks == 0:
                inner = 1  # it matters only for uneven pieces
            cut = (outer, inner)
            if (
                remainder
                or chunked_length < 2
                or cut in found[root]
                or len(found[root]) >= _MAX_CUTS_PER_CLASS
            ):
                continue
            found[root].append(cut)
            if cut == _PLAIN and with_stripes:
                queue.extend((root, (stripes, 1)) for stripes in self._stripes[root])
            for merge in self._merges_by_part[root]:
                queue.append((merge.whole, widen(merge.lengths, merge.part_index, cut)))
            for merge in self._merges_by_whole[root]:
                size_before, size_after = widen(merge.lengths, merge.part_index, _PLAIN)
                if outer % size_before == 0:
                    part_inner = inner // size_after if inner % size_after == 0 else 1
                    queue.append((merge.part, (outer // size_before, part_inner)))
        return {root: tuple(sorted(cuts)) for root, cuts in found.items()}

    def _find_stripes(self, graph: Graph, ranks: int) -> dict[int, set[int]]:
        found = defaultdict(set)
        for number, node in enumerate(graph.nodes):
            rule = node.bound_rule.rule
            if rule and rule.stripes:
                stripes = rule.stripes(node.call, ranks)
                for factor, root in zip(node.bound_rule.splittable, self.of_factors(number)):
                    if factor in stripes:
                        found[root].add(stripes[factor])
        return found


def _fillings(bound: Bound) -> list[_Filling]:
    splittable, found = list(bound.splittable), []
    for tensor, term in enumerate(bound.operands + bound.results):
        for dim, factors in enumerate(term):
            lengths = tuple(bound.sizes[factor] for factor in factors)
            for index, factor in enumerate(factors):
                if factor in splittable:
                    shared = () if lengths[index] == math.prod(lengths) else lengths
                    found.append(_Filling(tensor, dim, splittable.index(factor), shared, index))
    return found


def _first_of_connected(pairs: list[tuple[int, int]], count: int) -> list[int]:
    """Returns, for each of so many members, the first one that the pairs connect it with."""
    from scipy.sparse import csgraph, csr_matrix  # here, to keep `import funcpar` quick

    ends = np.array(pairs, dtype=np.int32).reshape(-1, 2).T
    links = csr_matrix((np.ones(len(pairs)), tuple(ends)), shape=(count, count))
    _, labels = csgraph.connected_components(links, directed=False)
    _, firsts = np.unique(labels, return_index=True)
    return firsts[labels].tolist()


def pinned_cuts(value: int, layout: Layout, grid: Grid) -> Iterator[tuple[int, PinnedCut]]:
    """Yields each axis that splits a pinned value, with its split as a cut of the whole dimension."""
    for dim, splits in enumerate(layout.dims):
        for index, split in enumerate(splits):
            coarser = math.prod(
                grid[earlier.axis] for earlier in splits[:index] if earlier.outer < split.outer
            )
            yield split.axis, PinnedCut(value, dim, (split.outer * coarser, split.inner))
