"""Finds which keys a causal query may see, and so which tiles the attention kernels can skip.

A query's *reach* goes from its first key to its last, which is at its own position. Neither falls from one
query to the next. `window`, `starts` and `positions` may each be None, and `BANDED` says that one of the
first two is not. Every range has at least one tile: if a loop might not run at all, Hopper's assembler waits
for each of its products before the next.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def reach_of(
    queries: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    n_queries: tl.tensor,
) -> Any:
    """Returns the first key and the last key of one query, or of each of a vector of them."""
    existing = tl.minimum(queries, n_queries - 1)
    last_keys = queries
    if positions is not None:
        last_keys = tl.load(positions + existing).to(queries.dtype)
    first_keys = queries * 0
    if starts is not None:
        first_keys = tl.load(starts + batch * starts_strides[0] + existing * starts_strides[1]).to(
            queries.dtype
        )
    if window is not None:
        first_keys = tl.maximum(first_keys, last_keys - window + 1)
    return first_keys, last_keys


@triton.jit
def keys_to_meet(
    top: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> Any:
    """Returns the range of keys that some queries of the block from `top` may see, and that which all may."""
    begin, end, begin_of_all, end_of_all = 0, n_keys, 0, n_keys
    if CAUSAL:
        bottom = top + TILE_ROWS - 1
        first_of_top, last_of_top = reach_of(top, batch, window, starts, starts_strides, positions, n_queries)
        begin_of_all, last = reach_of(bottom, batch, window, starts, starts_strides, positions, n_queries)
        end, end_of_all = tl.minimum(last + 1, n_keys), tl.minimum(last_of_top + 1, n_keys)
        if BANDED:
            begin = first_of_top // TILE_COLS * TILE_COLS
    tl.assume(end > begin)
    return begin, end, begin_of_all, end_of_all


@triton.jit
def queries_to_meet(
    top: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    n_queries: tl.tensor,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> Any:
    """Returns the range of queries that may see some keys of the block from `top`."""
    begin, end = 0, n_queries
    if CAUSAL:
        first = top
        if positions is not None:
            first = _count_before(
                top, batch, window, starts, starts_strides, positions, n_queries, BY_FIRST=False
            )
        begin = tl.minimum(first, n_queries - 1) // TILE_COLS * TILE_COLS
        if BANDED:
            after = top + TILE_ROWS
            end = _count_before(
                after, batch, window, starts, starts_strides, positions, n_queries, BY_FIRST=True
            )
            end = tl.maximum(end, begin + 1)
    tl.assume(end > begin)
    return begin, end


@triton.jit
def _count_before(
    key: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    n_queries: tl.tensor,
    BY_FIRST: tl.constexpr,
) -> tl.tensor:
    """Counts, by bisection, the queries whose first key or whose last key comes before this one."""
    low = key * 0
    high = low + n_queries
    while low < high:
        middle = low + (high - low) // 2
        first_key, last_key = reach_of(middle, batch, window, starts, starts_strides, positions, n_queries)
        is_before = (first_key if BY_FIRST else last_key) < key
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low
