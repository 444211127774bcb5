"""Runs any op as one device would: each rank gathers the operands, and keeps its piece of the outcome."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of
from funcpar._torch.memory import share_memory
from funcpar._torch.ops import draws, may_alias
from funcpar.core.layout import conform
from funcpar.core.nested import map_tensors
from funcpar.errors import ArgumentError
from funcpar.runtime.split.calls import SplitCall, WrapPiece
from funcpar.runtime.split.draws import drawing_as_rank_0
from funcpar.runtime.split.info import DTensorInfo, info_of, make_info, replicated_info
from funcpar.runtime.split.mirrors import gathered_mirror, mirror_of, note_writes, rebind
from funcpar.runtime.split.resharder import Resharder
from funcpar.runtime.split.strides import dense_strides, overwrite, unshared

_IGNORE_OLD_VALUES = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
    *("rand_like", "randint_like", "randn_like"),
}
"""These ops read nothing but the shape and the strides of their first operand, so it is not gathered."""


def run(call: SplitCall) -> Any:
    """Runs the op on whole operands. Every rank must make the call if any operand is split."""
    op, args, kwargs, wrap = call
    operands, written = call.operands(), call.written()
    infos = [info_of(x) for x in operands if isinstance(x, DTensor)]
    if may_alias(op) and not written and isinstance(args[0], DTensor):
        return _run_view(call)

    wholes = _gather_operands(call, operands)
    whole_args, whole_kwargs = map_tensors(lambda x: wholes.get(id(x), x), (args, kwargs))
    metadata_before = [(x.shape, x.stride()) for x in written]
    device = next(iter(wholes.values())).device
    is_random = device.type != "meta" and draws(op, args, kwargs)
    with drawing_as_rank_0(call, infos[0].mesh, device) if is_random else contextlib.nullcontext():
        results = op(*whole_args, **whole_kwargs)

    for x, (shape, strides) in zip(written, metadata_before):
        if not isinstance(x, DTensor):
            continue
        whole, info = wholes[id(x)], info_of(x)
        was_resized = whole.shape != shape or (not info.is_split and whole.stride() != strides)  # by `out=`
        if was_resized:
            rebind(x, wrap(whole, replicated_info(whole, info.mesh)))
        elif info.is_split:
            overwrite(local_of(x), info.piece.take(whole))
    note_writes(written)

    written_by_whole_id = {id(wholes.get(id(x), x)): x for x in written}

    def to_result(whole: Tensor) -> Tensor:
        if id(whole) in written_by_whole_id:
            return written_by_whole_id[id(whole)]
        return _split_result(whole, infos, wrap)

    return map_tensors(to_result, results)


def _gather_operands(call: SplitCall, operands: list[Tensor]) -> dict[int, Tensor]:
    """Returns the whole value of each DTensor among the operands, by the DTensor's `id`."""
    resharder = Resharder(call.op, operands)
    needs_no_values = call.op.overloadpacket.__name__ in _IGNORE_OLD_VALUES and len(operands) == 1
    wholes: dict[int, Tensor] = {}
    for x in operands:
        if not isinstance(x, DTensor) or id(x) in wholes:
            continue
        info = info_of(x)
        if not info.is_split:
            wholes[id(x)] = local_of(x)
        elif needs_no_values and x is call.args[0]:
            wholes[id(x)] = local_of(x).new_empty_strided(x.shape, info.strides)
        else:
            wholes[id(x)] = conform(resharder.whole(x), dense_strides(info.piece.whole, info.strides))
    return wholes


def _split_result(whole: Tensor, operands: list[DTensorInfo], wrap: WrapPiece) -> Tensor:
    """Gives a result the layout of a split operand of its shape, to save memory. Others are replicated."""
    if whole.layout != torch.strided or whole.is_nested or whole.is_quantized:
        return whole
    for operand in operands:
        if operand.is_split and operand.piece.whole == whole.shape:
            shape = operand.piece.whole
            strides = dense_strides(shape, whole.stride())
            info = make_info(shape, strides, whole.dtype, operand.piece.layout, operand.mesh)
            return wrap(unshared(info.piece.take(whole.detach()), whole, strides), info)
    return wrap(whole, replicated_info(whole, operands[0].mesh))


def _run_view(call: SplitCall) -> Any:
    """Runs a view op. A view of a split tensor becomes a view of its mirror, which is gathered for that."""
    x, *rest = call.args
    resharder = Resharder(call.op, call.operands())
    info, base, mirror = info_of(x), local_of(x), mirror_of(x)
    with subclass.viewing(x):
        if info.is_split:
            if call.op is torch.ops.aten.as_strided.default:
                _check_fills_its_storage(base, info)
            mirror = gathered_mirror(base, info, resharder)
            base = mirror.whole
        whole_rest, whole_kwargs = map_tensors(resharder.whole, (tuple(rest), call.kwargs))

        def wrap_view(view: Tensor) -> Tensor:
            if view.layout != torch.strided:
                return view
            its_mirror = mirror if share_memory(view, base) else None
            return call.wrap(view, replicated_info(view, info.mesh), its_mirror)

        return map_tensors(wrap_view, call.op(base, *whole_rest, **whole_kwargs))


def _check_fills_its_storage(piece: Tensor, info: DTensorInfo) -> None:
    is_dense = info.strides == dense_strides(info.piece.whole, info.strides)
    if not is_dense or (piece.numel() and piece.untyped_storage().nbytes() != piece.nbytes):
        raise ArgumentError(
            "as_strided addresses the memory around this view, of which each rank holds only a piece. "
            "Apply it to a clone of the view, or to the tensor that it views."
        )
