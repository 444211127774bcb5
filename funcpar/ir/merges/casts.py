"""Folds the casts that autocast puts around a norm or a rotation into its passes, which take any dtype."""

import torch

from funcpar.core.meta import Meta
from funcpar.ir.graph import BACKWARD, Node
from funcpar.ir.merges.merger import VIEWS, Merge, Merger, Table, with_dtype
from funcpar.ops import layer_norm, norm, rotary
from funcpar.rules.notation import Call

aten = torch.ops.aten

_CAST = aten._to_copy.default
_END_WITH_DTYPE = (norm.FORWARD.op, layer_norm.FORWARD.op, rotary.SINGLE.op)
"""The passes whose last argument is the dtype of their result."""
_START_WITH_GRADIENT = (norm.BACKWARD.op, norm.INPUT_BACKWARD.op, layer_norm.BACKWARD.op, rotary.SINGLE.op)


def _cast_of_result(merger: Merger, cast: Node) -> Merge | None:
    """Has a pass round its result itself. A view may come between the two."""
    view = merger.maker_for_one_use(cast.operands[0], *VIEWS)
    maker = merger.maker_for_one_use((view or cast).operands[0], *_END_WITH_DTYPE)
    if maker is None or not _is_plain(merger, cast, wide=cast.call.self, narrow=cast.call.out):
        return None
    dtype = cast.call.out.dtype
    call = Call(maker.call.op, (*maker.call.values[:-1], dtype), (with_dtype(maker.call.out, dtype),))
    if view is None:
        return Merge([maker], [merger.node_for(maker, call, maker.operands, cast.results)])
    rounding = merger.node_for(maker, call, maker.operands, maker.results)
    return Merge([maker, view], [rounding, _view_in(merger, dtype, view, maker.results, cast.results)])


def _cast_of_gradient(merger: Merger, reader: Node, position: int = 0) -> Merge | None:
    """Has a node of backward read its operand at `position` as it was before it was widened."""
    view = merger.maker_for_one_use(reader.operands[position], *VIEWS)
    cast = merger.maker_for_one_use(view.operands[0] if view else reader.operands[position], _CAST)
    if reader.phase != BACKWARD or cast is None:
        return None
    if not _is_plain(merger, cast, wide=cast.call.out, narrow=cast.call.self):
        return None
    dtype, arguments, operands = cast.call.self.dtype, list(reader.call.values), list(reader.operands)
    arguments[position] = with_dtype(arguments[position], dtype)
    if view is None:
        operands[position] = cast.operands[0]
        return Merge([cast], [merger.node(reader, reader.call.op, arguments, operands, reader.results)])
    narrow_view = _view_in(merger, dtype, view, cast.operands, view.results)
    return Merge(
        [cast, view], [narrow_view, merger.node(reader, reader.call.op, arguments, operands, reader.results)]
    )


def _casts_of_products(merger: Merger, add: Node) -> Merge | None:
    """Adds two matmuls' gradients before they are widened, so that `sums.py` can fold the add into one."""
    if add.phase != BACKWARD or not merger.is_plain_sum(add):
        return None
    first, second = (merger.maker_for_one_use(value, _CAST) for value in add.operands)
    if first is None or second is None:
        return None
    for cast in first, second:
        narrow = cast.call.self  # A sum in float16 could overflow.
        if narrow.dtype != torch.bfloat16 or not _is_plain(merger, cast, wide=cast.call.out, narrow=narrow):
            return None
        if not _is_sum_of_products(merger, cast.operands[0]):
            return None
    call = Call(add.call.op, (narrow, narrow, 1), (narrow,))
    narrow_add = merger.node_for(add, call, first.operands + second.operands, first.results)
    return Merge([first, second], [narrow_add, merger.node_for(add, first.call, first.results, add.results)])


def _is_sum_of_products(merger: Merger, value: int) -> bool:
    maker = merger.maker_for_one_use(value, aten.mm.default, aten.add.Tensor, *VIEWS)
    if maker is None or maker.call.op is aten.mm.default:
        return maker is not None
    return all(_is_sum_of_products(merger, operand) for operand in maker.operands)


def _cast_of_term(merger: Merger, add: Node) -> Merge | None:
    """Drops the widening of a gradient that is added to a wide one."""
    if not merger.is_plain_sum(add) or len(set(add.call.operands)) != 1:
        return None
    for position in 0, 1:
        merge = _cast_of_gradient(merger, add, position)
        # A sum passes partial sums on, and those of float16 are held in another dtype than their own.
        if merge and merge.new[-1].call.operands[position].dtype == torch.bfloat16:
            return merge
    return None


def _is_plain(merger: Merger, cast: Node, wide: Meta, narrow: Meta) -> bool:
    """Says whether a cast between these two tensors only changes the dtype, between float32 and 16 bits."""
    (source,), (result,) = cast.operands, cast.results
    keeps_layout = wide.device == narrow.device and merger.strides(source) == merger.strides(result)
    has_dtypes = wide.dtype == torch.float32 and narrow.dtype in (torch.bfloat16, torch.float16)
    return keeps_layout and has_dtypes and not merger.is_gradient_sum(result)


def _view_in(
    merger: Merger, dtype: torch.dtype, view: Node, operands: tuple[int, ...], results: tuple[int, ...]
) -> Node:
    """Makes a node that takes the same view as `view`, of a value of this dtype."""
    call, source = view.call, with_dtype(view.call.self, dtype)
    templates = call.symbolic_values and (source, *call.symbolic_values[1:])
    retyped = Call(call.op, (source, *call.values[1:]), (with_dtype(call.out, dtype),), templates)
    return merger.node_for(view, retyped, operands, results)


TABLE: Table = {
    _CAST: [_cast_of_result],
    aten.add.Tensor: [_casts_of_products, _cast_of_term],
    **{op: [_cast_of_gradient] for op in _START_WITH_GRADIENT},
}
