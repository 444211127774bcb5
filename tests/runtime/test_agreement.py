"""The hosts' agreement on real ranks, in worlds whose size is no power of two."""

import contextlib
import os
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import funcpar
from funcpar import Mesh, P, from_local, gather, shard
from funcpar.runtime.connections import Connections
from tests.ranks import run_on_ranks

ran = []
"""The labels of the calls of `probe` on this rank."""
actions = {}
"""For a label, what `probe` does the next time that it meets it on this rank."""
OPTIONS = {"in_specs": (P(), P("data"), P()), "out_specs": P(), "donate_argnums": 0}


@torch.library.custom_op("agreement::probe", mutates_args=())
def probe(x: torch.Tensor, label: str) -> torch.Tensor:
    ran.append(label)
    if label in actions:
        actions.pop(label)()
    return x.clone()


probe.register_fake(lambda x, label: torch.empty_like(x))


def fail():
    raise ZeroDivisionError("on purpose")


@contextlib.contextmanager
def recording_messages():
    """Yields the sizes of the messages that this rank sends."""
    sizes, send = [], dist.ProcessGroup.send

    def recorded(group, tensors, *args):
        sizes.append(tensors[0].nbytes)
        return send(group, tensors, *args)

    with mock.patch.object(dist.ProcessGroup, "send", recorded):
        yield sizes


def wait_for(*files):
    deadline = time.monotonic() + 60
    while not all(file.exists() for file in files):
        assert time.monotonic() < deadline, f"no rank made {files}"
        time.sleep(0.02)


def unions():
    rank, counts = dist.get_rank(), {}
    for size in range(1, dist.get_world_size() + 1):
        group = dist.new_group(list(range(size)))
        if rank >= size:
            continue
        connections = Connections(group)
        assert connections.union({rank, "all"}) == {*range(size), "all"}
        lengths = [100_000]
        if size == 2:
            lengths += range(985, 1010)  # a frame ends near 1,000
        for length in lengths:
            assert connections.union({"x" * length} if rank == size - 1 else set()) == {"x" * length}
        with recording_messages() as sizes:
            connections.union({"the same on all"})
        counts[size] = len(sizes)
    return counts


def test_all_hear_from_all_in_a_logarithmic_number_of_messages():
    for counts in run_on_ranks(7, unions):
        assert counts.items() <= {1: 0, 2: 1, 3: 2, 4: 2, 5: 3, 6: 3, 7: 3}.items() and counts


def step(w, x, scale):
    """Probes before its first collective, after it, and in the update."""
    total = probe((x * probe(scale, "first")).sum(0), "forward")
    grad = torch.func.grad(lambda w: (w * total).sum())(w)
    return w - grad, probe(grad, "update")


def steady_step():
    """A sharded step that has run once, and its next arguments."""
    size = dist.get_world_size()
    sharded = shard(step, Mesh(data=size), **OPTIONS)
    x, scale = torch.ones(size * 4096, 4), torch.tensor(1 / 4096)
    w, _ = sharded(torch.zeros(4), x, scale)
    return sharded, w, x, scale


def failures():
    rank, size = dist.get_rank(), dist.get_world_size()
    sharded, w, x, scale = steady_step()
    other = shard(torch.sin, Mesh(data=size))
    other(scale)
    for turn, culprit in enumerate([0, 3]):
        is_culprit = rank == culprit
        for label in ("first", "forward"):
            if is_culprit:
                actions[label] = fail
                kind, words = ZeroDivisionError, "^on purpose"
            else:
                kind, words = funcpar.Error, f"Rank {culprit} failed.*on purpose"
            with pytest.raises(kind, match=words):
                sharded(w, x, scale)
        for odd_call, words in [
            (partial(sharded, w, x, scale * 2), "'scale' differs between ranks"),
            (partial(sharded, w, x[1:], scale), "made different calls"),
            (partial(other, scale), "made different calls"),
            (partial(from_local, x, Mesh(data=size), P("data")), "calling from_local"),
        ]:
            call = odd_call if is_culprit else partial(sharded, w, x, scale)
            with pytest.raises(funcpar.Error, match=words):
                call()
        w, _ = sharded(w, x, scale)  # nothing was lost, and the ranks are in step
        assert gather(w).tolist() == [-size * (turn + 2)] * 4

    if rank == 1:
        actions["update"] = fail
    with pytest.raises((ZeroDivisionError, funcpar.Error), match="on purpose"):
        sharded(w, x, scale)
    assert gather(sharded(torch.zeros(4), x, scale)[0]).tolist() == [-size] * 4


def test_any_one_rank_that_fails_or_differs_is_an_error_on_all_and_costs_nothing():
    run_on_ranks(5, failures)


def running_ahead(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    sharded, w, x, scale = steady_step()
    w, _ = sharded(w, x, scale)

    # The last rank makes its call only once the others have begun theirs.
    begun = [Path(folder, str(other)) for other in range(size - 1)]
    if rank == size - 1:
        wait_for(*begun)
    actions["first"] = Path(folder, str(rank)).touch
    with recording_messages() as sizes:
        w, _ = sharded(w, x, scale)
        from_local({"x": x, "more": x}, Mesh(data=size), P("data"))
    assert sizes.count(1024) == (3 + 1) * 2  # exchanges times rounds

    # A rank that has lost its plan makes the others start over, which takes nothing twice.
    if rank == 1:
        sharded = shard(step, Mesh(data=size), **OPTIONS)
    ran.clear()
    w, _ = sharded(w, x, scale)
    assert ran == ["first"] * (1 if rank == 1 else 2) + ["forward", "update"]
    assert gather(w).tolist() == [-4 * size] * 4

    # Rank 0's key holds, whether or not the ranks' seeds were alike in the call before.
    def noisy(x):
        return F.dropout(probe(x, "first"), 0.5)

    real, alone = shard(noisy, Mesh(data=size)), shard(noisy, Mesh(data=1, simulate=True))
    runs = []
    for seed, is_alike in enumerate([True, True, False, False, True, True]):
        torch.manual_seed(seed)
        expected = alone(torch.ones(64))
        torch.manual_seed(seed if is_alike else seed + 100 * rank)
        ran.clear()
        assert torch.equal(gather(real(torch.ones(64))), expected)
        runs.append(len(ran))
    assert runs == [1, 1, 2 if rank else 1, 1, 1, 1]


def test_a_steady_call_starts_before_the_ranks_have_agreed(tmp_path):
    run_on_ranks(3, running_ahead, tmp_path)


def cannot_go_on(folder):
    def fn(x):
        return (x * probe(x.sum(0), "forward")).sum(0)

    rank, size = dist.get_rank(), dist.get_world_size()
    sharded = shard(fn, Mesh(data=size), in_specs=P("data"), out_specs=P())
    sharded(x := torch.ones(1 << 16, 16))
    if rank == 1:  # as after a fault in a CUDA kernel, it cannot even make the zeros that the others wait for
        actions["forward"] = fail
        mock.patch.object(torch, "zeros", side_effect=RuntimeError("spoiled")).start()
    with pytest.raises(RuntimeError, match="spoiled" if rank == 1 else "another rank died"):
        sharded(x)
    Path(folder, str(rank)).touch()
    wait_for(*(Path(folder, str(other)) for other in range(size)))


def test_a_rank_that_cannot_finish_the_collectives_hangs_up(tmp_path):
    run_on_ranks(3, cannot_go_on, tmp_path, lost=1)


def a_rank_dies(label, folder):
    def fn(w, x, y):
        total = probe(x.sum(0), "forward")
        return w + probe(total + (y * total).sum(0), "update")

    rank, size = dist.get_rank(), dist.get_world_size()
    sharded = shard(fn, Mesh(a=2, b=size // 2), in_specs=(P(), P("a"), P("b")))
    arguments = torch.zeros(4), torch.ones(1 << 14, 4), torch.ones(1 << 14, 4)
    sharded(*arguments)
    dist.barrier()
    if rank == 3:
        if label == "between calls":
            os._exit(0)
        actions[label] = lambda: os._exit(0)
    with pytest.raises(funcpar.Error, match="another rank died"):
        sharded(*arguments)
    # No survivor exits before all have heard, so none can have heard through an exit.
    Path(folder, str(rank)).touch()
    wait_for(*(Path(folder, str(other)) for other in range(size) if other != 3))


@pytest.mark.parametrize("label", ["between calls", "forward"])
def test_a_dead_rank_is_noticed_by_those_that_never_talk_to_it(label, tmp_path):
    """Of 6 ranks, rank 0 is in none of rank 3's rounds."""
    run_on_ranks(6, a_rank_dies, label, tmp_path, lost=3)
