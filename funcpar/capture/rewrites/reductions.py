"""Rewrites reductions in terms of monoids, so that the reduced dimensions can be split."""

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
    """Returns the rewrite of `var`, of `std` with `root`, and of `var_mean` or `std_mean` `with_mean`."""

    def rewrite(
        rewriter: Rewriter,
        x: Tensor,
        dim: Sequence[int] | None = None,
        *,
        correction: Any = None,
        keepdim: bool = False,
    ) -> Any:
        if not x.is_floating_point() or x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        dims = [each % x.ndim for each in dim or range(x.ndim)]
        count = math.prod(x.shape[each] for each in dims)
        degrees_of_freedom = count - (1 if correction is None else correction)
        if degrees_of_freedom <= 0:
            return NotImplemented
        _, mean, squared_deviations = moments(x, dims).unbind()
        spread = squared_deviations / degrees_of_freedom
        if root:
            spread = spread.sqrt()
        if not keepdim:
            spread, mean = spread.squeeze(dims), mean.squeeze(dims)
        return (spread, mean) if with_mean else spread

    return rewrite


def _position(x: Tensor, dim: int, largest: bool) -> Tensor:
    """Returns the index of the first largest or smallest value along `dim`, which stays at size 1."""
    negated_position = extreme(x, dim % x.ndim, largest)[1]
    return -negated_position.long()


def _arg(largest: bool) -> Rewrite:
    """Returns the rewrite of `argmax` or `argmin`."""

    def rewrite(rewriter: Rewriter, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        if dim is None:
            x, dim = x.reshape(-1), 0
        return _position(x, dim, largest).reshape(rewriter.out.shape)

    return rewrite


def _with_position(largest: bool) -> Rewrite:
    """Returns the rewrite of `max` or `min` along a dimension, which give values and indices."""

    def rewrite(rewriter: Rewriter, x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if x.ndim == 0 or x.numel() == 0:
            return NotImplemented
        position, shape = _position(x, dim, largest), rewriter.out[0].shape
        return x.gather(dim, position).reshape(shape), position.reshape(shape)

    return rewrite


def _vector_norm(
    rewriter: Rewriter, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if not x.is_floating_point() or x.numel() == 0:
        return NotImplemented
    x = x.to(torch.promote_types(rewriter.out.dtype, torch.float32))
    if ord == 2:
        return x.square().sum(dim, keepdim).sqrt()
    if ord == math.inf:
        return torch.amax(x.abs(), dim or (), keepdim)
    if ord == -math.inf:
        return torch.amin(x.abs(), dim or (), keepdim)
    if ord == 0:
        return (x != 0).sum(dim, keepdim)
    return x.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)


def _norm(
    rewriter: Rewriter, x: Tensor, p: float | None, dim: Any, keepdim: bool = False, dtype: Any = None
) -> Any:
    return _vector_norm(rewriter, x, 2 if p is None else p, dim or None, keepdim)


def _sum(rewriter: Rewriter, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On a GPU, turns `x.square().sum()` into one op, which makes neither the squares nor a float32 copy."""
    power = rewriter.maker(x)
    if power is None or power.op is not aten.pow.Tensor_Scalar:
        return NotImplemented
    base, exponent = power.args
    sums_everything = x.ndim > 0 and rewriter.out.ndim == 0
    if exponent != 2 or not x.is_cuda or not sums_everything:
        return NotImplemented
    if base.dtype != rewriter.out.dtype or base.dtype != compute_dtype(base):
        return NotImplemented
    cast = rewriter.maker(base)
    if cast and cast.op is aten._to_copy.default and base.dtype == torch.float32:
        before_cast = cast.args[0]
        if before_cast.is_cuda and before_cast.dtype in (torch.float16, torch.bfloat16):
            base = before_cast
    return sum_of_squares(base)


def _aminmax(rewriter: Rewriter, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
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
    aten.dist.default: lambda rewriter, x, y, p=2: aten.linalg_vector_norm(wide(x) - y, p),
    aten.trace.default: lambda rewriter, x: x.diagonal().sum(),
}
