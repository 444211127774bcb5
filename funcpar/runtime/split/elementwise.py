"""Runs ops in which tensors meet element by element, optimizers' ops on lists included, on the pieces."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar._torch.ops import Op, parameters_of, written_parameters
from funcpar._torch.subclass import has_composite_kernel
from funcpar.core.layout import Layout, Piece, Shape, conform, storable
from funcpar.rules.tables.pointwise import POINTWISE, TABLE
from funcpar.runtime.split import on_whole, tensor
from funcpar.runtime.split.calls import Args, Kwargs, operands_of, written_by
from funcpar.runtime.split.forms import Mover, dense_strides, form_of, make_form, without_gaps
from funcpar.runtime.split.mirrors import note_writes

_UNTAGGED = {
    *("copy_", "fill_", "zero_", "masked_fill_", "_to_copy", "_pin_memory", "floor_divide_"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
_NOT_ELEMENTWISE = {"_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum"}
_FUSED = {"_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


def handler(op: Op) -> Callable[[Op, Args, Kwargs], Any] | None:
    """None if the op is not elementwise."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or has_composite_kernel(op):
        return None
    if name in _FUSED or (name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE):
        has_out = any(p.keyword_only and p.name == "out" for p in parameters_of(op))
        return None if has_out else _on_lists
    if name in _UNTAGGED or TABLE.get(op) is POINTWISE or _is_tagged(op) or _is_tagged(_out_of_place(op)):
        return _on_tensors
    return None


def _is_tagged(op: Op | None) -> bool:
    return op is not None and torch.Tag.pointwise in op.tags and op is not torch.ops.aten.equal.default


def _out_of_place(op: Op) -> Op | None:
    """Many in-place ops lack the tag that their functional form has."""
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None) if name.endswith("_") else None


def _on_tensors(op: Op, args: Args, kwargs: Kwargs) -> Any:
    operands, written = operands_of(args, kwargs), written_by(op, args, kwargs)
    meeting = _shared_piece(operands) or _meeting(operands, written)
    if meeting is None or kwargs.get("layout") not in (None, torch.strided):
        return on_whole.run(op, args, kwargs)
    mover = Mover(op, operands)

    def local(value: Any) -> Any:
        return _piece(value, meeting, mover) if isinstance(value, Tensor) else value

    result = op(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    if written:
        note_writes(written)
        return written[0] if len(written) == 1 else tuple(written)
    memory_format = kwargs.get("memory_format")
    if isinstance(result, Tensor):
        return _wrap(result, meeting, operands, memory_format)
    return tuple(_wrap(piece, meeting, operands, memory_format) for piece in result)


def _on_lists(op: Op, args: Args, kwargs: Kwargs) -> Any:
    results = _on_rows(op, args, kwargs)
    if written_parameters(op):  # the kernels count a change only in what they are given, which is the pieces
        torch.autograd.graph.increment_version(args[0])
    return results


def _on_rows(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The tensors at one index of the lists make a row, and meet. A tensor outside the lists is whole."""
    columns = [at for at, arg in enumerate(args) if _is_tensor_list(arg)]
    changed = [columns.index(at) for at, _ in written_parameters(op) if at in columns]
    if len({len(args[at]) for at in columns}) != 1:
        return on_whole.run(op, args, kwargs)  # for PyTorch's own error
    rows, mover = list(zip(*(args[at] for at in columns))), Mover(op, args[columns[0]])
    meetings: list[Piece] = []
    pieces: list[Iterable[Tensor]] = []
    for row in rows:
        if meeting := _shared_piece(row):
            pieces.append(map(local_of, row))
        elif meeting := _meeting(row, [row[at] for at in changed]):
            pieces.append(map(functools.partial(_dense_piece, meeting=meeting, mover=mover), row))
        elif len(rows) > 1:
            return _row_by_row(op, args, kwargs, len(rows))
        else:
            return on_whole.run(op, args, kwargs)
        meetings.append(meeting)

    def whole(value: Any) -> Any:
        return mover.whole(value) if isinstance(value, Tensor) else value

    lists = dict(zip(columns, map(list, zip(*pieces))))
    local_args = [lists[at] if at in lists else whole(arg) for at, arg in enumerate(args)]
    results = op(*local_args, **{name: whole(value) for name, value in kwargs.items()})
    if changed:
        note_writes(row[at] for row in rows for at in changed)
        return None
    return list(map(_wrap, results, meetings, rows))


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Tensor)


def _row_by_row(op: Op, args: Args, kwargs: Kwargs, count: int) -> Any:
    """For rows that have to be gathered, so that only one is whole at a time."""
    is_column = [isinstance(arg, list) or p.name == "scalars" for arg, p in zip(args, parameters_of(op))]
    results: list[Tensor] = []
    for row in range(count):
        its_args = (arg[row : row + 1] if is_cut else arg for arg, is_cut in zip(args, is_column))
        results += op(*its_args, **kwargs) or []
    return results or None


def _shared_piece(operands: Sequence[Tensor]) -> Piece | None:
    """The piece of operands that are all DTensors of one shape and layout, as nearly all are."""
    shared = None
    for x in operands:
        if not isinstance(x, DTensor):
            return None
        piece = form_of(x).piece
        if shared is not None and piece is not shared and piece != shared:
            return None
        shared = piece
    return shared


def _meeting(operands: Sequence[Tensor], written: Sequence[Tensor]) -> Piece | None:
    """This rank's piece of the result: that of the tensors written, or else of the largest split operand.

    None if the op has to run on the whole: the written tensors differ in layout, or a shape does not fit.
    """
    if any(x.layout != torch.strided for x in operands):
        return None
    pieces = [form_of(x).piece if isinstance(x, DTensor) else x.shape for x in operands]
    is_written = tuple(any(x is y for y in written) for x in operands)
    return _mixed_meeting(tuple(pieces), is_written)


@functools.lru_cache(maxsize=1 << 14)
def _mixed_meeting(operands: tuple[Piece | torch.Size, ...], is_written: tuple[bool, ...]) -> Piece | None:
    pieces = [
        x if isinstance(x, Piece) else Piece(tuple(x), Layout(((),) * len(x)), (), ()) for x in operands
    ]
    try:
        shape = tuple(torch.broadcast_shapes(*(piece.whole for piece in pieces)))
    except RuntimeError:
        return None
    targets = [piece for piece, written in zip(pieces, is_written) if written]
    targets = [piece for piece in targets if piece.whole] or targets  # a fused step also counts in 0-dim ones
    if targets:
        fits = all(piece.whole == shape and _is_alike(piece, targets[0]) for piece in targets)
        return targets[0] if fits else None
    lead = max(
        pieces, key=lambda piece: (not piece.layout.is_replicated, bool(piece.grid), math.prod(piece.whole))
    )
    lead_dims = zip(lead.layout.dims, lead.whole, shape[len(shape) - len(lead.whole) :])
    dims = ((),) * (len(shape) - len(lead.whole)) + tuple(
        splits if a == b else () for splits, a, b in lead_dims
    )
    layout = storable(shape, Layout(dims), lead.grid) if lead.grid else Layout(dims)
    return lead._replace(whole=shape, layout=layout)


def _is_alike(a: Piece, b: Piece) -> bool:
    return a == b or (a.layout.is_replicated and b.layout.is_replicated)


def _piece(x: Tensor, meeting: Piece, mover: Mover) -> Tensor:
    if isinstance(x, DTensor) and form_of(x).piece == meeting:
        return local_of(x)
    if x.ndim == 0 or meeting.layout.is_replicated:
        return mover.whole(x)
    return mover.piece(x, _broadcast_piece(tuple(x.shape), meeting))


def _dense_piece(x: Tensor, meeting: Piece, mover: Mover) -> Tensor:
    """A fused optimizer's kernel reads its tensors' memory as it lies."""
    piece = _piece(x, meeting, mover)
    is_cut = x.ndim and piece is not (local_of(x) if isinstance(x, DTensor) else x)
    return without_gaps(piece, x) if is_cut else piece


@functools.lru_cache(maxsize=1 << 14)
def _broadcast_piece(shape: Shape, meeting: Piece) -> Piece:
    dims = zip(shape, meeting.whole[-len(shape) :], meeting.layout.dims[-len(shape) :])
    return meeting._replace(
        whole=shape, layout=Layout(tuple(splits if a == b else () for a, b, splits in dims))
    )


def _wrap(
    piece: Tensor,
    meeting: Piece,
    operands: Sequence[Tensor],
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    if (mesh := _mesh_of(meeting, operands)) is None:  # a row of plain tensors
        return piece
    shape = meeting.whole
    if meeting.layout.is_replicated:
        strides = piece.stride()
    else:  # a piece's own strides do not show the order where it is empty, or one entry thick
        if memory_format in (None, torch.preserve_format):
            leads = (x.stride() for x in operands if x.shape == shape)
            strides = dense_strides(shape, next((each for each in leads if all(each)), ()))
        else:
            strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
        if strides != dense_strides(shape) or not piece.is_contiguous():
            piece = conform(piece, strides)
    return tensor.wrap(piece, make_form(shape, strides, piece.dtype, meeting.layout, mesh))


def _mesh_of(meeting: Piece, operands: Sequence[Tensor]) -> DeviceMesh | None:
    forms = (form_of(x) for x in operands if isinstance(x, DTensor))
    return next((form.mesh for form in forms if form.piece.grid == meeting.grid), None)
