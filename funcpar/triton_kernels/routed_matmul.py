"""The kernels that multiply each row by its expert's matrix, and that sum rows' outer products by expert.

An activation is `[tokens, choices, C]` with any strides, so one row can serve all of a token's choices. The
kernels find their rows through the `Groups` of `routing.py`. Their grids depend on shapes alone, and so the
host never learns how many rows an expert has.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.routing import Groups
from funcpar.triton_kernels.tiles import cdiv, store_tile, strided, with_shape

BAND = tl.constexpr(8)
"""So many tiles of rows meet each tile of columns in turn, and then find it in the L2 cache."""


class _Tiling(NamedTuple):
    """A program's tile of the result, and the length of each step along the dimension that is summed."""

    tile: Tile
    depth: int


# By the bytes of an element. The tiling decides the order of the sums, and so their bits: there is no tuning.
_TILINGS = {2: _Tiling(Tile(128, 128, 8), 64), 4: _Tiling(Tile(64, 64, 4), 16)}
_COARSE = Tile(256, 256, 4)


def matmul(
    run: Runner,
    groups: Groups,
    x: Tensor,
    matrices: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    zeroes_the_rest: bool = True,
) -> None:
    """Fills the contiguous `out [tokens, choices, B]` from `x [tokens, 1 or choices, A]`, `matrices [experts,
    A, B]` and `bias [experts, B]`. Rows without an expert are left as they are unless `zeroes_the_rest`."""
    n_cols = out.shape[2]
    args = {
        **_activation("x", x),
        **strided("bias", bias),
        "matrices": matrices,
        "matrices_strides": matrices.stride(),
        "out": out,
        "n_inner": x.shape[2],
        "GROUPS": max(triton.next_power_of_2(groups.n_experts + 1), 8),
        "ZEROES_THE_REST": zeroes_the_rest,
    }

    def programs(tile: Tile) -> int:
        most_row_tiles = groups.n_rows // tile.rows + min(groups.n_experts + 1, groups.n_rows)
        return cdiv(most_row_tiles, BAND.value) * BAND.value * cdiv(n_cols, tile.cols)

    run(_launch(routed_matmul, groups, args, (groups.n_rows, n_cols), programs))


def outer(run: Runner, groups: Groups, left: Tensor | None, right: Tensor, out: Tensor) -> None:
    """Fills the contiguous `out [experts, A, B]` from `left [tokens, 1 or choices, A]` and a `right` of width
    B. None stands for ones."""
    n_experts, n_rows, n_cols = out.shape
    args = {**_activation("left", left), **_activation("right", right), "out": out}

    def programs(tile: Tile) -> int:
        return n_experts * cdiv(n_rows, tile.rows) * cdiv(n_cols, tile.cols)

    run(_launch(routed_outer, groups, args, (n_rows, n_cols), programs))


def _activation(name: str, x: Tensor | None) -> dict[str, Any]:
    if x is None:
        return {name: None, f"{name}_strides": (0, 0, 0)}
    token_stride, choice_stride, col_stride = x.stride()
    return {name: x, f"{name}_strides": (token_stride, choice_stride if x.shape[1] > 1 else 0, col_stride)}


def _launch(
    kernel: Any, groups: Groups, args: dict[str, Any], shape: tuple[int, int], programs: Any
) -> KernelLaunch:
    tile, depth = _TILINGS[args["out"].itemsize]
    stages = 2 if torch.version.hip else 3  # AMD's cards have 64 KB of shared memory.
    args = {**args, **groups.arguments(), "CHOICES": groups.choices, "DEPTH": depth, "num_stages": stages}
    return KernelLaunch(
        kernel, with_shape(args, torch.Size(shape), torch.float32), programs, (tile,), _COARSE
    )


@triton.jit
def _row_starts(x: tl.tensor, strides: tl.tuple, rows: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    """Returns the address of each of these rows of an activation."""
    return x + rows // CHOICES * strides[0] + rows % CHOICES * strides[1]


@triton.jit
def _find_row_tile(
    ends: tl.tensor, n_experts: tl.tensor, row_tile: tl.tensor, GROUPS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> Any:
    """Cuts each group into tiles of rows, and finds one by its number. Returns its group, its first position
    in the order, and the end of its group. Past the last tile, the group is `GROUPS`."""
    groups = tl.arange(0, GROUPS)
    group_ends = tl.load(ends + groups, mask=groups <= n_experts, other=0)
    group_starts = tl.load(ends + groups - 1, mask=(groups > 0) & (groups <= n_experts), other=0)
    tiles = (group_ends - group_starts + TILE_ROWS - 1) // TILE_ROWS
    tile_ends = tl.cumsum(tiles, 0)
    group = tl.sum((tile_ends <= row_tile).to(tl.int32), 0)
    tops = group_starts + (row_tile - (tile_ends - tiles)) * TILE_ROWS
    is_group = groups == group
    return group, tl.sum(tl.where(is_group, tops, 0), 0), tl.sum(tl.where(is_group, group_ends, 0), 0)


@triton.jit(do_not_specialize=["n_rows", "n_experts"])
def routed_matmul(
    x: tl.tensor,
    x_strides: tl.tuple,
    matrices: tl.tensor,
    matrices_strides: tl.tuple,
    bias: tl.tensor,
    bias_row_stride: tl.tensor,
    bias_col_stride: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    n_experts: tl.tensor,
    n_inner: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    GROUPS: tl.constexpr,
    ZEROES_THE_REST: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x`, `matrices` and `bias`, and writes `out`. Each program has a tile of one group's rows. There
    are enough programs for any routing, and those that are left over end at once."""
    band_programs = BAND * ((n_cols - 1) // TILE_COLS + 1)
    band, in_band = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    group, top, end = _find_row_tile(ends, n_experts, band * BAND + in_band % BAND, GROUPS, TILE_ROWS)
    if group >= (n_experts + 1 if ZEROES_THE_REST else n_experts):
        return
    has_expert, expert = group < n_experts, group.to(INDEX)
    positions = top + tl.arange(0, TILE_ROWS)
    rows = tl.load(order + positions, mask=positions < end, other=0).to(INDEX)[:, None]
    cols = (in_band // BAND).to(INDEX) * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    is_row, is_col = positions[:, None] < end, cols < n_cols

    x_rows = _row_starts(x, x_strides, rows, CHOICES)
    matrix_cols = matrices + expert * matrices_strides[0] + cols * matrices_strides[2]
    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    for first in range(0, tl.where(has_expert, n_inner, 0), DEPTH):
        inner = (first + tl.arange(0, DEPTH)).to(INDEX)
        across, down = inner[None, :], inner[:, None]
        x_tile = tl.load(x_rows + across * x_strides[2], mask=is_row & (across < n_inner), other=0.0)
        matrix = tl.load(matrix_cols + down * matrices_strides[1], mask=is_col & (down < n_inner), other=0.0)
        total = tl.dot(x_tile, matrix, total, input_precision="ieee")
    if bias is not None:
        addends = bias + expert * bias_row_stride + cols * bias_col_stride
        total += tl.load(addends, mask=is_col & has_expert, other=0.0).to(DTYPE)
    store_tile(out, n_cols, rows, cols, is_row & is_col, total)


@triton.jit(do_not_specialize=["n_experts"])
def routed_outer(
    left: tl.tensor,
    left_strides: tl.tuple,
    right: tl.tensor,
    right_strides: tl.tuple,
    out: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    n_experts: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `left` and `right`, and writes `out`. Each program has a tile of one expert's matrix, and walks
    through that expert's rows in their order, so it needs no atomics. An expert without rows gets zeros."""
    col_tiles = (n_cols - 1) // TILE_COLS + 1
    matrix_tiles = ((n_rows - 1) // TILE_ROWS + 1) * col_tiles
    expert, tile = tl.program_id(0) // matrix_tiles, (tl.program_id(0) % matrix_tiles).to(INDEX)
    left_cols = tile // col_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    right_cols = tile % col_tiles * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)

    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    for first in range(start, end, DEPTH):
        positions = first + tl.arange(0, DEPTH)
        is_row = positions < end
        rows = tl.load(order + positions, mask=is_row, other=0).to(INDEX)
        right_rows = _row_starts(right, right_strides, rows[:, None], CHOICES)
        in_right = is_row[:, None] & (right_cols < n_cols)
        right_tile = tl.load(right_rows + right_cols * right_strides[2], mask=in_right, other=0.0)
        if left is None:
            left_tile = tl.full((TILE_ROWS, DEPTH), 1.0, DTYPE).to(right_tile.dtype)
        else:
            left_rows = _row_starts(left, left_strides, rows[None, :], CHOICES)
            in_left = is_row[None, :] & (left_cols < n_rows)
            left_tile = tl.load(left_rows + left_cols * left_strides[2], mask=in_left, other=0.0)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
    inside = (left_cols < n_rows) & (right_cols < n_cols)
    store_tile(out, n_cols, expert.to(INDEX) * n_rows + left_cols, right_cols, inside, total)
