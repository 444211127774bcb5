"""Keeps a piece's dimensions in the same order in memory as the whole tensor's."""

import functools

import torch
from torch import Tensor

from funcpar._torch.memory import share_memory
from funcpar.core.layout import Shape, conform, memory_order


@functools.lru_cache(maxsize=1 << 14)
def dense_strides(shape: Shape, strides: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Returns strides without gaps, in the order of `strides`. By default they are the contiguous ones."""
    order = memory_order(strides) if all(strides) else []  # an expanded tensor's strides show no order
    return torch.empty_permuted(shape, order or list(range(len(shape))), device="meta").stride()


def without_gaps(piece: Tensor, whole: Tensor) -> Tensor:
    """Copies a piece that has gaps in memory where the whole has none, since some kernels rely on that."""
    strides = whole.stride()
    return conform(piece, strides) if strides == dense_strides(tuple(whole.shape), strides) else piece


def unshared(piece: Tensor, source: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Returns the piece in the order of the whole's `strides`, in memory that `source` does not share."""
    if not share_memory(piece, source):
        return conform(piece, strides)
    copy = torch.empty_permuted(piece.shape, memory_order(strides), dtype=piece.dtype, device=piece.device)
    return copy.copy_(piece)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Does `target.copy_(source)`, also if `target` has been expanded."""
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if stride == 0 and size > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)
