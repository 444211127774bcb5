"""The kernels of `layer_norm`. A program holds whole rows, so each is read once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.row_tiles import (
    BACKWARD_ELEMENTS,
    FORWARD_ELEMENTS,
    STRIP_ROWS,
    coarse_rows,
    whole_rows,
)
from funcpar.triton_kernels.tiles import (
    add_partials,
    cdiv,
    load_tile,
    store_column_sums,
    store_tile,
    strided,
    strip_height,
    with_shape,
)


def forward(
    run: Runner, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, eps: float, dtype: torch.dtype
) -> None:
    """Fills the contiguous matrix `out`, computing in `dtype`."""
    vectors = {"weight": weight.contiguous(), "bias": None if bias is None else bias.contiguous()}
    args = with_shape({**strided("x", x), **vectors, "out": out, "EPS": eps}, x.shape, dtype)
    tile = whole_rows(x.shape, FORWARD_ELEMENTS, dtype)
    run(
        KernelLaunch(
            layer_norm_forward, args, lambda tile: cdiv(len(x), tile.rows), (tile,), coarse_rows(x.shape)
        )
    )


def backward(
    run: Runner,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    dx: Tensor,
    dvectors: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `dx`, and `dvectors [2, C]` with the weight's and the bias's gradients."""
    n_rows, n_cols = x.shape
    tile = whole_rows(x.shape, BACKWARD_ELEMENTS, dtype)
    strip_rows = strip_height(n_rows, tile, STRIP_ROWS)
    partials = x.new_empty((cdiv(n_rows, strip_rows), 2 * n_cols), dtype=dtype)
    args = {**strided("grad", grad), **strided("x", x), "weight": weight.contiguous(), "dx": dx}
    args = with_shape(args | {"partials": partials, "strip_rows": strip_rows, "EPS": eps}, x.shape, dtype)

    def programs(tile: Tile) -> int:
        return len(partials)

    run(
        KernelLaunch(
            layer_norm_backward, args, programs, (tile,), coarse_rows((min(n_rows, strip_rows), n_cols))
        )
    )
    add_partials(run, partials, dvectors)


@triton.jit
def _normalised(x: tl.tensor, inside: tl.tensor, n_cols: tl.tensor, EPS: tl.constexpr) -> Any:
    """Returns whole rows with a mean of 0 and a variance of 1, and the factor that gave each that."""
    centred = tl.where(inside, x - (tl.sum(x, 1) / n_cols)[:, None], 0.0)
    factor = (1 / tl.sqrt(tl.sum(centred * centred, 1) / n_cols + EPS))[:, None]
    return tl.where(inside, centred * factor, 0.0), factor


@triton.jit(do_not_specialize=["n_rows"])
def layer_norm_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    EPS: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x`, and writes it normalised, times `weight` plus any `bias`. Each program has one tile."""
    rows = tl.program_id(0).to(INDEX) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = tl.arange(0, TILE_COLS)[None, :].to(INDEX)
    inside = (rows < n_rows) & (cols < n_cols)
    h, _ = _normalised(
        load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE), inside, n_cols, EPS
    )
    h *= tl.load(weight + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    if bias is not None:
        h += tl.load(bias + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    store_tile(out, n_cols, rows, cols, inside, h)


@triton.jit(do_not_specialize=["n_rows"])
def layer_norm_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    EPS: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad` and `x`, and writes `dx`. Each program walks down a strip of tiles, and writes its shares
    of the weight's and the bias's gradients side by side in its row of `partials`."""
    strip = tl.program_id(0).to(INDEX)
    cols = tl.arange(0, TILE_COLS)[None, :].to(INDEX)
    scales = tl.load(weight + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    dweight = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    dbias = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    top = strip * strip_rows
    bottom = tl.minimum(top + strip_rows, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        h = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
        g = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
        normalised, factor = _normalised(h, inside, n_cols, EPS)
        dweight += g * normalised
        dbias += g
        g *= scales
        shared = tl.sum(g, 1)[:, None] + normalised * tl.sum(g * normalised, 1)[:, None]
        store_tile(dx, n_cols, rows, cols, inside, (g - shared / n_cols) * factor)
        top += TILE_ROWS
    store_column_sums(partials, n_cols, 2 * strip, cols, dweight)
    store_column_sums(partials, n_cols, 2 * strip + 1, cols, dbias)
