"""`residual + dropout(x + bias)` in one pass, keeping only the key for backward."""

import numbers
from typing import Any

import torch
from torch import Tensor

from funcpar import random
from funcpar._torch.autograd import sample_indices
from funcpar.core.philox import check_position
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops import mask
from funcpar.ops.autograd import define, differentiable, opaque
from funcpar.ops.backends import triton_runner
from funcpar.ops.operands import (
    add_into,
    as_matrix,
    check_activation,
    check_operand,
    column_sums,
    compute_dtype,
    empty_like,
    in_blocks,
    total,
)


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    p: float,
    *,
    key: Tensor | None = None,
    training: bool = True,
) -> Tensor:
    """`residual + dropout(x + bias, p)` for `x` and `residual` of shape `[..., C]`, and `bias` of `[C]`.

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
    """The differentiable op, unchecked. With neither `bias` nor `residual` it is plain dropout."""
    # vmap's flag is settled here, once. From now on the mask is a function of the key alone, so backward
    # finds it again under whatever vmap it runs.
    for index in sample_indices(key):
        key = random.fold_in(key, index)
    return at_position(x, bias, residual, key, p, stream, None, None)


def _result_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def _drop_into(work: Tensor, x: Tensor, keep: Tensor | None, p: float, residual: Tensor | None) -> None:
    """Fills `work` with `residual + dropout(x)`. Multiplying by zero keeps a dropped NaN, as eager does."""
    x = x if x.dtype == work.dtype else work.copy_(x)
    start = work.new_zeros(()) if residual is None else residual
    if keep is None:
        torch.add(x, start, out=work)
    else:
        # The scale meets the mask first: a dropped element must not overflow on its way to zero.
        torch.addcmul(start, keep, x, value=mask.scale(p), out=work)


def _empty_forward(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    key: Tensor,
    p: float,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> Tensor:
    check_position(key, x.shape, stream, rows, cols)
    return empty_like(x, _result_dtype(x, residual))


def _run_forward(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    key: Tensor,
    p: float,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> Tensor:
    out = _empty_forward(x, bias, residual, key, p, stream, rows, cols)
    if x.numel() == 0:
        return out
    dtype = compute_dtype(x, bias, residual)
    if run := triton_runner(x.device):
        from funcpar.triton_kernels import dropout

        drop = dropout.Mask(key, mask.threshold(p), mask.scale(p), stream, rows, cols)
        residual = None if residual is None else as_matrix(residual)
        dropout.forward(run, as_matrix(x), bias, residual, as_matrix(out), drop, dtype)
        return out
    keep = mask.keep_mask(key, p, stream, x.shape, rows, cols) if p else None
    for work, piece, kept, skip in in_blocks(out, dtype, x, keep, residual):
        _drop_into(work, piece if bias is None else add_into(work, piece, bias), kept, p, skip)
    return out


def _empty_backward(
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
    return empty_like(grad, x_dtype), grad.new_empty(grad.shape[-1:], dtype=bias_dtype)


def _run_backward(
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dx, dbias = _empty_backward(grad, key, p, stream, x_dtype, bias_dtype, rows, cols)
    if grad.numel() == 0:
        return dx, dbias.zero_()
    dtype = compute_dtype(grad, dbias)
    if run := triton_runner(grad.device):
        from funcpar.triton_kernels import dropout

        drop = dropout.Mask(key, mask.threshold(p), mask.scale(p), stream, rows, cols)
        dropout.backward(run, as_matrix(grad), as_matrix(dx), dbias, drop, dtype)
        return dx, dbias
    keep = mask.keep_mask(key, p, stream, grad.shape, rows, cols) if p else None
    sums = []
    for work, incoming, kept in in_blocks(dx, dtype, grad, keep):
        _drop_into(work, incoming, kept, p, None)
        sums.append(column_sums(work))
    return dx, total(sums, bias_dtype)


def _dropped(
    x: Tensor, key: Tensor, p: float, stream: int, rows: Tensor | None, cols: Tensor | None
) -> Tensor:
    """Dropout as a product with a constant, which PyTorch can differentiate and map by itself."""
    ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    return x * _forward_op(ones, None, None, key, p, stream, rows, cols)


def _forward_formula(x: Tensor, bias: Tensor | None, residual: Tensor | None, *drop: Any) -> Tensor:
    y = x.to(compute_dtype(x, bias, residual))
    y = _dropped(y if bias is None else y + bias, *drop)
    return (y if residual is None else y + residual).to(_result_dtype(x, residual))


def _backward_formula(
    grad: Tensor,
    key: Tensor,
    p: float,
    stream: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    rows: Tensor | None,
    cols: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(compute_dtype(grad), bias_dtype)
    dx = _dropped(grad.to(dtype), key, p, stream, rows, cols)
    return dx.to(x_dtype), column_sums(dx).to(bias_dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, key, ctx.p, ctx.stream, rows, cols = inputs
    ctx.dtypes = [None if operand is None else operand.dtype for operand in operands]
    ctx.save_for_backward(key, rows, cols)
    ctx.save_for_forward(key, rows, cols)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    key, rows, cols = ctx.saved_tensors
    x_dtype, bias_dtype, residual_dtype = ctx.dtypes
    needs_x, needs_bias, needs_residual = ctx.needs_input_grad[:3]
    dx = dbias = None
    if needs_bias:
        dx, dbias = _backward(grad, key, ctx.p, ctx.stream, x_dtype, bias_dtype, rows, cols)
    elif needs_x:
        dx = at_position(grad, None, None, key, ctx.p, ctx.stream, rows, cols).to(x_dtype)
    return dx, dbias, grad.to(residual_dtype) if needs_residual else None, None, None, None, None, None


def _jvp(ctx: Any, dx: Tensor, dbias: Tensor | None, dresidual: Tensor | None, *_: Any) -> Tensor:
    key, rows, cols = ctx.saved_tensors
    return at_position(dx, dbias, dresidual, key, ctx.p, ctx.stream, rows, cols)


_forward_op = define(
    "bias_dropout_add(Tensor x, Tensor? bias, Tensor? residual, Tensor key, float p, int stream,"
    " Tensor? rows=None, Tensor? cols=None) -> Tensor",
    _run_forward,
    _empty_forward,
)
at_position = differentiable(_forward_op, _forward_formula, setup_context=_keep, backward=_vjp, jvp=_jvp)
_backward = differentiable(
    define(
        "bias_dropout_add_backward(Tensor grad, Tensor key, float p, int stream, ScalarType x_dtype,"
        " ScalarType bias_dtype, Tensor? rows=None, Tensor? cols=None) -> (Tensor, Tensor)",
        _run_backward,
        _empty_backward,
    ),
    _backward_formula,
)
