"""ATen's batch norms as statistics and pointwise ops, so that the batch can be split.

`F.batch_norm` is replaced before it gets here. Instance norm trains on one sample, with the batch folded into
the channels: its kernel is kept, since the row for it can split those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter, wide
from funcpar.ops import summaries
from funcpar.ops.batchnorm.formulas import Normalizer, inverse_std, updated_statistics

aten = torch.ops.aten


def _keeps_kernel(x: Tensor, training: bool) -> bool:
    is_instance_norm = training and x.shape[0] == 1
    return x.numel() == 0 or is_instance_norm


def _forward(
    rewriter: Rewriter,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Gives the result, the saved mean and inverse deviation, and for some ops the new running statistics."""
    if _keeps_kernel(x, training):
        return NotImplemented
    x = x.movedim(1, -1)  # The formulas take the channels last. This view copies nothing.
    if training:
        # Unlike the formula's two sums, this op needs only one collective when the batch is split.
        moments = summaries.moments(x, list(range(x.ndim - 1))).flatten(1)
        count, mean, squares = moments.unbind()
        variance = squares / count
    else:
        mean, variance = wide(running_mean), wide(running_var)
    normalizer = Normalizer.of(mean, inverse_std(variance, eps), weight, bias)
    y = normalizer.normalize(x).movedim(-1, 1)

    _, traced_mean, _, *traced_running_statistics = rewriter.out
    saved = normalizer.mean, normalizer.inverse_std
    if traced_mean.numel() == 0:  # In evaluation the CPU saves no statistics.
        saved = normalizer.mean[:0], normalizer.inverse_std[:0]
    if not traced_running_statistics:
        return y, *saved
    if training:
        return y, *saved, *updated_statistics(moments, running_mean, running_var, momentum)
    return y, *saved, running_mean.clone(), running_var.clone()


def _forward_without_running_statistics(
    rewriter: Rewriter, x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Any:
    return _forward(rewriter, x, weight, bias, None, None, training, momentum, eps)


def _forward_in_evaluation(
    rewriter: Rewriter, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> Any:
    return _forward(rewriter, x, weight, bias, mean, var, False, momentum, eps)


def _backward(
    rewriter: Rewriter,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_inverse_std: Any,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> Any:
    """Gives the gradients of `x`, of the weight and of the bias."""
    if _keeps_kernel(x, training):
        return NotImplemented
    if training:
        normalizer = Normalizer.of(wide(saved_mean), wide(saved_inverse_std), weight, None)
    else:
        normalizer = Normalizer.of(wide(running_mean), inverse_std(wide(running_var), eps), weight, None)
    grad, x = wide(grad.movedim(1, -1)), x.movedim(1, -1)
    dbias, dweight = normalizer.gradient_sums(grad, x)
    averages = None
    if training:
        averages = torch.stack([dbias, dweight]) / (x.numel() // x.shape[-1])
    return normalizer.input_gradient(grad, x, averages).movedim(-1, 1), dweight, dbias


TABLE: dict[Op, Rewrite] = {
    aten.native_batch_norm.default: _forward,
    aten._native_batch_norm_legit_functional.default: _forward,
    aten._native_batch_norm_legit.no_stats: _forward_without_running_statistics,
    aten._native_batch_norm_legit_no_training.default: _forward_in_evaluation,
    aten.native_batch_norm_backward.default: _backward,
}
