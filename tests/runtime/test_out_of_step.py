"""Ranks that make different calls, are given different values, or fail outside a program.

Each case is an error on every rank. The ranks must then still be in step, or the next case would hang.
"""

import contextlib
import copy
import itertools
import os
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import register_pytree_node
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, P, from_local, gather, shard, shard_module
from funcpar.api.running import backward_programs, lowered
from funcpar.runtime import checksums
from funcpar.runtime.distributed import RealRanks
from funcpar.runtime.redistribute import whole
from funcpar.runtime.world import world_agreement
from tests.checkpoint.samples import error_of, placed
from tests.ranks import run_on_ranks
from tests.runtime.test_agreement import actions, fail, probe

run = partial(run_on_ranks, patience=60)


def two_layers(mesh, x):
    """A plain model, and a copy whose weights are split alike."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    return plain, shard_module(copy.deepcopy(plain), mesh, x, param_specs=P("a"), in_specs=P("a"))


def lone_calls(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh, other_mesh, x = Mesh(a=size), Mesh(b=1, c=size), torch.arange(24.0).view(6, 4)
    # Nothing has been called yet, so the ranks do not even share a mesh's groups.
    if rank == 0:
        error_of(shard(torch.sum, mesh), x)
    else:
        error_of(funcpar.save, {"x": x}, folder / "first")

    split, (_, model) = placed(x, mesh, P("a")), two_layers(mesh, x)
    total, other_total = shard(torch.sum, mesh), shard(torch.sum, other_mesh, in_specs=P("c"))
    loss = model(x).square().sum()
    funcpar.save({"x": split}, folder / "saved")
    calls = {
        "call": lambda: total(split),
        "call on another mesh": lambda: other_total(x),
        "backward": lambda: loss.backward(retain_graph=True),
        "gather": lambda: gather(split),
        "whole": lambda: whole(model[0].weight.detach()),
        "from_local": lambda: from_local(x, mesh, P("a")),
        "save": lambda: funcpar.save({"x": split}, folder / "saved"),
        "load": lambda: funcpar.load(folder / "saved", {"x": split}),
        "shard_module": lambda: shard_module(nn.Linear(4, 2), mesh, x),
    }
    for call in calls.values():
        call()
    calls["a new mesh"] = lambda: shard(torch.sum, Mesh(d=size, e=1))(x)
    for (name, alone), (_, rest) in itertools.permutations(calls.items(), 2):
        message = error_of(alone if rank == 0 else rest)
        assert "Every rank must" in message or "Give every rank" in message
        assert name != "save" or "funcpar.save" in message
    assert calls["a new mesh"]() == total(split) == other_total(x) == x.sum()

    replicated = placed(x, mesh, P())
    if rank == 1:  # this needs no other rank
        assert torch.equal(gather(replicated), x)

    first, second = shard(lambda x: (x + 1, x + 2), mesh, out_specs=P("a"))(x)
    state = model.state_dict()
    for mine, theirs, words in [
        (first, second, "result 0 of call.*result 1 of call"),
        (first, placed(x, mesh, P("a")), "result 0 of call.*result 0 of call"),
        (first, placed(x, mesh, P(None, "a")), r"Shard\(dim=0\).*Shard\(dim=1\)"),
        (from_local(x, mesh, P("a")), from_local(-x, mesh, P("a")), "of call"),
        ({"a": first}, {"b": first}, r'tree\["a"\].*tree\["b"\]'),
        ([first], [first, second], "no more tensors"),
        (model[0].weight, model[2].weight, "'0.weight'.*'2.weight'"),
        (state["0.weight"], state["2.weight"], "'0.weight'.*'2.weight'"),
        (model[0].weight.grad, model[2].weight.grad, "gradient"),
    ]:
        for call in (gather, partial(funcpar.save, path=folder / "mixed")):
            with pytest.raises(funcpar.Error, match=words):
                call(theirs if rank else mine)
    assert not (folder / "mixed").exists()
    assert torch.equal(gather(first.clone() if rank else first), x + 1)


def test_a_call_that_one_rank_makes_alone_is_an_error_on_all(tmp_path):
    run(3, lone_calls, tmp_path)


def rank_0_calls_first(folder):
    mesh, x, warned = Mesh(a=2), torch.ones(4), folder / "warned"
    shard(torch.sum, mesh)(x)
    with (
        mock.patch("funcpar.runtime.long_waits._PATIENCE_SECONDS", 0),
        mock.patch("warnings.warn", side_effect=lambda message, *_, **__: warned.write_text(message)),
    ):
        while dist.get_rank() == 1 and not warned.exists():
            time.sleep(0.01)
        assert shard(torch.mean, mesh)(x) == 1


def test_rank_0_says_why_its_first_call_may_be_waiting(tmp_path):
    run(2, rank_0_calls_first, tmp_path)
    assert "do not call one under `if rank == 0`" in (tmp_path / "warned").read_text()


def others_exit(call, folder):
    mesh, x = Mesh(a=2), torch.ones(4)
    split = placed(x, mesh, P("a")) if call == "gather" else x
    if dist.get_rank() == 1:
        os._exit(0)
    calls = {
        "gather": lambda: gather(split),
        "save": lambda: funcpar.save(split, folder / "saved"),
        "from_local": lambda: from_local(x, mesh, P("a")),
    }
    assert "never made this call" in error_of(calls[call])
    assert "lost contact" in error_of(calls[call])


@pytest.mark.parametrize("call", ["gather", "save", "from_local"])
def test_a_call_after_the_others_have_exited_is_an_error(call, tmp_path):
    run(2, others_exit, call, tmp_path, lost=1)


def different_values():
    rank, mesh = dist.get_rank(), Mesh(a=2)
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        torch.manual_seed(0)
        batch, scale = torch.randn(1024, 1024).to(dtype), torch.ones(1 << 20, dtype=dtype)
        total = shard(lambda x, scale=scale: x.double().sum() * scale.mean(), mesh, in_specs=P("a"))
        one_changed = batch.clone()
        one_changed[-1, -1] += 1
        for other in (one_changed, batch.roll(1, 0), batch.roll(1, 1), batch.T, -batch):
            assert_close(total(batch), batch.double().sum())
            assert "'x' differs between ranks" in error_of(total, other if rank else batch)
        assert_close(total(batch.T.contiguous().T if rank else batch), batch.double().sum())

        for changed in (scale[5:6], scale.data):
            total(batch)
            changed.add_(rank)
            assert "differs between ranks" in error_of(total, batch)
            scale.fill_(1)

    total, array = shard(torch.sum, mesh), torch.ones(1 << 19).numpy()
    for _ in range(2):
        shared = torch.from_numpy(array)
        total(shared)
        total(shared)
    array[7] += rank
    assert "differs between ranks" in error_of(total, shared)
    with torch.inference_mode():
        made = torch.ones(1 << 19)
        total(made)
        total(made)
        made[7] += rank
        assert "differs between ranks" in error_of(total, made)

    total(same := torch.ones(1 << 19))
    with mock.patch.object(checksums, "_folded", side_effect=AssertionError("read again")):
        assert total(same) == 1 << 19

    # A loss outside the module, on each rank's own labels. The logits take 2 MiB.
    plain, x = nn.Linear(4, 1024), torch.randn(512, 4)
    model, labels = shard_module(copy.deepcopy(plain), mesh, x), torch.arange(512)
    for _ in range(2):
        F.cross_entropy(model(x), labels).backward()
        F.cross_entropy(plain(x), labels).backward()
        message = error_of(F.cross_entropy(model(x), labels + rank).backward)
        assert "cotangent" in message and "from_local" in message
    assert_close(gather(model.weight.grad), plain.weight.grad)


def test_large_tensors_that_differ_after_an_equal_first_batch_are_an_error():
    run(2, different_values)


class Box:
    """A pytree that can be told to fail when it is opened or closed."""

    fails = None

    def __init__(self, x):
        self.x = x

    def opened(self):
        return fail() if Box.fails == "open" else ([self.x], None)

    @staticmethod
    def closed(children, _):
        return fail() if Box.fails == "close" else Box(*children)


register_pytree_node(Box, Box.opened, Box.closed)


def fails_on_all(culprit, fault, call):
    is_culprit = dist.get_rank() == culprit
    kind, words = (
        (ZeroDivisionError, "^on purpose") if is_culprit else (funcpar.Error, f"Rank {culprit} failed")
    )
    with fault if is_culprit else contextlib.nullcontext(), pytest.raises(kind, match=words):
        call()


def failing(owner, name):
    return mock.patch.object(owner, name, side_effect=ZeroDivisionError("on purpose"))


def exchanges_in(call):
    before = world_agreement().exchanges
    call()
    return world_agreement().exchanges - before


def failures_outside_the_program():
    rank, mesh, x = dist.get_rank(), Mesh(a=3), torch.arange(24.0).view(6, 4)
    columns = placed(x, mesh, P(None, "a"))

    def boxed(box):
        return Box(probe(F.dropout(box.x, 0.0), "forward").sum(0) + torch.rand(()) * 0)

    for culprit, seed in itertools.product((0, 2), (0, rank)):  # ranks with keys of their own start over
        torch.manual_seed(seed)
        for argument in (x, columns):  # the second must be resharded first
            sharded = shard(boxed, mesh, in_specs=P("a"), out_specs=P())
            call = partial(sharded, Box(argument))
            for owner, name in [(lowered, "lower"), (RealRanks, "splitter"), (RealRanks, "joiner")]:
                fails_on_all(culprit, failing(owner, name), call)
            for _ in range(2):
                for when in ("open", "close"):
                    fails_on_all(culprit, mock.patch.object(Box, "fails", when), call)
                fails_on_all(culprit, mock.patch.dict(actions, forward=fail), call)
                assert torch.equal(gather(call().x), x.sum(0))

    plain, model = two_layers(mesh, x)
    for culprit in (1, 0):
        fails_on_all(
            culprit,
            failing(backward_programs, "specialised" if culprit else "mark_memory"),
            model(x).sum().backward,
        )
        plain(x)
        # No rank's running statistics may take in a call that failed on another before it wrote them.
        fails_on_all(culprit, failing(RealRanks, "write"), partial(model, x))
        loss = model(x).square().sum()
        plain(x)
        fails_on_all(culprit, failing(RealRanks, "splitter"), loss.backward)
        fails_on_all(culprit, failing(funcpar.api.shard_module, "_check"), partial(two_layers, mesh, x))
    assert all(p.grad is None for p in model.parameters())
    for each in (plain, model):
        each(x).square().sum().backward()
    assert_close(gather(model.state_dict()), plain.state_dict())
    assert_close(gather(model[2].weight.grad), plain[2].weight.grad)

    # What the function stores is not stored by a call that failed elsewhere. One rank alone may keep a count.
    stored, counts = {}, {}

    def storing(x):
        stored["sums"] = probe(x * 1, "forward").sum(0)
        return x + 1

    def counting(x):
        if rank == 0:
            counts["seen"] = True
        return x.sum(0)

    sharded, counted = shard(storing, mesh, in_specs=P("a")), shard(counting, mesh, in_specs=P("a"))
    for _ in range(3):
        sharded(x)
        assert torch.equal(gather(counted(x)), x.sum(0))
    fails_on_all(1, mock.patch.dict(actions, forward=fail), partial(sharded, 2 * x))
    assert torch.equal(gather(stored["sums"]), x.sum(0))

    # `checkpoint` ends its second forward pass with an exception of its own, which is no failure.
    cubes, leaf = shard(lambda x: x.pow(3).sum(), mesh, in_specs=P("a")), x.clone().requires_grad_()
    checkpoint(cubes, leaf, use_reentrant=False).backward()
    assert torch.equal(leaf.grad, 3 * x * x)

    total = shard(torch.sum, mesh, in_specs=P("a"))
    leaf = x.clone().requires_grad_()
    total(x)
    total(leaf).backward()
    assert exchanges_in(partial(total, x)) == 2
    assert exchanges_in(total(leaf).backward) <= 3  # a plain gradient is gathered


def test_a_failure_outside_the_program_is_an_error_on_all():
    run(3, failures_outside_the_program)
