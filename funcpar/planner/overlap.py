"""Estimates what bucketing and overlap will take off a collective's time, before there is a timeline.

In a training step, a weight can be gathered ahead of its use and a gradient reduced behind the backward ops
that follow it. Without this the search would split activations to avoid collectives that cost almost nothing.
"""

from typing import NamedTuple

from funcpar.core.links import link_of
from funcpar.ir.graph import FORWARD, UPDATE, Graph
from funcpar.ir.loops.edges import makes_total
from funcpar.ir.regions import Region, backward_regions
from funcpar.ir.timeline.placement import MAX_BUCKETED_SIZE
from funcpar.planner.request import Request
from funcpar.rules.reshard import ReshardStep, row_of

_LATENCY_SAVED = 0.8
"""The part of a small collective's latency that a bucket is expected to save."""
_FORWARD_SHARE, _BACKWARD_SHARE = 1 / 3, 2 / 3
"""The parts of the computing behind which weights are prefetched, and behind which gradients are reduced."""


class OverlapBudget(NamedTuple):
    """Seconds of compute that can hide one value's collectives. With any budget, they can share a bucket."""

    seconds: float

    def price(self, step: ReshardStep, time: float, request: Request) -> float:
        """Returns how much of a step's `time` is expected to be added to the call's."""
        row = row_of(step)
        if row.collective is None:
            return time
        latency = link_of(request.hardware, request.grid, step.axes, row.collective).latency
        if time <= (1 + MAX_BUCKETED_SIZE) * latency:
            time -= _LATENCY_SAVED * latency
        available = self.seconds * (_FORWARD_SHARE if row.prefetched else _BACKWARD_SHARE)
        return time - request.hardware.overlap * min(time, available)


def overlap_budgets(request: Request, compute_time: float) -> dict[int, OverlapBudget]:
    """Returns the budgets of the weights, of the gradients, and of the values that an update touches.

    The compute time of one forward and backward pass is shared out among the weights by their sizes, and a
    gradient gets as much as a weight of its size. An update has nothing to hide behind.
    """
    graph = request.graph
    backwards = backward_regions(graph)
    if not backwards:
        return {}
    budgets = {}
    for node in graph.nodes:
        if node.phase == UPDATE:
            budgets.update(dict.fromkeys(node.operands + node.results, OverlapBudget(0.0)))

    replaced = {output.like for output in request.outputs if output.like is not None}
    weights = {value for node in graph.nodes if node.phase != UPDATE for value in node.operands} & replaced
    hidden = _with_casts(graph, weights)
    for region in backwards:
        hidden |= _unread_results(graph, region)
    seconds_per_byte = 0.0
    if request.hardware.overlap > 0:
        weight_bytes = sum(graph.values[value].nbytes for value in weights)
        passes = 1 if graph.loops else len(backwards)  # A loop cuts the one pass into several regions.
        seconds_per_byte = compute_time / passes / max(weight_bytes, 1)
    for value in hidden:
        budgets[value] = OverlapBudget(seconds_per_byte * graph.values[value].nbytes)
    budgets.update(dict.fromkeys(_at_edges_of_loops(graph), OverlapBudget(0.0)))
    return budgets


def _at_edges_of_loops(graph: Graph) -> set[int]:
    """Returns the values that are resharded just before or after a loop, with nothing to hide behind."""
    found: set[int] = set()
    for node in graph.nodes:
        # A gradient that forward has made is better reduced in backward, where `no_sync` can put that off.
        if makes_total(node) and not (graph.signature.has_backward and node.phase == FORWARD):
            found.update(node.results)
        elif node.in_time is None and not graph.loop_of_value.keys().isdisjoint(node.results):
            found.update(node.operands)
    return found


def _with_casts(graph: Graph, weights: set[int]) -> set[int]:
    """Returns the weights, what an op such as a cast makes from one of them alone, and views of those."""
    # Under autocast, a linear layer transposes its weight before it casts it.
    weights_and_views, found = set(weights), set(weights)
    for node in graph.nodes:
        if node.is_view and not weights_and_views.isdisjoint(node.operands):
            weights_and_views.update(node.results)
        sources = found if node.is_view else weights_and_views
        if len(node.operands) == 1 and node.operands[0] in sources:
            found.update(node.results)
    return found


def _unread_results(graph: Graph, region: Region) -> set[int]:
    """Returns the values that a region makes but does not compute with, and so never awaits."""
    made: set[int] = set()
    awaited: set[int] = set()
    for number in reversed(region.nodes):
        node = graph.nodes[number]
        if node.phase == region.kind:
            made.update(node.results)
        if makes_total(node):
            continue
        if not node.is_view or not awaited.isdisjoint(node.results):
            awaited.update(node.operands)
    return made - awaited
