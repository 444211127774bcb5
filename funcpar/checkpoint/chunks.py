"""Cuts tensors into chunks: the rectangular blocks of indices in which they are written and read."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

CHUNK_BYTES = 8 << 20
"""The most that is read or written at once, which bounds the memory that a rank needs beyond its pieces."""

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_chunk(offsets: Sequence[int], sizes: Sequence[int]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def cut(block: ChunkStorageMetadata, itemsize: int) -> Iterator[ChunkStorageMetadata]:
    """Cuts a block into chunks of at most `CHUNK_BYTES`, which follow each other in row-major order."""
    block_bytes = math.prod(block.sizes) * itemsize
    if block_bytes <= CHUNK_BYTES:
        yield block
        return
    dim = next(dim for dim, size in enumerate(block.sizes) if size > 1)
    length = block.sizes[dim]
    bytes_per_index = block_bytes // length
    step = max(CHUNK_BYTES // bytes_per_index, 1)
    for start in range(0, length, step):
        offsets, sizes = list(block.offsets), list(block.sizes)
        offsets[dim] += start
        sizes[dim] = min(step, length - start)
        yield from cut(make_chunk(offsets, sizes), itemsize)


def view_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Returns the block of `tensor` that starts at `offsets` and has these sizes."""
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes))]


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Does `target.copy_(source)`, also for dtypes that have no copy kernel on the device."""
    integer = _INTEGER_OF_SIZE.get(source.itemsize)
    if target.dtype != source.dtype or integer is None:
        return target.copy_(source)
    target.view(integer).copy_(source.resolve_conj().resolve_neg().view(integer))
    return target
