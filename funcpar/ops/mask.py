"""Which elements dropout keeps: the definition that the PyTorch path and the Triton source share.

Each Philox word serves two neighbouring columns. The odd one reads it as it is, the even one with its halves
swapped, and an element is kept if what it reads is at least `p * 2**32`. So an element costs 16 random bits,
yet its chance of being dropped is `p` to within `2**-32`, and scaling by `1 / (1 - p)` is unbiased. The price
is that one element in 65,536, whose own half ties with the threshold, is decided by its neighbour's half.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from funcpar.core.philox import WORD, draw

GROUP_SIZE = 8


def threshold(p: float) -> int:
    """The least 32-bit number that is kept."""
    return min(round(p * 2**32), WORD)


def scale(p: float) -> float:
    """The factor on kept elements. At `p = 1` it is zero, which also drops what `threshold` lets through."""
    return 1 / (1 - p) if p < 1 else 0.0


def keep_mask(
    key: Tensor, p: float, stream: int, shape: Sequence[int], rows: Tensor | None, cols: Tensor | None
) -> Tensor:
    """uint8, of the shape of a non-empty piece of a tensor: 1 where an element is kept."""
    words, columns = draw(key, stream, shape, rows, cols, GROUP_SIZE)
    keep = (compare_numpy if key.is_cpu else compare_torch)(words, threshold(p))
    if not isinstance(columns, slice):
        keep = keep.gather(1, columns.expand(keep.shape[0], -1))
    elif columns != slice(keep.shape[1]):
        keep = keep[:, columns]
    return keep.view(shape)


def compare_torch(words: Tensor, least: int) -> Tensor:
    """uint8 `[rows, 2 * n]` from int32 `[rows, n]`. PyTorch converts that several times faster than bool."""
    odd = words.long() & WORD
    even = ((odd << 16) | (odd >> 16)) & WORD
    return torch.stack([even >= least, odd >= least], dim=-1).flatten(1).view(torch.uint8)


def compare_numpy(words: Tensor, least: int) -> Tensor:
    """What `compare_torch` gives, by comparing the halves where they lie and then settling the few ties."""
    halves = words.numpy().view(np.uint16).ravel()
    high, low = divmod(least, 2**16)
    keep = halves == high
    ties = keep.nonzero()[0]
    np.greater(halves, high, out=keep)
    if ties.size:
        keep[ties] = halves[ties ^ 1] >= low
    return torch.from_numpy(keep.view(np.uint8).reshape(words.shape[0], -1))
