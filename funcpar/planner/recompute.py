"""Proposes sets of forward ops for backward to run again, from nearly none to nearly all.

Each forward region is cut into segments where few bytes cross, as between a transformer's blocks. A segment
is left alone, or only its cheap ops are recomputed, or all of it is. The first segments of each region go
first, because their results are held the longest.

A block under `torch.utils.checkpoint` is recomputed already. Its second run is cut in the same way, for the
case that one block is too large, and no proposal makes forward keep a value that the block has dropped.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

from funcpar.ir.graph import FORWARD, RECOMPUTE, Graph
from funcpar.ir.liveness import Allocation, bytes_in_use, liveness_of
from funcpar.ir.regions import Region, backward_regions, regions_of, stretches_of_one_phase
from funcpar.planner.request import Request
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import whole_work

_CHEAP_FLOPS_PER_BYTE = 8
"""Below this, an op is limited by memory and cheap to run again."""
_SHORT_SEGMENTS, _LONGER_SEGMENTS = 4, (16, 64)
"""How many times the bytes that cross a cut must be saved on each side of it."""
_SHARES = (0.25, 0.5, 0.75, 1.0)
"""The shares of a region's segments that are tried in turn."""

Segment = list[int]
"""The numbers of the nodes in one stretch of forward whose results no later forward op reads."""


def recomputation_levels(request: Request) -> Iterator[frozenset[int]]:
    """Yields sets of forward nodes to recompute, each of which saves more memory for more time.

    Views are in all of them. They cost nothing to take again, and backward may then keep their operand in any
    layout, such as a weight before it was gathered.
    """
    graph = request.graph
    forwards = [region for region in regions_of(graph) if region.kind == FORWARD]
    views = frozenset(
        number for region in forwards for number in _repeatable(graph, region) if graph.nodes[number].is_view
    )
    yield views
    if not backward_regions(graph):
        return
    seen = {views}
    for nodes in _levels_with_checkpoints(request, forwards):
        level = views | nodes
        if level not in seen:
            seen.add(level)
            yield level


def _levels_with_checkpoints(request: Request, forwards: list[Region]) -> Iterator[set[int]]:
    """Yields the levels of forward, and then those that also cut the checkpointed blocks' second runs."""
    graph = request.graph
    segmenters = [_Segmenter(graph, region) for region in forwards]
    if not graph.has_checkpoints:
        yield from _levels(request, segmenters)
        return
    possible = _PossibleRecomputation(graph)
    yield from map(possible.among, _levels(request, segmenters))
    stretches = [each for region in backward_regions(graph) for each in stretches_of_one_phase(graph, region)]
    inner_segmenters = [_Segmenter(graph, stretch) for stretch in stretches if stretch.kind == RECOMPUTE]
    yield from _levels(request, inner_segmenters)
    yield from map(possible.among, _levels(request, segmenters + inner_segmenters))


class _PossibleRecomputation:
    """Knows the values that checkpointed blocks drop in forward, which no recomputed node may read."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        owner = liveness_of(graph).owner
        kept = {owner[value] for node in graph.nodes if node.phase != FORWARD for value in node.operands}
        in_blocks = [node for node in graph.nodes if node.phase == FORWARD and node.origin.checkpoints]
        dropped = {value for node in in_blocks for value in node.results} - kept
        self._dropped = {value for value in range(len(graph.values)) if owner[value] in dropped}

    def among(self, proposed: set[int]) -> set[int]:
        """Returns the proposed nodes that need no dropped value, except for those that they make again."""
        possible = set()
        missing: set[int] = set()
        for number, node in enumerate(self._nodes):
            if (number in proposed or node.is_view) and missing.isdisjoint(node.operands):
                possible.add(number)
            else:
                missing.update(self._dropped.intersection(node.results))
        return possible & proposed


def _levels(request: Request, segmenters: list["_Segmenter"]) -> Iterator[set[int]]:
    @functools.cache
    def is_cheap(bound: Bound) -> bool:
        flops, moved_bytes, _ = whole_work(bound, request.hardware)
        return flops <= _CHEAP_FLOPS_PER_BYTE * moved_bytes

    short = [segmenter.segments(_SHORT_SEGMENTS) for segmenter in segmenters]
    cheap = {
        number for number in _first_segments(short, 1.0) if is_cheap(request.graph.nodes[number].bound_rule)
    }
    for share in _SHARES:
        yield cheap & _first_segments(short, share)
    for share in _SHARES:
        yield cheap | _first_segments(short, share)
    for saving_ratio in _LONGER_SEGMENTS:
        yield _first_segments([segmenter.segments(saving_ratio) for segmenter in segmenters], 1.0)


def _first_segments(segments_by_region: list[list[Segment]], share: float) -> set[int]:
    """Returns the nodes in the first `share` of each region's segments."""
    nodes: set[int] = set()
    for segments in segments_by_region:
        nodes.update(*segments[: math.ceil(len(segments) * share)])
    return nodes


def _repeatable(graph: Graph, region: Region) -> list[int]:
    return [number for number in region.nodes if graph.nodes[number].is_repeatable]


class _Segmenter:
    """Cuts one forward region into segments. A cut at time `t` falls just before the region's node `t`."""

    def __init__(self, graph: Graph, region: Region) -> None:
        self._start, self._length = region.nodes.start, len(region.nodes)
        self._times = [number - self._start for number in _repeatable(graph, region)]
        liveness = liveness_of(graph, within=region.nodes)
        saved: set[int] = set()
        read_in_later_forward: set[int] = set()
        for node in graph.nodes[region.nodes.stop :]:
            readers = read_in_later_forward if node.phase == FORWARD else saved
            readers.update(liveness.owner[value] for value in node.operands)

        self._last_use = dict.fromkeys(self._times, 0)
        """For the node at each time, the last time at which forward needs the memory of its results."""
        crossing, kept = [], []
        for time in self._times:
            for value in graph.nodes[self._start + time].results:
                if liveness.owner[value] != value:
                    continue
                if value in read_in_later_forward:
                    # It stays alive wherever the cuts fall, as a running sum of gradients does.
                    self._last_use[time] = self._length
                    continue
                size, last_use = graph.values[value].nbytes, liveness.last_use[value]
                self._last_use[time] = max(self._last_use[time], last_use)
                crossing.append(Allocation(size, time + 1, last_use))
                if value in saved:
                    kept.append(Allocation(size, time + 1, self._length))
        self._crossing_bytes = bytes_in_use(crossing, self._length + 1)
        """For a cut at each time, the bytes that are made before it and read by forward after it."""
        self._saved_bytes = bytes_in_use(kept, self._length + 1)
        """For a cut at each time, the bytes that are made before it and kept for backward."""

    def segments(self, saving_ratio: int) -> list[Segment]:
        """Cuts wherever each side saves more than `saving_ratio` times the bytes that cross the cut."""
        crossing, saved = self._crossing_bytes, self._saved_bytes
        cuts = [0, self._length]
        for time in sorted(self._times, key=crossing.__getitem__):
            index = bisect.bisect_right(cuts, time)
            saved_before = saved[time] - saved[cuts[index - 1]]
            saved_after = saved[cuts[index]] - saved[time]
            if min(saved_before, saved_after) > saving_ratio * crossing[time]:
                cuts.insert(index, time)

        def next_cut(time: int) -> int:
            return cuts[bisect.bisect_right(cuts, time)]

        return [
            [self._start + time for time in times if self._last_use[time] < end]
            for end, times in itertools.groupby(self._times, next_cut)
        ]
