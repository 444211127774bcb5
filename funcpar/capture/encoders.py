"""Gives `nn.TransformerEncoder` the result of its nested-tensor path, which no trace can take.

In inference that path drops the padding at the ends of sequences, and puts zeros there after the last layer.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from funcpar._torch.interception import EncoderCall, after_last_encoder_layer


def zeros_at_padding() -> AbstractContextManager[None]:
    return after_last_encoder_layer(_with_zeros)


def _with_zeros(call: EncoderCall, output: Tensor) -> Tensor:
    if call.padding is None or not _would_nest(call):
        return output
    is_padding = call.padding != 0
    # If any sequence has a token after padding, PyTorch takes its ordinary path for the whole batch.
    has_gaps = (is_padding[:, :-1] & ~is_padding[:, 1:]).any()
    return output.masked_fill((is_padding & ~has_gaps).unsqueeze(-1), 0)


def _would_nest(call: EncoderCall) -> bool:
    """PyTorch's conditions, but for the one on data."""
    first = call.encoder.layers[0]
    if call.mask is not None or call.src.ndim != 3 or first.training or torch.is_autocast_enabled():
        return False
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(call.encoder, "use_nested_tensor", False)):
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (call.src, *first.parameters())))
