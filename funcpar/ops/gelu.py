"""The fused op `bias_gelu`: `gelu(x + bias)` in one pass, which keeps only its arguments for backward."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.errors import ArgumentError
from funcpar.ops.autograd import opaque
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import (
    as_matrix,
    check_activation,
    check_operand,
    column_sums,
    compute_dtype,
    empty_contiguous,
    row_blocks,
)

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
"""The coefficients of `h` and of `h ** 3` in the tanh form, doubled."""


def bias_gelu(x: Tensor, bias: Tensor, approximate: str = "tanh") -> Tensor:
    """Computes `gelu(x + bias)` for `x` of shape `[..., C]` and `bias` of shape `[C]`.

    `approximate` is `"tanh"`, or `"none"` for the exact form. 16-bit inputs are computed in float32. The
    result has the dtype of `x` even if `bias` is wider, as a linear layer's has under autocast.
    """
    check_activation("bias_gelu", x)
    check_operand("bias_gelu", "bias", bias, x.shape[-1:], x)
    if approximate not in ("tanh", "none"):
        raise ArgumentError(f"bias_gelu: approximate must be 'tanh' or 'none', but it is {approximate!r}.")
    return _apply(x, bias, approximate)


@opaque
def _apply(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    return FORWARD(x, bias, approximate)


# The forward pass.


def _forward_formula(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    dtype = compute_dtype(x, bias)
    h = x.to(dtype) + bias.to(dtype)
    if approximate == "none":
        return F.gelu(h).to(x.dtype)
    # The tanh form's `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which a CPU computes in half the time.
    twice_u = torch.addcmul(h.new_full((), _LINEAR), h, h, value=_CUBIC) * h
    return (h * twice_u.sigmoid()).to(x.dtype)


def _forward_kernel(runner: Any, out: Tensor, x: Tensor, bias: Tensor, approximate: str) -> None:
    from funcpar.triton_kernels import gelu

    gelu.forward(runner, as_matrix(x), bias, as_matrix(out), approximate, compute_dtype(x, bias))


def _forward_blockwise(out: Tensor, x: Tensor, bias: Tensor, approximate: str) -> None:
    for out_block, x_block in row_blocks(out, x):
        out_block.copy_(_forward_formula(x_block, bias, approximate))


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    x, bias, ctx.approximate = inputs
    ctx.save_for_backward(x, bias)
    ctx.save_for_forward(x, bias)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, bias = ctx.saved_tensors
    dx, dbias = BACKWARD(grad, x, bias, ctx.approximate)
    return dx, dbias, None


def _jvp(ctx: Any, dx: Tensor, dbias: Tensor, _: None) -> Tensor:
    # A pointwise function's Jacobian is diagonal, and so is its own transpose.
    x, bias = ctx.saved_tensors
    tangent, _ = BACKWARD(dx.to(compute_dtype(x, bias)) + dbias, x, bias, ctx.approximate)
    return tangent


def _vmap(info: Any, in_dims: Any, x: Tensor, bias: Tensor, approximate: str) -> Any:
    x_dim, bias_dim, _ = in_dims
    if bias_dim is not None:
        return NotImplemented
    return FORWARD(x.movedim(x_dim, 0), bias, approximate), 0


FORWARD = FusedPass(
    "bias_gelu(Tensor x, Tensor bias, str approximate) -> Tensor",
    fake=lambda x, bias, approximate: empty_contiguous(x),
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature="... c, c -> ... c", flops=10),
    setup_context=_setup_context,
    backward=_vjp,
    jvp=_jvp,
    vmap=_vmap,
)


# The backward pass, which gives the gradients of `x` and of `bias`.


def _backward_formula(grad: Tensor, x: Tensor, bias: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(x, bias)
    dx = torch.ops.aten.gelu_backward(grad.to(dtype), x.to(dtype) + bias.to(dtype), approximate=approximate)
    return dx.to(x.dtype), column_sums(dx).to(bias.dtype)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, bias: Tensor, approximate: str
) -> None:
    from funcpar.triton_kernels import gelu

    dx, dbias = results
    dtype = compute_dtype(x, bias)
    gelu.backward(runner, as_matrix(grad), as_matrix(x), bias, as_matrix(dx), dbias, approximate, dtype)


def _backward_blockwise(
    results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, bias: Tensor, approximate: str
) -> None:
    dx, dbias = results
    wide_bias = bias.to(compute_dtype(x, bias))  # so that the blocks' sums are not rounded
    block_sums = []
    for dx_block, grad_block, x_block in row_blocks(dx, grad, x):
        block_dx, block_sum = _backward_formula(grad_block, x_block, wide_bias, approximate)
        dx_block.copy_(block_dx)
        block_sums.append(block_sum)
    dbias.copy_(torch.stack(block_sums).sum(0))


BACKWARD = FusedPass(
    "bias_gelu_backward(Tensor grad, Tensor x, Tensor bias, str approximate) -> (Tensor, Tensor)",
    fake=lambda grad, x, bias, approximate: (empty_contiguous(x), empty_contiguous(bias)),
    formula=_backward_formula,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature="... c, ... c, c -> ... c, c", reduce={"...": "sum"}, flops=18, widened=["bias"]),
)


# The record.


def _reference(x: Tensor, bias: Tensor, approximate: str = "tanh") -> Tensor:
    return F.gelu(x + bias, approximate=approximate).to(x.dtype)


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    """Yields both forms at the width of a transformer's MLP, also with the float32 bias of autocast."""
    x = TensorType((tokens, 4 * width), dtype)
    for approximate in ("tanh", "none"):
        for bias_dtype in dict.fromkeys([dtype, torch.promote_types(dtype, torch.float32)]):
            bias = TensorType((4 * width,), bias_dtype)
            yield WarmupCall(functools.partial(bias_gelu, approximate=approximate), [x, bias])


BIAS_GELU = FusedOp(
    name="bias_gelu",
    function=bias_gelu,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    warmup_calls=_warmup_calls,
)
