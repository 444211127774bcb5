"""What the ranks' agreement costs in a steady step that donates, on 4 and on 32 gloo ranks.

    python benchmarks/agreement.py

The ranks are processes on this machine, and talk over loopback. They may outnumber its cores, so the figures
are CPU time and counts. A rank's time includes gloo's thread, which varies much on a crowded machine; that of
the thread that calls is steadier. All leave out a network's latency, which a step pays once for each round.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from funcpar.runtime import CallHeader
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.connections import Connections
from funcpar.runtime.handshake import Handshake

SIZES, TARGET = (4, 32), 3.0
STEPS, REPEATS = 30, 5


def _steady_step(agreement: Agreement) -> None:
    """Makes the three exchanges of a call, with no program between them."""

    def run(key: Any, recipe: Any) -> None:
        agreement.check_in()  # at the first collective
        agreement.check_in()  # before the update

    def search() -> Any:
        raise AssertionError("A steady step has its plan.")

    with agreement.together():
        Handshake(agreement).call(CallHeader("f" * 64, 1, (1, 2), [], list), search, run)


def _counts(agreement: Agreement) -> dict[str, int]:
    """Counts what this rank sends in a step. There is one message a round, so that counts the rounds too."""
    sizes, send = [], dist.ProcessGroup.send

    def recorded(group: dist.ProcessGroup, tensors: list[torch.Tensor], *args: Any) -> Any:
        sizes.append(tensors[0].nbytes)
        return send(group, tensors, *args)

    with mock.patch.object(dist.ProcessGroup, "send", recorded):
        _steady_step(agreement)
    return {"messages": len(sizes), "bytes": sum(sizes)}


def _rank(rank: int, size: int, folder: Path) -> None:
    """Runs in one rank's process, and writes that rank's figures to a file in the folder."""
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), size, rank)
    assert dist.group.WORLD is not None
    agreement = Agreement(Connections(dist.group.WORLD))
    counts, times, own_times = _counts(agreement), [], []
    for _ in range(REPEATS):
        start, own_start = time.process_time(), time.thread_time()
        for _ in range(STEPS):
            _steady_step(agreement)
        times.append((time.process_time() - start) / STEPS)
        own_times.append((time.thread_time() - own_start) / STEPS)
    figures = {"ms": 1e3 * statistics.median(times), "own_ms": 1e3 * statistics.median(own_times)}
    (folder / f"{rank}.json").write_text(json.dumps(counts | figures))
    dist.barrier()


def _world(size: int) -> dict[str, float]:
    """Runs a world of so many ranks, and sums their figures up."""
    with tempfile.TemporaryDirectory() as name:
        fork, folder = multiprocessing.get_context("fork"), Path(name)
        processes = [fork.Process(target=_rank, args=(rank, size, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return {
        "busiest_rank_cpu_ms": max(each["ms"] for each in ranks),
        "mean_rank_cpu_ms": statistics.mean(each["ms"] for each in ranks),
        "calling_thread_cpu_ms": statistics.mean(each["own_ms"] for each in ranks),
        "messages_per_rank": max(each["messages"] for each in ranks),
        "bytes_per_rank": max(each["bytes"] for each in ranks),
    }


def measure() -> dict[str, Any]:
    """Returns one step's figures by the number of ranks, and under "ratio" the larger world's over the
    smaller's.

    The ranks are forked from a fresh process, since this one may hold a card or a process group.
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, "--worlds"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    small, large = json.loads(printed.splitlines()[-1])  # gloo prints too
    return {
        str(SIZES[0]): small,
        str(SIZES[1]): large,
        "ratio": {name: large[name] / small[name] for name in small},
        "target_ratio": TARGET,
        "cores": os.cpu_count(),
    }


def main() -> None:
    if sys.argv[1:] == ["--worlds"]:
        print(json.dumps([_world(size) for size in SIZES]))
        return
    found = measure()
    print(f"One step's agreement. All ranks share {found['cores']} cores: times are CPU time, not latency.")
    print(f"{'':22}{SIZES[0]:>6} ranks{SIZES[1]:>6} ranks   ratio (target: at most {TARGET:g})")
    for name, ratio in found["ratio"].items():
        small, large = (found[str(size)][name] for size in SIZES)
        print(f"{name:22}{small:12.5g}{large:12.5g}{ratio:8.2f}")


if __name__ == "__main__":
    main()
