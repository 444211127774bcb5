"""Takes log-softmax and the negative log-likelihood apart, so that batch and classes can both be split.

Each row needs only its peak, its sum of exponentials and its target's logit. Where the two ops meet as
cross-entropy, neither the log-probabilities nor the one-hot gradient is ever made.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.rewriter import Rewrite, Rewriter, wide
from funcpar.ops.softmax import cross_entropy_backward, sum_exp

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # These are ATen's numbers for the reductions.


class Softmax(NamedTuple):
    """A note on a value which says that it is `logits - peak - log(total)` along `dim`."""

    logits: Tensor
    dim: int
    peak: Tensor
    total: Tensor


class OneHot(NamedTuple):
    """A note on a gradient which says that it is zero, except for `value` at each row's `target`."""

    dim: int
    target: Tensor
    value: Tensor


def _log_softmax(rewriter: Rewriter, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.ndim == 0 or x.numel() == 0:
        return NotImplemented
    peak = wide(x.amax(dim, keepdim=True))
    total = sum_exp(x, peak, dim)
    out = (x - peak - total.log()).to(rewriter.out.dtype).contiguous()
    rewriter.notes[id(out)] = Softmax(x, dim % x.ndim, peak, total)
    return out


def _log_softmax_backward(
    rewriter: Rewriter, grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    softmax, one_hot = rewriter.notes.get(id(out)), rewriter.notes.get(id(grad))
    if not isinstance(softmax, Softmax):
        return NotImplemented
    if isinstance(one_hot, OneHot) and one_hot.dim == softmax.dim:
        scale = -one_hot.value / softmax.total
        return cross_entropy_backward(softmax.logits, softmax.peak, scale, one_hot.target, one_hot.value, dim)
    return grad - wide(out).exp() * wide(grad).sum(dim, keepdim=True)


class _Targets(NamedTuple):
    """The targets of a loss. Each tensor has the shape of the input, with size 1 in the class dimension."""

    class_dim: int
    is_counted: Tensor
    """False where the target is `ignore_index`."""
    classes: Tensor
    """The targets, with 0 for the ignored ones."""
    weights: Tensor
    """The weight of each target's class, with 0 for the ignored ones."""


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> _Targets:
    class_dim = 0 if x.ndim == 1 else 1
    target = target.long().reshape([1 if dim == class_dim else size for dim, size in enumerate(x.shape)])
    is_counted = target != ignore_index
    classes = target * is_counted
    if weight is None:
        weights = is_counted.to(torch.promote_types(x.dtype, torch.float32))
    else:
        weights = aten.embedding(wide(weight).unsqueeze(1), classes).squeeze(-1).masked_fill(~is_counted, 0)
    return _Targets(class_dim, is_counted, classes, weights)


def _nll_loss(
    rewriter: Rewriter, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """Returns the loss and the total weight, as ATen's op does."""
    if x.numel() == 0:
        return NotImplemented
    dim, is_counted, classes, weights = _targets(x, target, weight, ignore_index)
    softmax = rewriter.notes.get(id(x))
    if isinstance(softmax, Softmax) and softmax.dim == dim:
        log_likelihoods = softmax.logits.gather(dim, classes) - softmax.peak - softmax.total.log()
    else:
        log_likelihoods = x.gather(dim, classes)
    losses = (-log_likelihoods * weights).masked_fill(~is_counted, 0)
    total_weight = weights.sum()
    if reduction == _NONE:
        losses = losses.reshape(rewriter.out[0].shape)
        if x.ndim > 1:  # ATen leaves the total at 0 for a batch that it does not reduce.
            total_weight = torch.full((), 0.0, device=x.device)
        return losses, total_weight
    rounded_weight = total_weight.to(x.dtype)
    rewriter.notes[id(rounded_weight)] = total_weight  # Backward divides by the exact one.
    loss = losses.sum() / total_weight if reduction == _MEAN else losses.sum()
    return loss, rounded_weight


def _nll_loss_backward(
    rewriter: Rewriter,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Any:
    if x.numel() == 0:
        return NotImplemented
    dim, is_counted, classes, weights = _targets(x, target, weight, ignore_index)
    grad = wide(grad).reshape(classes.shape if reduction == _NONE else ())
    if reduction == _MEAN:
        grad = grad / rewriter.notes.get(id(total_weight), total_weight)
    value = (weights * -grad).masked_fill(~is_counted, 0)
    dense = torch.zeros(x.shape, dtype=x.dtype, device=x.device).scatter_add(dim, classes, value.to(x.dtype))
    rewriter.notes[id(dense)] = OneHot(dim, classes, value)
    return dense


TABLE: dict[Op, Rewrite] = {
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
}
