"""The fused op `attention`: attention with counter-based dropout, which keeps no scores.

PyTorch's fused kernels draw masks that depend on the layout, so on a GPU a flash kernel of our own runs this.
Without the kernel, the op works through a few heads at a time, and backward computes their scores again.

Beside its result the op returns `stats`, `[batch, heads, 2, queries]`: each query's highest score and its
highest weight, from which the kernel's backward finds every weight. Both are zero where all keys are masked.
In both passes, `*args` are the fields of an `AttentionCall`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import traced_value
from funcpar.core.philox import check_position
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops import dropout
from funcpar.ops.dropout_mask import DropoutMask
from funcpar.ops.fused_op import FusedOp, FusedPass
from funcpar.ops.operands import compute_dtype
from funcpar.ops.pieces import global_indices

_SCORES = {"cpu": 1 << 19}
"""How many scores a block of heads holds, by device type. On a CPU that is what stays in the cache."""
_MANY_SCORES = 1 << 25
"""How many scores a block of heads holds on any other device: enough to fill a GPU."""

_WIDEST_HEAD = 256
"""The widest head that the kernels take. A wider one's tiles do not fit in shared memory."""

HeadIndex = tuple[slice, slice]
"""Selects some batches and some heads of a tensor `[batch, heads, ...]`."""


class AttentionCall(NamedTuple):
    """The arguments of the attention op. `key` is the random key, and `k` holds attention's keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    key: Tensor
    p: float
    stream: int
    causal: bool
    scale: float
    rows: Tensor | None
    """The index of each of a rank's queries among those of all batches and heads, or None if it has all."""

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:3], self.k.shape[2]

    @property
    def dropout_mask(self) -> DropoutMask:
        return DropoutMask(self.key, self.p, self.stream, self.rows)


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
    """Computes `F.scaled_dot_product_attention` with `enable_gqa`, and a dropout mask drawn from `key`.

    `causal` and `mask` may be given together. Shapes other than `[batch, heads, length, width]`, and a mask
    that is learned, are written out in unfused ops, and so keep their scores.
    """
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(
            f"An attention mask must be boolean or floating-point, not {mask.dtype}. Call .bool() on it."
        )
    call = AttentionCall(q, k, v, mask, dropout.key_of_each_sample(key), p, stream, causal, scale, rows=None)
    mask_is_learned = mask is not None and mask.requires_grad
    if mask_is_learned or not _has_usual_shapes(call):
        return _attend(call)
    out, _ = FORWARD(*call)
    return out


def _has_usual_shapes(call: AttentionCall) -> bool:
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


# The arithmetic.


def _widened(x: Tensor) -> Tensor:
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


def _scores(call: AttentionCall) -> Tensor:
    keys = _repeat_heads(call.k, call.q)
    scores = (_widened(call.q) * call.scale) @ _widened(keys).mT
    if call.mask is not None and call.mask.dtype == torch.bool:
        scores = scores.masked_fill(~call.mask, -math.inf)
    elif call.mask is not None:
        scores = scores + call.mask.to(scores.dtype)
    if call.causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_future, -math.inf)
    return scores


def _softmax(scores: Tensor) -> Tensor:
    """Computes a softmax that gives zeros, not NaN, for a row that is all -inf."""
    return torch.ops.aten._safe_softmax(scores, -1)


def _stats(scores: Tensor, weights: Tensor) -> Tensor:
    top_score, top_weight = scores.amax(-1), weights.amax(-1)
    return torch.stack([top_score.masked_fill(top_weight == 0, 0), top_weight], -2)


def _dropped(weights: Tensor, call: AttentionCall) -> Tensor:
    return dropout.FORWARD(weights, None, None, *call.dropout_mask)


def _weigh_values(weights: Tensor, call: AttentionCall) -> Tensor:
    return (_dropped(weights, call) @ _widened(_repeat_heads(call.v, call.q))).to(call.q.dtype)


def _attend(call: AttentionCall) -> Tensor:
    return _weigh_values(_softmax(_scores(call)), call)


# What the two passes share.


def _empty_in_order_of(x: Tensor, width: int) -> Tensor:
    """Allocates a dense result whose batches, heads and positions nest in memory as those of `x` do.

    A model that cut its heads out of `[batch, length, heads * width]` then merges them without a copy.
    """
    innermost_first = sorted((2, 1, 0), key=lambda dim: traced_value(x.stride(dim)) or math.inf)
    strides, stride = [1, 1, 1, 1], max(width, 1)
    for dim in innermost_first:
        strides[dim] = stride
        stride = stride * max(x.shape[dim], 1)
    return x.new_empty_strided((*x.shape[:3], width), strides)


def _kernel_accepts(*args: Any) -> bool:
    q, k, v, *_ = AttentionCall(*args)
    if v.numel() == 0 or q.numel() == 0 or max(q.shape[3], v.shape[3]) > _WIDEST_HEAD:
        return False
    if not q.dtype == k.dtype == v.dtype or q.dtype == torch.float64:
        return False
    # Older cards have too little shared memory, and tensor cores that Triton does not use.
    return not q.is_cuda or torch.cuda.get_device_capability(q.device) >= (8, 0)


def _kernel_inputs(call: AttentionCall) -> Any:
    from funcpar.triton_kernels.attention import AttentionInputs

    dropout_mask = call.dropout_mask.for_kernels()
    return AttentionInputs(call.q, call.k, call.v, call.mask, dropout_mask, call.causal, call.scale)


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
    keys, values = _widened(call.k[key_index]), _widened(call.v[key_index])
    query_shape = call.q.shape[:3]
    rows = torch.arange(math.prod(query_shape), device=call.q.device) if call.rows is None else call.rows
    group_size = call.q.shape[1] // call.k.shape[1]
    for member in range(group_size):
        index = batches, slice(key_heads.start * group_size + member, key_heads.stop * group_size, group_size)
        mask = None if call.mask is None else call.mask.expand(call.scores_shape)[index]
        block_rows = rows.view(query_shape)[index].flatten()
        yield index, call._replace(q=_widened(call.q[index]), k=keys, v=values, mask=mask, rows=block_rows)


_TERMS = {"q": "b (h g) q d", "k": "b h k d", "v": "b h k e", "out": "b (h g) q e", "stats": "b (h g) _ q"}
"""Each tensor's term in a sharding rule. `h` counts the key heads, and `g` the query heads that share one."""


def _rule(signature: str, key_width_matmuls: int, value_width_matmuls: int, **fields: Any) -> dict[str, Any]:
    """Returns the fields of a sharding rule that splits the batch, the key heads, or a group's query heads.

    The two counts are of the pass's matrix products over the keys' width and over the values' width.
    """

    def signature_of(call: Any) -> str | None:
        if call.rows:  # A call that names its own rows runs replicated.
            return None
        mask = " ".join(["b", "(h g)", "q", "k"][4 - call.mask.ndim :]) if call.mask else "_"
        return signature.format(mask=mask, **_TERMS)

    def run_on_piece(site: Any, *args: Any) -> Any:
        *leading_args, _ = args
        rows, _ = global_indices(site.out, args[0].device)  # The first result has a row for each query.
        return site.call.op(*leading_args, rows)

    def flops(sizes: Any) -> float:
        scores = sizes["b"] * sizes["h"] * sizes["g"] * sizes["q"] * sizes["k"]
        return 2 * scores * (key_width_matmuls * sizes["d"] + value_width_matmuls * sizes["e"])

    def executed_flops(sizes: Any) -> float:
        """A causal call skips what lies above the diagonal that starts at the first query and key."""
        n_queries, n_keys = sizes["q"], sizes["k"]
        if not sizes.call.causal or n_queries == 0 or n_keys == 0:
            return flops(sizes)
        diagonal = min(n_queries, n_keys)
        visible_scores = diagonal**2 / 2 + (n_queries - diagonal) * n_keys
        return flops(sizes) * visible_scores / (n_queries * n_keys)

    whole = ["q", "k", "d", "e"]
    return dict(
        signature=signature_of,
        whole=whole,
        flops=flops,
        executed=executed_flops,
        local=run_on_piece,
        **fields,
    )


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor key, float p, int stream, bool causal, float scale,"
    " Tensor? rows"
)


# The forward pass, which gives the result and `stats`.


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    check_position(call.key, call.scores_shape, call.stream, call.rows, None)
    batch, heads, n_queries, _ = call.q.shape
    out = _empty_in_order_of(call.q, call.v.shape[3])
    return out, call.q.new_empty((batch, heads, 2, n_queries), dtype=compute_dtype(call.q))


def _forward_formula(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    scores = _scores(call)
    weights = _softmax(scores)
    stats = _stats(scores.detach(), weights.detach())
    del scores  # Dropout can reuse its memory.
    return _weigh_values(weights, call), stats


def _forward_kernel(runner: Any, results: tuple[Tensor, Tensor], *args: Any) -> None:
    from funcpar.triton_kernels import attention

    attention.forward(runner, _kernel_inputs(AttentionCall(*args)), *results)


def _forward_blockwise(results: tuple[Tensor, Tensor], *args: Any) -> None:
    call = AttentionCall(*args)
    out, stats = results
    if call.k.numel() == 0:
        out.zero_()
        stats.zero_()
        return
    for key_index in _key_head_blocks(call):
        for index, block in _query_head_blocks(call, key_index):
            out[index], stats[index] = _forward_formula(*block)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = AttentionCall(*inputs)
    out, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(out, stats, call.q, call.k, call.v, call.mask, call.key, call.rows)
    ctx.constants = call.p, call.stream, call.causal, call.scale


def _vjp(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, stats, *operands, rows = ctx.saved_tensors
    call = AttentionCall._make([*operands, *ctx.constants, rows])
    # `out` only saves the kernel work. A second derivative goes by the formula, which finds it from `q`.
    dq, dk, dv = BACKWARD(grad, out.detach(), stats, *call)
    dmask = None
    # The mask can be learned after all, at an outer level of differentiation.
    if ctx.needs_input_grad[AttentionCall._fields.index("mask")]:
        pullback = torch.func.vjp(lambda mask: _attend(call._replace(mask=mask)), call.mask)[1]
        (dmask,) = pullback(grad)
    return dq, dk, dv, dmask, None, None, None, None, None, None


FORWARD = FusedPass(
    f"dropout_attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    fake=_forward_fake,
    formula=_forward_formula,
    kernel=_forward_kernel,
    kernel_accepts=_kernel_accepts,
    blockwise=_forward_blockwise,
    rule=_rule("{q}, {k}, {v}, {mask}, _, _ -> {out}, {stats}", key_width_matmuls=1, value_width_matmuls=1),
    setup_context=_setup_context,
    backward=_vjp,
)


# The backward pass, which gives the gradients of `q`, `k` and `v`.


def _backward_fake(grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*args)
    return tuple(_empty_in_order_of(x, x.shape[3]) for x in (call.q, call.k, call.v))


def _backward_formula(grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> Any:
    call = AttentionCall(*args)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend(call._replace(q=q, k=k, v=v))

    pullback = torch.func.vjp(attend, call.q, call.k, call.v)[1]
    return pullback(grad)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, ...], grad: Tensor, out: Tensor, stats: Tensor, *args: Any
) -> None:
    from funcpar.triton_kernels import attention

    attention.backward(runner, _kernel_inputs(AttentionCall(*args)), grad, out, stats, *results)


def _backward_blockwise(
    results: tuple[Tensor, ...], grad: Tensor, out: Tensor, stats: Tensor, *args: Any
) -> None:
    """Writes the derivative out, since an op's implementation runs below autograd and cannot use it."""
    call = AttentionCall(*args)
    dq, dk, dv = results
    if call.k.numel() == 0:
        for result in results:
            result.zero_()
        return
    for key_index in _key_head_blocks(call):
        dkeys = dk.new_zeros(dk[key_index].shape, dtype=compute_dtype(dk))
        dvalues = dv.new_zeros(dv[key_index].shape, dtype=compute_dtype(dv))
        for index, block in _query_head_blocks(call, key_index):
            grad_block = _widened(grad[index])
            weights = _softmax(_scores(block))
            kept_weights = _dropped(weights, block)
            dvalues += kept_weights.mT @ grad_block
            dscores = kept_weights.mul_(grad_block @ block.v.mT)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1).mul_(call.scale)
            dq[index] = dscores @ block.k
            dkeys += dscores.mT @ block.q
        dk[key_index], dv[key_index] = dkeys, dvalues


BACKWARD = FusedPass(
    f"dropout_attention_backward(Tensor grad, Tensor out, Tensor stats, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    fake=_backward_fake,
    formula=_backward_formula,
    kernel=_backward_kernel,
    kernel_accepts=lambda grad, out, stats, *args: _kernel_accepts(*args),
    blockwise=_backward_blockwise,
    rule=_rule(
        "{out}, {out}, {stats}, {q}, {k}, {v}, {mask}, _, _ -> {q}, {k}, {v}",
        key_width_matmuls=3,
        value_width_matmuls=2,
        reduce={"g": "sum"},
    ),
)


# The record.


def _reference(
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
    """Writes attention out. A query that may see no key gets zeros, as in `scaled_dot_product_attention`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scale
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril()
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    sees_any = visible.any(-1, keepdim=True)
    weights = scores.masked_fill(~visible & sees_any, -math.inf).softmax(-1).masked_fill(~sees_any, 0)
    return dropout.reference_dropout(weights, key, p, stream) @ v


DROPOUT_ATTENTION = FusedOp(
    name="attention",
    function=attention,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    is_counted=lambda call: False,  # It stands for one of PyTorch's fused kernels, not for several ops.
)
