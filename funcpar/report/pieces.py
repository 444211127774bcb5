"""Where a dimension is cut, and who holds each stretch: what the picture of a tensor needs."""

import itertools
import math
from collections.abc import Iterator

from funcpar.core.layout import Grid, Splits, chunk_lengths

MOST_RUNS = 48
"""More stripes than this would blur in a small picture, which then shows the start of the dimension."""


def runs_of(length: int, splits: Splits, grid: Grid) -> list[tuple[int, int]]:
    """The first stretches of a dimension, each as its length and its piece. Pieces are numbered row-major
    over the splits' axes."""
    most = max(MOST_RUNS, math.prod(grid[split.axis] for split in splits))
    joined = itertools.groupby(_runs(length, splits, grid), lambda run: run[1])
    return [(sum(n for n, _ in runs), piece) for piece, runs in itertools.islice(joined, most)]


def _runs(length: int, splits: Splits, grid: Grid) -> Iterator[tuple[int, int]]:
    if not splits:
        yield length, 0
        return
    first, rest = splits[0], splits[1:]
    lengths, inside = chunk_lengths(length, first, grid), math.prod(grid[split.axis] for split in rest)
    # Each coordinate's stripes, joined, are the dimension that the later splits cut.
    later = [_runs(held, rest, grid) for held in lengths]
    left = [(0, 0)] * len(lengths)
    for _ in range(first.outer):
        for index, held in enumerate(lengths):
            wanted = held // first.outer
            while wanted:
                size, piece = left[index] if left[index][0] else next(later[index])
                taken = min(size, wanted)
                yield taken, index * inside + piece
                left[index], wanted = (size - taken, piece), wanted - taken
