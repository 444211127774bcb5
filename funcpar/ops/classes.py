"""The op that checks a loss's targets, and puts class 0 in the place of the ignored ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.ops.autograd import define
from funcpar.ops.operands import empty_contiguous


def _checked_classes(target: Tensor, n_classes: int, ignore_index: int) -> Tensor:
    classes = target.masked_fill(target == ignore_index, 0)
    # A lookup refuses a class that does not exist, as PyTorch's loss does, and needs no wait for a GPU.
    all_classes = torch.arange(n_classes, device=target.device).unsqueeze(1)
    try:
        return F.embedding(classes, all_classes).squeeze(-1)
    except IndexError:
        missing = classes[(classes < 0) | (classes >= n_classes)][0]
        raise IndexError(
            f"Target {int(missing)} is out of bounds. The logits have {n_classes} classes, so each target "
            f"must be from 0 to {n_classes - 1}, or else the ignore_index, {ignore_index}."
        ) from None


checked_classes: Op = define(
    "checked_classes(Tensor target, SymInt n_classes, int ignore_index) -> Tensor",
    _checked_classes,
    fake=lambda target, n_classes, ignore_index: empty_contiguous(target),
    vmap=lambda info, in_dims, *args: (checked_classes(*args), in_dims[0]),
)
