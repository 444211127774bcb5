"""The PyTorch path of `batch_norm`, on non-empty matrices `[rows, C]`.

ATen's own batch-norm kernels do what they can: they make two sums in one vectorised pass, and take 16-bit
values as they are while computing in float32. The rest is chained on runs of rows that stay in cache.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from funcpar.core.monoids import MONOIDS
from funcpar.ops import bitmask
from funcpar.ops.operands import block_length, fill_blocks

aten = torch.ops.aten

# On a CPU, ATen adds a column's values one after the other. In float32 that is accurate only while the column
# is this short, and while its mean is within so many deviations of zero.
_LONGEST_COLUMN = 2**16
_FURTHEST_MEAN = 16


class Norm:
    """What normalises `x`, for each channel, in the dtype to compute in."""

    def __init__(
        self,
        mean: Tensor,
        squares: Tensor,
        count: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
    ) -> None:
        self.mean, self.eps, self.dtype = _dense(mean, dtype), eps, dtype
        self.variance = _dense(squares if count is None else squares / count, dtype)
        self.weight = torch.ones_like(self.mean) if weight is None else _dense(weight, dtype)
        self.bias = torch.zeros_like(self.mean) if bias is None else _dense(bias, dtype)
        self.no_nan = False
        """Whether the caller knows that no result is NaN, whose sign bit says nothing."""

    def _signed(self, x: Tensor) -> Tensor:
        """`x` as numbers with its signs. A CPU compares 16-bit integers several times faster than floats."""
        return x.view(torch.int16) if self.no_nan and x.itemsize == 2 else x

    def rectify(self, y: Tensor) -> None:
        self._signed(y).relu_()

    @cached_property
    def inverse(self) -> Tensor:
        return (self.variance + self.eps).rsqrt_()

    @cached_property
    def scale(self) -> Tensor:
        return self.inverse * self.weight

    @cached_property
    def shift(self) -> Tensor:
        return torch.addcmul(self.bias, self.mean, self.scale, value=-1)

    def narrowest(self, x: Tensor, other: Tensor) -> torch.dtype:
        """The dtype in which ATen should get two matrices."""
        return x.dtype if x.dtype == other.dtype and self.dtype == torch.float32 else self.dtype

    def apply(self, x: Tensor, out: Tensor) -> Tensor:
        """Fills `out`, of the dtype of `x`. Backward finds the ReLU's signs with this very arithmetic."""
        if x.dtype == self.dtype:
            return torch.addcmul(self.shift, x, self.scale, out=out)
        vectors, unused = (self.weight, self.bias, self.mean, self.variance), self.mean.new_empty(0)
        torch.native_batch_norm(x.contiguous(), *vectors, False, 0.0, self.eps, out=(out, unused, unused))
        return out

    def gate(self, grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        """`grad` where the ReLU passes it."""
        y = self._signed(self.apply(x, out))
        aten.threshold_backward.grad_input(self._signed(grad), y, 0, grad_input=y)
        return out

    def gradients(self, grad: Tensor, x: Tensor, of_x: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Those of `x`, of the weight and of the bias, if these rows are the whole batch."""
        return aten.native_batch_norm_backward.default(
            grad, x, self.weight, None, None, self.mean, self.inverse, True, self.eps, [of_x, True, True]
        )


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def _runs(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching runs of the matrices' rows. A single one is not even viewed, which costs as much as a sum."""
    x = matrices[0]
    step = block_length(len(x), x.numel()) if x.is_cpu else len(x)
    return iter([matrices]) if step == len(x) else zip(*(matrix.split(step) for matrix in matrices))


def quick_statistics(
    x: Tensor, dtype: torch.dtype, running: list[Tensor], momentum: float
) -> tuple[Tensor, Tensor] | None:
    """ATen's mean and variance of a contiguous `x`, if they are accurate. It updates `running` in place."""
    if x.is_cpu and len(x) > _LONGEST_COLUMN:
        return None
    mean, variance = _aten_statistics(x, dtype, running, momentum)
    return (mean, variance) if _is_accurate(mean, variance) else None


def statistics(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`[3, C]`: each column's count, mean and sum of squared deviations."""
    if x.is_cpu and len(x) > _LONGEST_COLUMN:
        runs = x.split(_LONGEST_COLUMN)
        return MONOIDS["moments"].fold(torch.stack([statistics(run, dtype) for run in runs]))
    mean, variance = _aten_statistics(x.contiguous(), dtype, [], 0.0)
    if not _is_accurate(mean, variance):
        error, variance = _aten_statistics((x - mean).contiguous(), dtype, [], 0.0)
        mean += error
    return torch.stack([torch.full_like(mean, len(x)), mean, variance.mul_(len(x))])


def _aten_statistics(
    x: Tensor, dtype: torch.dtype, running: list[Tensor], momentum: float
) -> tuple[Tensor, Tensor]:
    # With a 16-bit input, only float32 running statistics make ATen answer in float32.
    mean, variance = running or (
        (None, None) if x.dtype == dtype else x.new_zeros((2, x.shape[1]), dtype=dtype)
    )
    return torch.batch_norm_update_stats(x, mean, variance, momentum)


def _is_accurate(mean: Tensor, variance: Tensor) -> bool:
    return not mean.is_cpu or not (np.abs(mean.numpy()) > _FURTHEST_MEAN * np.sqrt(variance.numpy())).any()


def forward(
    x: Tensor, residual: Tensor | None, y: Tensor, mask: Tensor | None, norm: Norm, relu: bool
) -> None:
    """Fills `y`, and `mask` with where the ReLU passes a gradient."""
    if residual is None and norm.narrowest(x, y) == y.dtype:
        for rows, out in _runs(x, y) if relu else [(x, y)]:
            norm.apply(rows, out)
            if relu:
                norm.rectify(out)
        return
    # The sum is rounded once, as the kernel's is.
    for block, work in fill_blocks(y, norm.dtype):
        norm.apply(x[block] if x.dtype == work.dtype else work.copy_(x[block]), work)
        if residual is not None:
            work += residual[block]
        if relu:
            work.relu_()
        if mask is not None:
            bitmask.pack_nonzero(work, mask[block])


def passed(grad: Tensor, x: Tensor, mask: Tensor | None, norm: Norm, relu: bool) -> Tensor:
    """The contiguous gradient before the ReLU, whose signs are in `mask` or, with `relu`, follow from `x`."""
    if mask is None and not relu:
        return grad.contiguous()
    out = grad.new_empty(grad.shape)
    for run in _runs(grad, x if mask is None else mask, out):
        (norm.gate if mask is None else bitmask.select)(*run)
    return out


def backward_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, sums: Tensor, masked: Tensor | None, norm: Norm, relu: bool
) -> None:
    """Fills `sums [2, C]` and, if there is a mask, `masked`: `grad` where its bit is set."""
    dtype, parts = norm.narrowest(x, grad), []
    for incoming, rows, *masking in _runs(grad, x, *(t for t in (mask, masked) if t is not None)):
        if masking:
            bitmask.select(incoming, *masking)
        incoming, rows = _dense(masking[1] if masking else incoming, dtype), _dense(rows, dtype)
        if relu:
            incoming = norm.gate(incoming, rows, torch.empty_like(rows))
        _, weighted, plain = norm.gradients(incoming, rows, False)
        parts += [plain, weighted]
    torch.sum(torch.stack(parts).view(-1, *sums.shape), 0, out=sums)


def backward(grad: Tensor, x: Tensor, averages: Tensor | None, dx: Tensor, norm: Norm, relu: bool) -> None:
    """Fills `dx`. `averages` are the sums over the count; without them, the statistics are constants."""
    if averages is not None:
        level, slope = (averages * norm.scale).neg_()
        slope *= norm.inverse
        level.addcmul_(slope, norm.mean, value=-1)
    for block, work in fill_blocks(dx, norm.dtype):
        incoming, rows = grad[block], x[block]
        if relu:
            rows = _dense(rows, norm.narrowest(x, grad))
            incoming = norm.gate(incoming, rows, work if rows.dtype == work.dtype else torch.empty_like(rows))
        if incoming.dtype != work.dtype:
            incoming = work.copy_(incoming)
        if averages is None:
            torch.mul(incoming, norm.scale, out=work)
        else:
            torch.addcmul(level, incoming, norm.scale, out=work).addcmul_(rows, slope)
