"""A layer norm that reads and writes any dtype, for use under autocast.

There PyTorch's own takes and gives float32, so each one stands between casts, in forward and in backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.ops.fused_op import FusedOp, FusedPass
from funcpar.ops.norm import fits_kernel
from funcpar.ops.operands import as_matrix, column_sums, compute_dtype, empty_contiguous, row_blocks


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalises the last dimension in float32 at least, and rounds the result to `dtype`."""
    return FORWARD(x, weight, bias, eps, dtype)


def _normalised(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the rows with a mean of 0 and a variance of 1, and the factor that gave each that."""
    h = x.to(compute_dtype(x, weight))
    centred = h - h.mean(-1, keepdim=True)
    factor = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * factor, factor


# The forward pass.


def _forward_formula(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    scaled = _normalised(x, weight, eps)[0] * weight
    return (scaled if bias is None else scaled + bias).to(dtype)


def _forward_kernel(
    runner: Any, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, _: torch.dtype
) -> None:
    from funcpar.triton_kernels import layer_norm as kernels

    kernels.forward(runner, as_matrix(x), weight, bias, as_matrix(out), eps, compute_dtype(x, weight))


def _forward_blockwise(out: Tensor, x: Tensor, *others: Any) -> None:
    for out_block, x_block in row_blocks(out, x):
        out_block.copy_(_forward_formula(x_block, *others))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dx, dvectors = BACKWARD(grad, *ctx.saved_tensors, ctx.eps)
    dweight, dbias = dvectors.unbind()
    return dx, dweight, None if ctx.bias_dtype is None else dbias.to(ctx.bias_dtype), None, None


FORWARD = FusedPass(
    "layer_norm(Tensor x, Tensor weight, Tensor? bias, float eps, ScalarType dtype) -> Tensor",
    fake=lambda x, weight, bias, eps, dtype: empty_contiguous(x, dtype),
    formula=_forward_formula,
    kernel=_forward_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature="... _, _, _ -> ... _", flops=8),
    setup_context=_setup_context,
    backward=_vjp,
)


# The backward pass, which gives the gradient of `x`, and those of the weight and the bias as two rows.


def _backward_formula(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normalised, factor = _normalised(x, weight, eps)
    grad = grad.to(normalised.dtype)
    g = grad * weight
    dx = (g - g.mean(-1, keepdim=True) - normalised * (g * normalised).mean(-1, keepdim=True)) * factor
    return dx.to(x.dtype), torch.stack([column_sums(grad * normalised), column_sums(grad)]).to(weight.dtype)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> None:
    from funcpar.triton_kernels import layer_norm as kernels

    dx, dvectors = results
    dtype = compute_dtype(x, weight)
    kernels.backward(runner, as_matrix(grad), as_matrix(x), weight, as_matrix(dx), dvectors, eps, dtype)


def _backward_blockwise(
    results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> None:
    dx, dvectors = results
    wide_weight = weight.to(compute_dtype(x, weight))  # so that the blocks' sums are not rounded
    block_sums = []
    for dx_block, grad_block, x_block in row_blocks(dx, grad, x):
        block_dx, block_sum = _backward_formula(grad_block, x_block, wide_weight, eps)
        dx_block.copy_(block_dx)
        block_sums.append(block_sum)
    dvectors.copy_(torch.stack(block_sums).sum(0))


BACKWARD = FusedPass(
    "layer_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    fake=lambda grad, x, weight, eps: (empty_contiguous(x), weight.new_empty((2, *weight.shape))),
    formula=_backward_formula,
    kernel=_backward_kernel,
    kernel_accepts=fits_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature="... _, ... _, _ -> ... _, 2 _", reduce={"...": "sum"}, flops=14, widened=["weight"]),
)


# The record.


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    vectors = [None if each is None else each.to(wide) for each in (weight, bias)]
    return F.layer_norm(x.to(wide), x.shape[-1:], vectors[0], vectors[1], eps).to(dtype)


LAYER_NORM = FusedOp(
    name="layer_norm",
    function=layer_norm,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    is_counted=lambda call: False,
)
