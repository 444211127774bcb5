"""Corrects the dtypes that PyTorch's tracing predicts for norms on a CPU.

Given a 16-bit input and float32 parameters, as under autocast, the CPU's kernels return float32 statistics.
Tracing says that they have the input's dtype. A graph that believed it would round the mean before backward.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcpar._torch.ops import Op, result_count

aten = torch.ops.aten

_STATISTICS = (1, 2)
_RESULTS_IN_FLOAT32: dict[Op, tuple[int, ...]] = {
    aten.native_layer_norm.default: _STATISTICS,
    aten.native_group_norm.default: _STATISTICS,
    aten.native_group_norm_backward.default: (1, 2),  # the gradients of the weight and of the bias
    aten.native_batch_norm.default: _STATISTICS,
    aten._native_batch_norm_legit.no_stats: _STATISTICS,
    aten._native_batch_norm_legit_no_training.default: _STATISTICS,
    aten._native_batch_norm_legit_functional.default: (*_STATISTICS, 3, 4),  # and the running ones
}
"""For each op, the indices of the results that are float32. The others have the first operand's dtype."""


def real_dtypes(op: Op, operands: Sequence[Tensor]) -> list[torch.dtype] | None:
    """Returns the dtype of each result of a norm with mixed dtypes on a CPU, and None for any other call."""
    if op not in _RESULTS_IN_FLOAT32:
        return None
    first, *others = operands
    if first.dtype not in (torch.bfloat16, torch.float16) or first.device.type != "cpu":
        return None
    if all(operand.dtype != torch.float32 for operand in others):
        return None
    wide = _RESULTS_IN_FLOAT32[op]
    return [torch.float32 if index in wide else first.dtype for index in range(result_count(op))]
