"""The fused op `bias_dropout_add`: `residual + dropout(x + bias)` in one pass, which keeps only its key.

Backward draws the mask again. In both passes, `*mask_args` are the fields of a `DropoutMask`.
"""

import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar import random
from funcpar._torch.autograd import sample_indices
from funcpar.core.philox import WORD, check_position, matrix_shape, philox
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.dropout_mask import DropoutMask, keep_mask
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
    row_blocks,
)
from funcpar.ops.pieces import random_op_rule


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    p: float,
    *,
    key: Tensor | None = None,
    training: bool = True,
) -> Tensor:
    """Computes `residual + dropout(x + bias, p)`, for `x` and `residual` `[..., C]` and `bias` `[C]`.

    The mask is a function of `key` and of an element's position, the same on every device and backend, and
    drops with probability `p` to within `2**-32`. Without a key, one is drawn from `torch`'s generator for
    the device, which `vmap` treats as it does any random op. A given key that is not mapped over gives every
    sample the same mask, unless `randomness="different"`.

    16-bit inputs are computed in float32. The result has the dtype of `x + residual`, whatever the bias has.
    """
    op = "bias_dropout_add"
    check_activation(op, x)
    if bias is not None:
        check_operand(op, "bias", bias, x.shape[-1:], x)
    check_operand(op, "residual", residual, x.shape, x)
    if not isinstance(p, numbers.Real):
        raise ArgumentTypeError(f"{op}: p must be a Python number, but it is of type {type(p).__name__}.")
    if not 0 <= p <= 1:
        raise ArgumentError(f"{op}: p is a probability, so it must be in [0, 1], but it is {p}.")
    p = float(p) if training else 0.0
    if key is not None:
        random.check_key(key)
        if key.device != x.device and key.device.type != "cpu":
            raise ArgumentError(f"{op}: x is on {x.device}, but key is on {key.device}. Move one of them.")
        key = key.to(x.device)
    elif 0 < p < 1:
        key = torch.randint(0, 2**32, (2,), dtype=torch.int64, device=x.device)
    else:
        # Nothing is left to chance, so like `F.dropout` this leaves the generator alone.
        key = torch.zeros(2, dtype=torch.int64, device=x.device)
    return apply(x, bias, residual, key, p, 0)


@opaque
def apply(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Tensor, p: float, stream: int
) -> Tensor:
    """Runs the op without checking its arguments. With neither `bias` nor `residual` it is plain dropout."""
    return FORWARD(x, bias, residual, *DropoutMask(key_of_each_sample(key), p, stream))


def key_of_each_sample(key: Tensor) -> Tensor:
    """Gives each sample a key of its own under `vmap(randomness="different")`. Otherwise returns `key`.

    After this the mask is a function of the key alone, so backward finds it again under any vmap.
    """
    for index in sample_indices(key):
        key = random.fold_in(key, index)
    return key


def _dropped(x: Tensor, mask: DropoutMask) -> Tensor:
    """Applies dropout as a product with a constant, which PyTorch can differentiate and map by itself."""
    ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    return x * FORWARD.op(ones, None, None, *mask)


def _dropped_block(x: Tensor, mask: DropoutMask) -> Tensor:
    """Applies dropout to a matrix inside the op. Multiplying by zero keeps a dropped NaN, as eager does."""
    if mask.p == 0:
        return x
    # A CPU converts bytes to floats several times faster than it does booleans.
    is_kept = keep_mask(mask, x.shape).view(torch.uint8).to(x.dtype)
    # The scale meets the mask first, or a dropped element could overflow on its way to zero.
    return x * is_kept.mul_(mask.scale)


def _blocks_with_masks(mask: DropoutMask, first: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Yields the mask of each block of rows, and then that block of each tensor."""
    n_rows, _ = matrix_shape(first.shape)
    rows = torch.arange(n_rows, device=first.device) if mask.rows is None else mask.rows
    for *blocks, rows_block in row_blocks(first, *others, rows[:, None]):
        yield mask._replace(rows=rows_block.flatten()), *blocks


# The forward pass.


def _forward_fake(x: Tensor, bias: Tensor | None, residual: Tensor | None, *mask_args: Any) -> Tensor:
    mask = DropoutMask(*mask_args)
    check_position(mask.key, x.shape, mask.stream, mask.rows, mask.cols)
    return empty_contiguous(x, dtype_of_sum(x, residual))


def _forward_formula(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, *mask_args: Any, dropout: Any = _dropped
) -> Tensor:
    y = x.to(compute_dtype(x, bias, residual))
    if bias is not None:
        y = y + bias
    y = dropout(y, DropoutMask(*mask_args))
    if residual is not None:
        y = y + residual
    return y.to(dtype_of_sum(x, residual))


def _forward_kernel(
    runner: Any, out: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None, *mask_args: Any
) -> None:
    from funcpar.triton_kernels import dropout

    mask, dtype = DropoutMask(*mask_args).for_kernels(), compute_dtype(x, bias, residual)
    dropout.forward(runner, as_matrix(x), bias, as_optional_matrix(residual), as_matrix(out), mask, dtype)


def _forward_blockwise(
    out: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None, *mask_args: Any
) -> None:
    whole_mask = DropoutMask(*mask_args)
    for mask, out_block, x_block, residual_block in _blocks_with_masks(whole_mask, out, x, residual):
        out_block.copy_(_forward_formula(x_block, bias, residual_block, *mask, dropout=_dropped_block))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, residual, key, ctx.p, ctx.stream, rows, cols = inputs
    ctx.dtypes = [None if operand is None else operand.dtype for operand in (x, bias, residual)]
    ctx.save_for_backward(key, rows, cols)
    ctx.save_for_forward(key, rows, cols)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    key, rows, cols = ctx.saved_tensors
    x_dtype, bias_dtype, residual_dtype = ctx.dtypes
    needs_x, needs_bias, needs_residual, *_ = ctx.needs_input_grad
    dx = dbias = dresidual = None
    if needs_bias:
        dx, dbias = BACKWARD(grad, key, ctx.p, ctx.stream, x_dtype, bias_dtype, rows, cols)
    elif needs_x:
        dx = FORWARD(grad, None, None, key, ctx.p, ctx.stream, rows, cols).to(x_dtype)
    if needs_residual:
        dresidual = grad.to(residual_dtype)
    return dx, dbias, dresidual, None, None, None, None, None


def _jvp(ctx: Any, dx: Tensor, dbias: Tensor | None, dresidual: Tensor | None, *_: Any) -> Tensor:
    key, rows, cols = ctx.saved_tensors
    return FORWARD(dx, dbias, dresidual, key, ctx.p, ctx.stream, rows, cols)


FORWARD = FusedPass(
    "bias_dropout_add(Tensor x, Tensor? bias, Tensor? residual, Tensor key, float p, int stream,"
    " Tensor? rows=None, Tensor? cols=None) -> Tensor",
    fake=_forward_fake,
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=random_op_rule("... c, c, ... c, _, _, _ -> ... c", flops=16),
    setup_context=_setup_context,
    backward=_vjp,
    jvp=_jvp,
)


# The backward pass, which gives the gradients of `x` and of `bias`. `*position` is the mask's rows and cols.


def _backward_fake(
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    check_position(key, grad.shape, stream, rows, cols)
    return empty_contiguous(grad, x_dtype), grad.new_empty(grad.shape[-1:], dtype=bias_dtype)


def _backward_formula(
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    *position: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(compute_dtype(grad), bias_dtype)
    dx = _dropped(grad.to(dtype), DropoutMask(key, p, stream, *position))
    return dx.to(x_dtype), column_sums(dx).to(bias_dtype)


def _backward_kernel(
    runner: Any,
    results: tuple[Tensor, Tensor],
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    *position: Tensor | None,
) -> None:
    from funcpar.triton_kernels import dropout

    dx, dbias = results
    mask = DropoutMask(key, p, stream, *position).for_kernels()
    dropout.backward(runner, as_matrix(grad), as_matrix(dx), dbias, mask, compute_dtype(grad, dbias))


def _backward_blockwise(
    results: tuple[Tensor, Tensor],
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    *position: Tensor | None,
) -> None:
    dx, dbias = results
    block_sums = []
    for mask, dx_block, grad_block in _blocks_with_masks(DropoutMask(key, p, stream, *position), dx, grad):
        unrounded_dx = _dropped_block(grad_block.to(compute_dtype(grad, dbias)), mask)
        dx_block.copy_(unrounded_dx)
        block_sums.append(column_sums(unrounded_dx))
    dbias.copy_(torch.stack(block_sums).sum(0))


BACKWARD = FusedPass(
    "bias_dropout_add_backward(Tensor grad, Tensor key, float p, int stream, ScalarType x_dtype,"
    " ScalarType bias_dtype, Tensor? rows=None, Tensor? cols=None) -> (Tensor, Tensor)",
    fake=_backward_fake,
    formula=_backward_formula,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=random_op_rule(
        "... c, _, _, _ -> ... c, c", reduce={"...": "sum"}, flops=16, widened=["bias_dtype"]
    ),
)


# The record.


def reference_dropout(x: Tensor, key: Tensor, p: float, stream: int) -> Tensor:
    """Applies dropout with a mask that is written out from its definition, for references to use."""
    n_cols = x.shape[-1]
    rows = torch.arange(math.prod(x.shape[:-1]), device=x.device)[:, None]
    groups = torch.arange((n_cols + 7) // 8, device=x.device)
    odd = torch.stack(philox((groups, rows >> 32, rows & WORD, stream), key.tolist()), dim=-1)
    even = (odd % 2**16) * 2**16 + (odd >> 16)
    drawn = torch.stack([even, odd], dim=-1).flatten(1)[:, :n_cols].reshape(x.shape)
    is_kept = drawn >= round(p * 2**32)
    return x * is_kept.to(x.dtype) / (1 - p)


def _reference(x: Tensor, bias: Tensor | None, residual: Tensor, p: float, *, key: Tensor) -> Tensor:
    return residual + reference_dropout(x if bias is None else x + bias, key, p, stream=0).to(x.dtype)


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    """Yields calls with and without a bias, and with the float32 biases and residuals of autocast."""
    wide = torch.promote_types(dtype, torch.float32)
    dtype_pairs = [(dtype, dtype), (wide, dtype), (wide, wide), (None, dtype), (None, wide)]
    x = TensorType((tokens, width), dtype)
    for p in (0.5, 0.0):  # Every `p` above zero shares one kernel, and evaluation shares that of zero.
        function = functools.partial(bias_dropout_add, p=p, key=random.key(0))
        for bias_dtype, residual_dtype in dict.fromkeys(dtype_pairs):
            bias = None if bias_dtype is None else TensorType((width,), bias_dtype)
            yield WarmupCall(function, [x, bias, TensorType((tokens, width), residual_dtype)])


BIAS_DROPOUT_ADD = FusedOp(
    name="bias_dropout_add",
    function=bias_dropout_add,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    is_counted=lambda call: call.residual is not None,  # Plain dropout uses this op too, but fuses nothing.
    warmup_calls=_warmup_calls,
)
