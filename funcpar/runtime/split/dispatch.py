"""Picks the way to run an op on split tensors: on the pieces where that is exact, or else on the whole.

DTensor's own rules are not used. They start collectives without checking that all ranks make the same call.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of
from funcpar._torch.ops import Op, written_parameters
from funcpar.core.layout import replicated
from funcpar.errors import ArgumentError
from funcpar.runtime.split import by_rule, elementwise, on_whole, reductions
from funcpar.runtime.split.calls import SplitCall, SplitOpHandler
from funcpar.runtime.split.info import broadcasts_to, info_of, is_split, make_info
from funcpar.runtime.split.mirrors import mirror_of, rebind
from funcpar.runtime.split.strides import dense_strides
from funcpar.runtime.world import world_agreement

aten = torch.ops.aten


def run(call: SplitCall) -> Any:
    """Runs the op. If it writes to a split parameter, that is recorded for the ranks to compare."""
    op = call.op
    handler = _handler_for(op)
    result = handler(call)
    if written_parameters(op) and dist.is_initialized():
        written = filter(is_split, call.written())
        arguments = (*call.args, *call.kwargs.values())
        world_agreement().edits.record(op.overloadpacket.__name__, written, arguments)
    return result


@functools.cache
def _handler_for(op: Op) -> SplitOpHandler:
    if handler := _HANDLERS.get(op) or reductions.HANDLERS.get(op) or elementwise.handler_for(op):
        return handler
    if subclass.has_composite_kernel(op):  # autograd takes these apart, but not under inference mode
        return _decompose
    if torch.Tag.inplace_view in op.tags:
        return _change_view_in_place
    return by_rule.run


def _decompose(call: SplitCall) -> Any:
    return subclass.decompose(call.op, call.args, call.kwargs)


def _alias(call: SplitCall) -> Tensor:
    (x,) = call.args
    with subclass.viewing(x):
        return call.wrap(call.op(local_of(x)), info_of(x), mirror_of(x))


def _new_tensor(call: SplitCall) -> Tensor:
    """Runs `new_zeros` and the like.

    A result of the operand's shape has its layout. So has one in which some of those sizes are 1, such as
    Adafactor's factors, along its other dimensions.
    """
    op, (x, shape, *rest), kwargs = call.op, call.args, call.kwargs
    info, shape = info_of(x), tuple(shape)
    is_given_strides = op is aten.new_empty_strided.default
    strides = tuple(rest[0]) if is_given_strides else dense_strides(shape)
    if info.is_split and broadcasts_to(shape, info.piece.whole) and strides == dense_strides(shape, strides):
        new_piece = elementwise.piece_before_broadcast(shape, info.piece)
        layout, piece_shape = new_piece.layout, new_piece.shape
        if is_given_strides:
            rest = [dense_strides(piece_shape, strides)]
    else:
        layout, piece_shape = replicated(len(shape)), shape
    piece = op(local_of(x), piece_shape, *rest, **kwargs)
    return call.wrap(piece, make_info(shape, strides, piece.dtype, layout, info.mesh))


def _change_view_in_place(call: SplitCall) -> Tensor:
    """Runs an op such as `t_` or `resize_`, which changes what a tensor shows but not the data."""
    x, name = call.args[0], call.op.overloadpacket.__name__
    if name in ("resize_", "resize_as_"):
        new_shape = call.args[1].shape if name == "resize_as_" else tuple(call.args[1])
        if x.shape == new_shape and x.is_contiguous():
            return x
    elif name != "set_" and isinstance(x, DTensor):
        view_op = getattr(aten, name.removesuffix("_"))
        rebind(x, view_op(*call.args, **call.kwargs))
        return x
    for operand in call.operands():
        if isinstance(operand, DTensor) and (info_of(operand).is_split or mirror_of(operand)):
            raise ArgumentError(
                f"{name} works on a tensor's memory, of which each rank holds only a piece. Make a new "
                "tensor, or apply it to funcpar.gather of this one."
            )
    return on_whole.run(call)


def _on_local_tensor(call: SplitCall) -> Any:
    x, *rest = call.args
    return call.op(local_of(x), *rest, **call.kwargs)


def _is_same_size(call: SplitCall) -> bool:
    first, second = call.args
    return first.shape == second.shape


_HANDLERS: dict[Op, SplitOpHandler] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.new_empty.default: _new_tensor,
    aten.new_empty_strided.default: _new_tensor,
    aten.new_full.default: _new_tensor,
    aten.new_ones.default: _new_tensor,
    aten.new_zeros.default: _new_tensor,
    aten.is_pinned.default: _on_local_tensor,
    aten.record_stream.default: _on_local_tensor,
    aten.is_same_size.default: _is_same_size,
}
