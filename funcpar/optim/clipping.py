"""Scales gradients down to a largest norm."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.optim.updates import check_range


def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """The gradients, scaled as `clip_grad_norm_` would, and their joint 2-norm before that."""
    check_range(max_norm=max_norm)
    tensors = [g.abs() if g.is_complex() else g for g in tree_leaves(grads) if isinstance(g, Tensor)]
    if not tensors:
        return grads, torch.zeros(())
    squares = [g.to(torch.promote_types(g.dtype, torch.float32)).square().sum() for g in tensors]
    norm = torch.stack(squares).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return tree_map_only(Tensor, lambda g: (g * scale).to(g.dtype), grads), norm
