"""Runs elementwise ops on the pieces: pointwise ops, `_foreach` ops and fused optimizers' steps.

Each op has one *result piece*, the part of the broadcast result that this rank computes. Every operand is cut
or resharded to match it.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar._torch.ops import Op, parameters_of, written_parameters
from funcpar._torch.subclass import has_composite_kernel
from funcpar.core.layout import Layout, Piece, Shape, conform, replicated, storable
from funcpar.rules.tables.pointwise import POINTWISE, TABLE
from funcpar.runtime.split import on_whole
from funcpar.runtime.split.calls import SplitCall, SplitOpHandler, WrapPiece
from funcpar.runtime.split.info import info_of, make_info
from funcpar.runtime.split.mirrors import note_writes
from funcpar.runtime.split.resharder import Resharder
from funcpar.runtime.split.strides import dense_strides, without_gaps

_POINTWISE_WITHOUT_TAG = {
    *("copy_", "fill_", "zero_", "masked_fill_", "_to_copy", "_pin_memory", "floor_divide_"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
_FOREACH_NOT_ELEMENTWISE = {"_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum"}
_FUSED_OPTIMIZERS = {"_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


def handler_for(op: Op) -> SplitOpHandler | None:
    """Returns the function that runs an elementwise op, or None for any other op."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or has_composite_kernel(op):
        return None
    if name in _FUSED_OPTIMIZERS or (name.startswith("_foreach_") and name not in _FOREACH_NOT_ELEMENTWISE):
        has_out = any(parameter.keyword_only and parameter.name == "out" for parameter in parameters_of(op))
        return None if has_out else _run_on_lists
    if name in _POINTWISE_WITHOUT_TAG or TABLE.get(op) is POINTWISE:
        return _run_on_tensors
    # Many in-place ops lack the tag that their functional form has.
    if _has_pointwise_tag(op) or _has_pointwise_tag(_functional_form(op)):
        return _run_on_tensors
    return None


def _has_pointwise_tag(op: Op | None) -> bool:
    """Returns whether PyTorch tags the op as pointwise. `equal` does not count, as it gives one answer."""
    return op is not None and torch.Tag.pointwise in op.tags and op is not torch.ops.aten.equal.default


def _functional_form(op: Op) -> Op | None:
    name, _, overload = op.__name__.partition(".")
    if not name.endswith("_"):
        return None
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    return getattr(packet, overload, None)


def _run_on_tensors(call: SplitCall) -> Any:
    op, args, kwargs, wrap = call
    operands, written = call.operands(), call.written()
    result_piece = _common_piece(operands) or _result_piece(operands, written)
    if result_piece is None or kwargs.get("layout") not in (None, torch.strided):
        return on_whole.run(call)
    resharder = Resharder(op, operands)

    def to_local(value: Any) -> Any:
        return _operand_piece(value, result_piece, resharder) if isinstance(value, Tensor) else value

    result = op(*map(to_local, args), **{name: to_local(value) for name, value in kwargs.items()})
    if written:
        note_writes(written)
        return written[0] if len(written) == 1 else tuple(written)
    memory_format = kwargs.get("memory_format")
    if isinstance(result, Tensor):
        return _wrap_result(result, result_piece, operands, wrap, memory_format)
    return tuple(_wrap_result(local, result_piece, operands, wrap, memory_format) for local in result)


def _run_on_lists(call: SplitCall) -> Any:
    results = _run_on_rows(call)
    if written_parameters(call.op):
        # The kernels count the change only in the tensors that they are given, which are the pieces.
        torch.autograd.graph.increment_version(call.args[0])
    return results


def _run_on_rows(call: SplitCall) -> Any:
    """Runs an op on lists of tensors. The tensors at one index of all the lists make a *row*.

    Each row has its own result piece. A tensor outside the lists is needed whole.
    """
    op, args, kwargs, wrap = call
    list_positions = [position for position, arg in enumerate(args) if _is_tensor_list(arg)]
    lists = [args[position] for position in list_positions]
    written_columns = [
        list_positions.index(position) for position, _ in written_parameters(op) if position in list_positions
    ]
    if len({len(tensors) for tensors in lists}) != 1:
        return on_whole.run(call)  # so that PyTorch raises its own error
    rows = list(zip(*lists))
    resharder = Resharder(op, lists[0])

    # The local rows are lazy, so that no collective starts before every row is known to have a result piece.
    result_pieces: list[Piece] = []
    local_rows: list[Iterable[Tensor]] = []
    for row in rows:
        if result_piece := _common_piece(row):
            local_rows.append(map(local_of, row))
        elif result_piece := _result_piece(row, [row[column] for column in written_columns]):
            to_local = functools.partial(_dense_operand_piece, result_piece=result_piece, resharder=resharder)
            local_rows.append(map(to_local, row))
        elif len(rows) > 1:
            return _run_row_by_row(call, len(rows))
        else:
            return on_whole.run(call)
        result_pieces.append(result_piece)

    def to_whole(value: Any) -> Any:
        return resharder.whole(value) if isinstance(value, Tensor) else value

    local_lists = {position: list(column) for position, column in zip(list_positions, zip(*local_rows))}
    local_args = [
        local_lists[position] if position in local_lists else to_whole(arg)
        for position, arg in enumerate(args)
    ]
    results = op(*local_args, **{name: to_whole(value) for name, value in kwargs.items()})
    if written_columns:
        note_writes(row[column] for row in rows for column in written_columns)
        return None
    return [_wrap_result(local, piece, row, wrap) for local, piece, row in zip(results, result_pieces, rows)]


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Tensor)


def _run_row_by_row(call: SplitCall, row_count: int) -> Any:
    """Calls the op once for each row, so that only one row at a time has to be gathered."""
    results: list[Tensor] = []
    for row in range(row_count):
        row_args = []
        for arg, parameter in zip(call.args, parameters_of(call.op)):
            has_one_per_row = isinstance(arg, list) or parameter.name == "scalars"
            row_args.append(arg[row : row + 1] if has_one_per_row else arg)
        results += call.op(*row_args, **call.kwargs) or []
    return results or None


def _common_piece(operands: Sequence[Tensor]) -> Piece | None:
    """Returns the operands' piece if all are DTensors of one shape and layout, which is the usual case."""
    common = None
    for x in operands:
        if not isinstance(x, DTensor):
            return None
        piece = info_of(x).piece
        if common is not None and piece is not common and piece != common:
            return None
        common = piece
    return common


def _result_piece(operands: Sequence[Tensor], written: Sequence[Tensor]) -> Piece | None:
    """Returns the piece of the tensors that the op writes, or else one like the largest split operand's.

    It returns None if the op has to run on the whole: the written tensors differ in layout, or the shapes do
    not broadcast.
    """
    if any(x.layout != torch.strided for x in operands):
        return None
    pieces_or_shapes = tuple(info_of(x).piece if isinstance(x, DTensor) else x.shape for x in operands)
    is_written = tuple(any(x is target for target in written) for x in operands)
    return _cached_result_piece(pieces_or_shapes, is_written)


@functools.lru_cache(maxsize=1 << 14)
def _cached_result_piece(
    operands: tuple[Piece | torch.Size, ...], is_written: tuple[bool, ...]
) -> Piece | None:
    """Computes `_result_piece` from the piece of each DTensor and the shape of each plain tensor."""
    pieces = [x if isinstance(x, Piece) else Piece(tuple(x), replicated(len(x)), (), ()) for x in operands]
    try:
        shape = tuple(torch.broadcast_shapes(*(piece.whole for piece in pieces)))
    except RuntimeError:
        return None

    targets = [piece for piece, written in zip(pieces, is_written) if written]
    if any(piece.whole for piece in targets):
        targets = [piece for piece in targets if piece.whole]  # a fused optimizer also writes 0-dim counters
    if targets:
        all_fit = all(piece.whole == shape and _hold_same_elements(piece, targets[0]) for piece in targets)
        return targets[0] if all_fit else None

    leader = max(pieces, key=_precedence)
    new_dim_count = len(shape) - len(leader.whole)
    splits_by_dim: list[Any] = [()] * new_dim_count
    for splits, size, result_size in zip(leader.layout.dims, leader.whole, shape[new_dim_count:]):
        splits_by_dim.append(splits if size == result_size else ())
    layout = Layout(tuple(splits_by_dim))
    if leader.grid:
        layout = storable(shape, layout, leader.grid)
    return leader._replace(whole=shape, layout=layout)


def _precedence(piece: Piece) -> tuple[bool, bool, int]:
    """Orders operands by their claim to set the result's layout: split ones, then DTensors, then by size."""
    is_dtensor = bool(piece.grid)
    return not piece.layout.is_replicated, is_dtensor, math.prod(piece.whole)


def _hold_same_elements(first: Piece, second: Piece) -> bool:
    return first == second or (first.layout.is_replicated and second.layout.is_replicated)


def _operand_piece(x: Tensor, result_piece: Piece, resharder: Resharder) -> Tensor:
    """Returns the part of an operand that this rank's result piece is computed from."""
    if isinstance(x, DTensor) and info_of(x).piece == result_piece:
        return local_of(x)
    if x.ndim == 0 or result_piece.layout.is_replicated:
        return resharder.whole(x)
    return resharder.piece(x, piece_before_broadcast(tuple(x.shape), result_piece))


def _dense_operand_piece(x: Tensor, result_piece: Piece, resharder: Resharder) -> Tensor:
    """Returns `_operand_piece` without gaps, since a fused optimizer's kernel reads memory as it lies."""
    piece = _operand_piece(x, result_piece, resharder)
    local = local_of(x) if isinstance(x, DTensor) else x
    return piece if x.ndim == 0 or piece is local else without_gaps(piece, x)


@functools.lru_cache(maxsize=1 << 14)
def piece_before_broadcast(shape: Shape, result_piece: Piece) -> Piece:
    """Returns the piece of an operand of this shape: split as the result is, except where it is broadcast."""
    ndim = len(shape)
    splits_by_dim = []
    for size, result_size, splits in zip(shape, result_piece.whole[-ndim:], result_piece.layout.dims[-ndim:]):
        splits_by_dim.append(splits if size == result_size else ())
    return result_piece._replace(whole=shape, layout=Layout(tuple(splits_by_dim)))


def _wrap_result(
    local: Tensor,
    result_piece: Piece,
    operands: Sequence[Tensor],
    wrap: WrapPiece,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    mesh = _mesh_of(result_piece, operands)
    if mesh is None:  # a row of plain tensors
        return local
    shape = result_piece.whole
    if result_piece.layout.is_replicated:
        strides = local.stride()
    else:
        # A piece's own strides do not show the order of its dimensions where it is empty, or one entry thick.
        strides = _whole_strides(shape, operands, memory_format)
        if strides != dense_strides(shape) or not local.is_contiguous():
            local = conform(local, strides)
    return wrap(local, make_info(shape, strides, local.dtype, result_piece.layout, mesh))


def _whole_strides(
    shape: Shape, operands: Sequence[Tensor], memory_format: torch.memory_format | None
) -> tuple[int, ...]:
    """Returns the strides that the result would have on one device."""
    if memory_format not in (None, torch.preserve_format):
        return torch.empty(shape, device="meta", memory_format=memory_format).stride()
    for x in operands:
        if x.shape == shape and all(strides := x.stride()):  # an expanded operand shows no order
            return dense_strides(shape, strides)
    return dense_strides(shape)


def _mesh_of(result_piece: Piece, operands: Sequence[Tensor]) -> DeviceMesh | None:
    for x in operands:
        if isinstance(x, DTensor) and (info := info_of(x)).piece.grid == result_piece.grid:
            return info.mesh
    return None
