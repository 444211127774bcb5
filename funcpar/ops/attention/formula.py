"""The attention op's arguments, and its arithmetic in differentiable PyTorch ops.

Beside its result the op returns `stats`, `[batch, heads, 2, queries]`. Each weight is the second number times
`exp(score - first number)`. They are a query's highest score and weight, or else its log-sum-exp and 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.errors import ArgumentError
from funcpar.ops import dropout
from funcpar.ops.dropout_mask import DropoutMask
from funcpar.ops.operands import compute_dtype


class AttentionCall(NamedTuple):
    """The arguments of the attention op. `key` is dropout's random key, and `k` holds attention's keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    key: Tensor | None
    p: float
    stream: int
    causal: bool
    scale: float
    rows: Tensor | None
    """The index of each of a rank's queries among those of all batches and heads, or None if it has all."""
    window: int = 0
    """If not 0, a causal query sees only so many keys, up to its own."""
    starts: Tensor | None = None
    """The first key that each causal query may see, `[batch or 1, queries]`. It never falls along a row."""
    positions: Tensor | None = None
    """The rising positions of a rank's queries in their sequence, or None if it has all."""

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:3], self.k.shape[2]

    def last_keys(self) -> Tensor:
        """Returns the last key that each causal query may see, `[queries]`."""
        return (
            torch.arange(self.q.shape[-2], device=self.q.device) if self.positions is None else self.positions
        )

    def first_keys(self) -> Tensor | None:
        """Returns the first, `[batch or 1, queries]`, or None if all start at the beginning."""
        if not self.window:
            return self.starts
        in_window = (self.last_keys() - self.window + 1).clamp(min=0).unsqueeze(0)
        return in_window if self.starts is None else self.starts.maximum(in_window)


def has_usual_shapes(call: AttentionCall) -> bool:
    """Says whether the operands have four dimensions that match, and the mask broadcasts to the scores."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and k.numel()):
        return False
    batch, heads, _, width = q.shape
    key_batch, key_heads, _, key_width = k.shape
    if batch != key_batch or width != key_width or heads < key_heads or heads % key_heads:
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), reversed(call.scores_shape))
    return mask.ndim <= 4 and all(mask_size in (1, size) for mask_size, size in sizes)


def widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x))


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """Gives keys or values a head for each head of `q`, unless they broadcast as they are."""
    if min(x.ndim, q.ndim) < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    if q.shape[-3] % x.shape[-3]:
        raise ArgumentError(
            f"Attention has {q.shape[-3]} query heads, which {x.shape[-3]} key or value heads do not divide."
        )
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def scores_of(call: AttentionCall) -> Tensor:
    keys = _repeat_heads(call.k, call.q)
    scores = (widened(call.q) * call.scale) @ widened(keys).mT
    if call.mask is not None and call.mask.dtype == torch.bool:
        scores = scores.masked_fill(~call.mask, -math.inf)
    elif call.mask is not None:
        scores = scores + call.mask.to(scores.dtype)
    if call.causal:
        keys = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill(is_out_of_reach(keys, call.first_keys(), call.last_keys()), -math.inf)
    return scores


def is_out_of_reach(keys: Tensor, first_keys: Tensor | None, last_keys: Tensor) -> Tensor:
    """Returns which of the keys with these indices each query must not see, in a shape like the scores'."""
    is_later = keys > last_keys[:, None]
    return is_later if first_keys is None else is_later | (keys < first_keys[:, None, :, None])


def softmax(scores: Tensor) -> Tensor:
    """Computes a softmax that gives zeros, not NaN, for a row that is all -inf."""
    return torch.ops.aten._safe_softmax(scores, -1)


def stats_of(scores: Tensor, weights: Tensor) -> Tensor:
    top_score, top_weight = scores.amax(-1), weights.amax(-1)
    return torch.stack([top_score.masked_fill(top_weight == 0, 0), top_weight], -2)


def dropped(weights: Tensor, call: AttentionCall, cols: Tensor | None = None) -> Tensor:
    """Applies any dropout. `cols` are the indices of the call's keys, unless they start at 0."""
    if call.key is None:
        return weights
    return dropout.FORWARD(weights, None, None, *DropoutMask(call.key, call.p, call.stream, call.rows, cols))


def attend(call: AttentionCall, cols: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the result and `stats`."""
    scores = scores_of(call)
    weights = softmax(scores)
    stats = stats_of(scores.detach(), weights.detach())
    del scores  # Dropout can reuse its memory.
    return weigh_values(weights, call, cols), stats


def result_of(call: AttentionCall) -> Tensor:
    return weigh_values(softmax(scores_of(call)), call, cols=None)


def weigh_values(weights: Tensor, call: AttentionCall, cols: Tensor | None) -> Tensor:
    return (dropped(weights, call, cols) @ widened(_repeat_heads(call.v, call.q))).to(call.q.dtype)
