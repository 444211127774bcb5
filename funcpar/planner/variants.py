"""Lists the graphs that the search may solve for a request: with some ops recomputed, and with loops."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from funcpar.ir.graph import Node
from funcpar.ir.loops import Slicing, with_loops
from funcpar.ir.merges import with_merges
from funcpar.ir.passes import with_recomputation
from funcpar.planner.memory import peak_if_divided
from funcpar.planner.recompute import recomputation_levels
from funcpar.planner.request import Request
from funcpar.planner.slicings import SliceableDimension, batch_of, dimensions_of_largest, made_for_later_loops

_NOTABLE_SAVING = 0.75
"""With a given count of microbatches, a later loop recomputes forward if that cuts the peak to this share."""
_LARGEST_VALUES_SHARE = 0.05
"""A value that takes less of the peak is not worth a loop of its own."""
_FEW_TURNS, _MORE_TURNS = 4, (16, 64, 256)
"""The counts for a loop around the largest value. Each turn costs a pass over a weight's gradient."""

Recomputed = frozenset[int]


class Variant(NamedTuple):
    """A request whose graph has these forward nodes recomputed, and runs in these slices."""

    request: Request
    recomputed: Recomputed
    slicing: Slicing | None
    ideal_peak: float
    """The peak if every unpinned value were split over all ranks, and never gathered."""


class Variants:
    """Makes the variants of one request. A *family* of them goes from the quickest to the leanest."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._merged = functools.cache(lambda nodes: with_merges(with_recomputation(request.graph, nodes)))
        self._variant = functools.cache(self._make)
        self._for_later_loops = functools.cache(functools.partial(made_for_later_loops, request.graph))
        self._given: Slicing | None = None
        """The slicing into the number of microbatches that the caller has asked for."""
        if (request.microbatches or 1) > 1 and self._batch:
            assert request.microbatches
            self._given = self._batch.into(request.microbatches, request.grid)

    def unlimited(self) -> Variant:
        """Returns the variant for the case that memory is plentiful."""
        plain = self._variant(frozenset(), self._given)
        if self._given is None or not self._for_later_loops(self._given):
            return plain
        recomputing = self._variant(self._for_later_loops(self._given), self._given)
        return recomputing if recomputing.ideal_peak <= _NOTABLE_SAVING * plain.ideal_peak else plain

    def families(self) -> Iterator[Iterator[Variant]]:
        """Yields the variants with just the loops that were asked for, then any with the planner's."""
        yield self._recomputing_more(self._given)
        if self._request.microbatches is None:
            yield self._with_more_microbatches()
            yield self._around_largest_value(_FEW_TURNS)
            yield itertools.chain.from_iterable(map(self._around_largest_value, _MORE_TURNS))

    def leanest(self) -> list[Variant]:
        """Returns the variant that should need the least memory, and then any with loops that should need
        less still. They do not depend on the limit."""
        found = [min(self._recomputing_more(self._given), key=lambda variant: variant.ideal_peak)]
        if self._finest:
            looping = [*self._recomputing_more(self._finest), *self._around_largest_value(_MORE_TURNS[-1])]
            leanest = min(looping, key=lambda variant: variant.ideal_peak)
            if leanest.ideal_peak < found[0].ideal_peak:
                found.append(leanest)
        return found

    def others_for_least_memory(self) -> list[Variant]:
        """Returns more variants that do not depend on the limit, from the one with the least ideal peak."""
        found = list(self._recomputing_more(self._given))
        if self._finest:
            found += [*self._recomputing_more(self._finest), *self._around_largest_value(_FEW_TURNS)]
        leanest = [variant.request.graph for variant in self.leanest()]
        by_graph = {
            variant.request.graph: variant for variant in found if variant.request.graph not in leanest
        }
        return sorted(by_graph.values(), key=lambda variant: variant.ideal_peak)

    def obstacle(self) -> Node | None:
        """Returns an op that needs the whole batch, and so keeps microbatches from running in one loop."""
        loops = self._variant(frozenset(), self._given or self._finest).request.graph.loops
        return next((loop.obstacle for loop in loops if loop.obstacle), None)

    @functools.cached_property
    def _levels(self) -> list[Recomputed]:
        return list(recomputation_levels(self._request))

    @functools.cached_property
    def _batch(self) -> SliceableDimension | None:
        return batch_of(self._merged(frozenset()))

    @property
    def _finest(self) -> Slicing | None:
        """The slicing with the most turns, if the planner may choose it."""
        if self._request.microbatches is not None or self._batch is None:
            return None
        return self._batch.into(self._batch.size, self._request.grid)

    def _make(self, recomputed: Recomputed, slicing: Slicing | None) -> Variant:
        request = self._request.for_graph(with_loops(self._merged(recomputed), slicing))
        return Variant(request, recomputed, slicing, peak_if_divided(request, math.prod(self._request.grid)))

    def _recomputing_more(self, slicing: Slicing | None) -> Iterator[Variant]:
        for_later_loops = self._for_later_loops(slicing) if slicing else frozenset()
        levels = [level | for_later_loops for level in self._levels]
        if not (slicing and slicing is self._given and self.unlimited().recomputed):
            levels.insert(0, self._levels[0])
        for level in dict.fromkeys(levels):
            yield self._variant(level, slicing)

    def _with_more_microbatches(self) -> Iterator[Variant]:
        """Halves the microbatch while each rank keeps a part of it, then recomputes, then halves again."""
        batch, grid = self._batch, self._request.grid
        if batch is None:
            return
        parts = batch.part_counts(grid)[-1]
        sizes = [parts << power for power in reversed(range((batch.size // parts - 1).bit_length()))]
        shared = list(dict.fromkeys(batch.into(math.ceil(batch.size / size), grid) for size in sizes))
        if shared:
            views = self._levels[0]
            yield from self._from_first_to_fit(views, shared)
            if for_later_loops := self._for_later_loops(shared[-1]):
                yield from self._from_first_to_fit(views | for_later_loops, shared)
            yield from self._recomputing_more(shared[-1])
        for size in reversed(range((parts - 1).bit_length())):
            yield from self._recomputing_more(batch.into(math.ceil(batch.size / 2**size), grid))

    def _from_first_to_fit(self, recomputed: Recomputed, slicings: Sequence[Slicing]) -> Iterator[Variant]:
        """Skips the slicings that cannot fit by bisection, so that a larger batch takes hardly more time."""

        def may_fit(slicing: Slicing) -> bool:
            variant = self._variant(recomputed, slicing)
            return variant.ideal_peak <= variant.request.memory_limit

        for slicing in slicings[bisect.bisect_left(slicings, True, key=may_fit) :]:
            yield self._variant(recomputed, slicing)

    def _around_largest_value(self, turns: int) -> Iterator[Variant]:
        """Yields the variants in which only the largest values are sliced, such as logits."""
        request, views = self._request, self._levels[0]
        least_bytes = _LARGEST_VALUES_SHARE * self._variant(views, None).ideal_peak * math.prod(request.grid)
        dimensions = dimensions_of_largest(self._merged(frozenset()), least_bytes)
        if not dimensions:
            return
        slicings = [each.into(turns, request.grid) for each in dimensions]
        best = min((self._variant(views, each) for each in slicings), key=lambda variant: variant.ideal_peak)
        if best.ideal_peak < self._variant(views, None).ideal_peak:
            yield from self._recomputing_more(best.slicing)
