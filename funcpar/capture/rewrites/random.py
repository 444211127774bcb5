"""Rewrites random ops as functions of counter-based uniform numbers, so that all layouts draw alike."""

import math
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter

aten = torch.ops.aten


def _unit(rewriter: Rewriter, dtype: torch.dtype | None = None) -> Tensor:
    """Draws numbers in [0, 1) with the shape and device of the op's result."""
    return rewriter.uniform(rewriter.out.shape, dtype or rewriter.out.dtype, rewriter.out.device)


def _uniform(rewriter: Rewriter, low: float = 0.0, high: float = 1.0) -> Any:
    if not rewriter.out.is_floating_point() or not low <= high:
        return NotImplemented
    unit = _unit(rewriter)
    if unit.dtype != rewriter.out.dtype:  # Rounding to nearest would reach 1, so this rounds down.
        steps = 2 / torch.finfo(rewriter.out.dtype).eps
        unit = (unit * steps).floor() / steps
    if (low, high) == (0, 1):
        return unit
    return unit * (high - low) + low


def _normal(rewriter: Rewriter, mean: Any = 0.0, std: Any = 1.0) -> Any:
    """Draws through the inverse of the distribution function, which needs only one temporary."""
    if not rewriter.out.is_floating_point():
        return NotImplemented
    # The middle of each step between two uniform numbers: exact, symmetric, and never -1 or 1.
    half_step = torch.finfo(torch.promote_types(rewriter.out.dtype, torch.float32)).eps / 2
    return torch.erfinv(_unit(rewriter) * 2 + (half_step - 1)) * (math.sqrt(2) * std) + mean


def _exponential(rewriter: Rewriter, rate: float = 1.0) -> Tensor:
    """Draws exponential numbers that are never 0, since Gumbel noise is their logarithm."""
    unit = _unit(rewriter)
    return -torch.log1p(-unit.clamp(min=torch.finfo(unit.dtype).eps / 2)) / rate


def _log_normal(rewriter: Rewriter, x: Tensor, mean: float = 1.0, std: float = 2.0, **kwargs: Any) -> Any:
    return _normal(rewriter, mean, std).exp()


def _cauchy(rewriter: Rewriter, x: Tensor, median: float = 0.0, sigma: float = 1.0, **kwargs: Any) -> Tensor:
    return torch.tan(math.pi * (_unit(rewriter) - 0.5)) * sigma + median


def _integers(rewriter: Rewriter, low: int, high: int | None) -> Any:
    if high is None or not 0 < high - low <= 2**32:
        return NotImplemented
    return (_unit(rewriter, torch.float64) * (high - low)).long() + low


def _dropout(rewriter: Rewriter, x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.full(x.shape, True, device=x.device)
    keep = rewriter.uniform(x.shape, torch.float32, x.device) >= p
    scale = 1 / (1 - p) if p < 1 else 0.0
    return x * keep * scale, keep


TABLE: dict[Op, Rewrite] = {
    aten.rand.default: lambda rewriter, size, **kwargs: _uniform(rewriter),
    aten.rand_like.default: lambda rewriter, x, **kwargs: _uniform(rewriter),
    aten.uniform.default: lambda rewriter, x, *bounds, **kwargs: _uniform(rewriter, *bounds),
    aten.randn.default: lambda rewriter, size, **kwargs: _normal(rewriter),
    aten.randn_like.default: lambda rewriter, x, **kwargs: _normal(rewriter),
    aten.normal_functional.default: lambda rewriter, x, *moments, **kwargs: _normal(rewriter, *moments),
    aten.normal.float_float: lambda rewriter, mean, std, size, **kwargs: _normal(rewriter, mean, std),
    aten.normal.Tensor_float: lambda rewriter, *moments, **kwargs: _normal(rewriter, *moments),
    aten.normal.float_Tensor: lambda rewriter, *moments, **kwargs: _normal(rewriter, *moments),
    aten.normal.Tensor_Tensor: lambda rewriter, *moments, **kwargs: _normal(rewriter, *moments),
    aten.randint.default: lambda rewriter, high, size, **kwargs: _integers(rewriter, 0, high),
    aten.randint.low: lambda rewriter, low, high, size, **kwargs: _integers(rewriter, low, high),
    aten.randint_like.default: lambda rewriter, x, high, **kwargs: _integers(rewriter, 0, high),
    aten.randint_like.low_dtype: lambda rewriter, x, low, high, **kwargs: _integers(rewriter, low, high),
    aten.random.to: lambda rewriter, x, high, **kwargs: _integers(rewriter, 0, high),
    getattr(aten.random, "from"): lambda rewriter, x, low, high, **kwargs: _integers(rewriter, low, high),
    aten.exponential.default: lambda rewriter, x, *rate, **kwargs: _exponential(rewriter, *rate),
    aten.log_normal.default: _log_normal,
    aten.cauchy.default: _cauchy,
    aten.bernoulli.default: lambda rewriter, p, **kwargs: _unit(rewriter) < p,
    aten.bernoulli.p: lambda rewriter, x, p=0.5, **kwargs: _unit(rewriter, torch.float32) < p,
    aten.bernoulli.Tensor: lambda rewriter, x, p, **kwargs: _unit(rewriter, p.dtype) < p,
    aten.native_dropout.default: _dropout,
}
