"""Reductions whose results can be merged across ranks. Each stacks its parts along a new first dimension.

Capture puts them in below autograd, so they have no derivatives of their own.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from funcpar.ops.autograd import define
from funcpar.ops.operands import compute_dtype


def _empty_result(x: Tensor, parts: int, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    reduced_shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return x.new_empty([parts, *reduced_shape], dtype=dtype)


def _moments(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Stacks the count, the mean and the sum of squared deviations over `dims`, in float32 at least."""
    count = math.prod(x.shape[dim] for dim in dims)
    variance, mean = torch.var_mean(x.to(compute_dtype(x)), list(dims), correction=0, keepdim=True)
    return torch.stack([torch.full_like(mean, count), mean, variance * count]).contiguous()


def _pair_dtype(x: Tensor) -> torch.dtype:
    """Returns a dtype that holds both the values of `x` and any position exactly."""
    return torch.float64 if x.is_floating_point() else torch.int64


def _extreme(x: Tensor, dim: int, largest: bool) -> Tensor:
    """Stacks a key and the negated position of the first largest, or smallest, entry along `dim`.

    The key is the entry, with its order reversed for the smallest. So of two ranks' pairs, the greater wins.
    """
    value, position = x.max(dim, keepdim=True) if largest else x.min(dim, keepdim=True)
    key = value.to(_pair_dtype(x))
    if not largest:
        key = -key if x.is_floating_point() else ~key  # Negating the least integer would overflow.
    return torch.stack([key, -position.to(key.dtype)]).contiguous()


moments = define(
    "moments(Tensor x, int[] dims) -> Tensor",
    _moments,
    lambda x, dims: _empty_result(x, 3, dims, compute_dtype(x)),
)
extreme = define(
    "extreme(Tensor x, int dim, bool largest) -> Tensor",
    _extreme,
    lambda x, dim, largest: _empty_result(x, 2, [dim], _pair_dtype(x)),
)
sum_of_squares = define(
    "sum_of_squares(Tensor x) -> Tensor",
    lambda x: torch.linalg.vector_norm(x, dtype=compute_dtype(x)).square(),
    lambda x: x.new_empty((), dtype=compute_dtype(x)),
)
