"""The kernels that sort tokens to their experts, and that combine the experts' results.

`ids [tokens, choices]` names the expert of each choice of each token. Row `r` of an activation belongs to
choice `r % choices` of token `r // choices`. No activation is ever moved: the sort gives the rows' numbers in
the order of their experts, and the other kernels read and write through those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.tiles import (
    cdiv,
    launch_pointwise,
    load_tile,
    locate,
    store_tile,
    strided,
    with_shape,
)

_TILE_ELEMENTS = 2048
_LEAST_STRIP_ROWS = 128
_MOST_STRIPS = 256  # Each program of the second kernel reads the counts of all strips.


class Groups(NamedTuple):
    """The rows, sorted into one group for each expert, and a last group of those whose id names no expert."""

    order: Tensor
    """The rows' numbers, group by group, and in increasing order within each."""
    ends: Tensor
    """The position in `order` at which each group ends."""
    choices: int

    @property
    def n_rows(self) -> int:
        return self.order.shape[0]

    @property
    def n_experts(self) -> int:
        return self.ends.shape[0] - 1

    def arguments(self) -> dict[str, Tensor | int]:
        """Returns the arguments with which a kernel finds its rows."""
        return {"order": self.order, "ends": self.ends, "n_experts": self.n_experts}


def sort(run: Runner, ids: Tensor, n_experts: int) -> Groups:
    """Sorts the rows by counting: one launch counts each strip's rows by group, and one places them."""
    n_rows, n_groups = ids.numel(), n_experts + 1
    cols = max(triton.next_power_of_2(n_groups), 8)
    tile = Tile(max(_TILE_ELEMENTS // cols, 1), cols, warps=4)
    strip_rows = cdiv(max(_LEAST_STRIP_ROWS, cdiv(n_rows, _MOST_STRIPS)), tile.rows) * tile.rows
    strips = cdiv(n_rows, strip_rows)
    counts, order, ends = (
        ids.new_empty(shape, dtype=torch.int32) for shape in [(strips, n_groups), (n_rows,), (n_groups,)]
    )
    args = {**strided("ids", ids), "counts": counts, "strip_rows": strip_rows, "CHOICES": ids.shape[1]}
    args = with_shape(args, torch.Size([n_rows, n_groups]), torch.float32)
    del args["DTYPE"]
    run(KernelLaunch(count_rows, args, lambda tile: strips, (tile,)))
    run(KernelLaunch(place_rows, {**args, "order": order, "ends": ends}, lambda tile: strips, (tile,)))
    return Groups(order, ends, ids.shape[1])


def combine(
    run: Runner, rows: Tensor, ids: Tensor, weights: Tensor | None, n_experts: int, out: Tensor
) -> None:
    """Fills the contiguous `out [tokens, C]` from the contiguous `rows [tokens, choices, C]`."""
    args = {**strided("ids", ids), **strided("weights", weights), "n_experts": n_experts}
    launch_pointwise(
        run, combine_rows, out.shape, torch.float32, rows=rows, out=out, CHOICES=ids.shape[1], **args
    )


@triton.jit
def _membership(
    ids: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    groups: tl.tensor,
    n_groups: tl.tensor,
    CHOICES: tl.constexpr,
) -> tl.tensor:
    """Returns a matrix of rows by groups, which is 1 where the row is in the group and 0 elsewhere."""
    expert = tl.load(ids + rows // CHOICES * row_stride + rows % CHOICES * col_stride, mask=inside, other=0)
    group = tl.where((expert >= 0) & (expert < n_groups), expert, n_groups - 1).to(tl.int32)
    return (inside[:, None] & (group[:, None] == groups[None, :])).to(tl.int32)


@triton.jit(do_not_specialize=["n_rows", "n_cols"])
def count_rows(
    ids: tl.tensor,
    ids_row_stride: tl.tensor,
    ids_col_stride: tl.tensor,
    counts: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `ids`, and writes `counts [strips, groups]`. Each program walks down one strip of rows, and its
    tile has a column for each of the `n_cols` groups."""
    strip, groups = tl.program_id(0), tl.arange(0, TILE_COLS)
    totals = tl.zeros((TILE_COLS,), tl.int32)
    for top in range(strip * strip_rows, tl.minimum((strip + 1) * strip_rows, n_rows), TILE_ROWS):
        rows = (top + tl.arange(0, TILE_ROWS)).to(INDEX)
        member = _membership(
            ids, ids_row_stride, ids_col_stride, rows, rows < n_rows, groups, n_cols, CHOICES
        )
        totals += tl.sum(member, 0)
    tl.store(counts + strip * n_cols + groups, totals, mask=groups < n_cols)


@triton.jit(do_not_specialize=["n_rows", "n_cols"])
def place_rows(
    ids: tl.tensor,
    ids_row_stride: tl.tensor,
    ids_col_stride: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `ids` and `counts`, and writes `order` and `ends`. It is tiled like `count_rows`. A program
    learns from the counts where its strip's part of each group starts, so it needs no atomics."""
    strip, n_strips, groups = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE_COLS)
    totals = tl.zeros((TILE_COLS,), tl.int32)
    in_earlier_strips = tl.zeros((TILE_COLS,), tl.int32)
    for first in range(0, n_strips, TILE_ROWS):
        strips = first + tl.arange(0, TILE_ROWS)[:, None]
        is_count = (strips < n_strips) & (groups[None, :] < n_cols)
        counted = tl.load(counts + strips * n_cols + groups[None, :], mask=is_count, other=0)
        totals += tl.sum(counted, 0)
        in_earlier_strips += tl.sum(tl.where(strips < strip, counted, 0), 0)
    group_ends = tl.cumsum(totals, 0)
    tl.store(ends + groups, group_ends, mask=(groups < n_cols) & (strip == 0))

    next_free = group_ends - totals + in_earlier_strips
    for top in range(strip * strip_rows, tl.minimum((strip + 1) * strip_rows, n_rows), TILE_ROWS):
        rows = (top + tl.arange(0, TILE_ROWS)).to(INDEX)
        member = _membership(
            ids, ids_row_stride, ids_col_stride, rows, rows < n_rows, groups, n_cols, CHOICES
        )
        positions = tl.sum(member * (next_free[None, :] + tl.cumsum(member, 0) - 1), 1)
        tl.store(order + positions, rows.to(tl.int32), mask=rows < n_rows)
        next_free += tl.sum(member, 0)


@triton.jit(do_not_specialize=["n_rows", "n_experts"])
def combine_rows(
    rows: tl.tensor,
    ids: tl.tensor,
    ids_row_stride: tl.tensor,
    ids_col_stride: tl.tensor,
    weights: tl.tensor,
    weights_row_stride: tl.tensor,
    weights_col_stride: tl.tensor,
    out: tl.tensor,
    n_experts: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `ids`, `weights` and those `rows` that have an expert, and writes each token's weighted sum to
    `out`. Each program has one tile of `out`, and adds the choices in their order."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    tokens = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    total = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    for step in range(CHOICES):
        choice = tl.full((1, 1), step, INDEX)
        expert = tl.load(ids + tokens * ids_row_stride + choice * ids_col_stride, tokens < n_rows, other=-1)
        has_expert = (expert >= 0) & (expert < n_experts)
        term = load_tile(
            rows, n_cols, 1, tokens * CHOICES + choice, cols, has_expert & (cols < n_cols), DTYPE
        )
        if weights is not None:
            weight = load_tile(
                weights, weights_row_stride, weights_col_stride, tokens, choice, has_expert, DTYPE
            )
            total = tl.fma(term, tl.broadcast_to(weight, TILE_ROWS, TILE_COLS), total)
        else:
            total += term
    store_tile(out, n_cols, tokens, cols, (tokens < n_rows) & (cols < n_cols), total)
