"""Attention with counter-based dropout, as one op that keeps no scores.

PyTorch's fused kernels draw masks that depend on the layout, so on a GPU a flash kernel of our own runs this.
The PyTorch path works through a few heads at a time, and backward computes their scores again.

Beside its result the op returns `stats`, `[batch, heads, 2, queries]`: each query's highest score and its
highest weight, from which the kernel's backward finds every weight. Both are zero where all keys are masked.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcpar import random
from funcpar._torch.autograd import sample_indices
from funcpar.core.philox import check_position
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops import dropout
from funcpar.ops import mask as dropout_mask
from funcpar.ops.autograd import define, differentiable
from funcpar.ops.backends import triton_runner
from funcpar.ops.operands import compute_dtype

if TYPE_CHECKING:
    from funcpar.triton_kernels.attention import Problem
    from funcpar.triton_kernels.launch import Runner

_SCORES = {"cpu": 1 << 19}
_MANY_SCORES = 1 << 25
"""How many scores a block holds: on a CPU what stays in the cache, and on a GPU enough to fill it."""

_WIDEST_HEAD = 256
"""Of the kernel. A wider head's tiles do not fit in shared memory."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor,
    p: float,
    stream: int,
    causal: bool,
    scale: float,
) -> Tensor:
    """`F.scaled_dot_product_attention` with `enable_gqa`, whose dropout mask is a function of `key`.

    `causal` and `mask` may be given together. Shapes other than `[batch, heads, length, width]`, and a mask
    that is learned, are written out, and so keep their scores.
    """
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(
            f"An attention mask must be boolean or floating-point, not {mask.dtype}. Call .bool() on it."
        )
    for index in sample_indices(key):
        key = random.fold_in(key, index)
    args = q, k, v, mask, key, p, stream, causal, scale, None
    if _has_usual_shapes(q, k, v, mask) and (mask is None or not mask.requires_grad):
        return _forward(*args)[0]
    return _formula(*args)


def _has_usual_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether the operands have four dimensions that match, and `mask` broadcasts to the scores."""
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and k.numel()):
        return False
    if q.shape[0] != k.shape[0] or q.shape[1] < k.shape[1] or q.shape[1] % k.shape[1]:
        return False
    if q.shape[3] != k.shape[3] or (mask is not None and mask.ndim > 4):
        return False
    scores = (*q.shape[:3], k.shape[2])
    return mask is None or all(size in (1, whole) for size, whole in zip(mask.shape[::-1], scores[::-1]))


def _wide(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x))


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values with a head for each head of `q`, unless they broadcast as they are."""
    if min(x.ndim, q.ndim) < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    if q.shape[-3] % x.shape[-3]:
        raise ArgumentError(
            f"Attention has {q.shape[-3]} query heads, which {x.shape[-3]} key or value heads do not divide."
        )
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (_wide(q) * scale) @ _wide(k).mT
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores


def _softmax(scores: Tensor) -> Tensor:
    """Zero in a row of -inf."""
    return torch.ops.aten._safe_softmax(scores, -1)


def _stats(scores: Tensor, weights: Tensor) -> Tensor:
    peak, top_weight = scores.amax(-1), weights.amax(-1)
    return torch.stack([peak.masked_fill(top_weight == 0, 0), top_weight], -2)


def _formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, *options: Any) -> Tensor:
    p, stream, causal, scale, rows = options
    weights = _softmax(_scores(q, _repeat_heads(k, q), mask, causal, scale))
    kept = dropout.at_position(weights, None, None, key, p, stream, rows, None)
    return (kept @ _wide(_repeat_heads(v, q))).to(q.dtype)


def _forward_formula(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    _, _, causal, scale, _ = options
    scores = _scores(q, _repeat_heads(k, q), mask, causal, scale).detach()
    return _formula(q, k, v, mask, key, *options), _stats(scores, _softmax(scores))


def _backward_formula(
    grad: Tensor, out: Tensor, stats: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any
) -> Any:
    return torch.func.vjp(lambda q, k, v: _formula(q, k, v, *others), q, k, v)[1](grad)


def _empty_in_order_of(x: Tensor, width: int) -> Tensor:
    """A dense result whose batches, heads and positions nest as those of `x` do, as flash attention's is.

    A model that cut its heads out of `[batch, length, heads * width]` then merges them without a copy.
    """
    strides, step = [1] * 4, max(width, 1)
    for dim in sorted((2, 1, 0), key=lambda dim: x.stride(dim) or math.inf):
        strides[dim], step = step, step * max(x.shape[dim], 1)
    return x.new_empty_strided((*x.shape[:3], width), strides)


def _empty_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    _, stream, _, _, rows = options
    check_position(key, (*q.shape[:3], k.shape[2]), stream, rows, None)
    batch, heads, length, _ = q.shape
    return _empty_in_order_of(q, v.shape[3]), q.new_empty((batch, heads, 2, length), dtype=compute_dtype(q))


def _empty_backward(
    grad: Tensor, out: Tensor, stats: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    return tuple(_empty_in_order_of(x, x.shape[3]) for x in (q, k, v))


def _kernel_runner(q: Tensor, k: Tensor, v: Tensor) -> "Runner | None":
    """What runs the kernels, or None where they do not serve."""
    fits = q.numel() and v.numel() and max(q.shape[3], v.shape[3]) <= _WIDEST_HEAD
    if not (fits and q.dtype == k.dtype == v.dtype and q.itemsize in (2, 4)):
        return None
    # Older cards have too little shared memory, and tensor cores that Triton does not use.
    if q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0):
        return None
    return triton_runner(q.device)


def _problem(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, *options: Any) -> "Problem":
    from funcpar.triton_kernels.attention import Problem
    from funcpar.triton_kernels.dropout import Mask

    p, stream, causal, scale, rows = options
    drop = Mask(key, dropout_mask.threshold(p), dropout_mask.scale(p), stream, rows)
    return Problem(q, k, v, mask, drop, causal, scale)


def _key_blocks(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Indices of a few batches and key heads at a time."""
    batch, heads, length, _ = k.shape
    count = max(_SCORES.get(q.device.type, _MANY_SCORES) // max(q.shape[2] * length, 1), 1)
    step = max(count // heads, 1)
    for b, h in itertools.product(range(0, batch, step), range(0, heads, count)):
        yield slice(b, b + step), slice(h, h + count)


def _query_blocks(
    key_block: tuple[slice, slice], q: Tensor, k: Tensor, mask: Tensor | None, rows: Tensor
) -> Iterator[tuple[tuple[slice, slice], Tensor | None, Tensor]]:
    """For each member of the groups that share these key heads: its index, its mask and its global rows."""
    (batches, heads), group = key_block, q.shape[1] // k.shape[1]
    for member in range(group):
        at = batches, slice(heads.start * group + member, heads.stop * group, group)
        its_mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[at]
        yield at, its_mask, rows.view(q.shape[:3])[at].flatten()


def _all_rows(q: Tensor, rows: Tensor | None) -> Tensor:
    return torch.arange(math.prod(q.shape[:3]), device=q.device) if rows is None else rows


def _run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    out, stats = _empty_forward(q, k, v, mask, key, *options)
    if not (stats.numel() and k.numel()):
        return out.zero_(), stats.zero_()
    if run := _kernel_runner(q, k, v):
        from funcpar.triton_kernels import attention

        attention.forward(run, _problem(q, k, v, mask, key, *options), out, stats)
        return out, stats
    p, stream, causal, scale, rows = options
    rows = _all_rows(q, rows)
    for shared in _key_blocks(q, k):
        keys, values = _wide(k[shared]), _wide(v[shared])
        for at, its_mask, its_rows in _query_blocks(shared, q, k, mask, rows):
            scores = _scores(q[at], keys, its_mask, causal, scale)
            weights = _softmax(scores)
            stats[at] = _stats(scores, weights)
            del scores
            kept = torch.ops.funcpar.bias_dropout_add(weights, None, None, key, p, stream, its_rows)
            out[at] = kept @ values
    return out, stats


def _run_backward(
    grad: Tensor,
    out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor,
    *options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _empty_backward(grad, out, stats, q, k, v)
    if not (stats.numel() and k.numel()):
        return dq.zero_(), dk.zero_(), dv.zero_()
    if run := _kernel_runner(q, k, v):
        from funcpar.triton_kernels import attention

        attention.backward(run, _problem(q, k, v, mask, key, *options), grad, out, stats, dq, dk, dv)
        return dq, dk, dv
    p, stream, causal, scale, rows = options
    rows = _all_rows(q, rows)
    for shared in _key_blocks(q, k):
        keys, values = _wide(k[shared]), _wide(v[shared])
        dkeys, dvalues = keys.new_zeros(keys.shape), values.new_zeros(values.shape)
        for at, its_mask, its_rows in _query_blocks(shared, q, k, mask, rows):
            queries, g = _wide(q[at]), _wide(grad[at])
            weights = _softmax(_scores(queries, keys, its_mask, causal, scale))
            kept = torch.ops.funcpar.bias_dropout_add(weights, None, None, key, p, stream, its_rows)
            dvalues += kept.mT @ g
            dscores = kept.mul_(g @ values.mT)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1).mul_(scale)
            dq[at] = dscores @ keys
            dkeys += dscores.mT @ queries
        dk[shared], dv[shared] = dkeys, dvalues
    return dq, dk, dv


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:5], inputs[-1])
    ctx.options = inputs[5:-1]


def _vjp(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, stats, q, k, v, mask, key, rows = ctx.saved_tensors
    # `out` only saves the kernel work. A second derivative goes by the formula, which finds it from `q`.
    dq, dk, dv = _backward(grad, out.detach(), stats, q, k, v, mask, key, *ctx.options, rows)
    dmask = None
    if ctx.needs_input_grad[3]:  # learned after all, at an outer level of differentiation
        (dmask,) = torch.func.vjp(lambda mask: _formula(q, k, v, mask, key, *ctx.options, rows), mask)[1](
            grad
        )
    return dq, dk, dv, dmask, *[None] * 6


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor key, float p, int stream, bool causal, float scale,"
    " Tensor? rows"
)
forward_op = define(f"dropout_attention({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _empty_forward)
backward_op = define(
    f"dropout_attention_backward(Tensor grad, Tensor out, Tensor stats, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _empty_backward,
)
_forward = differentiable(forward_op, _forward_formula, setup_context=_keep, backward=_vjp)
_backward = differentiable(backward_op, _backward_formula)
