"""Step time and memory against PyTorch's own parallelism, and the cost model against the clock.

    torchrun --nproc-per-node 2 benchmarks/step_time.py [peers] [compiled] [memory] [model] [overhead]

It runs on GPUs with NCCL if there are any, and otherwise on gloo with one thread for each rank. Each part
updates its own entry in the results file. docs/performance.md has the targets and the method.
"""

import argparse
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from contenders import AXIS, WORKLOADS, Contender, Workload, make_workload, ours, peer, pins
from measuring import RESULTS, interleaved, write_results

import funcpar
from funcpar import Mesh, P

Results = dict[str, Any]


def start_ranks() -> Mesh:
    torch.set_num_threads(1)
    return Mesh(**{AXIS: int(os.environ["WORLD_SIZE"])})


class Peers:
    """Each rank runs the peers in a second process, out of reach of funcpar's settings of malloc."""

    contenders: ClassVar[dict[str, Contender]] = {}

    def __init__(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.call(self._start)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._process.submit(function, *args).result()

    def close(self) -> None:
        self.call(dist.destroy_process_group)
        self._process.shutdown()

    @staticmethod
    def _start() -> None:
        os.environ |= {
            "MASTER_PORT": str(int(os.environ["MASTER_PORT"]) + 1),
            "TORCHELASTIC_USE_AGENT_STORE": "",
        }
        start_ranks()

    @staticmethod
    def build(workload: str, names: Sequence[str], quick: bool, compile: bool = False) -> None:
        Peers.contenders.clear()
        gc.collect()
        device = start_ranks().device
        made = make_workload(workload, quick, device)
        Peers.contenders |= {name: peer(name, made, device, compile) for name in names}

    @staticmethod
    def run(name: str, method: str, *args: Any) -> Any:
        return getattr(Peers.contenders[name], method)(*args)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self._peers = Peers()
        self.options, self.mesh, self.close = options, start_ranks(), self._peers.close

    def workloads(self) -> Iterator[tuple[str, Workload]]:
        for name in WORKLOADS:
            if re.search(self.options.only, name):
                gc.collect()
                yield name, make_workload(name, self.options.quick, self.mesh.device)

    def timed(self, steps: dict[str, Callable[[], tuple[float, float]]], same_loss: bool = True) -> Results:
        """Every contender takes the same number of steps."""
        losses: dict[str, float] = {}

        def turn(name: str) -> float:
            seconds, losses[name] = steps[name]()
            return seconds

        for _ in range(2):  # planning, compiling, and DDP's second layout of its buckets
            seconds = sum(map(turn, steps))
        rounds = [max(self.options.rounds, min(int(self.options.seconds / seconds), 100))]
        dist.broadcast_object_list(rounds)
        times = interleaved({name: functools.partial(turn, name) for name in steps}, rounds[0], True)
        if same_loss and max(losses.values()) - min(losses.values()) > 1e-3 * max(*losses.values(), 0.1):
            raise AssertionError(f"The contenders reached different losses: {losses}")
        return {name: times[name] | {"loss": losses[name], "rounds": rounds[0]} for name in steps}

    def peers(self, compile: bool = False) -> Results:
        results = {}
        for name, workload in self.workloads():
            self._peers.call(Peers.build, name, workload.peers, self.options.quick, compile)
            steps = {"funcpar": ours(workload, self.mesh, compile=compile).timed}
            steps |= {
                each: functools.partial(self._peers.call, Peers.run, each, "timed") for each in workload.peers
            }
            results[name] = rows = self.timed(steps, workload.same_loss)
            say(name)
            for each, row in rows.items():
                row["ratio"] = row["median"] / rows["funcpar"]["median"]
                say(f"  {each:18}{spread(row)}  {row['ratio']:.2f} of funcpar's time, loss {row['loss']:.5f}")
            del steps
        return results

    def compiled(self) -> Results:
        return self.peers(compile=True)

    def memory(self) -> Results:
        results: Results = {}
        for name, workload in self.workloads():
            results[name] = rows = {}
            for label, limit in (("funcpar", None), ("funcpar, tightest", self._tightest(workload))):
                contender = ours(workload, self.mesh, memory_limit=limit)
                rows[label] = {"bytes": contender.peak(self.mesh.device), "limit": limit}
                rows[label]["predicted"] = contender.plan().peak_memory
            for each in dict.fromkeys((workload.peers[0], "FSDP2")):
                self._peers.call(Peers.build, name, [each], self.options.quick)
                rows[each] = {"bytes": self._peers.call(Peers.run, each, "peak", self.mesh.device)}
            say(name)
            for each, row in rows.items():
                said = f", {row['bytes'] / row['predicted']:.3f} of the prediction" if "limit" in row else ""
                said += f", {row['bytes'] / row['limit']:.3f} of the limit" if row.get("limit") else ""
                say(f"  {each:18}{row['bytes'] / 2**20:7.0f} MiB{said}")
        return results

    def _tightest(self, workload: Workload) -> int:
        try:
            ours(workload, self.mesh, memory_limit=1).plan()
        except funcpar.Error as error:
            return int(re.findall(r"\((\d+) bytes\)", str(error))[0])
        raise AssertionError("A plan fits in one byte.")

    def model(self) -> Results:
        hardware = funcpar.Hardware.measure(self.mesh)
        mesh, plans = Mesh(**self.mesh.shape, hardware=hardware), {}
        say(hardware)
        for name, workload in self.workloads():
            layouts = {"free": None} | pins(workload)
            contenders = {each: ours(workload, mesh, in_specs=specs) for each, specs in layouts.items()}
            plans[name] = rows = self.timed({each: contender.timed for each, contender in contenders.items()})
            say(name)
            for each, row in rows.items():
                row["predicted"] = contenders[each].plan().time
                say(f"  {each:18}{spread(row)}  predicted {row['predicted']:.3f} s")
            del contenders
        pinned = [[row for each, row in rows.items() if each != "free"] for rows in plans.values()]
        error = statistics.median(
            abs(row["predicted"] / row["median"] - 1) for rows in pinned for row in rows
        )
        free = {
            n: plans[n]["free"]["median"] / min(r["median"] for r in rows) for n, rows in zip(plans, pinned)
        }
        say(f"median error {error:.1%}; the free plan over the fastest pinned one: {free}")
        return {"hardware": dataclasses.asdict(hardware), "plans": plans, "error": error, "free": free}

    def overhead(self) -> Results:
        """A call with 500 tensors in and out, against the program that it runs."""
        results = {}
        for label, donated in (("kept", ()), ("donated", (0,))):
            step = funcpar.shard(
                lambda xs: {name: x + 1 for name, x in xs.items()},
                self.mesh,
                in_specs=P(AXIS),
                donate_argnums=donated,
            )
            state = [step({f"layer.{i}.weight": torch.zeros(16, 4) for i in range(500)})]
            entry = step._cache.entry(funcpar.api.arguments.Arguments((state[0],), {}, ["xs"]))
            program = entry.program(funcpar.runtime.ranks_of(self.mesh))
            pieces = [[[x.to_local().clone()] for x in state[0].values()]]
            times = interleaved(
                {
                    "call": lambda: state.append(step(state.pop())),  # noqa: B023
                    "program": lambda: pieces.append(program(pieces.pop())),  # noqa: B023
                },
                300,
            )
            results[label] = times | {"over": times["call"]["median"] - times["program"]["median"]}
            over, alone = results[label]["over"], times["program"]["median"]
            say(f"{label}: {over * 1e3:.2f} ms over the program's {alone * 1e3:.2f} ms")
        return results


def spread(row: Results) -> str:
    return f"{row['median']:.3f} s ({row['least']:.3f} to {row['most']:.3f})"


def say(text: Any) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parts = ["peers", "compiled", "memory", "model", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART", help=", ".join(parts))
    parser.add_argument("--only", default="", help="a pattern for the workloads' names")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest timed steps")
    parser.add_argument("--seconds", type=float, default=30, help="short steps are timed for this long")
    parser.add_argument("--quick", action="store_true", help="tiny models, to check the script")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the results file")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is none of {', '.join(parts)}")
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch this with torchrun")
    bench = Bench(options)
    name = f"step_time_{bench.mesh.device.type}"
    for part in options.parts:
        found, path = getattr(bench, part)(), options.results / f"{name}.json"
        if dist.get_rank() == 0 and not (options.quick and options.results == RESULTS):
            part += ", malloc tuned for all" * ("MALLOC_MMAP_MAX_" in os.environ)
            results = json.loads(path.read_text())["results"] if path.exists() else {}
            write_results(name, results | {part: results.get(part, {}) | found}, options.results)
    bench.close()


if __name__ == "__main__":
    main()
