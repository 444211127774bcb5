"""The kernel of `funcpar::uniform`. `funcpar.ops.uniform` says how Philox's words become numbers."""

import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import Runner
from funcpar.triton_kernels.philox import draw, load_key
from funcpar.triton_kernels.tiles import launch_pointwise, locate, store_tile


def fill(
    run: Runner, out: Tensor, key: Tensor, stream: int, rows: Tensor | None, cols: Tensor | None
) -> None:
    """Fills the contiguous matrix `out`, which `rows` and `cols` place in the whole tensor."""
    args = {
        "out": out,
        "key": key.contiguous(),
        "stream_id": stream,  # Triton reserves the keyword `stream`.
        "global_rows": None if rows is None else rows.contiguous(),
        "global_cols": None if cols is None else cols.contiguous(),
    }
    launch_pointwise(run, uniform_fill, out.shape, out.dtype, **args)


@triton.jit
def _float32(word: tl.tensor) -> tl.tensor:
    return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _float64(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (((high & (2**21 - 1)).to(tl.int64) << 32) | low.to(tl.int64)).to(tl.float64) * 2.0**-53


@triton.jit(do_not_specialize=["n_rows", "stream_id", "key"])
def uniform_fill(
    out: tl.tensor,
    key: tl.tensor,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    global_cols: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads the key, and writes `out`. Each program has one tile.

    One draw serves a group of 4 columns in float32, and of 2 in float64. `global_rows` and `global_cols` may
    each be None.
    """
    GROUP: tl.constexpr = 4 if DTYPE.is_fp32() else 2
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    rows = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    k0, k1 = load_key(key)
    whole_rows = rows
    if global_rows is not None:
        whole_rows = tl.load(global_rows + rows, mask=rows < n_rows, other=0)
    if global_cols is None:
        groups = left // GROUP + tl.arange(0, TILE_COLS // GROUP)[None, :]
        w0, w1, w2, w3 = draw(k0, k1, stream_id, whole_rows, groups)
        # A join adds the fastest dimension, so both of these lay a group out in the order of its words.
        if GROUP == 4:
            grouped = _float32(tl.join(tl.join(w0, w2), tl.join(w1, w3)))
        else:
            grouped = tl.join(_float64(w0, w1), _float64(w2, w3))
        numbers = tl.reshape(grouped, (TILE_ROWS, TILE_COLS))
    else:
        # Neighbours here need not be neighbours in the whole tensor, so each draws its own group's words.
        whole_cols = tl.load(global_cols + cols, mask=cols < n_cols, other=0)
        w0, w1, w2, w3 = draw(k0, k1, stream_id, whole_rows, whole_cols // GROUP)
        odd = (whole_cols & 1) != 0
        if GROUP == 4:
            numbers = _float32(tl.where((whole_cols & 2) != 0, tl.where(odd, w3, w2), tl.where(odd, w1, w0)))
        else:
            numbers = _float64(tl.where(odd, w2, w0), tl.where(odd, w3, w1))
    store_tile(out, n_cols, rows, cols, (rows < n_rows) & (cols < n_cols), numbers)
