"""Boxes of a tensor's indices. Files hold boxes, and a rank's piece is several where its split is strided."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Piece, Shape

CHUNK_BYTES = 8 << 20
"""The most that is read or written at once, which bounds the memory that a rank needs beyond its pieces."""


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def of(self, x: Tensor) -> Tensor:
        return x[tuple(slice(start, start + size) for start, size in zip(*self))]

    def moved(self, old: "Box", new: "Box") -> "Box":
        """This part of `old`, as the same part of `new`."""
        return Box(tuple(at - a + b for at, a, b in zip(self.offsets, old.offsets, new.offsets)), self.sizes)


class Run(NamedTuple):
    """Neighbouring indices of one dimension: where they start in the whole, and in the piece."""

    start: int
    local: int
    length: int


Runs = tuple[list[Run], ...]
"""A piece, as the runs of each dimension in increasing order."""


def whole_box(shape: Shape) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def runs_of(piece: Piece) -> Runs:
    def along(dim: int) -> list[Run]:
        if not (length := piece.shape[dim]):
            return []
        if not piece.layout.dims[dim]:
            return [Run(0, 0, length)]
        indices = piece.indices(dim, torch.device("cpu"))
        breaks = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), length]
        return [Run(int(indices[first]), first, end - first) for first, end in itertools.pairwise(breaks)]

    return tuple(map(along, range(len(piece.whole))))


def overlaps(runs: Runs, box: Box) -> Iterator[tuple[Box, Box]]:
    """What a piece has in common with a box of the whole: each part's place in the whole and in the piece."""

    def clipped(line: list[Run], start: int, size: int) -> Iterator[Run]:
        first = bisect.bisect_right(line, start, key=lambda run: run.start + run.length)
        for run in line[first : bisect.bisect_left(line, start + size, key=lambda run: run.start)]:
            low, high = max(run.start, start), min(run.start + run.length, start + size)
            if low < high:
                yield Run(low, run.local + low - run.start, high - low)

    for parts in itertools.product(*map(clipped, runs, *box)):
        sizes = tuple(part.length for part in parts)
        yield Box(tuple(part.start for part in parts), sizes), Box(tuple(part.local for part in parts), sizes)


def cut(box: Box, itemsize: int) -> Iterator[Box]:
    """`box` in parts of at most `CHUNK_BYTES`, which follow each other in row-major order."""
    if box.numel * itemsize <= CHUNK_BYTES:
        yield box
        return
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    start, size = box.offsets[dim], box.sizes[dim]
    step = max(CHUNK_BYTES // (box.numel // size * itemsize), 1)
    for at in range(0, size, step):
        offsets = (*box.offsets[:dim], start + at, *box.offsets[dim + 1 :])
        yield from cut(
            Box(offsets, (*box.sizes[:dim], min(step, size - at), *box.sizes[dim + 1 :])), itemsize
        )


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Equal dtypes are copied as integers, since not every dtype has a copy kernel on every device."""
    if target.dtype == source.dtype and (bits := _INTEGERS.get(source.itemsize)):
        target.view(bits).copy_(source.resolve_conj().resolve_neg().view(bits))
        return target
    return target.copy_(source)
