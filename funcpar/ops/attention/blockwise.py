"""Runs the attention op where no Triton kernel does, without holding all its scores.

A causal call is cut into *tiles*: a few queries, and the keys that any of them may see. On a CPU and without
dropout, PyTorch's kernel runs each tile. Otherwise the formula does, for a few heads at a time, and backward
computes their scores again. In both passes, `*args` are the fields of an `AttentionCall`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import cpu_attention, cpu_attention_backward
from funcpar.ops.attention.formula import (
    AttentionCall,
    attend,
    dropped,
    is_out_of_reach,
    scores_of,
    softmax,
    widened,
)
from funcpar.ops.operands import compute_dtype

_QUERIES = 256
"""How many queries a tile has."""
_SCORES = {"cpu": 1 << 19}
"""How many scores a block of heads holds, by device type. On a CPU that is what stays in the cache."""
_MANY_SCORES = 1 << 25
"""How many scores a block of heads holds on any other device: enough to fill a GPU."""

HeadIndex = tuple[slice, slice]
"""Selects some batches and some heads of a tensor `[batch, heads, ...]`."""


class _Tile(NamedTuple):
    """Some queries and keys, and the call on just those, whose mask says all that they must not see."""

    queries: slice
    keys: slice
    call: AttentionCall

    @property
    def cols(self) -> Tensor | None:
        if self.keys.start == 0:
            return None
        return torch.arange(self.keys.start, self.keys.stop, device=self.call.q.device)


def forward(results: tuple[Tensor, Tensor], *args: Any) -> None:
    call = AttentionCall(*args)
    if call.k.numel() == 0:
        for result in results:
            result.zero_()
        return
    for tile in _tiles(call):
        out, stats = results[0][:, :, tile.queries], results[1][..., tile.queries]
        if _suits_pytorchs_kernel(call):
            q, k, v, mask, *_ = tile.call
            out[:], stats[:, :, 0] = cpu_attention(q, k, v, attn_mask=mask, scale=call.scale)
            stats[:, :, 1] = 1
            continue
        for key_index in _key_head_blocks(tile.call):
            for index, block in _query_head_blocks(tile.call, key_index):
                out[index], stats[index] = attend(block, tile.cols)


def backward(results: tuple[Tensor, ...], grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> None:
    call = AttentionCall(*args)
    if call.k.numel() == 0:
        for result in results:
            result.zero_()
        return
    dq, dk, dv = results
    # Several tiles add to a key's gradient, so those are summed in at least float32.
    dkeys, dvalues = (x.zero_().to(compute_dtype(x)) for x in (dk, dv))
    for tile in _tiles(call):
        rows, keys = (slice(None), slice(None), tile.queries), (slice(None), slice(None), tile.keys)
        if not _suits_pytorchs_kernel(call):
            _add_gradients(tile, grad[rows], dq[rows], dkeys[keys], dvalues[keys])
            continue
        q, k, v, mask, *_ = tile.call
        peak, top_weight = stats[..., tile.queries].unbind(2)
        log_sum = peak - top_weight.masked_fill(top_weight == 0, 1).log()
        tensors = grad[rows], q, k, v, _with_dense_rows(out[rows]), log_sum
        dq[rows], key_terms, value_terms = cpu_attention_backward(
            *tensors, dropout_p=0.0, is_causal=False, attn_mask=mask, scale=call.scale
        )
        dkeys[keys] += key_terms
        dvalues[keys] += value_terms
    dk.copy_(dkeys)
    dv.copy_(dvalues)


def _add_gradients(tile: _Tile, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> None:
    """Writes the derivative out, since an op's implementation runs below autograd and cannot use it."""
    for key_index in _key_head_blocks(tile.call):
        for index, block in _query_head_blocks(tile.call, key_index):
            grad_block = widened(grad[index])
            weights = softmax(scores_of(block))
            kept_weights = dropped(weights, block, tile.cols)
            dv[key_index] += kept_weights.mT @ grad_block
            dscores = (grad_block @ block.v.mT).mul_(kept_weights)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1).mul_(block.scale)
            dq[index] = dscores @ block.k
            dk[key_index] += dscores.mT @ block.q


def _suits_pytorchs_kernel(call: AttentionCall) -> bool:
    q, k, v, *_ = call
    are_alike = q.dtype == k.dtype == v.dtype and q.shape[3] == v.shape[3]
    return q.is_cpu and call.causal and call.key is None and are_alike


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _tiles(call: AttentionCall) -> Iterator[_Tile]:
    n_queries, n_keys, device = call.q.shape[2], call.k.shape[2], call.q.device
    if call.key is not None and call.rows is None:
        call = call._replace(rows=torch.arange(math.prod(call.q.shape[:3]), device=device))
    if not call.causal:
        yield _Tile(slice(0, n_queries), slice(0, n_keys), call)
        return
    q, k, v = map(_with_dense_rows, (call.q, call.k, call.v))
    all_first_keys, all_last_keys = call.first_keys(), call.last_keys()
    for start in range(0, n_queries, _QUERIES):
        queries, keys = slice(start, start + _QUERIES), slice(0, n_keys)
        first_keys = None if all_first_keys is None else all_first_keys[:, queries]
        last_keys = all_last_keys[queries]
        if q.is_cpu:  # Elsewhere, reading them would wait for the device.
            first = 0 if first_keys is None else int(first_keys.min())
            keys = slice(first, min(int(last_keys[-1]) + 1, n_keys))
        is_hidden = is_out_of_reach(torch.arange(keys.start, keys.stop, device=device), first_keys, last_keys)
        mask = torch.where(is_hidden, -math.inf, _additive_mask(call, queries, keys))
        rows = None if call.rows is None else call.rows.view(q.shape[:3])[:, :, queries].flatten()
        operands = q[:, :, queries], k[:, :, keys], v[:, :, keys], mask
        part = AttentionCall(
            *operands, call.key, call.p, call.stream, causal=False, scale=call.scale, rows=rows
        )
        yield _Tile(queries, keys, part)


def _additive_mask(call: AttentionCall, queries: slice, keys: slice) -> Tensor:
    """Returns a part of the call's own mask as numbers to add to the scores, in four dimensions."""
    zeros = call.q.new_zeros((1, 1, 1, 1), dtype=compute_dtype(call.q))
    if call.mask is None:
        return zeros
    mask = call.mask.expand(*call.mask.shape[:-2], *call.scores_shape[2:])[..., queries, keys]
    return torch.where(mask, zeros, -math.inf) if mask.dtype == torch.bool else zeros + mask.to(zeros.dtype)


def _key_head_blocks(call: AttentionCall) -> Iterator[HeadIndex]:
    """Yields the indices of a few batches and key heads at a time."""
    batch, key_heads, n_keys, _ = call.k.shape
    scores_per_head = max(call.q.shape[2] * n_keys, 1)
    head_step = max(_SCORES.get(call.q.device.type, _MANY_SCORES) // scores_per_head, 1)
    batch_step = max(head_step // key_heads, 1)
    for first_batch in range(0, batch, batch_step):
        for first_head in range(0, key_heads, head_step):
            yield slice(first_batch, first_batch + batch_step), slice(first_head, first_head + head_step)


def _query_head_blocks(
    call: AttentionCall, key_index: HeadIndex
) -> Iterator[tuple[HeadIndex, AttentionCall]]:
    """Yields one query head for each of these key heads at a time: their index, and the call on them."""
    batches, key_heads = key_index
    keys, values = widened(call.k[key_index]), widened(call.v[key_index])
    group_size = call.q.shape[1] // call.k.shape[1]
    for member in range(group_size):
        index = batches, slice(key_heads.start * group_size + member, key_heads.stop * group_size, group_size)
        mask = None if call.mask is None else call.mask.expand(call.scores_shape)[index]
        block_rows = None if call.rows is None else call.rows.view(call.q.shape[:3])[index].flatten()
        yield index, call._replace(q=widened(call.q[index]), k=keys, v=values, mask=mask, rows=block_rows)
