"""Reductions whose results can be merged across ranks. Several are stacked along a new first dimension.

Capture puts them in below autograd, so they have no derivatives of their own.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from funcpar.ops.autograd import define
from funcpar.ops.operands import compute_dtype


def _stacked(x: Tensor, count: int, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    return x.new_empty([count, *(1 if d in dims else size for d, size in enumerate(x.shape))], dtype=dtype)


def _moments(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The count, the mean and the sum of squared deviations over `dims`, in float32 at least."""
    count = math.prod(x.shape[dim] for dim in dims)
    variance, mean = torch.var_mean(x.to(compute_dtype(x)), list(dims), correction=0, keepdim=True)
    return torch.stack([torch.full_like(mean, count), mean, variance * count]).contiguous()


def _exact(x: Tensor) -> torch.dtype:
    """A dtype that holds both `x`'s values and any position."""
    return torch.float64 if x.is_floating_point() else torch.int64


def _extreme(x: Tensor, dim: int, largest: bool) -> Tensor:
    """A key and the negated position of the first extreme entry, so that the greater pair is the better."""
    value, position = x.max(dim, keepdim=True) if largest else x.min(dim, keepdim=True)
    key = value.to(_exact(x))
    key = key if largest else -key if x.is_floating_point() else ~key
    return torch.stack([key, -position.to(key.dtype)]).contiguous()


moments = define(
    "moments(Tensor x, int[] dims) -> Tensor",
    _moments,
    lambda x, dims: _stacked(x, 3, dims, compute_dtype(x)),
)
extreme = define(
    "extreme(Tensor x, int dim, bool largest) -> Tensor",
    _extreme,
    lambda x, dim, largest: _stacked(x, 2, [dim], _exact(x)),
)
sum_of_squares = define(
    "sum_of_squares(Tensor x) -> Tensor",
    lambda x: torch.linalg.vector_norm(x, dtype=compute_dtype(x)).square(),
    lambda x: x.new_empty((), dtype=compute_dtype(x)),
)
