"""The parts of log-softmax and cross-entropy that touch every logit.

Neither needs all the classes at once, so the vocabulary can stay split. Capture puts them in below
autograd, so they have no derivatives of their own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from funcpar.ops.autograd import define

# A block's elements. On a CPU they stay in the cache, and on a GPU they only bound the float32 temporary.
_CPU_BLOCK = 1 << 18
GPU_BLOCK = 1 << 27


def _blocks(dim: int, x: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts the tensors alike along their first dimension, unless that is `dim`, which holds the classes."""
    if dim % x.ndim == 0 or x.numel() == 0:
        return iter([(x, *others)])
    elements = _CPU_BLOCK if x.is_cpu else GPU_BLOCK
    rows = max(elements * x.shape[0] // x.numel(), 1)
    return zip(*(tensor.split(rows) for tensor in (x, *others)))


def _sum_exp(x: Tensor, peak: Tensor, dim: int) -> Tensor:
    """Computes `exp(x - peak).sum(dim, keepdim=True)` in the dtype of `peak`, the largest logit."""
    total = peak.new_empty(peak.shape)
    for x_block, peak_block, total_block in _blocks(dim, x, peak, total):
        torch.sum((x_block - peak_block).exp_(), dim, keepdim=True, out=total_block)
    return total


def _cross_entropy_backward(
    x: Tensor, peak: Tensor, scale: Tensor, target: Tensor, hit: Tensor, dim: int
) -> Tensor:
    """Computes `exp(x - peak) * scale`, with `hit` added at the class `target`, in the dtype of `x`."""
    grad = x.new_empty(x.shape)
    blocks = _blocks(dim, x, peak, scale, target, hit, grad)
    for x_block, peak_block, scale_block, target_block, hit_block, grad_block in blocks:
        # The result's own memory serves as the temporary, unless its dtype is too narrow to compute in.
        shifted = torch.sub(x_block, peak_block, out=grad_block if grad.dtype == peak.dtype else None)
        grad_block.copy_(shifted.exp_().mul_(scale_block).scatter_add_(dim, target_block, hit_block))
    return grad


sum_exp = define(
    "sum_exp(Tensor x, Tensor peak, int dim) -> Tensor",
    _sum_exp,
    lambda x, peak, dim: peak.new_empty(peak.shape),
)
cross_entropy_backward = define(
    "cross_entropy_backward(Tensor x, Tensor peak, Tensor scale, Tensor target, Tensor hit, int dim) -> "
    "Tensor",
    _cross_entropy_backward,
    lambda x, *others: x.new_empty(x.shape),
)
