"""Proposes what to recompute, from nothing to nearly everything.

Forward is cut into segments where little crosses, as between a transformer's blocks. A segment is left alone,
or only its cheap ops are recomputed, or all of it. The first segments go first: they hold memory the longest.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from funcpar.core.layout import replicated
from funcpar.ir.graph import BACKWARD, FORWARD, Graph
from funcpar.planner.request import Request
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, work

_CHEAP = 8
"""FLOPs per byte moved, below which an op is limited by memory and cheap to run again."""
_WORTH = (4, 16, 64)
"""How many times the bytes that cross a cut must be saved on each side of it. Larger gives longer
segments."""
_RUNGS = 4


def owners(graph: Graph) -> list[int]:
    """For each value, the one whose memory it uses: itself, unless it is a view."""
    owner = list(range(len(graph.values)))
    for node in graph.nodes:
        for value in node.results if node.is_view else ():
            owner[value] = owner[node.operands[0]]
    return owner


def ladder(request: Request) -> Iterator[frozenset[int]]:
    """Sets of forward nodes, each saving more memory for more time.

    Views are in all of them. They cost nothing to take again, and backward may then keep what they show in
    any layout, such as a weight before it was gathered.
    """
    graph = request.graph
    forward = [
        i for i, node in enumerate(graph.nodes) if node.phase == FORWARD and node.results and not node.draws
    ]
    yield (views := frozenset(i for i in forward if graph.nodes[i].is_view))
    if all(node.phase != BACKWARD for node in graph.nodes):
        return

    @functools.cache
    def is_cheap(bound: Bound) -> bool:
        operands, results = (
            tuple(replicated(m.ndim) for m in metas) for metas in (bound.call.operands, bound.call.results)
        )
        flops, moved, _ = work(bound, Strategy(operands, results), request.grid, request.hardware)
        return flops <= _CHEAP * moved

    seen = {views}
    for worth in _WORTH:
        segments = _segments(graph, forward, worth)
        counts = sorted({math.ceil(len(segments) * (i + 1) / _RUNGS) for i in range(_RUNGS)})
        cheap = [[i for i in segment if is_cheap(graph.nodes[i].bound)] for segment in segments]
        rungs = [cheap[:count] for count in counts] + [segments[:count] + cheap[count:] for count in counts]
        for rung in rungs if worth == _WORTH[0] else rungs[-1:]:
            if (chosen := views.union(*rung)) not in seen:
                seen.add(chosen)
                yield chosen


def _segments(graph: Graph, forward: list[int], worth: int) -> list[list[int]]:
    """The nodes of each segment whose results stay within it."""
    owner, count = owners(graph), len(graph.nodes)
    born = {value: i for i in forward for value in graph.nodes[i].results if owner[value] == value}
    last, saved = dict(born), set()
    for i, node in enumerate(graph.nodes):
        for value in filter(born.__contains__, map(owner.__getitem__, node.operands)):
            last.update({value: i}) if node.phase == FORWARD else saved.add(value)
    crossing, kept = np.zeros(count + 2), np.zeros(count + 2)
    for value, at in born.items():
        size = graph.values[value].nbytes
        crossing[at + 1] += size
        crossing[last[value] + 1] -= size
        kept[at + 1] += size * (value in saved)
    crossing, kept = crossing.cumsum(), kept.cumsum()

    # A cut at `i` falls just before node `i`. Before any activation exists, nothing crosses.
    cuts = [0, count]
    for at in sorted(forward, key=crossing.__getitem__):
        place = bisect.bisect_left(cuts, at)
        if min(kept[at] - kept[cuts[place - 1]], kept[cuts[place]] - kept[at]) > worth * crossing[at]:
            cuts.insert(place, at)
    segments = []
    for end, nodes in itertools.groupby(forward, lambda i: cuts[bisect.bisect_right(cuts, i)]):
        segments.append(
            [i for i in nodes if all(last.get(value, 0) < end for value in graph.nodes[i].results)]
        )
    return segments
