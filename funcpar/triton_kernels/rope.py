"""The kernel of `rope`, which serves forward and backward, and queries and keys at once."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.tiles import cdiv, with_shape

_PAIRS = 1024
"""The pairs of features in a tile. Each thread has one or two 128-bit accesses for each half."""
_MOST_HEADS = 8


def rotate(
    run: Runner,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    width: int,
    interleaved: bool,
    transposed: bool,
    dtype: torch.dtype,
) -> None:
    """Fills a result for each of one or two tensors `[batch, heads, length, depth]`, computing in `dtype`.

    The first `width` features are rotated. The tables are `[batch, 1, length, width]` or half as wide, and
    may broadcast.
    """
    batch, _, length, depth = tensors[0].shape
    args: dict[str, Any] = {}
    for name, x, out in zip("qk", [*tensors, None], [*results, None]):
        args |= _strided(name, x) | _strided(f"{name}_out", out)
        args[f"{name}_heads"] = 0 if x is None else x.shape[1]
    for name, table in ("cos", cos), ("sin", sin):
        args |= _strided(name, table.expand(batch, 1, length, -1))

    # A program reads its tokens' tables once, and goes through all their heads, a few at a time.
    fewest_heads = max(min(x.shape[1] for x in tensors), 1)
    heads = min(1 << (fewest_heads.bit_length() - 1), _MOST_HEADS)
    cols = max(triton.next_power_of_2(width // 2), 8)
    tile = Tile(max(_PAIRS // (heads * cols), 1), cols, warps=4 if dtype == torch.float64 else 2)
    n_tokens = batch * length
    coarse = tile._replace(rows=min(triton.next_power_of_2(n_tokens), max(2**16 // (heads * cols), 1)))
    args |= {"length": length, "WIDTH": width, "IS_SHARED": cos.shape[-1] != width, "TILE_HEADS": heads}
    args |= {"INTERLEAVED": interleaved, "TRANSPOSED": transposed, "HAS_REST": width < depth}
    args = with_shape(args, torch.Size((n_tokens, depth)), dtype)
    run(KernelLaunch(rope_rotate, args, lambda tile: cdiv(n_tokens, tile.rows), (tile,), coarse))


def _strided(name: str, x: Tensor | None) -> dict[str, Any]:
    """Returns the five kernel arguments that pass a tensor of four dimensions with any strides."""
    strides = (0, 0, 0, 0) if x is None else x.stride()
    dims = ("batch", "head", "token", "col")
    return {name: x} | {f"{name}_{dim}_stride": stride for dim, stride in zip(dims, strides)}


@triton.jit
def _load_pairs(
    start: tl.tensor,
    col_stride: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> Any:
    """Reads the first and the second feature of each pair, from the rows that begin at `start`."""
    if INTERLEAVED:  # Reading every other feature would take accesses of one element.
        cols = tl.arange(0, 2 * TILE_COLS)[None, None, :].to(INDEX)
        both = tl.load(start + cols * col_stride, mask=inside & (cols < WIDTH), other=0.0).to(DTYPE)
        return tl.split(tl.reshape(both, (both.shape[0], both.shape[1], TILE_COLS, 2)))
    else:
        cols = tl.arange(0, TILE_COLS)[None, None, :].to(INDEX)
        mask = inside & (cols < WIDTH // 2)
        first = tl.load(start + cols * col_stride, mask=mask, other=0.0).to(DTYPE)
        second = tl.load(start + (cols + WIDTH // 2) * col_stride, mask=mask, other=0.0).to(DTYPE)
        return first, second


@triton.jit
def _load_table(
    start: tl.tensor,
    col_stride: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    IS_SHARED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> Any:
    """Reads a table's entries for the first and the second feature of each pair, which may share one."""
    if IS_SHARED:
        cols = tl.arange(0, TILE_COLS)[None, None, :].to(INDEX)
        entries = tl.load(start + cols * col_stride, mask=inside & (cols < WIDTH // 2), other=0.0).to(DTYPE)
        return entries, entries
    else:
        return _load_pairs(start, col_stride, inside, WIDTH, INTERLEAVED, DTYPE, INDEX, TILE_COLS)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    x_head_stride: tl.tensor,
    x_col_stride: tl.tensor,
    out: tl.tensor,
    out_head_stride: tl.tensor,
    n_heads: tl.tensor,
    n_cols: tl.tensor,
    is_token: tl.tensor,
    tables: tl.tuple,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HAS_REST: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Rotates all heads of some tokens. `x` and `out` point at each token's first head."""
    cos_first, cos_second, sin_first, sin_second = tables
    cols = tl.arange(0, TILE_COLS)[None, None, :].to(INDEX)
    head = tl.zeros((), INDEX)
    while head < n_heads:
        heads = head + tl.arange(0, TILE_HEADS)[None, :, None]
        inside = is_token & (heads < n_heads)
        source, target = x + heads * x_head_stride, out + heads * out_head_stride
        first, second = _load_pairs(source, x_col_stride, inside, WIDTH, INTERLEAVED, DTYPE, INDEX, TILE_COLS)
        new_first = (first * cos_first - second * sin_first).to(out.dtype.element_ty)
        new_second = (second * cos_second + first * sin_second).to(out.dtype.element_ty)
        if INTERLEAVED:
            both = tl.arange(0, 2 * TILE_COLS)[None, None, :]
            tl.store(target + both, tl.interleave(new_first, new_second), mask=inside & (both < WIDTH))
        else:
            tl.store(target + cols, new_first, mask=inside & (cols < WIDTH // 2))
            tl.store(target + (cols + WIDTH // 2), new_second, mask=inside & (cols < WIDTH // 2))
        if HAS_REST:
            for left in range(WIDTH, n_cols, TILE_COLS):
                is_rest = inside & (left + cols < n_cols)
                rest = tl.load(source + (left + cols) * x_col_stride, mask=is_rest).to(DTYPE)
                tl.store(target + (left + cols), rest.to(out.dtype.element_ty), mask=is_rest)
        head += TILE_HEADS


@triton.jit(do_not_specialize=["n_rows", "length"])
def rope_rotate(
    q: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_col_stride: tl.tensor,
    q_out: tl.tensor,
    q_out_batch_stride: tl.tensor,
    q_out_head_stride: tl.tensor,
    q_out_token_stride: tl.tensor,
    q_out_col_stride: tl.tensor,
    k: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_col_stride: tl.tensor,
    k_out: tl.tensor,
    k_out_batch_stride: tl.tensor,
    k_out_head_stride: tl.tensor,
    k_out_token_stride: tl.tensor,
    k_out_col_stride: tl.tensor,
    cos: tl.tensor,
    cos_batch_stride: tl.tensor,
    cos_head_stride: tl.tensor,
    cos_token_stride: tl.tensor,
    cos_col_stride: tl.tensor,
    sin: tl.tensor,
    sin_batch_stride: tl.tensor,
    sin_head_stride: tl.tensor,
    sin_token_stride: tl.tensor,
    sin_col_stride: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    length: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    WIDTH: tl.constexpr,
    IS_SHARED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HAS_REST: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `q` and any `k`, and writes them to `q_out` and `k_out` with each pair of features rotated.

    Each program has `TILE_ROWS` tokens. If `TRANSPOSED`, it applies the transpose of that linear map, which
    is the backward pass.
    """
    rows = tl.program_id(0).to(INDEX) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None, None]
    is_token = rows < n_rows
    batch, token = rows // length, rows % length
    cos += batch * cos_batch_stride + token * cos_token_stride
    cos_first, cos_second = _load_table(
        cos, cos_col_stride, is_token, WIDTH, IS_SHARED, INTERLEAVED, DTYPE, INDEX, TILE_COLS
    )
    sin += batch * sin_batch_stride + token * sin_token_stride
    sin_first, sin_second = _load_table(
        sin, sin_col_stride, is_token, WIDTH, IS_SHARED, INTERLEAVED, DTYPE, INDEX, TILE_COLS
    )
    if TRANSPOSED:
        sin_first, sin_second = -sin_second, -sin_first
    tables = cos_first, cos_second, sin_first, sin_second
    q += batch * q_batch_stride + token * q_token_stride
    q_out += batch * q_out_batch_stride + token * q_out_token_stride
    _rotate_heads(
        q,
        q_head_stride,
        q_col_stride,
        q_out,
        q_out_head_stride,
        q_heads,
        n_cols,
        is_token,
        tables,
        WIDTH,
        INTERLEAVED,
        HAS_REST,
        DTYPE,
        INDEX,
        TILE_HEADS,
        TILE_COLS,
    )
    if k is not None:
        k += batch * k_batch_stride + token * k_token_stride
        k_out += batch * k_out_batch_stride + token * k_out_token_stride
        _rotate_heads(
            k,
            k_head_stride,
            k_col_stride,
            k_out,
            k_out_head_stride,
            k_heads,
            n_cols,
            is_token,
            tables,
            WIDTH,
            INTERLEAVED,
            HAS_REST,
            DTYPE,
            INDEX,
            TILE_HEADS,
            TILE_COLS,
        )
