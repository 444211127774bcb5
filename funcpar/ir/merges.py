"""Merges two nodes into one where a kernel can do the work of both, such as a norm and the add before it.

This comes after the choice of what to recompute, to which the nodes are worth more apart: a block can be run
again from the one sum that enters it, and a norm's result from the sum that its backward keeps anyway.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from funcpar._torch.ops import Op
from funcpar.core.meta import Meta
from funcpar.ir.graph import BACKWARD, Graph, Node
from funcpar.ops import layer_norm, norm, rotary
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call

aten = torch.ops.aten

_FURTHEST = 32
"""How many nodes apart two may be. The first one's operands live until the second's place."""
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_CAST = aten._to_copy.default
_ROUND_TO_ANY_DTYPE = (norm.FORWARD.op, layer_norm.FORWARD.op, rotary.SINGLE.op)
_PRODUCTS = (aten.mm.default, aten.addmm.default)


class _Merge(NamedTuple):
    """What to do in place of the node that has just come, and of some earlier ones."""

    replaced: list[Node]
    new: list[Node]


_Rows = dict[Op, list[Callable[["_Merger", Node], _Merge | None]]]
"""For each op, the functions that may merge a node of it with earlier ones."""


def with_merges(graph: Graph) -> Graph:
    """Returns the graph with its nodes merged. Values keep their numbers, but some are no longer made,
    and some that one merged node hands to the next have another dtype."""
    for rows in _CASTS, _OTHERS:
        merger = _Merger(graph, rows)
        for node in graph.nodes:
            merger.add(node)
        if merger.has_merged:
            graph = dataclasses.replace(graph, nodes=tuple(merger.nodes), values=tuple(merger.values))
    return graph


class _Merger:
    """Copies a graph's nodes one by one, and merges each with earlier ones if a row says how."""

    def __init__(self, graph: Graph, rows: _Rows) -> None:
        self._graph = graph
        self._rows = rows
        self._uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.operands)])
        self._bind = functools.cache(bind_call)
        self.values = list(graph.values)
        self.makers: dict[int, Node] = {}
        self.nodes: list[Node] = []
        self.has_merged = False

    def add(self, node: Node) -> None:
        for row in self._rows.get(node.call.op, ()):
            merge = row(self, node)
            if merge and self._apply(merge, node):
                return
        self._append([node])

    def _append(self, nodes: list[Node]) -> None:
        self.nodes += nodes
        self.makers.update((value, node) for node in nodes for value in node.results)

    def _apply(self, merge: _Merge, last: Node) -> bool:
        """Puts the new nodes in the last one's place, unless an op in between needs a result of theirs."""
        recent = self.nodes[-_FURTHEST:]
        positions = [
            position for position, node in enumerate(recent) if any(node is each for each in merge.replaced)
        ]
        if len(positions) < len(merge.replaced):
            return False
        late = {value for node in merge.replaced for value in node.results}
        before, after = [], []
        for node in recent[positions[0] :]:
            if node.phase != last.phase:
                return False
            if any(node is each for each in merge.replaced):
                continue
            if late.isdisjoint(node.operands):
                before.append(node)
            elif node.is_view:
                after.append(node)
                late.update(node.results)
            else:
                return False
        if not late.isdisjoint(merge.new[0].operands):
            return False
        del self.nodes[len(self.nodes) - len(recent) + positions[0] :]
        self._append(before + merge.new + after)
        for node in merge.new:
            for value, meta in zip(node.results, node.call.results):
                self.values[value] = dataclasses.replace(self.values[value], dtype=meta.dtype)
        self.has_merged = True
        return True

    def node(
        self, op: Op, arguments: tuple[Any, ...], operands: Sequence[int], results: Sequence[int], like: Node
    ) -> Node:
        """Makes a node. Among the `arguments`, each tensor is a `Meta`, and stands for the next operand."""
        metas = tuple(dataclasses.replace(self.values[value], sum_dtype=None) for value in results)
        return self.with_call(like, Call(op, arguments, metas))._replace(
            operands=tuple(operands), results=tuple(results)
        )

    def with_call(self, node: Node, call: Call) -> Node:
        return node._replace(bound_rule=self._bind(call), call=call)

    def maker_for_one_use(self, value: int, *ops: Op) -> Node | None:
        """Returns the node that makes the value, if it has one of these ops and the value has one reader."""
        maker = self.makers.get(value)
        is_alone = self._uses[value] == 1 and self.values[value].sum_dtype is None
        return maker if maker and is_alone and maker.call.op in ops else None

    def is_plain_sum(self, node: Node) -> bool:
        """Says whether a node adds two tensors of one shape and device, and gives a contiguous one."""
        if node.call.op is not aten.add.Tensor or len(node.operands) != 2 or node.call.alpha != 1:
            return False
        out, (result,) = node.call.out, node.results
        sizes_and_strides = zip(out.shape, self._graph.strides[result])
        strides = [stride for size, stride in sizes_and_strides if size > 1]
        are_alike = all((x.template, x.device) == (out.template, out.device) for x in node.call.operands)
        are_floating = all(x.dtype.is_floating_point for x in node.call.operands)
        is_gradient_sum = self.values[result].sum_dtype is not None
        return are_alike and are_floating and strides == sorted(strides, reverse=True) and not is_gradient_sum

    def is_plain_cast(self, node: Node, wide: Meta, narrow: Meta) -> bool:
        """Says whether a node, whose operand and result these are, only casts between float32 and 16 bits."""
        (source,), (result,) = node.operands, node.results
        keeps_layout = (
            wide.device == narrow.device and self._graph.strides[source] == self._graph.strides[result]
        )
        is_16_bit = narrow.dtype in (torch.bfloat16, torch.float16)
        return (
            keeps_layout
            and is_16_bit
            and wide.dtype == torch.float32
            and self.values[result].sum_dtype is None
        )

    def view_in(self, dtype: torch.dtype, view: Node, operand: int, result: int) -> Node:
        """Makes a node that takes the same view as `view`, of a value of this dtype."""
        before, after = (dataclasses.replace(meta, dtype=dtype) for meta in (view.call.self, view.call.out))
        templates = view.call.symbolic_values and (before, *view.call.symbolic_values[1:])
        call = Call(view.call.op, (before, *view.call.values[1:]), (after,), templates)
        return self.with_call(view, call)._replace(operands=(operand,), results=(result,))

    def identity_of(self, value: int) -> Hashable:
        """Returns what is equal for two values that are the same view of one."""
        maker = self.makers.get(value)
        if maker is None or not maker.is_view or maker.pin is not None:
            return value
        return maker.call, maker.results.index(value), self.identity_of(maker.operands[0])


def _cast_of_result(merger: _Merger, node: Node) -> _Merge | None:
    """Has a pass round its result itself, to the dtype in its last argument. A view may come between."""
    view = merger.maker_for_one_use(node.operands[0], *_VIEWS)
    maker = merger.maker_for_one_use((view or node).operands[0], *_ROUND_TO_ANY_DTYPE)
    if maker is None or not merger.is_plain_cast(node, wide=node.call.self, narrow=node.call.out):
        return None
    dtype, (result,) = node.call.out.dtype, maker.results if view else node.results
    call = Call(
        maker.call.op, (*maker.call.values[:-1], dtype), (dataclasses.replace(maker.call.out, dtype=dtype),)
    )
    rounding = merger.with_call(maker, call)._replace(results=(result,))
    if view is None:
        return _Merge([maker], [rounding])
    return _Merge([maker, view], [rounding, merger.view_in(dtype, view, result, node.results[0])])


def _cast_of_gradient(merger: _Merger, node: Node) -> _Merge | None:
    """Drops the widening of a gradient that a backward pass reads, or that is added to a wide one."""
    is_sum = node.call.op is aten.add.Tensor
    if node.phase != BACKWARD or (
        is_sum and not (merger.is_plain_sum(node) and len(set(node.call.operands)) == 1)
    ):
        return None
    for position in (0, 1) if is_sum else (0,):
        view = merger.maker_for_one_use(node.operands[position], *_VIEWS)
        cast = merger.maker_for_one_use(view.operands[0] if view else node.operands[position], _CAST)
        if cast is None or not merger.is_plain_cast(cast, wide=cast.call.out, narrow=cast.call.self):
            continue
        dtype, (narrow,) = cast.call.self.dtype, cast.operands
        if is_sum and dtype == torch.float16:  # A sum passes partial sums on, and float16's are held widened.
            continue
        arguments, operands = list(node.call.values), list(node.operands)
        arguments[position] = dataclasses.replace(arguments[position], dtype=dtype)
        if view is None:
            operands[position] = narrow
        reader = merger.node(node.call.op, tuple(arguments), operands, node.results, node)
        if view is None:
            return _Merge([cast], [reader])
        return _Merge([cast, view], [merger.view_in(dtype, view, narrow, view.results[0]), reader])
    return None


def _add_before_norm(merger: _Merger, node: Node) -> _Merge | None:
    total, *weight = node.operands
    add = merger.makers.get(total)
    if add is None or not merger.is_plain_sum(add):
        return None
    arguments = *add.call.operands, *node.call.values[1:]
    return _Merge(
        [add],
        [merger.node(norm.ADD_FORWARD.op, arguments, [*add.operands, *weight], [*node.results, total], node)],
    )


def _add_after_norms_backward(merger: _Merger, node: Node) -> _Merge | None:
    if not merger.is_plain_sum(node) or len(set(node.call.operands)) != 1:
        return None
    for dx, addend in node.operands, node.operands[::-1]:
        backward = merger.maker_for_one_use(dx, norm.BACKWARD.op, norm.INPUT_BACKWARD.op)
        if backward and backward.call.addend is None and backward.results[0] == dx:
            grad, x, weight, _, *settings = backward.call.values
            arguments = grad, x, weight, node.call.out, *settings
            results = [*node.results, *backward.results[1:]]
            return _Merge(
                [backward],
                [merger.node(backward.call.op, arguments, [*backward.operands, addend], results, backward)],
            )
    return None


def _add_of_products(merger: _Merger, node: Node) -> _Merge | None:
    """Has a matmul add itself to another's result, as when one input of several layers gets its gradient."""
    # The ranks sum float16 in float32, for which the matmul could not work in place.
    if node.phase != BACKWARD or not merger.is_plain_sum(node) or node.call.out.dtype == torch.float16:
        return None
    views = [merger.maker_for_one_use(value, *_VIEWS) for value in node.operands]
    matrices = [view.operands[0] if view else value for view, value in zip(views, node.operands)]
    products = [merger.maker_for_one_use(value, *_PRODUCTS) for value in matrices]
    first, second = products
    if first is None or second is None or first.call.out != second.call.out or all(views) != any(views):
        return None
    if second.call.op is not aten.mm.default:
        return None
    arguments = first.call.out, *second.call.operands, 1, 1
    result = matrices[1] if views[1] else node.results[0]
    new = [merger.node(aten.addmm.default, arguments, [matrices[0], *second.operands], [result], second)]
    if views[1]:
        new.append(views[1]._replace(results=node.results))
    return _Merge([second, *filter(None, views[1:])], new)


def _queries_and_keys(merger: _Merger, node: Node) -> _Merge | None:
    tables = list(map(merger.identity_of, node.operands[1:]))
    for other in reversed(merger.nodes[-_FURTHEST:]):
        if other.call.op is not rotary.SINGLE.op or other.call.values[1:] != node.call.values[1:]:
            continue
        q, k = sorted([other, node], key=lambda each: -each.call.x.shape[1])
        if _but_for_heads(q.call.x) == _but_for_heads(k.call.x) and tables == list(
            map(merger.identity_of, other.operands[1:])
        ):
            arguments, operands = (
                (q.call.x, *k.call.values),
                [q.operands[0], k.operands[0], *node.operands[1:]],
            )
            return _Merge(
                [other], [merger.node(rotary.PAIR.op, arguments, operands, [*q.results, *k.results], node)]
            )
    return None


def _but_for_heads(x: Meta) -> tuple[Any, ...]:
    batch, heads, length, depth = x.template
    return batch, type(heads), length, depth, x.dtype


_READ_ANY_GRADIENT = norm.BACKWARD, norm.INPUT_BACKWARD, layer_norm.BACKWARD, rotary.SINGLE
_CASTS: _Rows = {
    _CAST: [_cast_of_result],
    aten.add.Tensor: [_cast_of_gradient],
    **{each.op: [_cast_of_gradient] for each in _READ_ANY_GRADIENT},
}
_OTHERS: _Rows = {
    norm.FORWARD.op: [_add_before_norm],
    aten.add.Tensor: [_add_after_norms_backward, _add_of_products],
    rotary.SINGLE.op: [_queries_and_keys],
}
