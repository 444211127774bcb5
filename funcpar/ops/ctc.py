"""Defines the CTC loss as two ops whose results' shapes do not depend on the lengths.

PyTorch's op also returns a table for its backward pass, as wide as the longest target. Here backward computes
that table again. Both ops take padded targets, and read the lengths on the host, as PyTorch's kernels need.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar.ops.autograd import define

aten = torch.ops.aten

_PARAMETERS = (
    "Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "bool zero_infinity"
)


def _on_host(input_lengths: Tensor, target_lengths: Tensor) -> list[list[int]]:
    return torch.stack([input_lengths, target_lengths]).tolist()


def _forward(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *options: Any
) -> Tensor:
    losses, _ = aten._ctc_loss.default(log_probs, targets, *_on_host(input_lengths, target_lengths), *options)
    return losses


def _backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *options: Any,
) -> Tensor:
    inputs = log_probs, targets, *_on_host(input_lengths, target_lengths)
    losses, table = aten._ctc_loss.default(*inputs, *options)
    return aten._ctc_loss_backward.default(grad, *inputs, losses, table, *options).contiguous()


ctc_loss = define(
    f"ctc_loss({_PARAMETERS}) -> Tensor",
    _forward,
    lambda log_probs, *rest: log_probs.new_empty(log_probs.shape[1]),
)
ctc_loss_backward = define(
    f"ctc_loss_backward(Tensor grad, {_PARAMETERS}) -> Tensor",
    _backward,
    lambda grad, log_probs, *rest: log_probs.new_empty(log_probs.shape),
)
