"""What capture needs of `flex_attention`. Its module takes seconds to import, so that is left to the user."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MODULE = "torch.nn.attention.flex_attention"


def module() -> Any:
    return sys.modules[MODULE]


def on_every_score(
    function: Callable[..., Tensor], shape: torch.Size, device: torch.device, *scores: Tensor
) -> Tensor:
    """Applies a `mask_mod`, or with `scores` a `score_mod`, at each batch, head, query and key.

    Such a function indexes with 0-dim tensors. `vmap` allows that only in a mode that has no public name.
    """
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    for dim in reversed(range(4)):
        in_dims = *[0] * len(scores), *(0 if each == dim else None for each in range(4))
        function = torch.vmap(function, in_dims)
    with TransformGetItemToIndex():
        return function(*scores, *(torch.arange(size, device=device) for size in shape))
