"""Philox4x32 (Salmon et al., SC 2011), and how its counters are laid over a tensor.

A tensor is a matrix: the column is the index in the last dimension, and the row is the flat index over all
the others. One counter gives four 32-bit words to a *group* of neighbouring columns in one row:

    counter = (group, row >> 32, row & 0xFFFFFFFF, stream)        key = the low 32 bits of its two entries

So an element's bits depend on where it lies in the whole tensor, and not on who holds it or how it is tiled.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcpar.errors import ArgumentError

ROUNDS = 7
"""For elements: the paper's count that passes BigCrush. Ten would make dropout on a CPU slower than eager."""

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF
STREAMS = 2**31
"""Streams below this give elements their bits. Those from it upwards derive keys."""

_MULTIPLIER_PAIR = np.array(MULTIPLIERS, np.uint64)[:, None]
_BLOCK = 2**15  # Counters at a time: enough to outweigh a NumPy call, few enough to stay in cache.


def philox(counter: Sequence[Any], key: Sequence[Any], rounds: int = ROUNDS) -> tuple[Any, Any, Any, Any]:
    """Four words from four counter words and two key words: ints, uint64 arrays or int64 tensors.

    An int64 product wraps around, which leaves its bits right.
    """
    c0, c1, c2, c3 = counter
    for index in range(rounds):
        k0, k1 = _round_key(key, index)
        p0, p2 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = ((p2 >> 32) ^ c1 ^ k0) & WORD, p2 & WORD, ((p0 >> 32) ^ c3 ^ k1) & WORD, p0 & WORD
    return c0, c1, c2, c3


def _round_key(key: Sequence[Any], index: int) -> tuple[Any, Any]:
    return (key[0] + index * KEY_STEPS[0]) & WORD, (key[1] + index * KEY_STEPS[1]) & WORD


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The numbers of rows and of columns. A 0-dim tensor has one of each."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def check_position(
    key: Tensor, shape: Sequence[int], stream: int, rows: Tensor | None, cols: Tensor | None
) -> None:
    """Raises unless `stream`, `rows` and `cols` can place a tensor of this shape."""
    if not 0 <= stream < STREAMS:
        raise ArgumentError(f"A random stream must be in [0, 2**31), but it is {stream}.")
    for name, index, size in zip(("rows", "cols"), (rows, cols), matrix_shape(shape)):
        if index is not None and (index.dtype, index.shape, index.device) != (
            torch.int64,
            (size,),
            key.device,
        ):
            raise ArgumentError(
                f"{name} must be an int64 tensor of shape ({size},) on {key.device}, but it is {index.dtype} "
                f"of shape {tuple(index.shape)} on {index.device}."
            )


def draw(
    key: Tensor, stream: int, shape: Sequence[int], rows: Tensor | None, cols: Tensor | None, group_size: int
) -> tuple[Tensor, slice | Tensor]:
    """The words of every group that a non-empty piece of a tensor touches, and where its columns are in them.

    The words are int32 `[rows, 4 * groups]`. Once the caller has made `group_size` values out of every four
    words, `values[:, columns]` is the piece.
    """
    n_rows, n_cols = matrix_shape(shape)
    rows = torch.arange(n_rows, device=key.device) if rows is None else rows
    columns: slice | Tensor
    if cols is None:
        groups, columns = torch.arange(-(-n_cols // group_size), device=key.device), slice(n_cols)
    elif key.device.type == "cpu":
        groups, place = torch.unique_consecutive(cols // group_size, return_inverse=True)
        place = place * group_size + cols % group_size
        columns = slice(int(place[0]), int(place[-1]) + 1) if (place.diff() == 1).all() else place
    else:
        # Merging the columns of a group would make the host wait for the device, so each draws its own.
        groups = cols // group_size
        columns = torch.arange(n_cols, device=key.device) * group_size + cols % group_size
    words = words_numpy if key.device.type == "cpu" else words_torch
    return words(key, stream, rows, groups).flatten(1), columns


def words_torch(key: Tensor, stream: int, rows: Tensor, groups: Tensor) -> Tensor:
    """int32 `[rows, groups, 4]`, on any device and without reading a value on the host."""
    rows = rows[:, None]
    words = philox((groups & WORD, rows >> 32, rows & WORD, stream), (key & WORD).unbind())
    return torch.stack([word.to(torch.int32) for word in words], dim=-1)


def words_numpy(key: Tensor, stream: int, rows: Tensor, groups: Tensor) -> Tensor:
    """What `words_torch` gives, several times faster on a CPU: in place, in blocks that fit the cache."""
    row, group = rows.numpy().view(np.uint64)[:, None], groups.numpy().view(np.uint64)
    return torch.from_numpy(_words_of_arrays(key.tolist(), stream, row, group).view(np.int32))


def _words_of_arrays(key: list[int], stream: int, row: np.ndarray, group: np.ndarray) -> np.ndarray:
    """uint32 `[rows, groups, 4]`, from a column vector of rows and a vector of groups in uint64."""
    keys = [_round_key(key, index) for index in range(ROUNDS)]
    # Rows and groups first meet in the second round's XORs: up to there, the work is per row and per group.
    c0, c1, c2, c3 = philox((group & WORD, row >> 32, row & WORD, stream), key, rounds=1)
    by_row, by_group = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
    row_terms = c1 ^ keys[1][0], by_row >> 32, by_row
    group_terms = by_group >> 32, c3 ^ keys[1][1], by_group
    key_pairs = np.array(keys[2:], np.uint32)[:, ::-1, None]

    shape = len(row), len(group)
    out = np.empty((*shape, 4), np.uint32)
    width = min(shape[1], _BLOCK)
    height = min(shape[0], _BLOCK // width)
    scratch = np.empty((3, 2, height * width + 1), np.uint64)
    for top in range(0, shape[0], height):
        for left in range(0, shape[1], width):
            down, across = slice(top, top + height), slice(left, left + width)
            block = out[down, across]
            lanes = scratch[:, :, : block.size // 4].reshape(3, 2, *block.shape[:2])
            np.bitwise_xor(row_terms[0][down], group_terms[0][across], out=lanes[0, 1])
            np.bitwise_xor(row_terms[1][down], group_terms[1][across], out=lanes[0, 0])
            lanes[1, 0], lanes[1, 1] = row_terms[2][down], group_terms[2][across]
            last = _finish_rounds(scratch, block.size // 4, key_pairs)
            block[..., 2], block[..., 0] = lanes[0]
            block[..., 3], block[..., 1] = lanes[last]
    return out


def _finish_rounds(scratch: np.ndarray, size: int, key_pairs: np.ndarray) -> int:
    """Runs rounds on words 2 and 0 in `scratch[0]`, and 3 and 1 in `scratch[1]`. Returns where those end.

    Each word lives in the low half of a 64-bit lane. A product's low half is then the next word as it stands,
    and its high half needs no shift: it is the low half of the same memory, read four bytes further on.
    """
    halves = scratch.view(np.uint32)
    lanes, low, high = scratch[..., :size], halves[..., : 2 * size], halves[..., 1 : 2 * size + 1]
    mixed, mixed_halves, carried, product = lanes[0], low[0], 1, 2
    for done, pair in enumerate(key_pairs, 1):
        np.multiply(mixed[::-1], _MULTIPLIER_PAIR, out=lanes[product])
        np.bitwise_xor(high[product], low[carried], out=mixed_halves)
        mixed_halves ^= pair
        if done < len(key_pairs):  # Only a product minds what is in the high half.
            mixed &= WORD
        carried, product = product, carried
    return carried
