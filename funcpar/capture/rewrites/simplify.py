"""Drops what does nothing, and frees ops from operands that they read only for their shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter
from funcpar.capture.tape import map_tensors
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


def _view(r: Rewriter, x: Tensor, size: Sequence[int]) -> Any:
    maker = r.maker(x)
    base = maker.args[0] if maker and maker.op in _VIEWS else x
    return base if base.shape == r.out.shape else NotImplemented if base is x else base.reshape(r.out.shape)


def _t(r: Rewriter, x: Tensor) -> Any:
    maker = r.maker(x)
    return maker.args[0] if maker and maker.op is aten.t.default else NotImplemented


def _squeeze(r: Rewriter, x: Tensor, dim: int) -> Any:
    maker = r.maker(x)
    undoes = maker and maker.op is aten.unsqueeze.default and maker.args[0].shape == r.out.shape
    return maker.args[0] if maker and undoes else NotImplemented


def _same_if_same_shape(r: Rewriter, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return x if x.shape == r.out.shape else NotImplemented


def _cat(r: Rewriter, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """A cache of keys starts as an empty vector, which `cat` skips whatever the others' shapes."""
    others = [x for x in tensors if x.shape != (0,)]
    if len(others) != 1 or len(tensors) == 1:
        return NotImplemented
    return others[0].clone(memory_format=torch.contiguous_format)


def _full(r: Rewriter, value: Any) -> Tensor:
    return torch.full(r.out.shape, value, dtype=r.out.dtype, device=r.out.device)


def _copy(r: Rewriter, x: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return (src if src.shape == x.shape else src.expand(x.shape)).to(x.device, x.dtype, copy=True)


def _view_then_copy(view: Op) -> Rewrite:
    return lambda r, *args, **kwargs: map_tensors(torch.clone, view(*args, **kwargs))


def _as_strided(
    r: Rewriter, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    """Strides mean nothing on a piece, so the entries are fetched by index."""
    if _is_reshape(x, size, stride, offset):
        return x.reshape(size)
    return _in_memory_order(x).gather(0, _addresses(x, size, stride, offset)).view(size)


def _as_strided_scatter(
    r: Rewriter, x: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if _is_reshape(x, size, stride, offset):
        return src.reshape(x.shape).clone()
    written = _in_memory_order(x).scatter(0, _addresses(x, size, stride, offset), src.reshape(-1))
    return written.gather(0, _addresses(x, x.shape, x.stride(), None)).view(x.shape)


def _is_reshape(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> bool:
    """As when global pooling marks its `[N, C, 1, 1]` result as channels-last."""
    dense = all(
        n == 1 or step == math.prod(size[dim + 1 :]) for dim, (n, step) in enumerate(zip(size, stride))
    )
    whole = math.prod(size) == x.numel() and offset in (None, x.storage_offset())
    return dense and whole and x.is_contiguous()


def _in_memory_order(x: Tensor) -> Tensor:
    x = x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride()[dim]))
    if not x.is_contiguous():
        raise CaptureError(
            "as_strided of a tensor with gaps cannot be sharded. Call .contiguous() on it first."
        )
    return x.view(-1)


def _addresses(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    first = 0 if offset is None else offset - int(x.storage_offset())
    if 0 not in size and not 0 <= first <= x.numel() - 1 - sum(
        (n - 1) * step for n, step in zip(size, stride)
    ):
        raise CaptureError(
            "as_strided reaches outside its tensor, which cannot be sharded. Apply it to the base."
        )
    index = torch.full((), first, dtype=torch.int64, device=x.device)
    for n, step in zip(size, stride):
        index = index.unsqueeze(-1) + torch.arange(n, device=x.device) * step
    return index.reshape(-1)


def _copying(view: Op) -> Op:
    name, overload = view.__name__.split(".")
    return getattr(getattr(aten, f"{name}_copy"), overload)


def _each(rewrite: Rewrite, *ops: Op) -> dict[Op, Rewrite]:
    return dict.fromkeys(ops, rewrite)


READS_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)

TABLE: dict[Op, Rewrite] = {
    **_each(_view, *_VIEWS),
    aten.t.default: _t,
    aten.cat.default: _cat,
    aten.squeeze.dim: _squeeze,
    **_each(
        _same_if_same_shape, aten.alias.default, aten.detach.default, aten.slice.Tensor, aten.expand.default
    ),
    **_each(
        lambda r, *args, **kwargs: _full(r, 0),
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
    **_each(lambda r, *args, **kwargs: _full(r, 1), aten.ones_like.default, aten.new_ones.default),
    **_each(lambda r, x, value, **kwargs: _full(r, value), aten.full_like.default, aten.fill.Scalar),
    aten.new_full.default: lambda r, x, size, value, **kwargs: _full(r, value),
    **_each(_copy, aten.copy.default, aten.fill.Tensor),
    # A collective would send the memory of a lazily conjugated or negated tensor as it is.
    aten._conj.default: lambda r, x: (
        aten._conj_physical(x) if isinstance(x, Tensor) else _full(r, x.conjugate())
    ),
    aten._neg_view.default: lambda r, x: -x,
    aten.view_copy.default: lambda r, x, size: x.reshape(size).clone(),
    aten._reshape_alias.default: lambda r, x, size, stride: x.reshape(size),
    aten.take.default: lambda r, x, index: (
        aten.index(x.reshape(-1), [index]) if x.numel() else NotImplemented
    ),
    **{_copying(view): _view_then_copy(view) for view in _COPIED_VIEWS},
    **_each(_as_strided, aten.as_strided.default, aten.as_strided_copy.default),
    aten.as_strided_scatter.default: _as_strided_scatter,
}
