"""The kernels of `swiglu`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.gelu import gelu_gate, gelu_slope
from funcpar.triton_kernels.launch import Runner
from funcpar.triton_kernels.tiles import launch_pointwise, load_tile, locate, store_tile, strided


def forward(run: Runner, gate: Tensor, up: Tensor, out: Tensor, activation: str, dtype: torch.dtype) -> None:
    """Fills the contiguous matrix `out`, computing in `dtype`."""
    args = {**strided("gate", gate), **strided("up", up), "out": out, "ACTIVATION": activation}
    launch_pointwise(run, swiglu_forward, gate.shape, dtype, **args)


def backward(
    run: Runner,
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    dgate: Tensor,
    dup: Tensor,
    activation: str,
    dtype: torch.dtype,
) -> None:
    """Fills the matrices `dgate` and `dup`, computing in `dtype`. Their rows have no gaps, and one stride."""
    args = {**strided("grad", grad), **strided("gate", gate), **strided("up", up), "ACTIVATION": activation}
    results = {"dgate": dgate, "dup": dup, "result_row_stride": dgate.stride(0)}
    launch_pointwise(run, swiglu_backward, gate.shape, dtype, **args, **results)


@triton.jit
def _factor(h: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Computes `activation(h) / h`."""
    if ACTIVATION == "silu":
        return 1 / (1 + tl.exp(-h))
    else:
        return gelu_gate(h, ACTIVATION == "gelu_tanh")


@triton.jit
def _slope(h: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Computes the activation's derivative at `h`."""
    if ACTIVATION == "silu":
        sigmoid = _factor(h, ACTIVATION)
        return sigmoid * (1 + h * (1 - sigmoid))
    else:
        return gelu_slope(h, ACTIVATION == "gelu_tanh")


@triton.jit(do_not_specialize=["n_rows"])
def swiglu_forward(
    gate: tl.tensor,
    gate_row_stride: tl.tensor,
    gate_col_stride: tl.tensor,
    up: tl.tensor,
    up_row_stride: tl.tensor,
    up_col_stride: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `gate` and `up`, and writes `out = activation(gate) * up`. Each program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    h = load_tile(gate, gate_row_stride, gate_col_stride, rows, cols, inside, DTYPE)
    u = load_tile(up, up_row_stride, up_col_stride, rows, cols, inside, DTYPE)
    store_tile(out, n_cols, rows, cols, inside, h * _factor(h, ACTIVATION) * u)


@triton.jit(do_not_specialize=["n_rows"])
def swiglu_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    gate: tl.tensor,
    gate_row_stride: tl.tensor,
    gate_col_stride: tl.tensor,
    up: tl.tensor,
    up_row_stride: tl.tensor,
    up_col_stride: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    result_row_stride: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad`, `gate` and `up`, and writes `dgate` and `dup`. Each program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    g = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
    h = load_tile(gate, gate_row_stride, gate_col_stride, rows, cols, inside, DTYPE)
    u = load_tile(up, up_row_stride, up_col_stride, rows, cols, inside, DTYPE)
    store_tile(dup, result_row_stride, rows, cols, inside, h * _factor(h, ACTIVATION) * g)
    store_tile(dgate, result_row_stride, rows, cols, inside, g * u * _slope(h, ACTIVATION))
