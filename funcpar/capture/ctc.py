"""Traces the CTC loss with fixed shapes, whichever way its targets and lengths are given."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.checks import check_all
from funcpar.capture.selections import Selection
from funcpar.ops import ctc

aten = torch.ops.aten

CTC_FUNCTIONS = (F.ctc_loss, torch.ctc_loss)


def call_with_padded_targets(
    func: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    *options: Any,
    **keywords: Any,
) -> Tensor:
    """Calls one of `CTC_FUNCTIONS` with a row of targets for each sample, and with lengths as tensors."""
    batch_size = log_probs.shape[1] if log_probs.ndim == 3 else 1
    input_lengths = _as_tensor(input_lengths, "input_lengths", batch_size, log_probs.device)
    target_lengths = _as_tensor(target_lengths, "target_lengths", batch_size, log_probs.device)
    if isinstance(targets, Selection):
        targets = _as_rows(targets.padded, targets.count, target_lengths)
    elif targets.ndim == 1:
        targets = _as_rows(targets, targets.shape[0], target_lengths)
    if targets.ndim != 2 or targets.shape[0] != batch_size:
        raise RuntimeError(f"ctc_loss has {batch_size} samples, but targets of shape {list(targets.shape)}.")
    return func(log_probs, targets, input_lengths, target_lengths, *options, **keywords)


def _as_tensor(lengths: Any, name: str, batch_size: int, device: torch.device) -> Tensor:
    if not isinstance(lengths, Tensor):
        has_tensors = isinstance(lengths, list | tuple) and any(isinstance(each, Tensor) for each in lengths)
        lengths = torch.stack(list(map(torch.as_tensor, lengths))) if has_tensors else torch.tensor(lengths)
    if lengths.is_floating_point() or lengths.numel() != batch_size:
        raise RuntimeError(f"ctc_loss needs one integer in {name} for each of its {batch_size} samples.")
    return lengths.reshape(batch_size).to(device, torch.int64)


def _as_rows(joined: Tensor, count: Tensor | int, lengths: Tensor) -> Tensor:
    """Turns `count` concatenated targets into rows. Each starts with one sample's, and the rest is unread."""
    lengths = lengths.to(joined.device)
    check_all(
        lengths.sum() == count, "ctc_loss's target_lengths must add up to the number of concatenated targets."
    )
    starts = lengths.cumsum(0) - lengths
    positions = starts.unsqueeze(1) + torch.arange(joined.shape[0], device=joined.device)
    return joined[positions.clamp(0, max(joined.shape[0] - 1, 0))]


def _forward(log_probs: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    targets, input_lengths, target_lengths, blank, zero_infinity = rest
    losses = ctc.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)
    return losses, log_probs.new_empty(0)


def _backward(*args: Any) -> Tensor:
    *tensors, _losses, _table, blank, zero_infinity = args
    return ctc.ctc_loss_backward(*tensors, blank, zero_infinity)


CTC_OPS: dict[Any, Callable[..., Any]] = {
    aten._ctc_loss.Tensor: _forward,
    aten._ctc_loss_backward.Tensor: _backward,
}
"""What to trace in place of PyTorch's ops, given all their arguments by position."""
