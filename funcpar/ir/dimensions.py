"""Finds the cuts that are worth trying for each dimension. A cut is a split's `outer` and `inner`.

A matmul cannot know that its columns are three projections of twelve heads; the `split` and `view` that
follow it do. So dimensions that share a factor of some op's rule are put in one class, and cuts flow between
classes wherever a dimension merges several factors.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from funcpar.core.layout import Grid, Layout
from funcpar.core.turns import without_turns
from funcpar.ir.graph import Graph, Node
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

    whole: Hashable
    part: Hashable
    lengths: tuple[int, ...]
    part_index: int


class DimensionClasses:
    """Groups a graph's dimensions, `(value, dim)`, and its ops' factors, `(node, name)`, by union-find."""

    def __init__(self, graph: Graph, grid: Grid) -> None:
        self._ranks = math.prod(grid)
        self._parent: dict[Hashable, Hashable] = {}
        sizes: dict[Hashable, int] = {}
        for value, meta in enumerate(graph.values):
            for dim, size in enumerate(meta.shape):
                sizes[value, dim] = size
        merges: list[_Merge] = []
        for number, node in enumerate(graph.nodes):
            for factor in node.bound_rule.splittable:
                sizes[number, factor] = node.bound_rule.sizes[factor]
            merges += self._unite(number, node)
        self._sizes = {self.find(member): size for member, size in sizes.items()}
        self._stripes = self._find_stripes(graph, math.prod(without_turns(grid)))

        self._merges_by_part: dict[Hashable, list[_Merge]] = defaultdict(list)
        self._merges_by_whole: dict[Hashable, list[_Merge]] = defaultdict(list)
        of_classes = (
            _Merge(self.find(whole), self.find(part), lengths, index)
            for whole, part, lengths, index in merges
        )
        for merge in dict.fromkeys(of_classes):
            self._merges_by_part[merge.part].append(merge)
            self._merges_by_whole[merge.whole].append(merge)

    def find(self, member: Hashable) -> Hashable:
        """Returns the member that stands for this one's class."""
        while (parent := self._parent.get(member, member)) != member:
            grandparent = self._parent.get(parent, parent)
            self._parent[member] = grandparent
            member = grandparent
        return member

    def cuts(
        self, pinned: Iterable[PinnedCut], with_plain_splits: bool, with_stripes: bool = False
    ) -> dict[Hashable, tuple[Cut, ...]]:
        """Returns each class's cuts: all that follow from the pinned ones, and from plain splits if asked.

        `with_stripes` adds those that even out an op's work, wherever its factor may be split plainly.
        """
        queue: deque[tuple[Hashable, Cut]] = deque()
        if with_plain_splits:
            queue.extend((root, _PLAIN) for root in self._sizes)
        queue.extend((self.find((value, dim)), cut) for value, dim, cut in pinned)
        found: dict[Hashable, list[Cut]] = defaultdict(list)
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

    def _find_stripes(self, graph: Graph, ranks: int) -> dict[Hashable, set[int]]:
        found = defaultdict(set)
        for number, node in enumerate(graph.nodes):
            rule = node.bound_rule.rule
            for factor, stripes in (rule.stripes(node.call, ranks) if rule and rule.stripes else {}).items():
                found[self.find((number, factor))].add(stripes)
        return found

    def _unite(self, number: int, node: Node) -> list[_Merge]:
        """Unites each factor of a node with the dimensions that it fills, and returns the other cases."""
        bound = node.bound_rule
        merges = []
        for value, term in zip(node.operands + node.results, bound.operands + bound.results):
            for dim, factors in enumerate(term):
                lengths = [bound.sizes[factor] for factor in factors]
                for index, factor in enumerate(factors):
                    if factor not in bound.splittable:
                        continue
                    if lengths[index] == math.prod(lengths):
                        self._parent[self.find((number, factor))] = self.find((value, dim))
                    else:
                        merges.append(_Merge((value, dim), (number, factor), tuple(lengths), index))
        return merges


def pinned_cuts(value: int, layout: Layout, grid: Grid) -> Iterator[tuple[int, PinnedCut]]:
    """Yields each axis that splits a pinned value, with its split as a cut of the whole dimension."""
    for dim, splits in enumerate(layout.dims):
        for index, split in enumerate(splits):
            coarser = math.prod(
                grid[earlier.axis] for earlier in splits[:index] if earlier.outer < split.outer
            )
            yield split.axis, PinnedCut(value, dim, (split.outer * coarser, split.inner))
