"""Device functions for a contiguous uint8 mask `[rows, ceil(C / 8)]`, in `funcpar.ops.bitmask`'s format.

In both, `rows` is a tile's column vector of row numbers, of which those below `bottom` count, and `left` is
its first column. `left` and `TILE_COLS` are multiples of 8, so that no byte belongs to two tiles.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _bytes(
    rows: tl.tensor, left: tl.tensor, bottom: tl.tensor, n_cols: tl.tensor, TILE_COLS: tl.constexpr
) -> Any:
    """Returns the offsets of a tile's bytes, and which of them are inside the mask."""
    width = (n_cols - 1) // 8 + 1
    byte_cols = left // 8 + tl.arange(0, TILE_COLS // 8)[None, :]
    return rows * width + byte_cols, (rows < bottom) & (byte_cols < width)


@triton.jit
def store_bits(
    mask: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    n_cols: tl.tensor,
    bits: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Writes a tile of booleans. Whatever it holds beyond the last column is written as zero."""
    offsets, inside = _bytes(rows, left, bottom, n_cols, TILE_COLS)
    cols = tl.arange(0, TILE_COLS)[None, :]
    weighted = tl.where(bits & (left + cols < n_cols), 1 << (cols % 8), 0)
    packed = tl.sum(tl.reshape(weighted, (TILE_ROWS, TILE_COLS // 8, 8)), 2)
    tl.store(mask + offsets, packed.to(tl.uint8), mask=inside)


@triton.jit
def load_bits(
    mask: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    n_cols: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tl.tensor:
    """Reads a tile of booleans, false outside the matrix. Each byte is read once."""
    offsets, inside = _bytes(rows, left, bottom, n_cols, TILE_COLS)
    packed = tl.load(mask + offsets, mask=inside, other=0).to(tl.int32)
    bits = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    return tl.reshape(bits, (TILE_ROWS, TILE_COLS)) != 0
