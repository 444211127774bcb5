"""The Philox4x32 random generator (Salmon et al., SC 2011), and which counter each element of a tensor gets.

A tensor is read as a matrix: the column is the index in the last dimension, and the row is the flat index
over all the others. One counter gives four 32-bit words to a group of neighbouring columns in one row:

    counter = (group, row >> 32, row & 0xFFFFFFFF, stream)        key = the low 32 bits of its two entries

The stream is a number that tells one random op from another. So an element's bits depend on where it lies in
the whole tensor, and not on which rank holds it or how it is tiled. A rank that holds a piece of a tensor
passes `rows` and `cols`, the indices of its rows and columns in the whole. None stands for 0, 1, 2 and so on.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcpar.errors import ArgumentError

ROUNDS = 7
"""The rounds for an element's bits: the fewest with which the paper's generator passes the BigCrush tests."""

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF
STREAMS = 2**31
"""Streams below this number give elements their bits. Those from it upwards derive new keys."""

Words = tuple[Any, Any, Any, Any]
"""Four 32-bit words, held in Python ints or in arrays or tensors of 64-bit integers."""


def philox(counter: Sequence[Any], key: Sequence[Any], rounds: int = ROUNDS) -> Words:
    """Computes four random words from the four words of a counter and the two of a key.

    A product in int64 may wrap around, which leaves its bits right.
    """
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(rounds):
        product0, product2 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c2 = _mixed(product2, c1, k0), _mixed(product0, c3, k1)
        c1, c3 = product2, product0  # only their low halves count
        k0, k1 = (k0 + KEY_STEPS[0]) & WORD, (k1 + KEY_STEPS[1]) & WORD
    return c0, c1 & WORD, c2, c3 & WORD


def _mixed(product: Any, word: Any, key: Any) -> Any:
    """Returns the exclusive or of a product's high half, a word and a key."""
    mixed = (product >> 32) ^ word ^ key
    mixed &= WORD
    return mixed


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the numbers of rows and columns of a tensor read as a matrix. A 0-dim one has one of each."""
    if not shape:
        return 1, 1
    return math.prod(shape[:-1]), shape[-1]


def check_position(
    key: Tensor, shape: Sequence[int], stream: int, rows: Tensor | None, cols: Tensor | None
) -> None:
    """Raises unless `stream` is in range, and `rows` and `cols` index a piece of this shape."""
    if not 0 <= stream < STREAMS:
        raise ArgumentError(f"A random stream must be in [0, 2**31), but it is {stream}.")
    for name, index, size in zip(("rows", "cols"), (rows, cols), matrix_shape(shape)):
        if index is None:
            continue
        if index.dtype != torch.int64 or index.shape != (size,) or index.device != key.device:
            raise ArgumentError(
                f"{name} must be an int64 tensor of shape ({size},) on {key.device}, but it is {index.dtype} "
                f"of shape {tuple(index.shape)} on {index.device}."
            )


def draw(
    key: Tensor,
    stream: int,
    shape: Sequence[int],
    rows: Tensor | None,
    cols: Tensor | None,
    group_size: int,
    values_of: Callable[[Words], Sequence[Any]],
) -> Tensor:
    """Returns a matrix with a random value for each element of a non-empty piece of a tensor.

    `values_of` turns one counter's words into the values of its `group_size` columns. It may use only the
    operators that NumPy's arrays and tensors have in common.
    """
    n_rows, n_cols = matrix_shape(shape)
    if rows is None:
        rows = torch.arange(n_rows, device=key.device)
    groups, columns = _groups_of_columns(cols, n_cols, group_size, key.device)
    counter = groups & WORD, rows[:, None] >> 32, rows[:, None] & WORD
    if key.is_cpu:
        # The same arithmetic takes less than half as long on NumPy's arrays. On tensors, a CPU step of GPT-2
        # with dropout would be over 5% slower at 1,024 tokens.
        words = philox((*(word.numpy() for word in counter), stream), (key & WORD).tolist())
        values = torch.from_numpy(np.stack(values_of(words), -1)).flatten(1)
    else:
        words = philox((*counter, stream), (key & WORD).unbind())
        values = torch.stack(list(values_of(words)), -1).flatten(1)
    if isinstance(columns, slice):
        return values[:, columns]
    return values.gather(1, columns.expand(n_rows, n_cols))


def _groups_of_columns(
    cols: Tensor | None, n_cols: int, group_size: int, device: torch.device
) -> tuple[Tensor, slice | Tensor]:
    """Returns the groups to draw for these columns, and where each column is among those groups' values."""
    if cols is None:
        return torch.arange((n_cols + group_size - 1) // group_size, device=device), slice(n_cols)
    if device.type != "cpu":
        # Finding the columns that share a group would make the host wait for the device, so each draws anew.
        return cols // group_size, torch.arange(n_cols, device=device) * group_size + cols % group_size
    groups, group_of_column = torch.unique_consecutive(cols // group_size, return_inverse=True)
    positions = group_of_column * group_size + cols % group_size
    if (positions.diff() == 1).all():
        return groups, slice(int(positions[0]), int(positions[-1]) + 1)
    return groups, positions
