"""Estimates what bucketing and overlap will take off a collective's time, before there is a timeline.

In a training step, a weight can be gathered ahead of its use and a gradient reduced behind the backward ops
that follow it. Without this the search would split activations to avoid collectives that cost almost nothing.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.core.links import link_of
from funcpar.ir.graph import FORWARD, RECOMPUTE, UPDATE, Graph
from funcpar.ir.loops.edges import makes_total
from funcpar.ir.regions import Region, backward_regions
from funcpar.ir.timeline.arrange import LAUNCHES_FOR_COLLECTIVE
from funcpar.ir.timeline.placement import MAX_BUCKETED_SIZE
from funcpar.planner.request import Request
from funcpar.rules.reshard import RESHARDS

_LATENCY_SAVED = 0.8
"""The part of a small collective's latency that a bucket is expected to save."""
_FORWARD_SHARE, _BACKWARD_SHARE = 1 / 3, 2 / 3
"""The parts of the computing behind which weights are prefetched, and behind which gradients are reduced."""


class Guess(NamedTuple):
    """What one search assumes about the timeline that its answer will have."""

    hiding: float = 1.0
    """The compute that can hide a value's collectives, as a multiple of that value's fair share."""
    is_host_bound: bool = False
    """Whether the device waits for the host, so that no kernel takes less than the time to launch it."""


class OverlapBudget(NamedTuple):
    """Seconds of compute that can hide one value's collectives. With any budget, they can share a bucket."""

    for_prefetch: float = 0.0
    for_others: float = 0.0


def step_price(
    request: Request,
    guess: Guess,
    budget: OverlapBudget | None,
    kind: str,
    axes: tuple[int, ...],
    time: float,
    packing: float,
) -> float:
    """Returns how much of a reshard step's `time` and `packing` is expected to be added to the call's."""
    row, hardware = RESHARDS[kind], request.hardware
    launches = LAUNCHES_FOR_COLLECTIVE if row.collective else 1
    if row.collective and budget is not None:
        link = link_of(hardware, request.grid, axes, row.collective)
        if time <= link.time(MAX_BUCKETED_SIZE * link.small_bytes):
            time -= _LATENCY_SAVED * link.latency
            launches = 0
        time -= hardware.overlap * min(time, budget.for_prefetch if row.prefetched else budget.for_others)
    time += packing
    return max(time, launches * hardware.host_time) if guess.is_host_bound else time


def overlap_budgets(request: Request, guess: Guess, op_times: Sequence[float]) -> dict[int, OverlapBudget]:
    """Returns the budgets of the weights, of the gradients, and of the values that an update touches.

    The compute time of one forward and backward pass is shared out among the weights by their sizes, and a
    gradient gets as much as a weight of its size. But the first weights have little before them to hide
    behind, the last gradients little after them, and an update nothing.
    """
    graph = request.graph
    backwards = backward_regions(graph)
    if not backwards:
        return {}
    budgets = {}
    for node in graph.nodes:
        if node.phase == UPDATE:
            budgets.update(dict.fromkeys(node.operands + node.results, OverlapBudget()))

    replaced = {output.like for output in request.outputs if output.like is not None}
    weights = {value for node in graph.nodes if node.phase != UPDATE for value in node.operands} & replaced
    gradients = set().union(*(_unread_results(graph, region) for region in backwards))
    in_pass = [0 if node.phase in (RECOMPUTE, UPDATE) else time for node, time in zip(graph.nodes, op_times)]
    seconds_per_byte = 0.0
    if request.hardware.overlap > 0:
        weight_bytes = sum(graph.values[value].nbytes for value in weights)
        passes = 1 if graph.loops else len(backwards)  # A loop cuts the one pass into several regions.
        seconds_per_byte = guess.hiding * sum(in_pass) / passes / max(weight_bytes, 1)
    clock = list(itertools.accumulate(in_pass, initial=0.0))
    first_needed, made = _times_of_values(graph, clock)
    for value in _with_casts(graph, weights) | gradients:
        seconds = seconds_per_byte * graph.values[value].nbytes
        budgets[value] = OverlapBudget(
            min(_FORWARD_SHARE * seconds, first_needed.get(value, clock[-1])),
            min(_BACKWARD_SHARE * seconds, clock[-1] - made.get(value, 0)),
        )
    budgets.update(dict.fromkeys(_at_edges_of_loops(graph), OverlapBudget()))
    return budgets


def _times_of_values(graph: Graph, clock: Sequence[float]) -> tuple[dict[int, float], dict[int, float]]:
    """Returns when each value is first read, and when it is made. `clock` has the time before each node."""
    first_needed: dict[int, float] = {}
    made: dict[int, float] = {}
    for node, (start, end) in zip(graph.nodes, itertools.pairwise(clock)):
        for value in node.operands:
            first_needed.setdefault(value, start)
        made.update(dict.fromkeys(node.results, end))
    return first_needed, made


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
