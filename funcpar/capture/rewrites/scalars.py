"""Rewrites ops that would read a 0-dim operand back from a GPU as `where`, which leaves it there.

Eager code keeps such a number on the CPU, where reading it is free. A plan has all its inputs on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter

aten = torch.ops.aten


def _masked_fill(rewriter: Rewriter, x: Tensor, mask: Tensor, value: Tensor) -> Any:
    if not (x.is_cuda and value.is_cuda):
        return NotImplemented
    return torch.where(mask, value.to(x.dtype), x)


def _index_fill(rewriter: Rewriter, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    if not (x.is_cuda and value.is_cuda and x.ndim):
        return NotImplemented
    mask_shape = [1] * x.ndim
    mask_shape[dim] = x.shape[dim]
    mask = torch.full(mask_shape, False, device=x.device).index_fill(dim, index, True)
    return _masked_fill(rewriter, x, mask, value)


def _index_put(
    rewriter: Rewriter, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Any:
    """Rewrites `x[mask] = number`. With the number on a GPU, PyTorch would count the mask on the host."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if accumulate or value.numel() != 1 or len(given) != 1 or not (x.is_cuda and value.is_cuda):
        return NotImplemented
    [(dim, mask)] = given
    if mask.dtype != torch.bool or not mask.is_cuda:
        return NotImplemented
    trailing = [1] * (x.ndim - dim - mask.ndim)
    return _masked_fill(rewriter, x, mask.reshape([*mask.shape, *trailing]), value.reshape(()))


TABLE: dict[Op, Rewrite] = {
    aten.masked_fill.Tensor: _masked_fill,
    aten.index_fill.int_Tensor: _index_fill,
    aten.index_put.default: _index_put,
}
