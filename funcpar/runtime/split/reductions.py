"""Runs on the pieces those reductions of a training step that no sharding rule splits.

They are the norms of gradient clipping and of Adafactor, `GradScaler`'s check for overflows, and the loss.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of
from funcpar._torch.ops import Op, argument_values, foreach_norm
from funcpar.core.layout import Split, make_layout, replicated
from funcpar.runtime.split import by_rule, on_whole
from funcpar.runtime.split.calls import SplitCall, SplitOpHandler
from funcpar.runtime.split.info import DTensorInfo, info_of, is_split, make_info, replicated_info
from funcpar.runtime.split.mirrors import note_writes
from funcpar.runtime.split.resharder import Resharder
from funcpar.runtime.split.strides import dense_strides

aten = torch.ops.aten


def _gather_rows(vector: Tensor, on_mesh_of: DTensorInfo, resharder: Resharder) -> Tensor:
    """Returns a matrix with every rank's vector as a row."""
    grid = on_mesh_of.piece.grid
    shape = math.prod(grid), len(vector)
    over_all_axes = tuple(Split(axis) for axis in range(len(grid)))
    layout = make_layout(shape, [over_all_axes, ()], grid)
    info = make_info(shape, dense_strides(shape), vector.dtype, layout, on_mesh_of.mesh)
    return resharder.reshard(vector[None], info, layout, replicated(2))


def _norms(
    tensors: list[Tensor], order: float, dtype: torch.dtype | None, resharder: Resharder
) -> list[Tensor]:
    """Returns the norms of split tensors of one dtype and device, as the norms of their pieces' norms."""
    infos, pieces = [info_of(x) for x in tensors], [local_of(x) for x in tensors]
    dtype = dtype or pieces[0].dtype
    wide_dtype = torch.promote_types(dtype, torch.float32)

    # An empty piece, or a second replica of one, gives the value that leaves a norm unchanged.
    neutral = pieces[0].new_full((), math.inf if order < 0 else 0, dtype=wide_dtype.to_real())
    piece_norms = [neutral] * len(tensors)
    counted = [
        number for number, info in enumerate(infos) if pieces[number].numel() and _is_first_replica(info)
    ]
    if counted:
        counted_norms = foreach_norm([pieces[number] for number in counted], order, wide_dtype)
        for number, norm in zip(counted, counted_norms):
            piece_norms[number] = norm

    rows = _gather_rows(torch.stack(piece_norms), infos[0], resharder)
    # The norm of order 0 counts the elements that are not zero.
    norms = rows.sum(0) if order == 0 else torch.linalg.vector_norm(rows, order, dim=0)
    return list(norms.to(dtype.to_real()).unbind())


def _is_first_replica(info: DTensorInfo) -> bool:
    split_axes = info.piece.layout.split_axes
    return all(index == 0 for axis, index in enumerate(info.piece.coordinate) if axis not in split_axes)


def _has_norm_by_pieces(x: Tensor, dtype: torch.dtype | None) -> bool:
    """Returns whether `_norms` can take this tensor. Other calls, mostly errors, are left to PyTorch."""
    is_inexact = x.is_floating_point() or x.is_complex()
    loses_nothing = dtype is None or (
        dtype.is_complex == x.is_complex() and torch.promote_types(x.dtype, dtype) == dtype
    )
    return is_split(x) and is_inexact and loses_nothing


def _vector_norm(call: SplitCall) -> Tensor:
    x, order, dims, keepdim, dtype = argument_values(call.op, call.args, call.kwargs)
    reduced_dims = sorted(dim + x.ndim if dim < 0 else dim for dim in dims or ())
    reduces_all_dims = not dims or reduced_dims == list(range(x.ndim))
    if not _has_norm_by_pieces(x, dtype):
        return by_rule.run(call)
    if not reduces_all_dims:
        split_dims = {dim for dim, splits in enumerate(info_of(x).piece.layout.dims) if splits}
        if order != 2 or x.is_complex() or split_dims.isdisjoint(reduced_dims):
            return by_rule.run(call)
        dtype = dtype or x.dtype
        squares = x.to(torch.promote_types(dtype, torch.float32)).square()
        return squares.sum(dims, keepdim).sqrt().to(dtype)
    (norm,) = _norms([x], order, dtype, Resharder(call.op, [x]))
    if keepdim:
        norm = norm.view([1] * x.ndim)
    return call.wrap(norm, replicated_info(norm, info_of(x).mesh))


def _foreach_norm(call: SplitCall) -> list[Tensor]:
    """Computes the norms of many tensors with one collective for each dtype, as `clip_grad_norm_` needs."""
    tensors, order, dtype = argument_values(call.op, call.args, call.kwargs)
    resharder = Resharder(call.op, tensors)
    # The tensors whose norms cannot be taken by pieces make the group None.
    numbers_by_group = defaultdict(list)
    for number, x in enumerate(tensors):
        group = (x.dtype, x.device) if _has_norm_by_pieces(x, dtype) else None
        numbers_by_group[group].append(number)

    results: list[Any] = [None] * len(tensors)
    for group, numbers in numbers_by_group.items():
        members = [tensors[number] for number in numbers]
        if group is None:
            norms = call.op([resharder.whole(x) for x in members], order, dtype)
        else:
            norms = _norms(members, order, dtype, resharder)
        for number, x, norm in zip(numbers, members, norms):
            if isinstance(x, DTensor):
                norm = call.wrap(norm, replicated_info(norm, info_of(x).mesh))
            results[number] = norm
    return results


def _unscale(call: SplitCall) -> None:
    """Runs `GradScaler`'s pass over the gradients. An overflow in any piece makes all ranks skip."""
    gradients, found_inf, inverse_scale = call.args
    resharder = Resharder(call.op, gradients)
    flag = resharder.whole(found_inf)
    pieces = [local_of(x) if isinstance(x, DTensor) else x for x in gradients]
    call.op(pieces, flag, resharder.whole(inverse_scale))
    first_split = next(filter(is_split, gradients), None)
    if first_split is not None:
        flag.copy_(_gather_rows(flag.view(1), info_of(first_split), resharder).amax())
    note_writes(gradients)


def _nll_loss(call: SplitCall) -> Any:
    """Runs `nll_loss` or its backward as simpler ops, so that split logits are not gathered.

    float16 logits are gathered all the same, since the simpler ops' sum could overflow.
    """
    if call.op is aten.nll_loss_forward.default:
        logits, target, *_ = call.args
    else:
        _, logits, target, *_ = call.args
    is_batch = logits.ndim == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64
    if not (is_batch and is_split(logits)) or logits.dtype == torch.float16:
        return on_whole.run(call)
    decomposition = subclass.reference(call.op)
    return decomposition(*call.args, **call.kwargs)


HANDLERS: dict[Op, SplitOpHandler] = {
    aten.linalg_vector_norm.default: _vector_norm,
    aten._foreach_norm.Scalar: _foreach_norm,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss,
}
