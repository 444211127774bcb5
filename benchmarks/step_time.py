"""Step time and memory against PyTorch's own parallelism, and the cost model against the clock.

    torchrun --nproc-per-node 2 benchmarks/step_time.py [peers] [compiled] [memory] [model] [overhead]

It runs on GPUs with NCCL if there are any, and otherwise on gloo with one thread for each rank. Each part
updates its own entry in the results file, from which `python docs/generate_figures.py` writes the manual's
tables. funcpar and its peers run in the same processes, with the same settings of `malloc`.
docs/performance.md has the method.
"""

import argparse
import dataclasses
import functools
import gc
import json
import os
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contenders import AXIS, WORKLOADS, Contender, Workload, make_workload, ours, peer, pins
from measuring import RESULTS, interleaved, share_allocator_settings, write_results

import funcpar
from funcpar import Mesh, P
from funcpar.api.running.lowered import SizedProgram
from funcpar.api.sharded import Sharded
from funcpar.runtime import ranks_of

Results = dict[str, Any]


class Bench:
    """The parts of the benchmark. Each is a method that returns its entry for the results file."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.allocator = share_allocator_settings()
        torch.set_num_threads(1)
        self.mesh = Mesh(**{AXIS: int(os.environ["WORLD_SIZE"])})

    def workloads(self) -> Iterator[tuple[str, Workload]]:
        for name in WORKLOADS:
            if re.search(self.options.only, name):
                gc.collect()
                yield name, make_workload(name, self.options.quick, self.mesh.device)

    def timed(self, contenders: dict[str, Contender], same_loss: bool = True) -> Results:
        """Times the same number of steps of each contender, and checks that they reach the same loss."""
        losses: dict[str, float] = {}

        def turn(name: str) -> float:
            seconds, losses[name] = contenders[name].timed()
            return seconds

        for _ in range(2):  # planning, compiling, and DDP's second layout of its buckets
            seconds_per_round = sum(map(turn, contenders))
        affordable = min(int(self.options.seconds / seconds_per_round), 100)
        agreed = [max(self.options.rounds, affordable)]
        dist.broadcast_object_list(agreed)
        (rounds,) = agreed
        turns = {name: functools.partial(turn, name) for name in contenders}
        times = interleaved(turns, rounds, self_timed=True)
        if same_loss and max(losses.values()) - min(losses.values()) > 1e-3 * max(*losses.values(), 0.1):
            raise AssertionError(f"The contenders reached different losses: {losses}")
        return {
            name: times[name] | {"loss": losses[name], "rounds": rounds, "allocator": self.allocator}
            for name in contenders
        }

    def peers(self, compile: bool = False) -> Results:
        """Times a step of each workload under funcpar and under each of its peers."""
        results = {}
        for name, workload in self.workloads():
            contenders = {"funcpar": ours(workload, self.mesh, compile=compile)}
            for label in workload.peers:
                contenders[label] = peer(label, workload, self.mesh.device, compile)
            results[name] = rows = self.timed(contenders, workload.same_loss)
            say(name)
            for label, row in rows.items():
                ratio = row["ratio"] = row["median"] / rows["funcpar"]["median"]
                say(f"  {label:18}{spread(row)}  {ratio:.2f} of funcpar's time, loss {row['loss']:.5f}")
            del contenders
        return results

    def compiled(self) -> Results:
        """Times the same steps as `peers`, with every contender compiled."""
        return self.peers(compile=True)

    def memory(self) -> Results:
        """Measures each workload's peak of tensor bytes, also under the tightest limit that a plan can
        meet."""
        results: Results = {}
        for name, workload in self.workloads():
            results[name] = rows = {}
            for label, limit in (("funcpar", None), ("funcpar, tightest", self._tightest(workload))):
                contender = ours(workload, self.mesh, memory_limit=limit, microbatches=1)
                rows[label] = {"bytes": contender.peak(self.mesh.device), "limit": limit}
                rows[label]["predicted"] = contender.plan().peak_memory
            for label in (workload.peers[0], "FSDP2"):
                contender = peer(label, workload, self.mesh.device, compile=False)
                rows[label] = {"bytes": contender.peak(self.mesh.device)}
            say(name)
            for label, row in rows.items():
                line = f"  {label:18}{row['bytes'] / 2**20:7.0f} MiB"
                if "predicted" in row:
                    line += f", {row['bytes'] / row['predicted']:.3f} of the prediction"
                if row.get("limit"):
                    line += f", {row['bytes'] / row['limit']:.3f} of the limit"
                say(line)
        return results

    def _tightest(self, workload: Workload) -> int:
        """Returns the least `memory_limit` that a plan without loops can meet, as the error names it."""
        try:
            ours(workload, self.mesh, memory_limit=1, microbatches=1).plan()
        except funcpar.Error as error:
            return int(re.findall(r"\((\d+) bytes\)", str(error))[0])
        raise AssertionError("A plan fits in one byte.")

    def model(self) -> Results:
        """Compares predicted and measured step times, for the free plan and for the usual layouts, pinned."""
        hardware = funcpar.Hardware.measure(self.mesh)
        mesh, plans = Mesh(**self.mesh.shape, hardware=hardware), {}
        say(hardware)
        for name, workload in self.workloads():
            layouts = {"free": None} | pins(workload)
            contenders = {each: ours(workload, mesh, in_specs=specs) for each, specs in layouts.items()}
            plans[name] = rows = self.timed(contenders)
            say(name)
            for each, row in rows.items():
                row["predicted"] = contenders[each].plan().time
                say(f"  {each:18}{spread(row)}  predicted {row['predicted']:.3f} s")
            del contenders
        errors, free = [], {}
        for name, rows in plans.items():
            pinned = [row for layout, row in rows.items() if layout != "free"]
            errors += [abs(row["predicted"] / row["median"] - 1) for row in pinned]
            free[name] = rows["free"]["median"] / min(row["median"] for row in pinned)
        error = statistics.median(errors)
        say(f"median error {error:.1%}; the free plan over the fastest pinned one: {free}")
        return {"hardware": dataclasses.asdict(hardware), "plans": plans, "error": error, "free": free}

    def overhead(self) -> Results:
        """Times a call with 500 tensors in and out, against the program that it runs."""
        results = {}
        for label, donated in (("kept", ()), ("donated", (0,))):
            step = funcpar.shard(
                lambda xs: {name: x + 1 for name, x in xs.items()},
                self.mesh,
                in_specs=P(AXIS),
                donate_argnums=donated,
            )
            state = [step({f"layer.{i}.weight": torch.zeros(16, 4) for i in range(500)})]
            program = forward_program(step, state[0])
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


def forward_program(sharded: Sharded, *args: Any) -> SizedProgram:
    """Returns the program that a call with these arguments has run."""
    cache = sharded._cache
    traced, call = cache.trace(cache.function.arguments(args, {}), will_run=True, on_all_ranks=False)
    planned = cache.plan(cache.query(traced, call))
    return cache.compile(planned, ranks_of(cache.function.mesh), call).forward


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
    parser.add_argument("--rounds", type=int, default=9, help="the fewest timed steps")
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
            results = json.loads(path.read_text())["results"] if path.exists() else {}
            write_results(name, results | {part: results.get(part, {}) | found}, options.results)


if __name__ == "__main__":
    main()
