"""The parts of log-softmax and cross-entropy that touch every logit.

Neither needs all the classes at once, so the vocabulary can stay split. Capture puts them in below
autograd, so they have no derivatives of their own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from funcpar.ops.autograd import define

# On CPU a block is reused from the cache; on GPUs it only bounds the float32 temporary.
_BLOCK = {"cpu": 1 << 18}
GPU_BLOCK = 1 << 27


def _blocks(dim: int, x: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if dim % x.ndim == 0 or x.numel() == 0:
        return iter([(x, *others)])
    rows = max(_BLOCK.get(x.device.type, GPU_BLOCK) * x.shape[0] // x.numel(), 1)
    return zip(*(tensor.split(rows) for tensor in (x, *others)))


def _sum_exp(x: Tensor, peak: Tensor, dim: int) -> Tensor:
    """`exp(x - peak).sum(dim, keepdim=True)`, in `peak`'s dtype."""
    total = peak.new_empty(peak.shape)
    for block, top, out in _blocks(dim, x, peak, total):
        torch.sum((block - top).exp_(), dim, keepdim=True, out=out)
    return total


def _cross_entropy_backward(
    x: Tensor, peak: Tensor, scale: Tensor, target: Tensor, hit: Tensor, dim: int
) -> Tensor:
    """`exp(x - peak) * scale`, with `hit` added at `target`, in `x`'s dtype."""
    grad = x.new_empty(x.shape)
    for block, top, factor, index, added, out in _blocks(dim, x, peak, scale, target, hit, grad):
        wide = torch.sub(block, top, out=out) if out.dtype == top.dtype else block - top
        out.copy_(wide.exp_().mul_(factor).scatter_add_(dim, index, added))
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
