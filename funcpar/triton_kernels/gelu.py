"""The kernels of `bias_gelu`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import Runner
from funcpar.triton_kernels.tiles import (
    launch_pointwise,
    launch_summing,
    load_tile,
    locate,
    store_column_sums,
    store_tile,
    strided,
)

# The tanh form's (1 + tanh(u)) / 2 is sigmoid(2u), which takes one exponential and does not cancel in the
# left tail. Here 2u = LINEAR * h + CUBIC * h**3.
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))


def forward(run: Runner, x: Tensor, bias: Tensor, out: Tensor, approximate: str, dtype: torch.dtype) -> None:
    """Fills the contiguous matrix `out`, computing in `dtype`."""
    args = {**strided("x", x), "bias": bias.contiguous(), "out": out, "TANH": approximate == "tanh"}
    launch_pointwise(run, bias_gelu_forward, x.shape, dtype, **args)


def backward(
    run: Runner,
    grad: Tensor,
    x: Tensor,
    bias: Tensor,
    dx: Tensor,
    dbias: Tensor,
    approximate: str,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `dx` and the vector `dbias`, computing in `dtype`."""
    args = {**strided("grad", grad), **strided("x", x), "bias": bias.contiguous(), "dx": dx}
    launch_summing(run, bias_gelu_backward, x.shape, dtype, dbias, **args, TANH=approximate == "tanh")


@triton.jit
def gelu_gate(h: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    """Computes `gelu(h) / h`: the normal distribution function, or its approximation."""
    if TANH:
        return 1 / (1 + tl.exp(-h * (h * h * CUBIC + LINEAR)))
    else:
        return tl.erf(h * SQRT_HALF) * 0.5 + 0.5


@triton.jit
def gelu_slope(h: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    """Computes the derivative of `gelu` at `h`."""
    gate = gelu_gate(h, TANH)
    if TANH:
        return gate + h * gate * (1 - gate) * (h * h * 3 * CUBIC + LINEAR)
    else:
        return gate + h * tl.exp(h * h * -0.5) * PEAK_DENSITY


@triton.jit(do_not_specialize=["n_rows"])
def bias_gelu_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    TANH: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x` and `bias`, and writes `out = gelu(x + bias)`. Each program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    h = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
    h += tl.load(bias + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    store_tile(out, n_cols, rows, cols, inside, h * gelu_gate(h, TANH))


@triton.jit(do_not_specialize=["n_rows"])
def bias_gelu_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    bias: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    TANH: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad`, `x` and `bias`, and writes `dx = grad * gelu'(x + bias)`.

    Each program walks down a strip of tiles, and writes the unrounded `dx`'s column sums to `partials`.
    """
    strip, left = locate(n_cols, TILE_COLS, INDEX)
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    bias_row = tl.load(bias + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    top = strip * strip_rows
    bottom = tl.minimum(top + strip_rows, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        h = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE) + bias_row
        value = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE) * gelu_slope(
            h, TANH
        )
        store_tile(dx, n_cols, rows, cols, inside, value)
        total += value
        top += TILE_ROWS
    store_column_sums(partials, n_cols, strip, cols, total)
