"""Runs an op that meets one of our DTensors: on the pieces where that gives the whole's answer, or else on
the whole value. DTensor's own rules are never used, since they communicate without the ranks' agreement."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of, new_dtensor
from funcpar._torch.ops import Op, written_parameters
from funcpar.capture.tape import map_tensors
from funcpar.core.layout import replicated
from funcpar.errors import ArgumentError
from funcpar.runtime.split import by_rule, elementwise, gradients, on_whole, reductions, tensor
from funcpar.runtime.split.calls import Args, Kwargs, operands_of, written_by
from funcpar.runtime.split.forms import UnreadableError, dense_strides, form_of, is_split, make_form
from funcpar.runtime.split.mirrors import mirror_of
from funcpar.runtime.world import world_agreement

aten = torch.ops.aten
Handler = Callable[[Op, Args, Kwargs], Any]


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    try:
        if torch.is_grad_enabled() and op is not aten.detach.default:
            for x in operands_of(args, kwargs):
                if x.requires_grad:
                    gradients.keep_form(x)
        result = _handler(op)(op, args, kwargs)
        if written_parameters(op) and dist.is_initialized():
            split = filter(is_split, written_by(op, args, kwargs))
            world_agreement().edits.note(op.overloadpacket.__name__, split, (*args, *kwargs.values()))
        return result
    except UnreadableError:
        args, kwargs = map_tensors(_as_base_class, (args, kwargs))
        return op(*args, **kwargs)


def _as_base_class(x: Tensor) -> Tensor:
    if not isinstance(x, tensor.SplitTensor):
        return x
    return new_dtensor(DTensor, local_of(x), form_of(x).spec, requires_grad=False)


@functools.cache
def _handler(op: Op) -> Handler:
    if handler := _HANDLERS.get(op) or reductions.HANDLERS.get(op) or elementwise.handler(op):
        return handler
    if subclass.has_composite_kernel(op):  # autograd takes these apart, but not under inference mode
        return subclass.decompose
    if torch.Tag.inplace_view in op.tags:
        return _change_view
    return by_rule.run


def _alias(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    (x,) = args
    with subclass.viewing(x):
        return tensor.wrap(op(local_of(x)), form_of(x), mirror_of(x))


def _new(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`new_zeros` and its kin, which read no data. A tensor of the same shape gets the same layout."""
    x, shape, *rest = args
    form, shape = form_of(x), tuple(shape)
    strides = tuple(rest[0]) if op is aten.new_empty_strided.default else dense_strides(shape)
    layout = form.piece.layout
    if shape != form.piece.whole or strides != dense_strides(shape, strides) or not form.is_split:
        piece, layout = op(local_of(x), shape, *rest, **kwargs), replicated(len(shape))
    elif op is aten.new_empty_strided.default:
        piece = op(local_of(x), form.piece.shape, dense_strides(form.piece.shape, strides), **kwargs)
    else:
        piece = op(local_of(x), form.piece.shape, *rest, **kwargs)
    return tensor.wrap(piece, make_form(shape, strides, piece.dtype, layout, form.mesh))


def _change_view(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """An op such as `t_` or `resize_`, which changes what a tensor shows but not the data."""
    x, name = args[0], op.overloadpacket.__name__
    if name in ("resize_", "resize_as_"):
        if x.shape == (args[1].shape if name == "resize_as_" else tuple(args[1])) and x.is_contiguous():
            return x
    elif name != "set_" and isinstance(x, tensor.SplitTensor):
        view = getattr(aten, name.removesuffix("_"))
        tensor.become(x, view(*args, **kwargs))
        return x
    if any(
        isinstance(y, DTensor) and (form_of(y).is_split or mirror_of(y)) for y in operands_of(args, kwargs)
    ):
        raise ArgumentError(
            f"{name} works on a tensor's memory, of which each rank holds only a piece. Make a new tensor, "
            "or apply it to funcpar.gather of this one."
        )
    return on_whole.run(op, args, kwargs)


def _on_piece(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op(local_of(args[0]), *args[1:], **kwargs)


_HANDLERS: dict[Op, Handler] = {
    **dict.fromkeys([aten.detach.default, aten.alias.default], _alias),
    **dict.fromkeys(
        [
            aten.new_empty.default,
            aten.new_empty_strided.default,
            aten.new_full.default,
            aten.new_ones.default,
            aten.new_zeros.default,
        ],
        _new,
    ),
    **dict.fromkeys([aten.is_pinned.default, aten.record_stream.default], _on_piece),
    aten.is_same_size.default: lambda op, args, kwargs: args[0].shape == args[1].shape,
}
