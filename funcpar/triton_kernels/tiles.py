"""Cuts a matrix `[rows, C]` into tiles for the kernels: first the launchers' functions, then the device's.

A *pointwise* kernel gives each program one tile. A *summing* kernel, which also adds up columns, gives each a
strip of several tiles, one below the other, and writes one row of partial sums for it.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.core.layout import memory_span
from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile

# (elements, widest row, warps), the default first. Every thread gets at least 8 elements, which is one
# 128-bit access in a 16-bit dtype, even in AMD's warps of 64; and at most 16, because 32 can spill.
POINTWISE_SPACE = ((2048, 256, 4), (1024, 128, 2), (4096, 256, 8), (4096, 1024, 8))

# The tile decides the order of a sum, and so its bits: there is only one, and no tuning. It is narrow so that
# a matrix makes many programs in spite of the strips' height.
SUMMING_TILE = (2048, 64, 4)

# Writing and reading a strip's float32 sums costs 8 bytes a column: 1.6% of what reading and writing its 128
# 16-bit rows does.
STRIP_ROWS = 128

_MAX_STRIPS = 1024  # Few programs add up the partial sums, so a very tall matrix gets taller strips instead.
_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}


def cdiv(a: int, b: int) -> int:
    """Divides and rounds up. `triton.cdiv` takes microseconds on the host, and a launch needs several."""
    return -(-a // b)


@functools.lru_cache(maxsize=1024)
def fit(shape: tuple[int, ...], elements: int, widest: int, warps: int) -> Tile:
    """Returns a tile of that many elements, made narrower for a narrow matrix and wider for a short one."""
    n_rows, n_cols = map(triton.next_power_of_2, shape)
    cols = max(min(n_cols, max(widest, elements // n_rows)), 8)
    return Tile(elements // cols, cols, warps)


def strided(name: str, matrix: Tensor | None) -> dict[str, Any]:
    """Returns the three kernel arguments that pass a matrix with any strides."""
    row_stride, col_stride = (0, 0) if matrix is None else matrix.stride()
    return {name: matrix, f"{name}_row_stride": row_stride, f"{name}_col_stride": col_stride}


def launch_pointwise(run: Runner, kernel: Any, shape: torch.Size, dtype: torch.dtype, **args: Any) -> None:
    """Launches a kernel that takes `args`, `n_rows`, `n_cols`, `DTYPE` to compute in, and `INDEX`."""
    n_rows, n_cols = shape
    tiles = tuple(dict.fromkeys(fit(shape, *choice) for choice in POINTWISE_SPACE))

    def programs(tile: Tile) -> int:
        return cdiv(n_rows, tile.rows) * cdiv(n_cols, tile.cols)

    run(KernelLaunch(kernel, with_shape(args, shape, dtype), programs, tiles, coarse_tile(n_rows, n_cols)))


def launch_summing(
    run: Runner, kernel: Any, shape: torch.Size, dtype: torch.dtype, sums: Tensor, **args: Any
) -> None:
    """Launches a kernel that also takes `partials` and `strip_rows`, then adds up `partials` into `sums`."""
    n_rows, n_cols = shape
    tile = fit(shape, *SUMMING_TILE)
    if dtype == torch.float64:  # A value takes two registers, so half as many fit in a thread.
        tile = tile._replace(warps=2 * tile.warps)
    strip_rows = strip_height(n_rows, tile, STRIP_ROWS)
    strips = cdiv(n_rows, strip_rows)
    partials = sums.new_empty((strips, n_cols), dtype=dtype)
    args = with_shape({**args, "partials": partials, "strip_rows": strip_rows}, shape, dtype)

    def programs(tile: Tile) -> int:
        return strips * cdiv(n_cols, tile.cols)

    run(KernelLaunch(kernel, args, programs, (tile,), coarse_tile(min(n_rows, strip_rows), n_cols)))
    add_partials(run, partials, sums)


def strip_height(n_rows: int, tile: Tile, least_rows: int) -> int:
    """Returns how many rows each program of a summing kernel walks down. It is a multiple of the tile's."""
    return cdiv(max(least_rows, cdiv(n_rows, _MAX_STRIPS)), tile.rows) * tile.rows


def add_partials(run: Runner, partials: Tensor, sums: Tensor) -> None:
    """Adds up the rows of `partials`, one for each strip, into `sums`."""
    n_cols = partials.shape[1]
    args = with_shape({"partials": partials, "sums": sums}, partials.shape, partials.dtype)
    tiles, coarse = (Tile(32, 64, 4),), coarse_tile(*partials.shape)
    run(KernelLaunch(sum_partials, args, lambda tile: cdiv(n_cols, tile.cols), tiles, coarse))


@functools.lru_cache(maxsize=1024)
def coarse_tile(n_rows: int, n_cols: int) -> Tile:
    """Returns the tile for Triton's interpreter: the whole matrix, up to 2**16 elements."""
    rows = min(triton.next_power_of_2(n_rows), 2**13)
    cols = max(min(triton.next_power_of_2(n_cols), 2**16 // min(rows, STRIP_ROWS)), 8)
    return Tile(min(rows, 2**16 // cols), cols, warps=4)


def with_shape(args: dict[str, Any], shape: torch.Size, dtype: torch.dtype) -> dict[str, Any]:
    """Adds to a kernel's arguments `n_rows`, `n_cols`, `DTYPE` to compute in, and `INDEX` for offsets."""
    # 64-bit offsets cost registers, so only launches that need them get them. The margin keeps the row and
    # column numbers in a last, partly masked strip from wrapping around to where the mask would pass them.
    furthest = max(memory_span(arg) for arg in args.values() if isinstance(arg, Tensor)) - 1
    index = tl.int64 if furthest >= 2**31 - 2**24 else tl.int32
    return {**args, "n_rows": shape[0], "n_cols": shape[1], "DTYPE": _DTYPES[dtype], "INDEX": index}


@triton.jit
def locate(n_cols: tl.tensor, TILE_COLS: tl.constexpr, INDEX: tl.constexpr) -> Any:
    """Returns how many tiles or strips lie above this program's, and its first column."""
    # Rounding up by adding first would wrap around for a row of nearly 2**31.
    tiles_in_row = (n_cols - 1) // TILE_COLS + 1
    program = tl.program_id(0).to(INDEX)
    return program // tiles_in_row, (program % tiles_in_row) * TILE_COLS


@triton.jit
def load_tile(
    matrix: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Reads a tile as `DTYPE`, zero outside the matrix. `rows` is a column vector, `cols` a row vector."""
    return tl.load(matrix + rows * row_stride + cols * col_stride, mask=inside, other=0.0).to(DTYPE)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    row_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
) -> None:
    """Rounds a tile to the dtype of a matrix whose rows have no gaps, and writes it."""
    tl.store(matrix + rows * row_stride + cols, value.to(matrix.dtype.element_ty), mask=inside)


@triton.jit
def store_column_sums(
    matrix: tl.tensor, n_cols: tl.tensor, row: tl.tensor, cols: tl.tensor, tile: tl.tensor
) -> None:
    """Writes the sums of a tile's columns into one row of a contiguous matrix."""
    store_tile(matrix, n_cols, row, cols, cols < n_cols, tl.sum(tile, 0)[None, :])


@triton.jit(do_not_specialize=["n_rows"])
def sum_partials(
    partials: tl.tensor,
    sums: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `partials [rows, C]` and writes `sums [C]`. A program walks down its columns: no atomics."""
    cols = tl.program_id(0).to(INDEX) * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    top = tl.zeros((), INDEX)
    while top < n_rows:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        total += load_tile(partials, n_cols, 1, rows, cols, (rows < n_rows) & (cols < n_cols), DTYPE)
        top += TILE_ROWS
    store_column_sums(sums, n_cols, 0, cols, total)
