"""Copies a graph's nodes one by one, and merges each with earlier ones if a table says how."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from funcpar._torch.ops import Op
from funcpar.core.meta import Meta
from funcpar.ir.graph import FORWARD, Graph, Node
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default)
_FURTHEST = 32
"""How many nodes apart two may be. The first one's operands live until the second's place."""


class Merge(NamedTuple):
    """The nodes to run in place of the one that has just come, and of some earlier ones."""

    earlier: list[Node]
    new: list[Node]


Table = dict[Op, list[Callable[["Merger", Node], Merge | None]]]
"""For each op, the functions that may merge a node of it with earlier ones."""


def merged(graph: Graph, table: Table) -> Graph:
    """Returns the graph with every merge that the table finds."""
    merger = Merger(graph)
    for node in graph.nodes:
        offers = (find(merger, node) for find in table.get(node.call.op, ()))
        if not any(merge and merger.apply(merge, node) for merge in offers):
            merger.append([node])
    if not merger.has_merged:
        return graph
    return dataclasses.replace(graph, nodes=tuple(merger.nodes), values=tuple(merger.values))


class Merger:
    """Holds the nodes that have been copied so far, and answers a table's questions about them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.operands)])
        self._bind = functools.cache(bind_call)
        self.values = list(graph.values)
        self.makers: dict[int, Node] = {}
        self.nodes: list[Node] = []
        self.has_merged = False

    @property
    def recent(self) -> list[Node]:
        """The nodes that are near enough to be merged with the next."""
        return self.nodes[-_FURTHEST:]

    def append(self, nodes: list[Node]) -> None:
        self.nodes += nodes
        self.makers.update((value, node) for node in nodes for value in node.results)

    def apply(self, merge: Merge, last: Node) -> bool:
        """Puts the new nodes in the last one's place, unless an op in between needs a result of theirs."""
        recent, earlier = self.recent, set(map(id, merge.earlier))
        positions = [position for position, node in enumerate(recent) if id(node) in earlier]
        if len(positions) < len(earlier):
            return False
        stretch = recent[positions[0] :]
        if any(node.phase != last.phase for node in stretch):
            return False

        delayed = {value for node in merge.earlier for value in node.results}
        before, after = [], []
        for node in stretch:
            if id(node) in earlier:
                continue
            if delayed.isdisjoint(node.operands):
                before.append(node)
            elif node.is_view:
                after.append(node)
                delayed.update(node.results)
            else:
                return False
        if not delayed.isdisjoint(merge.new[0].operands):
            return False

        del self.nodes[-len(stretch) :]
        self.append(before + merge.new + after)
        for node in merge.new:
            for value, meta in zip(node.results, node.call.results):
                self.values[value] = with_dtype(self.values[value], meta.dtype)
        self.has_merged = True
        return True

    def node(
        self, like: Node, op: Op, arguments: Sequence[Any], operands: Sequence[int], results: Sequence[int]
    ) -> Node:
        """Makes a node with another's phase and origin. Each `Meta` among the arguments is an operand's."""
        metas = tuple(dataclasses.replace(self.values[value], sum_dtype=None) for value in results)
        return self.node_for(like, Call(op, tuple(arguments), metas), operands, results)

    def node_for(self, like: Node, call: Call, operands: Sequence[int], results: Sequence[int]) -> Node:
        return Node(self._bind(call), call, tuple(operands), tuple(results), like.phase, like.origin)

    def maker_for_one_use(self, value: int, *ops: Op) -> Node | None:
        """Returns the node that makes the value, if it has one of these ops and the value has one reader."""
        maker = self.makers.get(value)
        is_alone = self._uses[value] == 1 and not self.is_gradient_sum(value)
        return maker if maker and is_alone and maker.call.op in ops else None

    def is_gradient_sum(self, value: int) -> bool:
        """Says whether the ranks must sum the value in a dtype of its own."""
        return self.values[value].sum_dtype is not None

    def strides(self, value: int) -> tuple[int, ...]:
        return self._graph.strides[value]

    def is_plain_sum(self, node: Node) -> bool:
        """Says whether a node adds two tensors of one shape and device, and gives a contiguous one."""
        if node.call.op is not aten.add.Tensor or len(node.operands) != 2 or node.call.alpha != 1:
            return False
        out, (result,) = node.call.out, node.results
        strides = [stride for size, stride in zip(out.shape, self.strides(result)) if size > 1]
        if strides != sorted(strides, reverse=True) or self.is_gradient_sum(result):
            return False
        return all(
            x.dtype.is_floating_point and (x.template, x.device) == (out.template, out.device)
            for x in node.call.operands
        )

    @functools.cached_property
    def cotangents(self) -> Mapping[int, frozenset[int]]:
        """For each value, the cotangents that it depends on.

        A caller may give only some, and a gradient that depends on none of those is then None. A merged node
        makes all its results if it makes any, so it must not give a result a further cotangent.
        """
        found: dict[int, frozenset[int]] = defaultdict(frozenset)
        found.update((each.position, frozenset([each.position])) for each in self._graph.signature.cotangents)
        for node in self._graph.nodes if found else ():
            if node.phase != FORWARD:
                of_operands = frozenset().union(*(found[value] for value in node.operands))
                found.update(dict.fromkeys(node.results, of_operands))
        return found


def with_dtype(meta: Meta, dtype: torch.dtype) -> Meta:
    return dataclasses.replace(meta, dtype=dtype)
