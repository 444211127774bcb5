"""Passes from graph to graph. They add nodes and values; the inputs and the outputs keep their positions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Graph, Node
from funcpar.ops.constraint import constrain_op
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call


class BoundaryConstraint(NamedTuple):
    """A `constrain` on an input before its uses, or on an output after its last op."""

    is_output: bool
    position: int
    spec: str


class _Copy:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._origins = graph, list(range(len(graph.values)))
        self.nodes: list[Node] = []

    def like(self, value: int) -> int:
        self._origins.append(self._origins[value])
        return len(self._origins) - 1

    def finish(self, outputs: Sequence[int]) -> Graph:
        graph = self._graph
        values, strides = (tuple(each[i] for i in self._origins) for each in (graph.values, graph.strides))
        return Graph(values, strides, graph.inputs, tuple(self.nodes), tuple(outputs))  # type: ignore[arg-type]


def with_detours(graph: Graph, detours: Sequence[BoundaryConstraint]) -> Graph:
    if not detours:
        return graph
    copy = _Copy(graph)

    def constrained(value: int, original: int, spec: str, phase: str) -> int:
        call = Call(constrain_op, (graph.values[original], spec), (graph.values[original],))
        copy.nodes.append(Node(bind_call(call), call, (value,), (copy.like(value),), phase))
        return copy.nodes[-1].results[0]

    renamed = {at: constrained(at, at, spec, FORWARD) for is_output, at, spec in detours if not is_output}
    copy.nodes += (
        node._replace(operands=tuple(renamed.get(v, v) for v in node.operands)) for node in graph.nodes
    )
    outputs = [renamed.get(value, value) for value in graph.outputs]
    for at, spec in (detour[1:] for detour in detours if detour.is_output):
        outputs[at] = constrained(outputs[at], graph.outputs[at], spec, UPDATE)
    return copy.finish(outputs)


def with_recomputation(graph: Graph, recomputed: Collection[int]) -> Graph:
    """Backward runs these forward nodes again, each just before it first needs their results.

    A random op gets the same key and stream again, so it draws the same numbers.
    """
    if not recomputed:
        return graph
    makers = {value: graph.nodes[number] for number in recomputed for value in graph.nodes[number].results}
    copy, again = _Copy(graph), dict[int, int]()
    for node in graph.nodes:
        if node.phase == BACKWARD:
            wanted = [value for value in reversed(node.operands) if value in makers]
            while wanted:
                maker = makers[wanted[-1]]
                if wanted[-1] in again:
                    wanted.pop()
                elif missing := [
                    value for value in reversed(maker.operands) if value in makers and value not in again
                ]:
                    wanted += missing
                else:
                    operands = tuple(again.get(value, value) for value in maker.operands)
                    again.update((value, copy.like(value)) for value in maker.results)
                    results = tuple(again[value] for value in maker.results)
                    copy.nodes.append(maker._replace(operands=operands, results=results, phase=RECOMPUTE))
            node = node._replace(operands=tuple(again.get(value, value) for value in node.operands))
        copy.nodes.append(node)
    return copy.finish(graph.outputs)
