"""The fused op `add_relu`: `relu(x + z)` in one pass, which keeps one bit for each element for backward.

The bits are packed row by row, so that they mean the same however the operands are strided or split. `apply`
chooses the rows: it puts the dimensions in memory's order, and merges them where a row would waste bits.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autograd import untracked_view
from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError
from funcpar.ops import bitmask
from funcpar.ops.autograd import opaque
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import (
    as_matrix,
    check_floating,
    check_operand,
    compute_dtype,
    empty_contiguous,
    row_blocks,
)


def add_relu(x: Tensor, z: Tensor) -> Tensor:
    """Computes `relu(x + z)` for two tensors of one shape.

    The result has the dtype of `x + z` and the memory format of `x`. Operands that share a dense layout, such
    as `channels_last`, are not copied.
    """
    check_floating("add_relu", "x", x)
    check_operand("add_relu", "z", z, x.shape, x)
    return apply(x, z, x)


@opaque
def apply(x: Tensor, z: Tensor, like: Tensor) -> Tensor:
    """Runs the op without checking its arguments. The result lies in memory in the same order as `like`."""
    order = _memory_order(like)
    if order:
        x, z = x.permute(order), z.permute(order)
    # Asking whether a symbolic size divides would tie the graph to the answer.
    rows_fill_bytes = x.ndim > 0 and isinstance(x.shape[-1], int) and x.shape[-1] % 8 == 0
    # A plan could not split merged dimensions, so under `shard` each row is padded to whole bytes instead.
    if rows_fill_bytes or (x.ndim > 0 and is_capturing()):
        y, _ = FORWARD(x, z)
    else:
        flat_y, _ = FORWARD(x.reshape(-1), z.reshape(-1))
        y = untracked_view(flat_y, x.shape)
    if not order:
        return y
    y = y.permute([order.index(dim) for dim in range(y.ndim)])
    # Autograd would refuse a later in-place op on an ordinary view that was made under `no_grad`.
    return y if y.requires_grad else untracked_view(y, y.shape)


def _memory_order(x: Tensor) -> list[int] | None:
    """Returns the dimensions from outermost to innermost in memory, or None if that is their own order."""
    if x.is_contiguous():
        return None
    # A broadcast dimension has no place in memory, so it stays where it is.
    strides = x.stride()
    stored_dims = [dim for dim in range(x.ndim) if strides[dim] != 0]
    order = list(range(x.ndim))
    for place, dim in zip(stored_dims, sorted(stored_dims, key=lambda dim: -strides[dim])):
        order[place] = dim
    return None if order == sorted(order) else order


def _as_kernel_matrices(first: Tensor, *others: Tensor) -> list[Tensor]:
    """Views tensors and their mask as matrices: of a single row if they can be, which suits any tile."""
    tensors = first, *others
    mask_has_no_gaps = first.ndim == 1 or first.shape[-1] % 8 == 0
    if mask_has_no_gaps and all(x.is_contiguous() for x in tensors):
        return [x.view(1, -1) for x in tensors]
    return [as_matrix(x) for x in tensors]


def _batch_first(info: Any, in_dims: Any, *args: Tensor) -> list[Tensor]:
    """Gives each argument vmap's batch as its first dimension."""
    return [
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(args, in_dims)
    ]


# The forward pass, which gives the result and its mask.


def _forward_fake(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 0 or x.shape != z.shape:
        raise ArgumentError(f"add_relu's op needs two of one shape [..., C], not {x.shape} and {z.shape}.")
    y = empty_contiguous(x, None if x.dtype == z.dtype else torch.promote_types(x.dtype, z.dtype))
    return y, x.new_empty(bitmask.mask_shape(x.shape), dtype=torch.uint8)


def _forward_formula(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    y = torch.relu(x + z)
    return y, bitmask.pack(y)


def _forward_kernel(runner: Any, results: tuple[Tensor, Tensor], x: Tensor, z: Tensor) -> None:
    from funcpar.triton_kernels import relu

    x, z, y, mask = _as_kernel_matrices(x, z, *results)
    relu.forward(runner, x, z, y, mask, compute_dtype(y))


def _forward_blockwise(results: tuple[Tensor, Tensor], x: Tensor, z: Tensor) -> None:
    for y_block, mask_block, x_block, z_block in row_blocks(*results, x, z):
        y, mask = _forward_formula(x_block, z_block)
        y_block.copy_(y)
        mask_block.copy_(mask)


def _forward_signature(call: Any) -> str:
    row, mask = bitmask.signature_terms(call.x.shape[-1])
    return f"... {row}, ... {row} -> ... {row}, ... {mask}"


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    y, mask = output
    ctx.dtype = y.dtype
    ctx.mark_non_differentiable(mask)
    ctx.set_materialize_grads(False)  # Or backward would begin by filling a gradient for the mask.
    ctx.save_for_backward(mask)
    ctx.save_for_forward(mask)


def _vjp(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, Tensor | None]:
    if grad is None:
        return None, None
    dx = BACKWARD(grad, *ctx.saved_tensors)
    return dx, dx


def _jvp(ctx: Any, dx: Tensor | None, dz: Tensor | None) -> tuple[Tensor, None]:
    tangents = [tangent.to(ctx.dtype) for tangent in (dx, dz) if tangent is not None]
    total = tangents[0] if len(tangents) == 1 else tangents[0] + tangents[1]
    return BACKWARD(total, *ctx.saved_tensors), None


FORWARD: FusedPass = FusedPass(
    "add_relu(Tensor x, Tensor z) -> (Tensor, Tensor)",
    fake=_forward_fake,
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature=_forward_signature, flops=3),
    setup_context=_setup_context,
    backward=_vjp,
    jvp=_jvp,
    vmap=lambda *args: (FORWARD(*_batch_first(*args)), (0, 0)),
)


# The backward pass, which keeps the gradient where the mask's bit is set.


def _backward_fake(grad: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.uint8 or mask.shape != bitmask.mask_shape(grad.shape):
        raise ArgumentError(f"A {mask.dtype} tensor of {mask.shape} is not the mask of one of {grad.shape}.")
    return empty_contiguous(grad)


def _backward_kernel(runner: Any, dx: Tensor, grad: Tensor, mask: Tensor) -> None:
    from funcpar.triton_kernels import relu

    grad, dx, mask = _as_kernel_matrices(grad, dx, mask)
    relu.backward(runner, grad, mask, dx, compute_dtype(grad))


def _backward_blockwise(dx: Tensor, grad: Tensor, mask: Tensor) -> None:
    for dx_block, grad_block, mask_block in row_blocks(dx, grad, mask):
        bitmask.select(grad_block, mask_block, out=dx_block)


def _backward_signature(call: Any) -> str:
    row, mask = bitmask.signature_terms(call.grad.shape[-1])
    return f"... {row}, ... {mask} -> ... {row}"


def _save_mask(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    _, mask = inputs
    ctx.save_for_backward(mask)
    ctx.save_for_forward(mask)


# Masking is linear and its own transpose, so every derivative of it is the same op again.
BACKWARD: FusedPass = FusedPass(
    "add_relu_backward(Tensor grad, Tensor mask) -> Tensor",
    fake=_backward_fake,
    formula=bitmask.select,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature=_backward_signature, linear=["grad"]),
    setup_context=_save_mask,
    backward=lambda ctx, grad: (BACKWARD(grad, *ctx.saved_tensors), None),
    jvp=lambda ctx, tangent, _: BACKWARD(tangent, *ctx.saved_tensors),
    vmap=lambda *args: (BACKWARD(*_batch_first(*args)), 0),
)


# The record.


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> list[WarmupCall]:
    x = TensorType((tokens, width), dtype)
    return [WarmupCall(add_relu, [x, x])]


ADD_RELU = FusedOp(
    name="add_relu",
    function=add_relu,
    reference=lambda x, z: torch.relu(x + z),
    forward=FORWARD,
    other_passes=(BACKWARD,),
    warmup_calls=_warmup_calls,
)
