import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, Strided, from_local, gather, shard
from funcpar.core.layout import make_layout, storable
from tests.layouts import as_spec, axes_of, everywhere, piece_of, random_dims
from tests.ranks import run_on_ranks


def round_trips(grid, count):
    mesh, rng, stored = Mesh(**axes_of(grid)), random.Random(1), []
    at = tuple(mesh.coordinate.values())
    for _ in range(count):
        shape = tuple(rng.choice([5, 6, 12, 24]) for _ in range(rng.randint(1, 2)))
        dims = random_dims(rng, shape, grid)
        spec, x = as_spec(dims), torch.arange(float(torch.Size(shape).numel())).view(shape)
        double = shard(lambda x: x * 2, mesh, in_specs=(spec,))
        y = double(x)
        if torch.__version__ >= "2.14":  # 2.11 refuses strided splits
            assert torch.equal(y.full_tensor(), 2 * x), spec
            assert torch.equal((y + 1).full_tensor(), 2 * x + 1), spec
        assert torch.equal(gather(double(y)), 4 * x), spec
        assert double.plan(y) is double.plan(x) and double.plan(x).out_specs == spec
        assert torch.equal(gather(from_local(piece_of(x, dims, grid, at), mesh, spec)), x), spec
        layout = make_layout(shape, dims, grid)
        stored.append(storable(shape, layout, grid) == layout)
        if stored[-1]:
            assert torch.equal(y.to_local(), piece_of(2 * x, dims, grid, at)), spec
            assert double.plan(x).collectives == ()
    assert any(stored) and not all(stored)


@pytest.mark.parametrize(("grid", "count"), [((3,), 40), ((2, 2), 50), ((2, 2, 2), 30)])
def test_every_layout_makes_the_round_trip_through_a_dtensor(grid, count):
    run_on_ranks(len(everywhere(grid)), round_trips, grid, count)


def foreign_values():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), torch.randn(5, 4)
    columns = distribute_tensor(x, mesh, [Shard(1)])
    free, pinned = shard(torch.sin, mesh), shard(torch.sin, mesh, in_specs=(P("tp"),))
    assert (free(columns).placements, pinned(columns).placements) == ((Shard(1),), (Shard(0),))
    assert_close(gather([free(columns) + columns, pinned(columns)]), [x.sin() + x, x.sin()])
    assert_close(gather(free(DTensor.from_local(x, mesh, [Partial()]))), (2 * x).sin())
    assert_close(gather(shard(lambda y: y + columns, Mesh(other=2))(x)), 2 * x)
    assert_close(gather(shard(lambda y: y.to(torch.int16), mesh)(columns)), x.to(torch.int16))
    assert type(shard(torch.sum, mesh)(columns)) is torch.Tensor

    plain = x.clone()
    shard(lambda a, b: (a.mul_(2), b.add_(a))[0].sum(), mesh, in_specs=P("tp"))(columns, plain)
    assert_close(gather([columns, plain]), [2 * x, 3 * x])
    with pytest.raises(funcpar.Error, match=r"is a DTensor on .* funcpar\.gather"):
        shard(torch.sin, Mesh(a=1, b=2))(columns)


def test_dtensors_and_device_meshes_are_accepted():
    run_on_ranks(2, foreign_values)


def local_batches():
    mesh, whole = Mesh(data=2, model=2), torch.arange(24.0).view(8, 3)
    assert tuple(mesh.coordinate.values()) == divmod(dist.get_rank(), 2)
    mean = shard(lambda batch: batch["x"].mean(0).sum(), mesh)
    for sizes in ([4, 4], [3, 5], [8, 0]):
        batch = from_local({"x": whole.split(sizes)[mesh.coordinate["data"]], "tag": "a"}, mesh, P("data"))
        assert torch.equal(gather(batch)["x"], whole) and mean(batch) == whole.mean(0).sum()
    for piece, spec, words in [
        (torch.full((2, 3), dist.get_rank()), P("data"), "should hold replicas"),
        (torch.zeros(2, 3 + mesh.coordinate["data"]), P("data"), "length of dimension 1"),
        (torch.zeros(2 + 2 * mesh.coordinate["data"]), P(Strided("data", 2)), "torch.chunk's sizes"),
        (whole, P("data" if dist.get_rank() else "dp"), "names the axis 'dp'"),
        (whole, None, "how the pieces fit"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            from_local(piece, mesh, spec)


def test_from_local():
    run_on_ranks(4, local_batches)


def mistakes():
    """After each error the ranks are still in step, or the next call would hang."""
    mesh, rank, x = Mesh(data=2), dist.get_rank(), torch.ones(4, 3)
    lookup = shard(lambda w, i: F.embedding(i, w).square().sum(), mesh, in_specs=(P(), P("data")))
    total = shard(lambda batch: batch.sum(), mesh)
    assert total(x) == 12 and total(x[0, 0]) == 1
    total.warmup(large := torch.ones(1 << 19))
    cases = [
        (
            lambda: shard(torch.sin, mesh, in_specs=(P("tp"),))(x),
            "names the axis 'tp', but the mesh has 'data'",
        ),
        (lambda: shard(torch.sin, mesh, in_specs=(P("data", None, None),))(x), "too long"),
        (lambda: shard(lambda p: p["w"], mesh, in_specs=({"v": P()},))({"w": x}), "does not match"),
        (lambda: shard(torch.sin, Mesh(data=4))(x), "world size is 2.*nproc-per-node 4"),
        (lambda: shard(lambda x: x if x.sum() > 0 else -x, mesh)(x), "torch.where"),
        (lambda: shard(lambda x: x if rank or x.sum() > 0 else -x, mesh)(x), "torch.where"),
        (
            lambda: shard(lambda batch: batch.sum(), mesh)(x * rank),
            "'batch' differs between ranks.*from_local",
        ),
        (lambda: shard(torch.sum, mesh)(torch.eye(2).roll(rank, 0)), "differs between ranks"),
        (lambda: shard(lambda x: x + whose, mesh)(x), "closes over.*differs between ranks"),
        (lambda: total(x * rank), "from_local"),
        (lambda: total(x[0, 0] * rank), "from_local"),
        (lambda: total(large * rank), "from_local"),
        (lambda: total(torch.ones(4 + rank, 3)), r"batch of shape \[4, 3\].*\[5, 3\].*from_local"),
        (lambda: shard(lambda x, c: x * c, mesh)(x, rank), "c = 0.*c = 1"),
    ]
    whose = torch.full((3,), float(rank))
    for call, words in cases:
        with pytest.raises(funcpar.Error, match=words):
            call()
    with pytest.raises(IndexError if rank else funcpar.Error, match="out of range"):
        lookup(torch.ones(4, 4096), torch.tensor([0] * 63 + [9]))
    if rank == 0:
        assert shard(torch.sin, Mesh(data=4)).plan(x).collectives == () and total.plan(torch.ones(7)).gap == 0
    assert total(torch.ones(7)) == 7


def test_mistakes_are_errors_on_every_rank():
    run_on_ranks(2, mistakes)


def a_rank_dies():
    step = shard(torch.sum, Mesh(data=2), in_specs=P("data"))
    step(torch.ones(4))
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(funcpar.Error, match="another rank died"):
        step(torch.ones(4))
    raise SystemExit("rank 0 heard of it")


def test_a_dead_rank_is_an_error_on_the_others():
    with pytest.raises(AssertionError, match="SystemExit: rank 0 heard of it"):
        run_on_ranks(2, a_rank_dies)
