"""Defines what the tracing thread runs in place of the PyTorch functions that a trace patches.

`_torch/patches.py` gives the reason for each patch. Most replacements take the original function first.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from funcpar._torch.interception import EncoderCall, calling_encoder
from funcpar._torch.patches import Patch
from funcpar.capture.checkpoints import noting_checkpoints
from funcpar.capture.experts import choose_implementation
from funcpar.capture.facts import TraceFacts
from funcpar.capture.flex import flex_attention
from funcpar.capture.inputs import Inputs

Replacements = Mapping[Patch, Callable[..., Any]]


def for_every_trace(facts: TraceFacts) -> Replacements:
    """Returns the replacements that both `shard` and `profile` need."""

    def note_seeding(original: Any, *args: Any, **kwargs: Any) -> torch.Generator:
        facts.sets_random_state = True
        return torch.default_generator

    return {
        Patch.DETECT_CAUSAL_MASK: _trust_causal_hint,
        Patch.SET_RANDOM_STATE: note_seeding,
        Patch.FLATTEN_RNN_WEIGHTS: lambda original, module: None,
        Patch.FLEX_ATTENTION: flex_attention,
        Patch.TRUNCATED_NORMAL: _truncated_normal,
        Patch.EXPERTS_IMPLEMENTATION: choose_implementation,
    }


def for_planning(inputs: Inputs) -> Replacements:
    """Returns the further replacements that `shard` needs. They add or remove ops, which a profile of the
    model as it is written must not."""
    return {
        **noting_checkpoints(inputs),
        Patch.ENCODER_LAYER_CALL: _ZerosAtPadding(),
        Patch.BATCH_NORM_MOMENTUM: _momentum_as_tensor,
    }


def _trust_causal_hint(
    original: Any, mask: Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> bool:
    return is_causal is True


def _momentum_as_tensor(module: Any, momentum: float | None) -> float | Tensor | None:
    """Gives a batch norm with `momentum=None` the momentum of a cumulative average, as a tensor. The module
    reads the attribute again after it has counted the batch."""
    if momentum is None and module.num_batches_tracked is not None:
        return 1 / module.num_batches_tracked.double()
    return momentum


def _truncated_normal(
    original: Any, tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """Fills the tensor in one draw, through the inverse of the normal distribution function."""
    # That function is precise only in its lower tail, so a range above the mean is mirrored.
    scale = -std if a + b > 2 * mean else std
    low, high = sorted(math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    dtype = torch.promote_types(tensor.dtype, torch.float32) if high - low > 0.1 else torch.float64
    half_step, tiny = torch.finfo(dtype).eps / 4, torch.finfo(dtype).tiny
    with torch.no_grad():
        quantile = torch.empty_like(tensor, dtype=dtype).uniform_(low, high, generator=generator)
        # A quantile of 0 would give a distant bound, such as the default of 100 deviations at std=0.02.
        quantile = quantile.clamp(max(low + (high - low) * half_step, tiny), 1 - 2 * half_step)
        return tensor.copy_((torch.special.ndtri(quantile) * scale + mean).clamp(a, b))


class _ZerosAtPadding:
    """Gives `nn.TransformerEncoder` the result of its nested-tensor path. In inference that path drops the
    padding at the ends of sequences, and puts zeros there after the last layer."""

    def __init__(self) -> None:
        self._layers_run = 0  # One layer may be listed several times, so the last is found by counting.

    def __call__(self, original: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = original(layer, *args, **kwargs)
        call = calling_encoder()
        if call is None:
            return output
        self._layers_run += 1
        if self._layers_run < len(call.encoder.layers):
            return output
        self._layers_run = 0
        if call.padding is None or not _would_nest(call):
            return output
        is_padding = call.padding != 0
        # If any sequence has a token after padding, PyTorch takes its ordinary path for the whole batch.
        has_gaps = (is_padding[:, :-1] & ~is_padding[:, 1:]).any()
        return output.masked_fill((is_padding & ~has_gaps).unsqueeze(-1), 0)


def _would_nest(call: EncoderCall) -> bool:
    """Returns whether the call meets PyTorch's conditions for nested tensors, apart from the one on data."""
    first_layer = call.encoder.layers[0]
    if call.mask is not None or call.src.ndim != 3 or first_layer.training or torch.is_autocast_enabled():
        return False
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(call.encoder, "use_nested_tensor", False)):
        return False
    if not torch.is_grad_enabled():
        return True
    return not any(tensor.requires_grad for tensor in (call.src, *first_layer.parameters()))
