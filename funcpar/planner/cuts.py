"""Finds the `outer` and `inner` with which each factor is worth splitting.

A matmul cannot know that its columns are three projections of twelve heads; the `split` and `view` that
follow it do. Dimensions that share a factor form a class, and cuts flow between classes wherever a
dimension merges several factors.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator

from funcpar.core.layout import Grid, Layout
from funcpar.ir.graph import Graph
from funcpar.rules.interpreter import Cut, widen

_MOST = 8
"""Cuts per class. Reshapes that feed each other could otherwise produce every pair of divisors."""

Seed = tuple[int, int, Cut]
"""A value, one of its dimensions, and a cut that someone asked for."""


class Classes:
    """The classes of a graph's dimensions, `(value, dim)`, and of its factors, `(node, name)`."""

    def __init__(self, graph: Graph, grid: Grid) -> None:
        self._ranks = math.prod(grid)
        self._parent: dict[Hashable, Hashable] = {}
        merges: list[tuple[Hashable, Hashable, list[int], int]] = []
        sizes: dict[Hashable, int] = {
            (v, d): n for v, meta in enumerate(graph.values) for d, n in enumerate(meta.shape)
        }
        for number, node in enumerate(graph.nodes):
            bound = node.bound
            sizes.update(((number, factor), bound.sizes[factor]) for factor in bound.splittable)
            for value, term in zip(node.operands + node.results, bound.operands + bound.results):
                for dim, factors in enumerate(term):
                    lengths = [bound.sizes[factor] for factor in factors]
                    for at, factor in enumerate(factors):
                        if factor not in bound.splittable:
                            continue
                        if lengths[at] == math.prod(lengths):
                            self._parent[self.find((number, factor))] = self.find((value, dim))
                        else:
                            merges.append(((value, dim), (number, factor), lengths, at))
        self._sizes = {self.find(member): size for member, size in sizes.items()}
        self._wider: dict[Hashable, dict[tuple[Hashable, tuple[int, ...], int], None]] = defaultdict(dict)
        self._narrower: dict[Hashable, dict[tuple[Hashable, tuple[int, ...], int], None]] = defaultdict(dict)
        for merged, part, lengths, at in merges:
            self._wider[self.find(part)][self.find(merged), tuple(lengths), at] = None
            self._narrower[self.find(merged)][self.find(part), tuple(lengths), at] = None

    def find(self, member: Hashable) -> Hashable:
        while (parent := self._parent.get(member, member)) != member:
            self._parent[member] = member = self._parent.get(parent, parent)
        return member

    def cuts(self, seeds: Iterable[Seed], plain: bool) -> dict[Hashable, tuple[Cut, ...]]:
        """Each class's cuts: what follows from the seeds and, if `plain`, from splitting any class
        plainly."""
        found: dict[Hashable, list[Cut]] = defaultdict(list)
        queue = deque((root, (1, 1)) for root in self._sizes if plain)
        queue.extend((self.find((value, dim)), cut) for value, dim, cut in seeds)
        while queue:
            root, (outer, inner) = queue.popleft()
            n, rest = divmod(self._sizes[root], outer * inner)
            cut = (outer, 1 if n % self._ranks == 0 else inner)  # `inner` matters only for uneven pieces
            if rest or n < 2 or cut in found[root] or len(found[root]) >= _MOST:
                continue
            found[root].append(cut)
            queue.extend((merged, widen(lengths, at, cut)) for merged, lengths, at in self._wider[root])
            for part, lengths, at in self._narrower[root]:
                before, after = widen(lengths, at, (1, 1))
                if outer % before == 0:
                    queue.append((part, (outer // before, cut[1] // after if cut[1] % after == 0 else 1)))
        return {root: tuple(sorted(cuts)) for root, cuts in found.items()}


def seeds_of(value: int, layout: Layout, grid: Grid) -> Iterator[tuple[int, Seed]]:
    """Each axis of a layout, with its split restated as a cut of the whole dimension."""
    for dim, splits in enumerate(layout.dims):
        for at, split in enumerate(splits):
            coarser = math.prod(grid[earlier.axis] for earlier in splits[:at] if earlier.outer < split.outer)
            yield split.axis, (value, dim, (split.outer * coarser, split.inner))
