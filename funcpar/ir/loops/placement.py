"""Sorts a graph's nodes into loops, and into the stretches before, between and after them.

A node's *depth* counts those from the end. The last stretch has depth 0, the loop before it 1, the stretch
before that 2, and so on. A loop ends wherever ranks would need a collective: where an op reads a total, or a
whole value that was made in slices.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from funcpar.core.layout import Layout, replicated
from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Graph, Node
from funcpar.ir.loops.slicing import Slicing, strategies_in_time
from funcpar.rules.interpreter import Strategy


class Placement(NamedTuple):
    """Says where each node runs, and how."""

    depths: list[int]
    strategies: list[Strategy]
    """Each node's strategy on the axis in time. One that is not sliced has replicated layouts."""
    obstacles: dict[int, int]
    """For the depth of each loop that another follows, the number of a node that keeps the two apart."""


class _Reading(NamedTuple):
    """One use of a value: the node that reads it, and the layout in time that this wants."""

    number: int
    layout: Layout


def is_loop(depth: float) -> bool:
    return depth % 2 == 1


def place_nodes(graph: Graph, slicing: Slicing, pauses: bool) -> Placement:
    """Returns the placement with the fewest loops, between which values cross only if they must.

    Each node runs as late as it can. That puts forward into the loop of backward, after the count of labels.

    Args:
        pauses: Whether the caller's code runs after forward, so that no loop can go on into backward.
    """
    strategies = strategies_in_time(graph, slicing)
    while True:
        placer = _Placer(graph, strategies, pauses)
        placement = placer.latest({})
        needless = placer.needless_loops(placement.depths, slicing.turns)
        if not needless and placement.obstacles and not pauses:
            depths = placer.latest(placer.earliest_for_backward(placement.depths)).depths
            placement = placement._replace(depths=depths)
            needless = placer.needless_loops(depths, slicing.turns)
        if not needless:
            return placement
        strategies = [None if number in needless else each for number, each in enumerate(strategies)]


class _Placer:
    """Finds depths for the nodes of one graph, given the strategy in time of each that is sliced."""

    def __init__(self, graph: Graph, strategies: Sequence[Strategy | None], pauses: bool) -> None:
        self._graph, self._pauses = graph, pauses
        self._is_sliced = [strategy is not None for strategy in strategies]
        self._strategies = [strategy or _whole(node) for node, strategy in zip(graph.nodes, strategies)]
        self._readings: dict[int, list[_Reading]] = defaultdict(list)
        for number, node in enumerate(graph.nodes):
            for value, layout in zip(node.operands, self._strategies[number].operands):
                self._readings[value].append(_Reading(number, layout))
        self._repeatable = self._find_repeatable()

    def latest(self, least_depths: Mapping[int, int]) -> Placement:
        """Gives each node the least depth that its readers allow, and no less than any in `least_depths`."""
        nodes, outputs = self._graph.nodes, set(self._graph.outputs)
        depths = [0] * len(nodes)
        obstacles: dict[int, int] = {}
        last_before_pause = -1
        if self._pauses:
            last_before_pause = max((n for n, node in enumerate(nodes) if node.phase == FORWARD), default=-1)
        floor = 0
        for number, node in reversed(list(enumerate(nodes))):
            if number == last_before_pause:
                floor = _outside_from(max(depths))
            reader_depths = {depths[each.number] for value in node.results for each in self._readings[value]}
            depth = max([floor, *reader_depths, least_depths.get(number, 0)])
            if self._is_sliced[number]:
                depths[number], obstacle = self._latest_loop(number, depths, depth)
                if obstacle is not None and depths[number] > floor + 1:
                    obstacles.setdefault(depths[number], obstacle)
                continue
            serves_one_loop = reader_depths == {depth} and outputs.isdisjoint(node.results)
            depths[number] = depth if serves_one_loop and number in self._repeatable else _outside_from(depth)
        return Placement(depths, self._strategies, obstacles)

    def _latest_loop(self, number: int, depths: Sequence[int], least_depth: int) -> tuple[int, int | None]:
        """Returns a sliced node's depth, and the node that ends its loop, if a reader comes after that."""
        depth, obstacle = least_depth if is_loop(least_depth) else least_depth + 1, None
        for value, layout in zip(self._graph.nodes[number].results, self._strategies[number].results):
            for reader, wanted in self._readings[value]:
                if wanted != layout and depths[reader] >= depth - 1:
                    depth = _outside_from(depths[reader]) + 1
                    obstacle = number if layout.partial else reader
        return depth, obstacle

    def earliest_for_backward(self, depths: Sequence[int]) -> dict[int, int]:
        """Returns the greatest depth of each sliced node of backward, if the forward nodes keep these depths.

        Otherwise backward would join any small loop at the end, and all that it reads would be kept whole.
        """
        # Each value's depth, its layout, and whether it is made in slices.
        made: dict[int, tuple[float, Layout, bool]] = {}
        found = {}
        for number, node in enumerate(self._graph.nodes):
            strategy, is_sliced = self._strategies[number], self._is_sliced[number]
            depth = math.inf
            for value, wanted in zip(node.operands, strategy.operands):
                its_depth, layout, is_in_loop = made.get(value, (math.inf, wanted, False))
                leaves_loop = is_in_loop and (layout != wanted or not is_sliced)
                depth = min(depth, its_depth - leaves_loop)
            if depth < math.inf and is_loop(depth) != is_sliced:
                depth -= 1
            if is_sliced and node.phase in (FORWARD, RECOMPUTE):
                depth = depths[number]
            elif is_sliced and depth < math.inf:
                found[number] = int(depth)
            made.update(
                (value, (depth, layout, is_sliced)) for value, layout in zip(node.results, strategy.results)
            )
        return found

    def needless_loops(self, depths: Sequence[int], turns: int) -> set[int]:
        """Returns the nodes of the loops whose values, whole, are no larger than a slice of the largest."""
        graph = self._graph
        largest: dict[int, int] = defaultdict(int)
        for number, node in enumerate(graph.nodes):
            if self._is_sliced[number] and not node.is_view:
                strategy = self._strategies[number]
                tensors = zip(node.operands + node.results, strategy.operands + strategy.results)
                sizes = [graph.values[value].nbytes for value, layout in tensors if any(layout.dims)]
                largest[depths[number]] = max([largest[depths[number]], *sizes])
        slice_bytes = max(largest.values(), default=0) / turns
        return {
            number
            for number, depth in enumerate(depths)
            if self._is_sliced[number] and largest[depth] <= slice_bytes
        }

    def _find_repeatable(self) -> set[int]:
        """Returns the nodes that are not sliced, and yet run in each turn if only one loop needs them.

        Those are the views. If memory is so short that backward recomputes, so is all that does not depend on
        a slice, such as a weight's cast.
        """
        nodes = self._graph.nodes
        is_short = any(node.phase == RECOMPUTE and not node.is_view for node in nodes)
        repeatable, from_slices = set(), set[int]()
        for number, node in enumerate(nodes):
            is_invariant = not self._is_sliced[number] and from_slices.isdisjoint(node.operands)
            if not is_invariant:
                from_slices.update(node.results)
            is_made_again = (
                is_short and is_invariant and not node.draws and node.phase not in (BACKWARD, UPDATE)
            )
            if node.pin is None and (node.is_view or is_made_again):
                repeatable.add(number)
        return repeatable


def _outside_from(depth: int) -> int:
    """Returns the least depth, from this one on, that is no loop's."""
    return depth + 1 if is_loop(depth) else depth


def _whole(node: Node) -> Strategy:
    operands, results = (
        [replicated(meta.ndim) for meta in metas] for metas in (node.call.operands, node.call.results)
    )
    return Strategy(tuple(operands), tuple(results))
