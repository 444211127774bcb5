import itertools
import math

import torch

from funcpar.core.layout import Layout, Piece, Split, coordinates, fits
from funcpar.report import pieces
from funcpar.report.pieces import runs_of


def test_runs_say_what_each_rank_takes(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_RUNS", 1000)
    grid, checked = (3, 2), 0
    cuts = [[Split(axis, *factors) for factors in itertools.product((1, 2, 3), (1, 4))] for axis in (0, 1)]
    pairs = [pair[::way] for pair in itertools.product(*cuts) for way in (1, -1)]
    for size, splits in itertools.product((1, 5, 24, 60, 72), [(), *zip(cuts[0]), *pairs]):
        if not fits(size, splits, grid):
            continue
        owners = torch.empty(size, dtype=torch.long)
        for at in coordinates(grid):
            piece = sum(
                at[s.axis] * math.prod(grid[t.axis] for t in splits[i + 1 :]) for i, s in enumerate(splits)
            )
            owners[Piece((size,), Layout((splits,)), grid, at).indices(0)] = piece
        numbers, lengths = owners.unique_consecutive(return_counts=True)
        assert runs_of(size, splits, grid) == list(zip(lengths.tolist(), numbers.tolist())), (size, splits)
        checked += 1
    assert checked > 100


def test_a_fine_stride_gives_only_its_start():
    assert runs_of(2 * 10**12, (Split(0, 10**12),), (2,)) == [(1, 0), (1, 1)] * (pieces.MOST_RUNS // 2)
    assert runs_of(512, (Split(0),), (256,)) == [(2, piece) for piece in range(256)]
