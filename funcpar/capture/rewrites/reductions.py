"""Reductions restated through monoids, so that the reduced dimensions can be split."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter, wide
from funcpar.ops.operands import compute_dtype
from funcpar.ops.summaries import extreme, moments, sum_of_squares

aten = torch.ops.aten


def _spread(root: bool, with_mean: bool) -> Rewrite:
    """`var`, `std`, `var_mean` and `std_mean`."""

    def rewrite(
        r: Rewriter,
        x: Tensor,
        dim: Sequence[int] | None = None,
        *,
        correction: Any = None,
        keepdim: bool = False,
    ) -> Any:
        if not x.is_floating_point() or x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        dims = [d % x.ndim for d in dim or range(x.ndim)]
        freedom = math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction)
        if freedom <= 0:
            return NotImplemented
        _, mean, squares = moments(x, dims).unbind()
        spread = (squares / freedom).sqrt() if root else squares / freedom
        if not keepdim:
            spread, mean = spread.squeeze(dims), mean.squeeze(dims)
        return (spread, mean) if with_mean else spread

    return rewrite


def _position(x: Tensor, dim: int, largest: bool) -> Tensor:
    return -extreme(x, dim % x.ndim, largest)[1].long()


def _arg(largest: bool) -> Rewrite:
    def rewrite(r: Rewriter, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        return _position(x.reshape(-1) if dim is None else x, dim or 0, largest).reshape(r.out.shape)

    return rewrite


def _with_position(largest: bool) -> Rewrite:
    def rewrite(r: Rewriter, x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        position, shape = _position(x, dim, largest), r.out[0].shape
        return x.gather(dim, position).reshape(shape), position.reshape(shape)

    return rewrite


def _vector_norm(
    r: Rewriter, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if not x.is_floating_point() or x.numel() == 0:
        return NotImplemented
    x = x.to(torch.promote_types(r.out.dtype, torch.float32))
    if ord == 2:
        return x.square().sum(dim, keepdim).sqrt()
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    return (x != 0).sum(dim, keepdim) if ord == 0 else x.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)


def _norm(r: Rewriter, x: Tensor, p: float | None, dim: Any, keepdim: bool = False, dtype: Any = None) -> Any:
    return _vector_norm(r, x, 2 if p is None else p, dim or None, keepdim)


def _sum(r: Rewriter, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On a GPU, a sum of all of a tensor's squares reads it once, and makes neither those nor a wide copy."""
    maker = r.maker(x)
    squares = maker and maker.op is aten.pow.Tensor_Scalar and maker.args[1] == 2
    if not (maker and squares and x.is_cuda and x.ndim and r.out.ndim == 0):
        return NotImplemented
    base = maker.args[0]
    if not base.dtype == r.out.dtype == compute_dtype(base):
        return NotImplemented
    cast = r.maker(base)
    if cast and cast.op is aten._to_copy.default and base.dtype == torch.float32:
        narrow = cast.args[0]
        base = narrow if narrow.is_cuda and narrow.dtype in (torch.float16, torch.bfloat16) else base
    return sum_of_squares(base)


def _aminmax(r: Rewriter, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


TABLE: dict[Op, Rewrite] = {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.var.correction: _spread(root=False, with_mean=False),
    aten.std.correction: _spread(root=True, with_mean=False),
    aten.var_mean.correction: _spread(root=False, with_mean=True),
    aten.std_mean.correction: _spread(root=True, with_mean=True),
    aten.argmax.default: _arg(largest=True),
    aten.argmin.default: _arg(largest=False),
    aten.max.dim: _with_position(largest=True),
    aten.min.dim: _with_position(largest=False),
    aten.aminmax.default: _aminmax,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.norm.ScalarOpt_dim: _norm,
    aten.norm.ScalarOpt_dim_dtype: _norm,
    aten.dist.default: lambda r, x, y, p=2: aten.linalg_vector_norm(wide(x) - y, p),
    aten.trace.default: lambda r, x: x.diagonal().sum(),
}
