"""The kernels of `add_relu`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.bitmask import load_bits, store_bits
from funcpar.triton_kernels.launch import Runner
from funcpar.triton_kernels.tiles import launch_pointwise, load_tile, locate, store_tile, strided


def forward(run: Runner, x: Tensor, z: Tensor, out: Tensor, mask: Tensor, dtype: torch.dtype) -> None:
    """Fills the contiguous matrices `out` and `mask`, computing in `dtype`."""
    args = {**strided("x", x), **strided("z", z), "out": out, "mask": mask}
    launch_pointwise(run, add_relu_forward, x.shape, dtype, **args)


def backward(run: Runner, grad: Tensor, mask: Tensor, dx: Tensor, dtype: torch.dtype) -> None:
    """Fills the contiguous matrix `dx`, by way of `dtype`."""
    args = {**strided("grad", grad), "mask": mask.contiguous(), "dx": dx}
    launch_pointwise(run, add_relu_backward, grad.shape, dtype, **args)


@triton.jit(do_not_specialize=["n_rows"])
def add_relu_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    z: tl.tensor,
    z_row_stride: tl.tensor,
    z_col_stride: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x` and `z`, and writes `out = relu(x + z)` and `mask`, the bits of `out != 0`.

    Each program has one tile.
    """
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    total = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
    total += load_tile(z, z_row_stride, z_col_stride, rows, cols, inside, DTYPE)
    # Unlike `tl.maximum`, this keeps NaN, and lets its gradient through as eager does.
    value = tl.where(total < 0, 0.0, total)
    store_tile(out, n_cols, rows, cols, inside, value)
    store_bits(mask, rows, left, n_rows, n_cols, value != 0, TILE_ROWS, TILE_COLS)


@triton.jit(do_not_specialize=["n_rows"])
def add_relu_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    mask: tl.tensor,
    dx: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad` and `mask`, and writes `dx`: `grad` where the bit is set. A program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    value = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
    passes = load_bits(mask, rows, left, n_rows, n_cols, TILE_ROWS, TILE_COLS)
    store_tile(dx, n_cols, rows, cols, inside, tl.where(passes, value, 0.0))
