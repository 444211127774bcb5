"""The two passes of the attention op, with their sharding rules. `*args` are an `AttentionCall`'s fields."""

import math
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.sizes import traced_value
from funcpar.core.philox import check_position
from funcpar.errors import ArgumentTypeError
from funcpar.ops import dropout
from funcpar.ops.attention import blockwise, costs
from funcpar.ops.attention.formula import AttentionCall, attend, has_usual_shapes, result_of
from funcpar.ops.dropout_mask import DropoutMask
from funcpar.ops.fused_op import FusedOp, FusedPass
from funcpar.ops.operands import compute_dtype
from funcpar.ops.pieces import global_indices, positions_of

_WIDEST_HEAD = 256
"""The widest head that the kernels take. A wider one's tiles do not fit in shared memory."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    p: float,
    stream: int,
    causal: bool,
    scale: float,
    window: int = 0,
    starts: Tensor | None = None,
) -> Tensor:
    """Computes `F.scaled_dot_product_attention` with `enable_gqa`, and any dropout mask drawn from `key`.

    `causal` and `mask` may be given together. `window` and `starts` are as in `AttentionCall`, and need as
    many keys as queries. Shapes other than `[batch, heads, length, width]`, and a mask that is learned, are
    written out in unfused ops, and so keep their scores.
    """
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(
            f"An attention mask must be boolean or floating-point, not {mask.dtype}. Call .bool() on it."
        )
    key = None if key is None else dropout.key_of_each_sample(key)
    call = AttentionCall(q, k, v, mask, key, p, stream, causal, scale, None, window, starts)
    mask_is_learned = mask is not None and mask.requires_grad
    if mask_is_learned or not has_usual_shapes(call):
        return result_of(call)
    out, _ = FORWARD(*call)
    return out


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

    dropped = (
        None if call.key is None else DropoutMask(call.key, call.p, call.stream, call.rows).for_kernels()
    )
    reach = call.window, call.starts, call.positions
    return AttentionInputs(call.q, call.k, call.v, call.mask, dropped, call.causal, call.scale, *reach)


_TERMS = {"q": "b (h g) q d", "k": "b h k d", "v": "b h k e", "out": "b (h g) q e", "stats": "b (h g) _ q"}
"""Each tensor's term in a sharding rule. `h` counts the key heads, and `g` the query heads that share one."""


def _rule(signature: str, key_width_matmuls: int, value_width_matmuls: int, **fields: Any) -> dict[str, Any]:
    """Returns the fields of a sharding rule that splits the batch, the heads or the queries.

    The two counts are of the pass's matrix products over the keys' width and over the values' width.
    """

    def signature_of(call: Any) -> str | None:
        if call.rows or call.positions:  # A call that names its own runs replicated.
            return None
        mask = " ".join(["b", "(h g)", "q", "k"][4 - call.mask.ndim :]) if call.mask else "_"
        return signature.format(
            arguments="{q}, {k}, {v}, {mask}, _, _, b q, _".format(mask=mask, **_TERMS), **_TERMS
        )

    def run_on_piece(site: Any, *args: Any) -> Any:
        named = dict(zip(site.call.arguments, args))
        queries, device = site.out, args[0].device  # The first result has a row for each query.
        if named["key"] is not None:
            named["rows"], _ = global_indices(queries, device)
        if queries.layout.dims[2]:
            named["positions"] = positions_of(queries, 2, device)
        return site.call.op(**named)

    def flops(sizes: Any) -> float:
        return costs.flops(sizes, key_width_matmuls, value_width_matmuls)

    def share(sizes: Any) -> float:
        return costs.causal_share(sizes, sizes.call.window) if sizes.call.causal else 1

    def stripes(call: Any, ranks: int) -> dict[str, int]:
        return costs.stripes_for(call.q, ranks) if call.causal else {}

    return dict(
        signature=signature_of,
        whole=["k", "d", "e"],
        flops=flops,
        executed=lambda sizes: flops(sizes) * share(sizes),
        shape=lambda sizes: costs.kernel_shape(sizes, share(sizes), key_width_matmuls > 1, is_portable=True),
        stripes=stripes,
        local=run_on_piece,
        **fields,
    )


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, int stream, bool causal, float scale,"
    " Tensor? rows, int window=0, Tensor? starts=None, Tensor? positions=None"
)


# The forward pass, which gives the result and `stats`.


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    if call.key is not None:
        check_position(call.key, call.scores_shape, call.stream, call.rows, None)
    batch, heads, n_queries, _ = call.q.shape
    out = _empty_in_order_of(call.q, call.v.shape[3])
    return out, call.q.new_empty((batch, heads, 2, n_queries), dtype=compute_dtype(call.q))


def _forward_kernel(runner: Any, results: tuple[Tensor, Tensor], *args: Any) -> None:
    from funcpar.triton_kernels import attention

    attention.forward(runner, _kernel_inputs(AttentionCall(*args)), *results)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = AttentionCall(*inputs)
    out, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(
        out, stats, call.q, call.k, call.v, call.mask, call.key, call.rows, call.starts, call.positions
    )
    ctx.constants, ctx.window = (call.p, call.stream, call.causal, call.scale), call.window


def _vjp(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, stats, *operands, rows, starts, positions = ctx.saved_tensors
    call = AttentionCall._make([*operands, *ctx.constants, rows, ctx.window, starts, positions])
    # `out` only saves the kernel work. A second derivative goes by the formula, which finds it from `q`.
    dq, dk, dv = BACKWARD(grad, out.detach(), stats, *call)
    dmask = None
    # The mask can be learned after all, at an outer level of differentiation.
    if ctx.needs_input_grad[AttentionCall._fields.index("mask")]:
        pullback = torch.func.vjp(lambda mask: result_of(call._replace(mask=mask)), call.mask)[1]
        (dmask,) = pullback(grad)
    return dq, dk, dv, dmask, *[None] * (len(call) - 4)


FORWARD = FusedPass(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    fake=_forward_fake,
    formula=lambda *args: attend(AttentionCall(*args)),
    kernel=_forward_kernel,
    kernel_accepts=_kernel_accepts,
    blockwise=blockwise.forward,
    rule=_rule("{arguments} -> {out}, {stats}", key_width_matmuls=1, value_width_matmuls=1),
    setup_context=_setup_context,
    backward=_vjp,
)


# The backward pass, which gives the gradients of `q`, `k` and `v`.


def _backward_fake(grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*args)
    return tuple(_empty_in_order_of(x, x.shape[3]) for x in (call.q, call.k, call.v))


def _backward_formula(grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> Any:
    call = AttentionCall(*args)

    def of_operands(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return result_of(call._replace(q=q, k=k, v=v))

    pullback = torch.func.vjp(of_operands, call.q, call.k, call.v)[1]
    return pullback(grad)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, ...], grad: Tensor, out: Tensor, stats: Tensor, *args: Any
) -> None:
    from funcpar.triton_kernels import attention

    attention.backward(runner, _kernel_inputs(AttentionCall(*args)), grad, out, stats, *results)


BACKWARD = FusedPass(
    f"attention_backward(Tensor grad, Tensor out, Tensor stats, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    fake=_backward_fake,
    formula=_backward_formula,
    kernel=_backward_kernel,
    kernel_accepts=lambda grad, out, stats, *args: _kernel_accepts(*args),
    blockwise=blockwise.backward,
    rule=_rule(
        "{out}, {out}, {stats}, {arguments} -> {q}, {k}, {v}",
        key_width_matmuls=3,
        value_width_matmuls=2,
        reduce={"g": "sum", "q": "sum"},
    ),
)


# The record.


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    p: float,
    stream: int,
    causal: bool,
    scale: float,
    window: int = 0,
    starts: Tensor | None = None,
) -> Tensor:
    """Writes attention out. A query that may see no key gets zeros, as in `scaled_dot_product_attention`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scale
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril()
    if window:
        visible = visible.triu(1 - window)
    if starts is not None:
        visible = visible & (torch.arange(k.shape[2], device=q.device) >= starts[:, None, :, None])
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    sees_any = visible.any(-1, keepdim=True)
    weights = scores.masked_fill(~visible & sees_any, -math.inf).softmax(-1).masked_fill(~sees_any, 0)
    return (weights if key is None else dropout.reference_dropout(weights, key, p, stream)) @ v


ATTENTION = FusedOp(
    name="attention",
    function=attention,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    is_counted=lambda call: False,  # It stands for one of PyTorch's fused kernels, not for several ops.
)
