"""Moves tensors from the host to a GPU without waiting for the work that is queued there."""

import torch
from torch import Tensor

_MOST_STAGED_BYTES = 256 << 20
"""A larger tensor is copied with a blocking call, because PyTorch never gives pinned memory back."""


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Returns `x.to(device)`. The caller may overwrite `x` as soon as this returns.

    A copy from the host goes through a pinned buffer of its own, even if `x` is pinned: the GPU reads that
    buffer later, and PyTorch's allocator hands it out again only once the copy has run.
    """
    if not (x.is_cpu and device.type == "cuda" and 0 < x.nbytes <= _MOST_STAGED_BYTES):
        return x.to(device)
    staged = torch.empty_like(x, pin_memory=True).copy_(x)
    return staged.to(device, non_blocking=True)
