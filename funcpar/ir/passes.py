"""Passes that add nodes to a graph. The graph's inputs and outputs keep their positions."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from funcpar.core.spec import P
from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Graph, Node, identity_node
from funcpar.ir.regions import regions_of, stretches_of_one_phase


class BoundaryConstraint(NamedTuple):
    """Pins an input before its first use, or an output after its last op, to a layout inside the graph.

    This serves a spec that no DTensor can hold, such as 25 attention heads split over 8 ranks. The tensor
    enters or leaves the call in a layout that a DTensor can hold, and has the spec's layout inside.
    """

    is_output: bool
    position: int
    """Its position among the graph's inputs, or among its outputs."""
    spec: P


class GraphBuilder:
    """Collects new nodes for a graph, and the values that they add to its own."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values, self._strides = list(graph.values), list(graph.strides)
        self.nodes: list[Node] = []

    def add_value_like(self, value: int, dtype: torch.dtype | None = None) -> int:
        meta = self._values[value]
        self._values.append(dataclasses.replace(meta, dtype=dtype) if dtype else meta)
        self._strides.append(self._strides[value])
        return len(self._values) - 1

    def add_pin(self, value: int, spec: P, phase: str) -> int:
        """Adds a node that pins the value, and returns its result."""
        result = self.add_value_like(value)
        self.nodes.append(identity_node(self._values[value], value, result, phase, spec))
        return result

    def recomputing(self, node: Node, copies: dict[int, int]) -> Node:
        """Returns a node that does the same again. It reads from `copies`, and notes its results there."""
        results = tuple(self.add_value_like(value) for value in node.results)
        again = reading(node, copies)._replace(results=results, phase=RECOMPUTE)
        copies.update(zip(node.results, results))
        return again

    def finish(self, outputs: Sequence[int]) -> Graph:
        return dataclasses.replace(
            self._graph,
            values=tuple(self._values),
            strides=tuple(self._strides),
            nodes=tuple(self.nodes),
            outputs=tuple(outputs),
        )


def with_boundary_constraints(graph: Graph, constraints: Sequence[BoundaryConstraint]) -> Graph:
    """Returns the graph with one pinned node for each constraint on its inputs and outputs."""
    if not constraints:
        return graph
    builder = GraphBuilder(graph)
    pinned_inputs = {}
    for is_output, position, spec in constraints:
        if not is_output:
            pinned_inputs[position] = builder.add_pin(position, spec, FORWARD)
    builder.nodes += [reading(node, pinned_inputs) for node in graph.nodes]
    outputs = [pinned_inputs.get(value, value) for value in graph.outputs]
    for is_output, position, spec in constraints:
        if is_output:
            outputs[position] = builder.add_pin(outputs[position], spec, UPDATE)
    return builder.finish(outputs)


def with_recomputation(graph: Graph, recomputed: Collection[int]) -> Graph:
    """Returns the graph in which backward runs these forward nodes again, instead of keeping their results.

    Each backward region makes its own copies, just before it first needs them. A random op gets the same key
    and stream again, so it draws the same numbers. The nodes may also be those of a checkpointed block's
    second run, whose backward pass then runs them a third time.
    """
    if not recomputed:
        return graph
    repeated = {number: graph.nodes[number] for number in recomputed}
    makers: dict[int, Node] = {}
    builder = GraphBuilder(graph)
    for region in regions_of(graph):
        copies: dict[int, int] = {}
        for stretch in stretches_of_one_phase(graph, region):
            for number in stretch.nodes:
                node = graph.nodes[number]
                if region.kind == BACKWARD:
                    _recompute(node.operands, makers, copies, builder)
                    node = reading(node, copies)
                builder.nodes.append(node)
            # Only from here on, since a stretch reads its own results as they are.
            for number in repeated.keys() & stretch.nodes:
                makers.update(dict.fromkeys(repeated[number].results, repeated[number]))
    return builder.finish(graph.outputs)


def _recompute(
    values: Sequence[int], makers: Mapping[int, Node], copies: dict[int, int], builder: GraphBuilder
) -> None:
    """Adds nodes that make these values again, if they have `makers`, and notes the results in `copies`."""

    def missing_of(needed: Sequence[int]) -> list[int]:
        return [value for value in reversed(needed) if value in makers and value not in copies]

    stack = missing_of(values)  # a chain of ops can be too long for recursion
    while stack:
        maker = makers[stack[-1]]
        if stack[-1] in copies:
            stack.pop()
        elif missing := missing_of(maker.operands):
            stack += missing
        else:
            builder.nodes.append(builder.recomputing(maker, copies))


def reading(node: Node, replacements: Mapping[int, int]) -> Node:
    """Returns the node with these values in place of some of its operands."""
    return node._replace(operands=tuple(replacements.get(value, value) for value in node.operands))
