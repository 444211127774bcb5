"""The kernels of `bias_dropout_add`. `funcpar.ops.dropout_mask` says how Philox's words become the mask."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import Runner
from funcpar.triton_kernels.philox import draw, load_key
from funcpar.triton_kernels.tiles import (
    launch_pointwise,
    launch_summing,
    load_tile,
    locate,
    store_column_sums,
    store_tile,
    strided,
)

# These change from call to call, and knowing that one is 1 or a multiple of 16 is not worth a compilation.
_VARYING = ["n_rows", "threshold", "stream_id", "key"]


class KernelMask(NamedTuple):
    """A dropout mask as the kernels take it. An element is kept if it draws `threshold` or more.

    `rows` and `cols` are the indices, in the whole tensor, of a piece's rows and columns.
    """

    key: Tensor
    threshold: int
    scale: float
    stream: int
    rows: Tensor | None = None
    cols: Tensor | None = None

    @property
    def signed_threshold(self) -> int:
        """The threshold's bits as a signed number, which Triton passes as 32 bits whatever its value."""
        return (self.threshold + 2**31) % 2**32 - 2**31


def forward(
    run: Runner,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    mask: KernelMask,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous matrix `out`, computing in `dtype`."""
    args = {**strided("x", x), "bias": _contiguous(bias), **strided("residual", residual), "out": out}
    launch_pointwise(run, bias_dropout_add_forward, x.shape, dtype, **args, **_mask_args(mask))


def backward(
    run: Runner, grad: Tensor, dx: Tensor, dbias: Tensor, mask: KernelMask, dtype: torch.dtype
) -> None:
    """Fills the contiguous matrix `dx` and the vector `dbias`, computing in `dtype`."""
    args = {**strided("grad", grad), "dx": dx, **_mask_args(mask)}
    launch_summing(run, bias_dropout_add_backward, grad.shape, dtype, dbias, **args)


def _contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _mask_args(mask: KernelMask) -> dict[str, Any]:
    return {
        "key": mask.key.contiguous(),
        "threshold": mask.signed_threshold,
        "scale": mask.scale,
        "stream_id": mask.stream,  # Triton reserves the keyword `stream`.
        "global_rows": _contiguous(mask.rows),
        "global_cols": _contiguous(mask.cols),
        "DROP": mask.threshold > 0 or mask.scale != 1,
    }


@triton.jit
def swap_halves(word: tl.tensor) -> tl.tensor:
    """Returns the number that a Philox word gives the even one of its two columns."""
    return (word << 16) | (word >> 16)


@triton.jit
def _factors(
    key: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    global_cols: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tl.tensor:
    """Returns `scale` or zero for each element of a tile. A product with it keeps NaN, as eager does."""
    k0, k1 = load_key(key)
    if global_rows is not None:
        rows = tl.load(global_rows + rows, mask=rows < n_rows, other=0)
    if global_cols is None:
        w0, w1, w2, w3 = draw(k0, k1, stream_id, rows, left // 8 + tl.arange(0, TILE_COLS // 8)[None, :])
        # A join adds the fastest dimension, so this lays each group out as w0, w0, w1, w1, w2, w2, w3, w3.
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
        numbers = tl.reshape(tl.join(swap_halves(words), words), (TILE_ROWS, TILE_COLS))
    else:
        # Neighbours here need not be neighbours in the whole tensor, so each draws its own group's words.
        local = left + tl.arange(0, TILE_COLS)[None, :]
        cols = tl.load(global_cols + local, mask=local < n_cols, other=0)
        w0, w1, w2, w3 = draw(k0, k1, stream_id, rows, cols >> 3)
        is_odd_word = (cols & 2) != 0
        words = tl.where((cols & 4) != 0, tl.where(is_odd_word, w3, w2), tl.where(is_odd_word, w1, w0))
        numbers = tl.where((cols & 1) != 0, words, swap_halves(words))
    return tl.where(numbers >= threshold.to(tl.uint32, bitcast=True), tl.full((), scale, DTYPE), 0.0)


@triton.jit(do_not_specialize=_VARYING)
def bias_dropout_add_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_row_stride: tl.tensor,
    residual_col_stride: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    global_cols: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DROP: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x`, `bias` and `residual`, and writes `out = residual + dropout(x + bias)`, but no mask.

    Each program has one tile. `bias`, `residual`, `global_rows` and `global_cols` may each be None.
    """
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    # Both large loads start before any arithmetic, so that drawing the mask hides their latency.
    value = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE)
    if residual is not None:
        residual_tile = load_tile(
            residual, residual_row_stride, residual_col_stride, rows, cols, inside, DTYPE
        )
    if bias is not None:
        value += tl.load(bias + cols, mask=cols < n_cols, other=0.0).to(DTYPE)
    if DROP:
        value *= _factors(
            key, threshold, scale, stream_id, global_rows, global_cols,
            rows, left, n_rows, n_cols, DTYPE, TILE_ROWS, TILE_COLS,
        )  # fmt: skip
    if residual is not None:
        value += residual_tile
    store_tile(out, n_cols, rows, cols, inside, value)


@triton.jit(do_not_specialize=_VARYING)
def bias_dropout_add_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    dx: tl.tensor,
    key: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    global_cols: tl.tensor,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DROP: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad`, draws forward's mask again, and writes `dx = dropout(grad)`.

    Each program walks down a strip of tiles, and writes the unrounded `dx`'s column sums to `partials`.
    """
    strip, left = locate(n_cols, TILE_COLS, INDEX)
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    top = strip * strip_rows
    bottom = tl.minimum(top + strip_rows, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        value = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
        if DROP:
            value *= _factors(
                key, threshold, scale, stream_id, global_rows, global_cols,
                rows, left, n_rows, n_cols, DTYPE, TILE_ROWS, TILE_COLS,
            )  # fmt: skip
        store_tile(dx, n_cols, rows, cols, inside, value)
        total += value
        top += TILE_ROWS
    store_column_sums(partials, n_cols, strip, cols, total)
