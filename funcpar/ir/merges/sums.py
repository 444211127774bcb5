"""Folds the adds of the residual stream, and those that join gradients, into norms and matmuls."""

import torch

from funcpar.ir.graph import BACKWARD, Node
from funcpar.ir.merges.merger import VIEWS, Merge, Merger, Table
from funcpar.ops import norm

aten = torch.ops.aten


def _add_before_norm(merger: Merger, node: Node) -> Merge | None:
    total, *weight = node.operands
    add = merger.makers.get(total)
    if add is None or not merger.is_plain_sum(add):
        return None
    arguments = *add.call.operands, *node.call.values[1:]
    operands, results = [*add.operands, *weight], [*node.results, total]
    return Merge([add], [merger.node(node, norm.ADD_FORWARD.op, arguments, operands, results)])


def _add_after_norms_backward(merger: Merger, add: Node) -> Merge | None:
    if not merger.is_plain_sum(add) or len(set(add.call.operands)) != 1:
        return None
    for dx, addend in add.operands, add.operands[::-1]:
        backward = merger.maker_for_one_use(dx, norm.BACKWARD.op, norm.INPUT_BACKWARD.op)
        if backward is None or backward.call.addend is not None or backward.results[0] != dx:
            continue
        if not merger.cotangents[addend] <= merger.cotangents[dx]:
            continue
        grad, x, weight, _, *settings = backward.call.values
        arguments = grad, x, weight, add.call.out, *settings
        operands, results = [*backward.operands, addend], [*add.results, *backward.results[1:]]
        return Merge([backward], [merger.node(backward, backward.call.op, arguments, operands, results)])
    return None


def _add_of_products(merger: Merger, add: Node) -> Merge | None:
    """Has a matmul add itself to another's result, as when one input of several layers gets its gradient."""
    # The ranks sum float16 in float32, for which the matmul could not work in place.
    if add.phase != BACKWARD or not merger.is_plain_sum(add) or add.call.out.dtype == torch.float16:
        return None
    first_view, second_view = (merger.maker_for_one_use(value, *VIEWS) for value in add.operands)
    matrices = add.operands
    if first_view and second_view:
        matrices = first_view.operands + second_view.operands
    first = merger.maker_for_one_use(matrices[0], aten.mm.default, aten.addmm.default)
    second = merger.maker_for_one_use(matrices[1], aten.mm.default)
    if first is None or second is None or first.call.out != second.call.out:
        return None
    if not merger.cotangents[matrices[0]] <= merger.cotangents[matrices[1]]:  # or it might multiply zeros
        return None

    arguments, operands = (first.call.out, *second.call.operands, 1, 1), [matrices[0], *second.operands]
    if not (first_view and second_view):
        return Merge([second], [merger.node(second, aten.addmm.default, arguments, operands, add.results)])
    product = merger.node(second, aten.addmm.default, arguments, operands, second.results)
    return Merge([first_view, second, second_view], [product, second_view._replace(results=add.results)])


TABLE: Table = {
    norm.FORWARD.op: [_add_before_norm],
    aten.add.Tensor: [_add_after_norms_backward, _add_of_products],
}
