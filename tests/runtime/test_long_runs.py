"""What must hold over many calls, many hosts, and ranks that fail."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import funcpar
from funcpar import Hardware, Mesh, P, from_local, shard
from tests.ranks import run_on_ranks
from tests.runtime.steps import training


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def a_thousand_steps():
    step, arguments = training(blocks=1)
    sharded = shard(step, Mesh(a=2), in_specs=(P(), None, P("a")), donate_argnums=(0, 1))
    (params, state, tokens), counts = arguments(), []
    for number in range(1000):
        batch = from_local(tokens.chunk(2)[dist.get_rank()], Mesh(a=2), P("a")) if number % 10 else tokens
        params, state, _ = sharded(params, state, batch)
        if number in (99, 999):
            gc.collect()
            counts.append((len(gc.get_objects()), dist.get_pg_count(), resident_bytes()))
    objects, groups, resident = (after - before for before, after in zip(*counts))
    assert objects < 100 and groups == 0 and resident < 4 << 20, counts


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_steps_grow_neither_memory_nor_process_groups():
    run_on_ranks(2, a_thousand_steps)


def large_buffers():
    import resource

    step, x = shard(lambda x: x.expand(1 << 10, 1 << 14).sin().cos().sum(), Mesh(a=1)), torch.ones(1 << 14)
    for number in range(14):
        if number == 4:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step(x)
    return (
        (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        * os.sysconf("SC_PAGE_SIZE")
        / (64 << 20)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_large_buffers_are_not_faulted_in_again():
    assert run_on_ranks(1, large_buffers)[0] < 3  # of the twenty that the calls use


def test_the_cache_is_bounded_and_warns_once_of_a_changing_number(counts):
    scaled = shard(lambda x, options: x * options["scale"], Mesh(a=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in [*range(70), 69, 10, 0]:
            assert scaled(torch.ones(()), {"fixed": 1, "scale": scale}) == scale
    assert counts.captures.call_count == 71
    (warning,) = caught
    assert """'options["scale"]'""" in str(warning.message)
    assert warning.filename == __file__


@torch.library.custom_op("faults::fail", mutates_args=())
def fail(x: torch.Tensor, how: str) -> torch.Tensor:
    if dist.get_rank() == 3:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            raise ZeroDivisionError("on purpose")
        time.sleep(60)
    return x.clone()


fail.register_fake(lambda x, how: torch.empty_like(x))


def mid_step(how, folder):
    def fn(x, w):
        return torch.ops.faults.fail(x.sum(0), how) @ w.sum(1)

    step, heard = (
        shard(fn, Mesh(a=2, b=2), in_specs=(P("a"), P(None, "b"))),
        Path(folder, str(dist.get_rank())),
    )
    with pytest.raises((funcpar.Error, ZeroDivisionError)) as error:
        step(torch.ones(1 << 12, 64), torch.ones(64, 1 << 12))
    heard.write_text(str(error.value))
    while len(list(Path(folder).iterdir())) < 3 and how == "stalls":
        time.sleep(0.05)  # so that each rank hears by its own timeout, not by this one's exit


@pytest.mark.parametrize("how", ["killed", "raises", "stalls"])
def test_a_rank_that_fails_within_a_step_is_an_error_on_every_other(how, tmp_path):
    run_on_ranks(
        4,
        mid_step,
        how,
        tmp_path,
        lost=None if how == "raises" else 3,
        patience=8 if how == "stalls" else 300,
    )
    words = "on purpose" if how == "raises" else "another rank died or never made this call"
    assert all(words in (tmp_path / str(rank)).read_text() for rank in range(3))


TWO_HOSTS = """
import os, sys, torch, funcpar
from tests.runtime.steps import trained, training
mesh = funcpar.Mesh(host=2, device_in_host=1)
assert os.environ["LOCAL_RANK"] == "0" and mesh.coordinate["host"] == int(os.environ["GROUP_RANK"])
hardware = funcpar.Hardware.measure(mesh)
hardware.save(f"{sys.argv[1]}/{os.environ['RANK']}.json")
step, arguments = training()
# Hosts differ in memory, and all must follow rank 0's timeline.
limit = 1 << 30 if mesh.coordinate["host"] == 0 else 1
sharded = funcpar.shard(step, mesh, in_specs=(funcpar.P("host"), None, funcpar.P("host")), memory_limit=limit)
torch.testing.assert_close(trained(sharded, arguments), trained(step, arguments))
"""


def test_two_launchers_train_and_measure_the_network(tmp_path):
    (tmp_path / "train.py").write_text(TWO_HOSTS)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    launchers = [
        subprocess.Popen([*launch, f"--node-rank={node}", tmp_path / "train.py", tmp_path], env=environment)
        for node in range(2)
    ]
    try:
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    first, second = (Hardware.load(tmp_path / f"{rank}.json") for rank in range(2))
    preset = Mesh(a=1).hardware
    assert first == second and first.node_size == 1 and first.link_latency == preset.link_latency
    assert first.network_latency != preset.network_latency and first.flops_32 != preset.flops_32
