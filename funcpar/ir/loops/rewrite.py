"""Writes a graph's nodes in the order of its loops, with the nodes through which values enter and leave each.

Afterwards all the readers of a value stand either in one loop or in none. So a reshard of any value runs
either once in a call or once in a turn, and the search chooses between the two as it chooses any layout.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch

from funcpar._torch.ops import argument_values
from funcpar.core.layout import Layout
from funcpar.core.meta import Meta
from funcpar.ir.graph import Graph, Loop, Node, identity_node
from funcpar.ir.loops.early_backward import with_early_backward
from funcpar.ir.loops.edges import taking, total_dtype, totalling
from funcpar.ir.loops.placement import Placement, is_loop, place_nodes
from funcpar.ir.loops.slicing import Slicing
from funcpar.ir.passes import GraphBuilder, reading
from funcpar.rules.binding import Bound
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call


def with_loops(graph: Graph, slicing: Slicing | None) -> Graph:
    """Returns the graph that runs in these slices. If nothing can, that is the graph itself."""
    if slicing is None:
        return graph
    unlooped, graph = graph, with_early_backward(graph, slicing)
    placement = place_nodes(graph, slicing, pauses=graph.signature.has_backward)
    depths = placement.depths
    if not any(map(is_loop, depths)):
        return unlooped
    writer = _LoopWriter(graph, placement)
    in_order = sorted(range(len(depths)), key=lambda number: -depths[number])
    for depth, numbers in itertools.groupby(in_order, depths.__getitem__):
        if is_loop(depth):
            writer.add_loop(depth, list(numbers))
        else:
            writer.builder.nodes += [reading(graph.nodes[number], writer.wholes) for number in numbers]
    looped = writer.builder.finish([writer.wholes.get(value, value) for value in graph.outputs])
    return dataclasses.replace(looped, loops=tuple(writer.loops), turns=slicing.turns)


class _LoopWriter:
    """Adds loops to a new graph. A node in a loop keeps its results' numbers, and the totals get new ones."""

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self._graph, self._placement = graph, placement
        self.builder = GraphBuilder(graph)
        self.loops: list[Loop] = []
        self.wholes: dict[int, int] = {}
        """For each value that has left its loop, the value that stands for it from then on."""
        self._last_read_at = dict.fromkeys(graph.outputs, 0)
        for node, depth in zip(graph.nodes, placement.depths):
            for value in node.operands:
                self._last_read_at[value] = min(self._last_read_at.get(value, depth), depth)

        # These are for the loop that is being written.
        self._before: list[Node] = []
        self._body: list[Node] = []
        self._copies: dict[tuple[int, Layout], int] = {}
        """The value that a turn reads for one of the old graph's values, in a layout in time."""

    def add_loop(self, depth: int, numbers: Sequence[int]) -> None:
        self._before, self._body, self._copies = [], [], {}
        after = []
        for number in numbers:
            node, strategy = self._graph.nodes[number], self._placement.strategies[number]
            operands = [self._in_turn(*pair, node) for pair in zip(node.operands, strategy.operands)]
            self._body.append(node._replace(operands=tuple(operands), in_time=strategy))
            for value, layout in zip(node.results, strategy.results):
                self._copies[value, layout] = value
                if self._last_read_at.get(value, depth) < depth:
                    after.append(self._leave(value, layout, node))

        start = len(self.builder.nodes) + len(self._before)
        obstacle = self._placement.obstacles.get(depth)
        self.loops.append(
            Loop(
                range(start, start + len(self._body)),
                None if obstacle is None else self._graph.nodes[obstacle],
            )
        )
        phase = self._body[0].phase
        self.builder.nodes += [node._replace(phase=phase) for node in self._before] + self._body + after

    def _in_turn(self, value: int, layout: Layout, reader: Node) -> int:
        """Returns the value that has this layout in time, and adds the nodes that make it if they are new."""
        if (value, layout) not in self._copies:
            meta, copy = self._graph.values[value], self.builder.add_value_like(value)
            if layout.is_replicated:  # This node's layout is the one that is kept through all turns.
                keeping = identity_node(meta, self.wholes.get(value, value), copy, reader.phase)
                self._before.append(keeping._replace(origin=reader.origin))
            else:
                whole = self._in_turn(value, Layout(((),) * meta.ndim), reader)
                self._body.append(taking(reader, meta, layout, whole, copy))
            self._copies[value, layout] = copy
        return self._copies[value, layout]

    def _leave(self, value: int, layout: Layout, maker: Node) -> Node:
        """Adds the node that makes the value's total, and returns the one that hands it on after the loop."""
        meta = self._graph.values[value]
        dtype = total_dtype(meta, layout)
        total = self.builder.add_value_like(value, dtype)
        self._body.append(totalling(maker, meta, layout, value, total))
        whole = self.wholes[value] = self.builder.add_value_like(value)
        if dtype != meta.dtype:
            bound = _rounding(dataclasses.replace(meta, sum_dtype=None), dtype)
        elif layout.monoid == "sum" and self._graph.signature.has_backward:
            bound = _handing_on_terms(meta)
        else:
            return identity_node(meta, total, whole, maker.phase)._replace(origin=maker.origin)
        return Node(bound, bound.call, (total,), (whole,), maker.phase, maker.origin)


@functools.lru_cache(maxsize=1024)
def _handing_on_terms(meta: Meta) -> Bound:
    """Returns a view that leaves the sum over ranks for later, so that `no_sync` can put it off."""
    return bind_call(Call(torch.ops.aten.alias.default, (meta,), (meta,)))


@functools.lru_cache(maxsize=1024)
def _rounding(meta: Meta, wide: torch.dtype) -> Bound:
    """Returns the cast of a total from its `wide` dtype to that of the value."""
    op = torch.ops.aten._to_copy.default
    values = argument_values(op, [dataclasses.replace(meta, dtype=wide)], {"dtype": meta.dtype})
    return bind_call(Call(op, tuple(values), (meta,)))
