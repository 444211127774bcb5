"""Drops what does nothing, and frees ops from operands that they read only for their shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar._torch.sizes import always_equal
from funcpar.capture.rewriter import Rewrite, Rewriter
from funcpar.core.nested import map_tensors
from funcpar.errors import CaptureError

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_COPIED_VIEWS = (
    aten.alias.default,
    aten.diagonal.default,
    aten.expand.default,
    aten.narrow.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.t.default,
    aten.transpose.int,
    aten.unbind.int,
    aten.unfold.default,
    aten.unsqueeze.default,
)


def _view(rewriter: Rewriter, x: Tensor, size: Sequence[int]) -> Any:
    """Drops a view that keeps the shape, and merges two views in a row."""
    maker = rewriter.maker(x)
    base = maker.args[0] if maker and maker.op in _VIEWS else x
    if always_equal(base.shape, rewriter.out.shape):
        return base
    if base is x:
        return NotImplemented
    return base.reshape(rewriter.out.shape)


def _t(rewriter: Rewriter, x: Tensor) -> Any:
    """Drops two transposes in a row."""
    maker = rewriter.maker(x)
    return maker.args[0] if maker and maker.op is aten.t.default else NotImplemented


def _squeeze(rewriter: Rewriter, x: Tensor, dim: int) -> Any:
    """Drops a squeeze together with the unsqueeze that it undoes."""
    maker = rewriter.maker(x)
    if maker and maker.op is aten.unsqueeze.default and always_equal(maker.args[0].shape, rewriter.out.shape):
        return maker.args[0]
    return NotImplemented


def _same_if_same_shape(rewriter: Rewriter, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return x if always_equal(x.shape, rewriter.out.shape) else NotImplemented


def _cat(rewriter: Rewriter, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Drops a concatenation with empty vectors. A cache of keys starts as one, which `cat` skips whatever the
    other shapes are."""
    others = [x for x in tensors if x.shape != (0,)]
    if len(others) != 1 or len(tensors) == 1:
        return NotImplemented
    return others[0].clone(memory_format=torch.contiguous_format)


def _full(rewriter: Rewriter, value: Any) -> Tensor:
    return torch.full(rewriter.out.shape, value, dtype=rewriter.out.dtype, device=rewriter.out.device)


def _copy(rewriter: Rewriter, x: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    if src.shape != x.shape:
        src = src.expand(x.shape)
    return src.to(x.device, x.dtype, copy=True)


def _view_then_copy(view: Op) -> Rewrite:
    return lambda rewriter, *args, **kwargs: map_tensors(torch.clone, view(*args, **kwargs))


def _as_strided(
    rewriter: Rewriter, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    """Fetches the elements by index, since strides mean nothing on a rank's piece."""
    if _is_reshape(x, size, stride, offset):
        return x.reshape(size)
    return _in_memory_order(x).gather(0, _addresses(x, size, stride, offset)).view(size)


def _as_strided_scatter(
    rewriter: Rewriter,
    x: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> Tensor:
    if _is_reshape(x, size, stride, offset):
        return src.reshape(x.shape).clone()
    written = _in_memory_order(x).scatter(0, _addresses(x, size, stride, offset), src.reshape(-1))
    return written.gather(0, _addresses(x, x.shape, x.stride(), None)).view(x.shape)


def _is_reshape(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> bool:
    """Returns whether an `as_strided` only reshapes `x`, as when global pooling marks its `[N, C, 1, 1]`
    result as channels-last."""
    for dim in range(len(size)):
        if size[dim] != 1 and stride[dim] != math.prod(size[dim + 1 :]):
            return False
    covers_all = math.prod(size) == x.numel() and offset in (None, x.storage_offset())
    return covers_all and x.is_contiguous()


def _in_memory_order(x: Tensor) -> Tensor:
    """Flattens `x` in the order in which its elements lie in memory."""
    x = x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride()[dim]))
    if not x.is_contiguous():
        raise CaptureError(
            "as_strided of a tensor with gaps cannot be sharded. Call .contiguous() on it first."
        )
    return x.view(-1)


def _addresses(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """Returns the position in `_in_memory_order(x)` of each element of a strided view of `x`."""
    first = 0 if offset is None else offset - int(x.storage_offset())
    last = first + sum((length - 1) * step for length, step in zip(size, stride))
    if 0 not in size and (first < 0 or last >= x.numel()):
        raise CaptureError(
            "as_strided reaches outside its tensor, which cannot be sharded. Apply it to the base."
        )
    index = torch.full((), first, dtype=torch.int64, device=x.device)
    for length, step in zip(size, stride):
        index = index.unsqueeze(-1) + torch.arange(length, device=x.device) * step
    return index.reshape(-1)


def _conjugate(rewriter: Rewriter, x: Tensor | complex) -> Tensor:
    return aten._conj_physical(x) if isinstance(x, Tensor) else _full(rewriter, x.conjugate())


def _cast(rewriter: Rewriter, x: Tensor | complex, **options: Any) -> Any:
    """`vmap` casts a Python number that meets a 0-dim tensor, as if it were a tensor too."""
    return NotImplemented if isinstance(x, Tensor) else _full(rewriter, x)


def _take(rewriter: Rewriter, x: Tensor, index: Tensor) -> Any:
    return aten.index(x.reshape(-1), [index]) if x.numel() else NotImplemented


def _copying(view: Op) -> Op:
    """Returns the form of a view op that copies, such as `slice_copy` for `slice`."""
    name, overload = view.__name__.split(".")
    return getattr(getattr(aten, f"{name}_copy"), overload)


def _each(rewrite: Rewrite, *ops: Op) -> dict[Op, Rewrite]:
    return dict.fromkeys(ops, rewrite)


READS_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
"""The ops whose results depend on their operand's strides."""

TABLE: dict[Op, Rewrite] = {
    **_each(_view, *_VIEWS),
    aten.t.default: _t,
    aten.cat.default: _cat,
    aten.squeeze.dim: _squeeze,
    **_each(
        _same_if_same_shape, aten.alias.default, aten.detach.default, aten.slice.Tensor, aten.expand.default
    ),
    **_each(
        lambda rewriter, *args, **kwargs: _full(rewriter, 0),
        aten.zeros_like.default,
        aten.new_zeros.default,
        aten.zero.default,
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.empty_permuted.default,
        aten.empty_like.default,
        aten.new_empty.default,
        aten.new_empty_strided.default,
        aten._efficientzerotensor.default,
    ),
    **_each(
        lambda rewriter, *args, **kwargs: _full(rewriter, 1), aten.ones_like.default, aten.new_ones.default
    ),
    **_each(
        lambda rewriter, x, value, **kwargs: _full(rewriter, value), aten.full_like.default, aten.fill.Scalar
    ),
    aten.new_full.default: lambda rewriter, x, size, value, **kwargs: _full(rewriter, value),
    **_each(_copy, aten.copy.default, aten.fill.Tensor),
    # A collective would send the memory of a lazily conjugated or negated tensor as it is.
    aten._conj.default: _conjugate,
    aten._neg_view.default: lambda rewriter, x: -x,
    aten.view_copy.default: lambda rewriter, x, size: x.reshape(size).clone(),
    aten._reshape_alias.default: lambda rewriter, x, size, stride: x.reshape(size),
    aten._to_copy.default: _cast,
    aten.take.default: _take,
    aten._is_all_true.default: lambda rewriter, x: x.all(),
    **{_copying(view): _view_then_copy(view) for view in _COPIED_VIEWS},
    **_each(_as_strided, aten.as_strided.default, aten.as_strided_copy.default),
    aten.as_strided_scatter.default: _as_strided_scatter,
}
