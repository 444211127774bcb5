"""Writes a call of `flex_attention` in other ops, since its own op takes functions as arguments.

Its mask is written out, for `fusions/masks/` to read. If it leaves the scores alone, it then is a call of
`scaled_dot_product_attention`. Otherwise the scores are written out too, as PyTorch's eager form does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch import flex
from funcpar._torch.tracing import version
from funcpar.errors import CaptureError


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Takes the arguments of PyTorch's function, and returns what it would. What goes unused is dead code."""
    if not query.ndim == key.ndim == value.ndim == 4 or not (enable_gqa or query.shape[1] == key.shape[1]):
        raise ValueError(
            "flex_attention takes [batch, heads, length, width], with as many key heads as query heads "
            f"unless enable_gqa=True, but the query is {list(query.shape)} and the key is {list(key.shape)}."
        )
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device_type)) for x in (query, key, value))
    key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    with torch.autocast(device_type, enabled=False):
        scores = _scores(query, key, scale)
        mask = _mask(block_mask, scores)
        modified = _modified(scores, score_mod)
        is_plain = modified is None
        scores = scores if modified is None else modified
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        is_blind = (scores == -math.inf).all(-1, keepdim=True)
        finite_scores = scores.masked_fill(is_blind, 0)
        if is_plain:
            out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)
        else:
            weights = finite_scores.softmax(-1).masked_fill(is_blind, 0)
            out = weights.to(value.dtype) @ _for_each_query_head(value, query)
        log_sum = finite_scores.logsumexp(-1).masked_fill(is_blind.squeeze(-1), -math.inf)

    if return_aux is None:
        return (out, log_sum) if return_lse else out
    highest = scores.detach().amax(-1) if return_aux.max_scores else None
    return out, flex.module().AuxOutput(lse=log_sum if return_aux.lse else None, max_scores=highest)


def _for_each_query_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    products = query.to(dtype) @ _for_each_query_head(key.to(dtype), query).mT
    return products * (query.shape[-1] ** -0.5 if scale is None else scale)


def _mask(block_mask: Any, scores: Tensor) -> Tensor | None:
    if block_mask is None:
        return None
    if tuple(block_mask.seq_lengths) != scores.shape[2:]:
        raise ValueError(
            f"The block_mask is for {list(block_mask.seq_lengths)} queries and keys, but flex_attention has "
            f"{list(scores.shape[2:])}. Make one for these lengths."
        )
    if block_mask.mask_mod is flex.module().noop_mask:
        raise CaptureError(
            "The block_mask has no mask_mod. PyTorch then follows its blocks only under torch.compile, so "
            "the result is in doubt. Give it a mask_mod that hides what they do, or pass no block_mask."
        )
    return flex.on_every_score(block_mask.mask_mod, scores.shape, scores.device)


def _modified(scores: Tensor, score_mod: Callable[..., Tensor] | None) -> Tensor | None:
    """Returns the scores after `score_mod`, or None if that only hands them back."""
    if score_mod is None:
        return None
    is_unchanged = False

    def modify_and_compare(score: Tensor, *indices: Tensor) -> Tensor:
        nonlocal is_unchanged
        version_before = version(score)
        result = score_mod(score, *indices)
        is_unchanged = result is score and version(score) == version_before
        return result

    modified = flex.on_every_score(modify_and_compare, scores.shape, scores.device, scores.clone())
    return None if is_unchanged else modified.to(scores.dtype)
