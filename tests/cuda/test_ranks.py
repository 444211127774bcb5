"""Real ranks with CUDA tensors: on NCCL, however the group was started, and on gloo with a shared card."""

import copy
import dataclasses
import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, from_local, gather, shard
from funcpar.core.hardware import PRESETS
from funcpar.core.layout import make_layout
from funcpar.core.meta import Meta
from funcpar.rules.reshard import Transfer
from funcpar.runtime import ranks_of
from funcpar.runtime.collectives import start_collective
from tests.layouts import axes_of, piece_of, random_dims
from tests.ranks import run_on_ranks
from tests.runtime.steps import trained, training
from tests.runtime.test_agreement import actions, fail, probe

DTYPES = (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex64)


def collectives(mesh, dtypes):
    """All four, on equal, unequal and empty shares, against what each rank can work out alone."""
    rank, size, axes = dist.get_rank(), mesh.size, tuple(range(len(mesh.shape)))
    group = ranks_of(mesh).communicator.group(axes, "cuda")

    def run(kind, flat, send=(), receive=()):
        call = Transfer(kind, axes, tuple(send), tuple(receive))
        result = start_collective(call, flat.to(mesh.device), group)()
        assert result.device == mesh.device
        return result.cpu()

    for dtype, counts in itertools.product(dtypes, [[2] * size, [3, 3, 1, 0][-size:], [0] * size]):
        flats = [(torch.arange(sum(counts)) * (other + 1) % 5).to(dtype) for other in range(size)]
        if dtype.is_complex:
            flats = [x * (1 + 2j) for x in flats]
        shares, total = [x.split(counts) for x in flats], sum(flats[1:], flats[0])
        assert_close(run("all_reduce", flats[rank]), total)
        assert_close(run("reduce_scatter", flats[rank], counts), total.split(counts)[rank])
        gathered = torch.cat([theirs[other] for other, theirs in enumerate(shares)])
        assert_close(run("all_gather", shares[rank][rank], receive=counts), gathered)
        swapped = torch.cat([theirs[rank] for theirs in shares])
        assert_close(run("all_to_all", flats[rank], counts, [counts[rank]] * size), swapped)


def reshards(mesh):
    grid, at, rng = tuple(mesh.shape.values()), tuple(mesh.coordinate.values()), random.Random(0)
    for _ in range(6):
        shape = rng.choice([1, 5, 12]), rng.choice([1, 6, 7])
        x = torch.arange(float(math.prod(shape))).view(shape)
        before, after = random_dims(rng, shape, grid), random_dims(rng, shape, grid)
        layouts = make_layout(shape, before, grid), make_layout(shape, after, grid)
        reshard = ranks_of(mesh).communicator.reshard(Meta(shape, x.dtype, mesh.device), *layouts)
        assert_close(
            reshard(piece_of(x, before, grid, at).to(mesh.device)).cpu(), piece_of(x, after, grid, at)
        )


def local_pieces(mesh):
    whole, index = torch.arange(24.0).view(8, 3), mesh.coordinate["a"]
    for sizes, device in itertools.product(([4, 4], [3, 5], [8, 0]), ("cpu", mesh.device)):
        joined = from_local(whole.split(sizes)[index].to(device), mesh, P("a"))
        assert joined.to_local().device == mesh.device and torch.equal(gather(joined).cpu(), whole)
    assert joined.sum().full_tensor().item() == whole.sum()  # DTensor's own collectives work on our mesh


def train_save_and_load(mesh, folder):
    step, arguments = training(blocks=1)
    every = tuple(mesh.shape)
    sharded = shard(step, mesh, in_specs=(P(every), None, P(every)), donate_argnums=(0, 1))
    assert_close(trained(sharded, arguments, 2), trained(step, arguments, 2), check_device=False)

    params, state, tokens = arguments()
    params, state, _ = sharded(params, state, tokens)
    funcpar.save({"params": params, "state": state}, folder / "checkpoint")
    loaded = funcpar.load(folder / "checkpoint", like={"params": params, "state": state})
    assert loaded["params"]["table"].to_local().device == mesh.device
    assert_close(gather(loaded), gather({"params": params, "state": state}), rtol=0, atol=0)


def module(mesh):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).double(), torch.randn(6, 5).double()
    mine = copy.deepcopy(model)
    if dist.get_rank():
        nn.init.zeros_(mine[0].weight)  # rank 0's values hold
    mine = funcpar.shard_module(mine, mesh, (x,))
    for each in (model, mine):
        gather(each(x)).square().sum().backward()
    grads = [gather([p.grad for p in each.parameters()]) for each in (mine, model)]
    assert_close(*grads, check_device=False)


def a_rank_raises(mesh):
    def step(w, x):
        total = probe(x.sum(0), "between two collectives")
        return w - torch.func.grad(lambda w: (x * total * w).sum())(w)

    sharded = shard(step, mesh, in_specs=(P(), P(tuple(mesh.shape))), out_specs=P(), donate_argnums=0)
    x = torch.ones(1 << 16, 256, device=mesh.device)
    w = sharded(torch.zeros(256), x)
    assert len(sharded.plan(w, x).collectives) == 2
    if dist.get_rank() == 1:
        actions["between two collectives"] = fail
    with pytest.raises((funcpar.Error, ZeroDivisionError), match="on purpose"):
        sharded(w, x)
    assert gather(sharded(w, x)).tolist() == [-2.0 * len(x) ** 2] * 256


def different_batches(mesh, folder):
    """The verdict may come late, but no later than a save."""
    rank, total = dist.get_rank(), shard(lambda x: x.float().sum(), mesh, in_specs=P("a"))
    for rows, dtype in ((3, torch.float32), (301, torch.bfloat16)):
        batch = (torch.arange(rows * 257).view(rows, 257) % 7).to(mesh.device, dtype)
        for other in (batch.roll(1, 0), -batch):
            for same in (batch, batch.clone() if rank else batch):
                assert total(same).item() == batch.float().sum().item()
            with pytest.raises(funcpar.Error, match="'x' differs between ranks"):
                total(other if rank else batch)
                funcpar.save({"step": 1}, folder / "never")

    # On a busy card, the checksums are not ready during their own call.
    with mock.patch.object(torch.cuda.Event, "query", lambda event: rank == 0):
        total(batch + rank)
        total(batch)
        with pytest.raises(funcpar.Error, match="shortly before"):
            funcpar.save({"step": 1}, folder / "never")
    assert not (folder / "never").exists() and total(batch).item() == batch.float().sum().item()


def everything(grid, device, folder):
    mesh = Mesh(**axes_of(grid), device=device)
    assert mesh.device == torch.device(device or f"cuda:{dist.get_rank()}")
    collectives(mesh, DTYPES if mesh.size == 2 else [torch.float32])
    reshards(mesh)
    local_pieces(mesh)
    train_save_and_load(mesh, folder)
    if mesh.size == 2:
        module(mesh)
        different_batches(mesh, folder)
    a_rank_raises(mesh)
    assert torch.cuda.current_device() == mesh.device.index


@pytest.mark.parametrize(("grid", "backend"), [((2,), "nccl"), ((2, 2), "cpu:gloo,cuda:nccl")])
def test_nccl(grid, backend, tmp_path):
    if torch.cuda.device_count() < math.prod(grid):
        pytest.skip("needs a GPU for each rank")
    run_on_ranks(math.prod(grid), everything, grid, None, tmp_path, backend=backend)


def test_gloo_ranks_share_a_card(tmp_path):
    run_on_ranks(2, everything, (2,), "cuda:0", tmp_path, backend="gloo")


@pytest.mark.parametrize("axes", ["a", ("a", "b")])
def test_a_steady_step_never_waits_and_launches_no_more_for_more_ranks(counters, axes):
    """Weights are split by columns, so that their shares must be packed, and the first has unequal ones."""
    from tests.mock_gpu.world import as_rank_0_of

    def step(weights, x):
        grads = torch.func.grad(lambda weights: sum((x @ w).sin().sum() for w in weights))(weights)
        return [w - grad for w, grad in zip(weights, grads)]

    # On quick links the planner would sum these small gradients whole.
    counts, slow_links = [], dataclasses.replace(PRESETS["h100"], link_bandwidth=1e8, network_bandwidth=1e7)
    for size in (4, 128):
        with as_rank_0_of(2 * size):
            mesh = Mesh(a=size, b=2, hardware=slow_links)
            widths = (8 * size - (axes == "a"), 8 * size)
            weights, batch = [torch.empty(64, width) for width in widths], torch.zeros(4096, 64)
            sharded = shard(step, mesh, in_specs=(P(None, axes), None), donate_argnums=0)
            for _ in range(3):
                before = counters.read()
                x = from_local(batch, mesh, P(axes))
                weights = sharded(weights, x)
            counts.append(counters.read() - before)
            assert {"all_gather", "reduce_scatter"} <= {
                each.kind for each in sharded.plan(weights, x).collectives
            }
    assert [(each.syncs, each.pageable_copies) for each in counts] == [(0, 0)] * 2
    assert counts[1].launches < 2 * counts[0].launches  # for 32 times the ranks, whose plan may bucket less
