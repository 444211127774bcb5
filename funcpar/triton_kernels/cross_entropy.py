"""The kernels of `cross_entropy`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.tiles import (
    cdiv,
    coarse_tile,
    fit,
    load_tile,
    locate,
    store_tile,
    strided,
    with_shape,
)

# (elements, widest row, warps). Neither kernel is tuned: forward's tile decides the order of its sums, and
# backward may overwrite its operand, so it cannot be run twice.
_TILE = (4096, 4096, 8)


def forward(
    run: Runner, logits: Tensor, target: Tensor, summary: Tensor, cap: float | None, dtype: torch.dtype
) -> None:
    """Fills the contiguous matrix `summary [4, rows]`, computing in `dtype`."""
    args = {**strided("logits", logits), "target": target.contiguous(), "summary": summary, "CAP": cap}
    args = with_shape(args, logits.shape, dtype)

    def programs(tile: Tile) -> int:
        return cdiv(len(logits), tile.rows)

    run(
        KernelLaunch(
            cross_entropy_forward, args, programs, (_tile(logits, dtype),), coarse_tile(*logits.shape)
        )
    )


def backward(
    run: Runner,
    grad: Tensor,
    summary: Tensor,
    logits: Tensor,
    target: Tensor,
    dlogits: Tensor,
    cap: float | None,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `dlogits`, which may be `logits` itself, computing in `dtype`."""
    n_rows, n_cols = logits.shape
    args = {"grad": grad.contiguous(), "summary": summary.contiguous(), **strided("logits", logits)}
    args = with_shape(
        args | {"target": target.contiguous(), "dlogits": dlogits, "CAP": cap}, logits.shape, dtype
    )

    def programs(tile: Tile) -> int:
        return cdiv(n_rows, tile.rows) * cdiv(n_cols, tile.cols)

    run(
        KernelLaunch(
            cross_entropy_backward, args, programs, (_tile(logits, dtype),), coarse_tile(n_rows, n_cols)
        )
    )


def _tile(logits: Tensor, dtype: torch.dtype) -> Tile:
    tile = fit(logits.shape, *_TILE)
    return tile._replace(warps=2 * tile.warps) if dtype == torch.float64 else tile


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit(do_not_specialize=["n_rows"])
def cross_entropy_forward(
    logits: tl.tensor,
    logits_row_stride: tl.tensor,
    logits_col_stride: tl.tensor,
    target: tl.tensor,
    summary: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CAP: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `logits` once, and writes each row's peak, sum of `exp(logit - peak)`, sum, and target's logit.

    A program walks along its rows a tile at a time, and rescales the sum whenever the peak rises.
    """
    rows = tl.program_id(0).to(INDEX) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    is_row = rows < n_rows
    peak = tl.full((TILE_ROWS, 1), float("-inf"), DTYPE)
    exponentials = tl.zeros((TILE_ROWS, 1), DTYPE)
    total = tl.zeros((TILE_ROWS, 1), DTYPE)
    left = tl.zeros((), INDEX)
    while left < n_cols:
        cols = tl.multiple_of(left, TILE_COLS) + tl.arange(0, TILE_COLS)[None, :]
        x = load_tile(
            logits, logits_row_stride, logits_col_stride, rows, cols, is_row & (cols < n_cols), DTYPE
        )
        if CAP is not None:
            x = CAP * _tanh(x / CAP)
        total += tl.sum(x, 1)[:, None]
        x = tl.where(cols < n_cols, x, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(x, 1)[:, None])
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # A row may begin with masked classes.
        exponentials = exponentials * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift), 1)[:, None]
        peak = new_peak
        left += TILE_COLS

    label = tl.load(target + rows, mask=is_row, other=-1)
    has_label = (label >= 0) & (label < n_cols)
    picked = load_tile(logits, logits_row_stride, logits_col_stride, rows, label.to(INDEX), has_label, DTYPE)
    if CAP is not None:
        picked = CAP * _tanh(picked / CAP)
    store_tile(summary, n_rows, 0, rows, is_row, peak)
    store_tile(summary, n_rows, 1, rows, is_row, exponentials)
    store_tile(summary, n_rows, tl.full((), 2, INDEX), rows, is_row, total)
    store_tile(summary, n_rows, tl.full((), 3, INDEX), rows, is_row, picked)


@triton.jit(do_not_specialize=["n_rows"])
def cross_entropy_backward(
    grad: tl.tensor,
    summary: tl.tensor,
    logits: tl.tensor,
    logits_row_stride: tl.tensor,
    logits_col_stride: tl.tensor,
    target: tl.tensor,
    dlogits: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CAP: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `logits` and `grad`, the summary's gradient, and writes `dlogits`. Each program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    # These are read as vectors. As columns, a thread would load each entry once for every logit of an access.
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = rows < n_rows
    peak = tl.load(summary + rows, mask=is_row, other=0.0)[:, None]
    label = tl.load(target + rows, mask=is_row, other=-1)[:, None]
    of_exponentials = tl.load(grad + n_rows + rows, mask=is_row, other=0.0)[:, None]
    of_total = tl.load(grad + n_rows + n_rows + rows, mask=is_row, other=0.0)[:, None]
    of_picked = tl.load(grad + n_rows + n_rows + n_rows + rows, mask=is_row, other=0.0)[:, None]

    rows, cols = rows[:, None], left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    x = load_tile(logits, logits_row_stride, logits_col_stride, rows, cols, inside, DTYPE)
    if CAP is not None:
        tanh = _tanh(x / CAP)
        x = CAP * tanh
    value = tl.exp(x - peak) * of_exponentials + of_total + tl.where(cols == label, of_picked, 0.0)
    if CAP is not None:
        value *= 1 - tanh * tanh
    store_tile(dlogits, n_cols, rows, cols, inside, value)
