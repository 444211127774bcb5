"""The kernels of `rms_norm`. A program holds whole rows, so each is read once."""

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
    run: Runner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    out: Tensor,
    total: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `out`, computing in `dtype`. With a residual it fills `total` too."""
    args = {**strided("x", x), **strided("residual", residual), "out": out, "total": total}
    args = with_shape(args | _settings(weight, eps, offset), x.shape, dtype)
    tile = whole_rows(x.shape, FORWARD_ELEMENTS, dtype)
    run(
        KernelLaunch(
            rms_norm_forward, args, lambda tile: cdiv(len(x), tile.rows), (tile,), coarse_rows(x.shape)
        )
    )


def backward(
    run: Runner,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    addend: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `dx`, and the vector `dweight` if there is one, computing in `dtype`."""
    n_rows, n_cols = x.shape
    tile = whole_rows(x.shape, BACKWARD_ELEMENTS, dtype)
    strip_rows = None if dweight is None else strip_height(n_rows, tile, STRIP_ROWS)
    partials = None if strip_rows is None else x.new_empty((cdiv(n_rows, strip_rows), n_cols), dtype=dtype)
    args = {**strided("grad", grad), **strided("x", x), **strided("addend", addend), "dx": dx}
    args |= _settings(weight, eps, offset) | {"partials": partials, "strip_rows": strip_rows}

    def programs(tile: Tile) -> int:
        return cdiv(n_rows, strip_rows or tile.rows)

    coarse = coarse_rows((min(n_rows, strip_rows or n_rows), n_cols))
    run(KernelLaunch(rms_norm_backward, with_shape(args, x.shape, dtype), programs, (tile,), coarse))
    if partials is not None and dweight is not None:
        add_partials(run, partials, dweight)


def _settings(weight: Tensor | None, eps: float, offset: float) -> dict[str, Any]:
    # As an argument a number would be rounded to float32, so these two are compiled in.
    return {"weight": None if weight is None else weight.contiguous(), "EPS": eps, "OFFSET": offset}


@triton.jit
def _inverse_rms(x: tl.tensor, n_cols: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return (1 / tl.sqrt(tl.sum(x * x, 1) / n_cols + EPS))[:, None]


@triton.jit
def _scales(
    weight: tl.tensor, cols: tl.tensor, n_cols: tl.tensor, OFFSET: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return tl.load(weight + cols, mask=cols < n_cols, other=0.0).to(DTYPE) + OFFSET


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    residual: tl.tensor,
    residual_row_stride: tl.tensor,
    residual_col_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x`, and writes `out = x / rms(x) * (OFFSET + weight)`. Each program has one tile of whole rows.

    With a `residual`, it writes `total = x + residual`, and normalises that as it was rounded.
    """
    rows = tl.program_id(0).to(INDEX) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = tl.arange(0, TILE_COLS)[None, :].to(INDEX)
    inside = (rows < n_rows) & (cols < n_cols)
    h = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
    if residual is not None:
        h += load_tile(residual, residual_row_stride, residual_col_stride, rows, cols, inside, DTYPE)
        store_tile(total, n_cols, rows, cols, inside, h)
        h = h.to(total.dtype.element_ty).to(DTYPE)
    h *= _inverse_rms(h, n_cols, EPS)
    if weight is not None:
        h *= _scales(weight, cols, n_cols, OFFSET, DTYPE)
    store_tile(out, n_cols, rows, cols, inside, h)


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    addend: tl.tensor,
    addend_row_stride: tl.tensor,
    addend_col_stride: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad` and `x`, and writes the gradient of `x`, plus any `addend`, to `dx`.

    With `partials`, each program walks down a strip of tiles, and writes its share of the weight's gradient
    there. Without, it has one tile. A row's norm is computed again, which costs no traffic.
    """
    height = TILE_ROWS if partials is None else strip_rows
    strip = tl.program_id(0).to(INDEX)
    cols = tl.arange(0, TILE_COLS)[None, :].to(INDEX)
    if weight is not None:
        scales = _scales(weight, cols, n_cols, OFFSET, DTYPE)
    dweight = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    top = strip * height
    bottom = tl.minimum(top + height, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        h = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
        g = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
        inverse_rms = _inverse_rms(h, n_cols, EPS)
        normalised = tl.where(rows < bottom, h * inverse_rms, 0.0)  # With no EPS, a row of zeros gives NaN.
        if partials is not None:
            dweight += g * normalised
        if weight is not None:
            g *= scales
        value = (g - normalised * (tl.sum(g * normalised, 1) / n_cols)[:, None]) * inverse_rms
        if addend is not None:
            value += load_tile(addend, addend_row_stride, addend_col_stride, rows, cols, inside, DTYPE)
        store_tile(dx, n_cols, rows, cols, inside, value)
        top += TILE_ROWS
    if partials is not None:
        store_column_sums(partials, n_cols, strip, cols, dweight)
