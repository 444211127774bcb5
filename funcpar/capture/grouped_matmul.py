"""Traces PyTorch's grouped matmul as funcpar's routed ops.

PyTorch's own op cannot be traced in float32, refuses pieces whose rows are not aligned to 16 bytes, and for
most dtypes makes the host wait for the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar.ops.experts.matmul import MATMUL, OUTER

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def grouped_matmul(
    left: Tensor, right: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Any:
    """Computes `aten._grouped_mm` below autograd. Returns NotImplemented for a call that PyTorch refuses.

    What lies past the last offset, which PyTorch leaves uninitialised, is zero.
    """
    dtypes = {left.dtype, right.dtype, out_dtype or left.dtype}
    if bias is not None or len(dtypes) > 1 or left.dtype not in _DTYPES:
        return NotImplemented
    if {left.ndim, right.ndim} - {2, 3} or left.shape[-1] != right.shape[-2]:
        return NotImplemented
    if left.ndim == right.ndim == 3:
        return torch.ops.aten.bmm.default(left, right) if offs is None else NotImplemented
    if offs is None or offs.ndim != 1 or offs.dtype != torch.int32:
        return NotImplemented
    if any(x.ndim == 3 and x.shape[0] != offs.shape[0] for x in (left, right)):
        return NotImplemented

    if right.ndim == 3:  # The groups are rows of the result.
        return _by_rows(left, offs, right)
    if left.ndim == 3:  # They are its columns.
        transposed = _by_rows(right.t(), offs, left.transpose(1, 2))
        return transposed.t().clone(memory_format=torch.contiguous_format)
    return OUTER.op(left.t().unsqueeze(1), right.unsqueeze(1), _groups(right, offs), offs.shape[0])


def _by_rows(rows: Tensor, offs: Tensor, matrices: Tensor) -> Tensor:
    return MATMUL.op(rows.unsqueeze(1), _groups(rows, offs), matrices, True).squeeze(1)


def _groups(rows: Tensor, offs: Tensor) -> Tensor:
    """Returns the group of each row, as a column."""
    numbers = torch.arange(rows.shape[0], dtype=offs.dtype, device=offs.device)
    return torch.searchsorted(offs, numbers, right=True).unsqueeze(1)
