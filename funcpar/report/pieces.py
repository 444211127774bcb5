"""Finds where a dimension is cut and which piece each stretch belongs to, for the picture of a tensor."""

import itertools
import math
from collections.abc import Iterator

from funcpar.core.layout import Grid, Splits, chunk_lengths

MOST_RUNS = 48
"""More stretches than this would blur in a small picture, which then shows only the dimension's start."""


def runs_of(length: int, splits: Splits, grid: Grid) -> list[tuple[int, int]]:
    """Returns the first stretches of a dimension, each as its length and the number of its piece.

    Pieces are numbered row-major over the splits' axes.
    """
    most = max(MOST_RUNS, math.prod(grid[split.axis] for split in splits))
    joined = itertools.groupby(_runs(length, splits, grid), lambda run: run[1])
    return [(sum(n for n, _ in runs), piece) for piece, runs in itertools.islice(joined, most)]


def _runs(length: int, splits: Splits, grid: Grid) -> Iterator[tuple[int, int]]:
    """Yields every stretch of a dimension as its length and its piece. Neighbours may share a piece."""
    if not splits:
        yield length, 0
        return
    first, rest = splits[0], splits[1:]
    lengths = chunk_lengths(length, first, grid)
    pieces_per_index = math.prod(grid[split.axis] for split in rest)
    # Each coordinate's stripes, joined, are the dimension that the later splits cut. So a stretch of that
    # may go on in the coordinate's next stripe.
    later_runs = [_runs(local_length, rest, grid) for local_length in lengths]
    unfinished = [(0, 0)] * len(lengths)
    for _ in range(first.outer):
        for index, local_length in enumerate(lengths):
            stripe_left = local_length // first.outer
            while stripe_left:
                size, piece = unfinished[index]
                if not size:
                    size, piece = next(later_runs[index])
                taken = min(size, stripe_left)
                yield taken, index * pieces_per_index + piece
                unfinished[index] = size - taken, piece
                stripe_left -= taken
