import random

import pytest
import torch
import torch.distributed as dist

from funcpar import Mesh
from funcpar.core.hardware import PRESETS
from funcpar.core.layout import Layout, Split, make_layout
from funcpar.core.meta import Meta
from funcpar.core.monoids import MONOIDS
from funcpar.lower import lower_route
from funcpar.rules.reshard import route, step_bytes, step_time
from funcpar.runtime import ranks_of
from tests.layouts import axes_of, everywhere, piece_of, random_dims
from tests.ranks import run_on_ranks

CPU = PRESETS["cpu"]
FOLDS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}


def check_random_reshards(grid, count):
    """Runs on whatever ranks there are, and returns the kinds of step that were used."""
    ranks, rng, kinds = ranks_of(Mesh(**axes_of(grid))), random.Random(0), set()
    for case in range(count):
        shape = tuple(rng.choice([1, 2, 5, 6, 12]) for _ in range(rng.randint(0, 3)))
        partial = [axis for axis, size in enumerate(grid) if size > 1 and rng.random() < 0.3]
        monoid = rng.choice(["sum", "sum", "sum", *FOLDS])
        before = random_dims(rng, shape, grid, [axis for axis in range(len(grid)) if axis not in partial])
        after = random_dims(rng, shape, grid)
        generator = torch.Generator().manual_seed(case)
        terms = torch.randn(
            *(grid[axis] for axis in partial), 1, *shape, dtype=torch.float64, generator=generator
        )
        whole = FOLDS[monoid](terms, tuple(range(len(partial) + 1)))

        meta = Meta.of(whole)
        steps = route(
            meta,
            make_layout(shape, before, grid, partial, monoid),
            make_layout(shape, after, grid),
            grid,
            CPU,
        )
        kinds.update(step.kind for step in steps)
        pieces = [
            piece_of(terms[(*(at[a] for a in partial), 0)], before, grid, at) for at in ranks.coordinates
        ]
        kept = [piece.clone() for piece in pieces]
        (results,) = ranks.load([lower_route(steps, meta, grid, at) for at in ranks.coordinates])([pieces])
        torch.testing.assert_close(results, [piece_of(whole, after, grid, at) for at in ranks.coordinates])
        torch.testing.assert_close(pieces, kept, rtol=0, atol=0)
    return kinds


EVERY_KIND = {"slice", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "fold"}


@pytest.mark.parametrize("grid", [(3,), (2, 3), (1, 4), (2, 3, 2)])
def test_any_layout_reaches_any_other(grid):
    assert check_random_reshards(grid, 120) >= EVERY_KIND


def with_each_backends_code(grid):
    from funcpar.runtime.collectives import COLLECTIVES

    kinds = check_random_reshards(grid, 70)
    for kind, code in COLLECTIVES.items():
        COLLECTIVES[kind] = code._replace(gloo=code.nccl)  # gloo can run NCCL's code too
    return kinds & check_random_reshards(grid, 70)


@pytest.mark.parametrize("grid", [(3,), (2, 2)])
def test_any_layout_reaches_any_other_on_real_ranks(grid):
    assert all(
        kinds >= EVERY_KIND for kinds in run_on_ranks(len(everywhere(grid)), with_each_backends_code, grid)
    )


def every_dtype():
    reshard = ranks_of(Mesh(a=2)).communicator.reshard
    rows, whole = Layout(((Split(0),), ())), Layout(((), ()))
    for dtype in (
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.int64,
        torch.bfloat16,
        torch.float16,
        torch.complex64,
    ):
        x = torch.tensor([[1, 0], [0, 0], [1, 1]]).to(dtype)
        assert torch.equal(reshard(Meta.of(x), rows, whole)(x.chunk(2)[dist.get_rank()]), x)
        assert torch.equal(reshard(Meta.of(x), whole.with_partial([0], "sum"), whole)(x), x + x)


def test_collectives_carry_every_dtype():
    run_on_ranks(2, every_dtype)


def test_costs_by_hand():
    meta, grid = Meta((1024, 256), torch.float32, torch.device("cpu")), (4,)
    whole, rows, columns = Layout(((), ())), Layout(((Split(0),), ())), Layout(((), (Split(0),)))
    summed, mib = whole.with_partial([0], "sum"), 1 << 20
    for source, target, kind, size, sent, written in [
        (summed, whole, "all_reduce", mib, 1.5 * mib, mib),
        (summed, rows, "reduce_scatter", mib, 0.75 * mib, mib / 4),
        (rows, whole, "all_gather", mib, 0.75 * mib, mib),
        (rows, columns, "all_to_all", mib / 4, 0.75 * mib / 4, mib / 4),
    ]:
        (step,) = route(meta, source, target, grid, CPU)
        expected = (
            2 * CPU.link_latency + sent / CPU.link_bandwidth + written / CPU.memory_bandwidth + CPU.launch
        )
        assert (step.kind, step_bytes(step, meta, grid)) == (kind, size)
        assert step_time(step, meta, grid, CPU) == pytest.approx(expected)


def test_moments_merge_unequal_and_empty_pieces():
    x = 1e4 + torch.randn(7, 3, dtype=torch.float64)

    def moments(rows):
        return torch.stack([torch.full((3,), len(rows)), rows.mean(0), rows.var(0, correction=0) * len(rows)])

    merged = MONOIDS["moments"].fold(torch.stack([moments(x[:5]), torch.zeros(3, 3), moments(x[5:])]))
    torch.testing.assert_close(merged, moments(x))
