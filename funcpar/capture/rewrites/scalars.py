"""Ops that would read a 0-dim operand back from a GPU, as `where`, which leaves it there.

Eager code keeps such a number on the CPU, where reading it is free. A plan has all its inputs on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter

aten = torch.ops.aten


def _masked_fill(r: Rewriter, x: Tensor, mask: Tensor, value: Tensor) -> Any:
    if not (x.is_cuda and value.is_cuda):
        return NotImplemented
    return torch.where(mask, value.to(x.dtype), x)


def _index_fill(r: Rewriter, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    if not (x.is_cuda and value.is_cuda and x.ndim):
        return NotImplemented
    line = [size if at == dim % x.ndim else 1 for at, size in enumerate(x.shape)]
    chosen = torch.full(line, False, device=x.device).index_fill(dim, index, True)
    return _masked_fill(r, x, chosen, value)


def _index_put(
    r: Rewriter, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number`. With the number on a GPU, PyTorch would count the mask's entries on the host."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if accumulate or value.numel() != 1 or len(given) != 1 or not (x.is_cuda and value.is_cuda):
        return NotImplemented
    ((dim, mask),) = given
    if mask.dtype != torch.bool or not mask.is_cuda:
        return NotImplemented
    trailing = [1] * (x.ndim - dim - mask.ndim)
    return _masked_fill(r, x, mask.reshape([*mask.shape, *trailing]), value.reshape(()))


TABLE: dict[Op, Rewrite] = {
    aten.masked_fill.Tensor: _masked_fill,
    aten.index_fill.int_Tensor: _index_fill,
    aten.index_put.default: _index_put,
}
