"""The fused op `rms_norm`, with or without the residual add before it. It keeps only its input for backward.

Every pass scales by `offset + weight`, where the offset is 1 for Gemma's norm.
"""

import functools
import numbers
from collections.abc import Iterator
from typing import Any, overload

import torch
from torch import Tensor

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import (
    as_matrix,
    as_optional_matrix,
    check_activation,
    check_operand,
    column_sums,
    compute_dtype,
    dtype_of_sum,
    empty_contiguous,
    on_rows_in_memory_order,
    row_blocks,
)

_WIDEST_ROW = 2**14
"""The kernels hold a row in registers. Wider ones take the PyTorch path."""


@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float = ..., *, residual: None = ...) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = ..., *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `x * rsqrt(mean(x ** 2) + eps) * weight` along the last dimension. `weight` may be None.

    With a `residual` of the shape of `x`, it normalises `x + residual`, and returns that sum as a second
    result. 16-bit inputs are computed in float32. A wider weight does not widen the result.
    """
    check_activation("rms_norm", x)
    if weight is not None:
        check_operand("rms_norm", "weight", weight, x.shape[-1:], x)
    if isinstance(eps, Tensor):
        raise ArgumentTypeError("rms_norm: eps must be a number, but it is a tensor. Did you mean residual=?")
    if not isinstance(eps, numbers.Real) or not eps >= 0:
        raise ArgumentError(f"rms_norm: eps must be a number that is not negative, but it is {eps!r}.")
    if residual is None:
        return normalise(x, weight, float(eps), 0.0, x.dtype)
    check_operand("rms_norm", "residual", residual, x.shape, x)
    return _add_and_normalise(x, residual, weight, float(eps))


@opaque
def normalise(x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """`rms_norm` without checks, with an offset to the weight, and with a result of any dtype."""
    return on_rows_in_memory_order(lambda rows: FORWARD(rows, weight, eps, offset, dtype), x)


@opaque
def _add_and_normalise(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return ADD_FORWARD(x, residual, weight, eps, 0.0, dtype_of_sum(x, residual))


def fits_kernel(first: Tensor, *others: Any) -> bool:
    """Says whether a norm's kernels can run a pass with these arguments."""
    return first.shape[-1] <= _WIDEST_ROW


def _inverse_rms(h: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def _scaled(h: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return h if weight is None else h * (weight.to(h.dtype) + offset)


# The forward pass.


def _forward_formula(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    h = x.to(compute_dtype(x, weight))
    return _scaled(h * _inverse_rms(h, eps), weight, offset).to(dtype)


def _forward_kernel(
    runner: Any, out: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, _: torch.dtype
) -> None:
    from funcpar.triton_kernels import rms_norm as kernels

    kernels.forward(
        runner, as_matrix(x), None, weight, as_matrix(out), None, eps, offset, compute_dtype(x, weight)
    )


def _forward_blockwise(out: Tensor, x: Tensor, *settings: Any) -> None:
    for out_block, x_block in row_blocks(out, x):
        out_block.copy_(_forward_formula(x_block, *settings))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.save_for_backward(x, weight)


def _gradients(
    ctx: Any, grad: Tensor, addend: Tensor | None, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of what was normalised, plus `addend`, and that of a weight that is trained."""
    x, weight = ctx.saved_tensors
    if trains_weight:
        return BACKWARD(grad, x, weight, addend, ctx.eps, ctx.offset)
    return INPUT_BACKWARD(grad, x, weight, addend, ctx.eps, ctx.offset), None


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad, None, trains_weight=ctx.needs_input_grad[1]), None, None, None


def _vmap(info: Any, in_dims: Any, x: Tensor, *others: Any) -> Any:
    x_dim, weight_dim, *_ = in_dims
    if weight_dim is not None:
        return NotImplemented
    return FORWARD(x.movedim(x_dim, 0), *others), 0


FORWARD = FusedPass(
    "rms_norm(Tensor x, Tensor? weight, float eps, float offset, ScalarType dtype) -> Tensor",
    fake=lambda x, weight, eps, offset, dtype: empty_contiguous(x, dtype),
    formula=_forward_formula,
    kernel=_forward_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature="... _, _ -> ... _", flops=4),
    setup_context=_setup_context,
    backward=_vjp,
    vmap=_vmap,
)


# The forward pass with a residual, which gives the normalised sum and the sum itself.


def _add_fake(x: Tensor, residual: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return empty_contiguous(x, dtype=settings[-1]), empty_contiguous(x, dtype_of_sum(x, residual))


def _add_formula(x: Tensor, residual: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _forward_formula(total, *settings), total


def _add_kernel(
    runner: Any,
    results: tuple[Tensor, Tensor],
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    _: torch.dtype,
) -> None:
    from funcpar.triton_kernels import rms_norm as kernels

    out, total = map(as_matrix, results)
    dtype = compute_dtype(total, weight)
    kernels.forward(runner, as_matrix(x), as_matrix(residual), weight, out, total, eps, offset, dtype)


def _add_blockwise(results: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, *settings: Any) -> None:
    for out_block, total_block, x_block, residual_block in row_blocks(*results, x, residual):
        torch.add(x_block, residual_block, out=total_block)
        out_block.copy_(_forward_formula(total_block, *settings))


def _add_setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.dtypes = x.dtype, residual.dtype
    ctx.save_for_backward(output[1], weight)
    ctx.set_materialize_grads(False)


def _add_vjp(ctx: Any, grad: Tensor | None, grad_of_total: Tensor | None) -> tuple[Tensor | None, ...]:
    dtotal, dweight = grad_of_total, None
    if grad is not None:
        dtotal, dweight = _gradients(ctx, grad, grad_of_total, trains_weight=ctx.needs_input_grad[2])
    dx, dresidual = (None if dtotal is None else dtotal.to(dtype) for dtype in ctx.dtypes)
    return dx, dresidual, dweight, None, None, None


ADD_FORWARD = FusedPass(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float offset, ScalarType dtype) -> "
    "(Tensor, Tensor)",
    fake=_add_fake,
    formula=_add_formula,
    kernel=_add_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_add_blockwise,
    rule=dict(signature="... _, ... _, _ -> ... _, ... _", flops=5),
    setup_context=_add_setup_context,
    backward=_add_vjp,
)


# The backward passes. One gives the gradients of `x` and of `weight`, and the other that of `x` alone. Both
# add `addend` to the first: the gradient that reaches `x` along the residual stream.


def _input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor | None, addend: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `x`, and `x` as it is normalised before the weight scales it."""
    h = x.to(compute_dtype(x, weight))
    inverse_rms = _inverse_rms(h, eps)
    normalised, g = h * inverse_rms, _scaled(grad.to(h.dtype), weight, offset)
    dx = (g - normalised * (g * normalised).mean(-1, keepdim=True)) * inverse_rms
    return (dx if addend is None else dx + addend).to(x.dtype), normalised


def _backward_formula(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    dx, normalised = _input_gradient(grad, x, weight, *others)
    return dx, column_sums(grad * normalised).to(weight.dtype)


def _backward_kernel(
    runner: Any,
    results: Tensor | tuple[Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    addend: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    from funcpar.triton_kernels import rms_norm as kernels

    dx, dweight = results if isinstance(results, tuple) else (results, None)
    operands = as_matrix(grad), as_matrix(x), weight, as_optional_matrix(addend)
    kernels.backward(runner, *operands, as_matrix(dx), dweight, eps, offset, compute_dtype(x, weight))


def _backward_blockwise(
    results: Tensor | tuple[Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    addend: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    dx, dweight = results if isinstance(results, tuple) else (results, None)
    block_sums = []
    for dx_block, grad_block, x_block, addend_block in row_blocks(dx, grad, x, addend):
        block_dx, normalised = _input_gradient(grad_block, x_block, weight, addend_block, eps, offset)
        dx_block.copy_(block_dx)
        if dweight is not None:
            block_sums.append(column_sums(normalised.mul_(grad_block)))
    if dweight is not None:
        dweight.copy_(torch.stack(block_sums).sum(0))


BACKWARD = FusedPass(
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor? addend, float eps, float offset) -> "
    "(Tensor, Tensor)",
    fake=lambda grad, x, weight, *others: (empty_contiguous(x), empty_contiguous(weight)),
    formula=_backward_formula,
    kernel=_backward_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_backward_blockwise,
    rule=dict(
        signature="... _, ... _, _, ... _ -> ... _, _", reduce={"...": "sum"}, flops=11, widened=["weight"]
    ),
)
INPUT_BACKWARD = FusedPass(
    "rms_norm_input_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? addend, float eps, float offset) "
    "-> Tensor",
    fake=lambda grad, x, *others: empty_contiguous(x),
    formula=lambda *args: _input_gradient(*args)[0],
    kernel=_backward_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature="... _, ... _, _, ... _ -> ... _", flops=9),
)


# The record.


def _reference(x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None) -> Any:
    total = x if residual is None else x + residual
    h = total.to(torch.promote_types(total.dtype, torch.float32))
    h = h / torch.sqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    y = (h if weight is None else weight * h).to(total.dtype)
    return y if residual is None else (y, total)


def _with_residual(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, total = rms_norm(x, weight, eps, residual=residual)
    return y + total


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    """Yields both forms, with the two values of `eps` that models use, since that is compiled in."""
    x, weight = TensorType((tokens, width), dtype), TensorType((width,), dtype)
    for eps in (1e-5, 1e-6):
        yield WarmupCall(functools.partial(rms_norm, eps=eps), [x, weight])
        yield WarmupCall(functools.partial(_with_residual, eps=eps), [x, x, weight])


RMS_NORM = FusedOp(
    name="rms_norm",
    function=rms_norm,
    reference=_reference,
    forward=FORWARD,
    other_forwards=(ADD_FORWARD,),
    other_passes=(BACKWARD, INPUT_BACKWARD),
    warmup_calls=_warmup_calls,
)
