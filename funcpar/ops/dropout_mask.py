"""Defines which elements dropout keeps. The Triton kernels follow the same definition.

Each Philox word serves two neighbouring columns. The odd one reads it as it is, the even one with its halves
swapped, and an element is kept if what it reads is at least `p * 2**32`. So an element costs 16 random bits,
yet its chance of being dropped is `p` to within `2**-32`, and scaling by `1 / (1 - p)` is unbiased. The price
is that one element in 65,536, whose own half ties with the threshold, is decided by its neighbour's half.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.core.philox import WORD, Words, draw

_GROUP_SIZE = 8
"""How many columns share the four words of one counter."""


class DropoutMask(NamedTuple):
    """All that decides a dropout mask, in the order in which the dropout op takes it.

    `stream` tells this dropout from others with the same key. `rows` and `cols` are the indices, in the whole
    tensor, of the rows and columns of a rank's piece. They are None where the tensor is not split.
    """

    key: Tensor
    p: float
    stream: int
    rows: Tensor | None = None
    cols: Tensor | None = None

    @property
    def threshold(self) -> int:
        """The least 32-bit number for which an element is kept."""
        return min(round(self.p * 2**32), WORD)

    @property
    def scale(self) -> float:
        """The factor on kept elements. At `p = 1` it is zero, which drops what the threshold lets through."""
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def for_kernels(self) -> Any:
        """Returns the same mask as the Triton kernels' launchers take it."""
        from funcpar.triton_kernels.dropout import KernelMask

        return KernelMask(self.key, self.threshold, self.scale, self.stream, self.rows, self.cols)


def keep_mask(mask: DropoutMask, shape: Sequence[int]) -> Tensor:
    """Returns a non-empty boolean matrix of this shape, which is true where an element is kept."""
    threshold = mask.threshold

    def is_kept(words: Words) -> list[Any]:
        columns = []
        for word in words:
            swapped = ((word << 16) | (word >> 16)) & WORD
            columns += [swapped >= threshold, word >= threshold]
        return columns

    return draw(mask.key, mask.stream, shape, mask.rows, mask.cols, _GROUP_SIZE, is_kept)
