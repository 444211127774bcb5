"""Batch norm's arithmetic in plain, differentiable PyTorch, for tensors `[..., C]`.

Everything but the Triton kernels computes with these functions. A batch is summarised by its moments, of
shape `[3, C]`: each channel's count, mean, and sum of squared deviations. Those of batches can be merged.

As in the kernels, the mean is subtracted from `x` first, or a channel whose mean is large beside its
deviation would lose its gradients to rounding. A caller that does not differentiate may give an `out` to
write to, which saves a copy.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.ops.bitmask import where_positive
from funcpar.ops.operands import column_sums, compute_dtype


def moments_of(x: Tensor) -> Tensor:
    """Returns each channel's count, mean and sum of squared deviations, stacked."""
    x, count = x.to(compute_dtype(x)), math.prod(x.shape[:-1])
    mean = column_sums(x) / max(count, 1)
    return torch.stack([torch.full_like(mean, count), mean, column_sums((x - mean).pow_(2))])


def updated_statistics(
    moments: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float
) -> tuple[Tensor, Tensor]:
    """Returns the running mean and variance after a batch with these moments."""
    dtype = compute_dtype(moments, running_mean, running_var)
    count, mean, squares = moments.to(dtype).unbind()
    share = count.clamp(max=1) * momentum  # A batch with no rows changes nothing.
    unbiased_variance = squares / (count - 1).clamp(min=1)
    return (
        torch.lerp(running_mean.to(dtype), mean, share).to(running_mean.dtype),
        torch.lerp(running_var.to(dtype), unbiased_variance, share).to(running_var.dtype),
    )


def inverse_std(variance: Tensor, eps: float) -> Tensor:
    """Returns `1 / sqrt(variance + eps)`."""
    return (variance + eps).rsqrt()


class Normalizer(NamedTuple):
    """The vectors that normalise each channel, as `(x - mean) * scale + bias`, in the dtype of `mean`."""

    mean: Tensor
    inverse_std: Tensor
    scale: Tensor
    bias: Tensor
    is_folded: bool = False
    """Whether `bias` has the mean's share in it already, so that the result is `x * scale + bias`."""

    @staticmethod
    def of(mean: Tensor, inverse_std: Tensor, weight: Tensor | None, bias: Tensor | None) -> "Normalizer":
        """Makes the normalizer from a batch norm's statistics and its optional parameters."""
        scale = inverse_std if weight is None else inverse_std * weight
        return Normalizer(mean, inverse_std, scale, torch.zeros_like(mean) if bias is None else bias)

    def folded(self) -> "Normalizer":
        """Returns a normalizer that saves a pass over `x`, and rounds exactly as ATen's CPU kernel does.

        It must not be differentiated, since the weight's gradient would be a difference of two large sums.
        """
        return self._replace(bias=torch.addcmul(self.bias, self.mean, self.scale, value=-1), is_folded=True)

    def normalize(
        self, x: Tensor, residual: Tensor | None = None, relu: bool = False, out: Tensor | None = None
    ) -> Tensor:
        """Normalises `x`, adds the residual, and applies a ReLU if asked."""
        if not self.is_folded:
            x = x - self.mean
        if residual is None:
            y = torch.addcmul(self.bias, x, self.scale, out=out)
        else:
            y = torch.add(torch.addcmul(self.bias, x, self.scale), residual, out=out)
        return y.relu_() if relu else y

    def gradient_before_relu(self, grad: Tensor, x: Tensor) -> Tensor:
        """Zeroes `grad` where a ReLU zeroed the result, which this finds again by forward's arithmetic."""
        return where_positive(self.normalize(x).detach(), grad)

    def gradient_sums(self, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the bias and of the weight."""
        return column_sums(grad), column_sums(grad * (x - self.mean)) * self.inverse_std

    def input_gradient(
        self, grad: Tensor, x: Tensor, averages: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """Returns the gradient of `x`.

        `averages` holds the whole batch's two `gradient_sums`, divided by its count. It is None in
        evaluation, where the mean and the variance do not depend on `x`.
        """
        if averages is None:
            return torch.mul(grad, self.scale, out=out)
        # What flows back through the mean and the variance is a linear function of `x`.
        through_mean, through_variance = (averages * -self.scale).unbind()
        slope = through_variance * self.inverse_std
        return torch.addcmul(torch.addcmul(through_mean, grad, self.scale), x - self.mean, slope, out=out)
