"""What a training step costs on CUDA, against its targets.

    python benchmarks/gpu_step.py [PART ...]

Each part runs in a process of its own: on real cards if there are enough, and otherwise on the mock card of
tests/mock_gpu. The mock counts launches, syncs and bytes. It gives the host's CPU time, but no GPU's time.
"""

import argparse
import importlib
import json
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

HERE = Path(__file__).resolve().parent


class Part(NamedTuple):
    """One case and its target. The function named `function`, in `module` of this folder, measures it."""

    case: str
    target: str
    module: str
    function: str
    verdict: Callable[[Any], tuple[bool, str]]
    """Takes the measurements, and returns whether the target is met and the figures that decide it."""
    cards: int = 1


def _gpt2_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    ours, eager = found["one card"]["funcpar.shard"], found["one card"]["eager"]
    met = ours["launches"] <= eager["launches"] and ours["host_ms"] <= eager["host_ms"] and not ours["syncs"]
    return met, (
        f"{ours['launches']} launches against {eager['launches']}, {ours['host_ms']:.1f} ms of the host "
        f"against {eager['host_ms']:.1f}, {ours['syncs']} syncs"
    )


def _peers_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    """Both of funcpar's ways must meet every target. Without Liger, one cannot be shown to be met."""
    rows = found["contenders"]
    ours, compiled = [rows["funcpar.shard"], rows["funcpar.shard_module"]], rows["torch.compile"]
    targets = [
        ("launches", "{} and {} launches against {}", operator.le, compiled),
        ("host_ms", "{:.1f} and {:.1f} ms of the host against {:.1f}", operator.le, compiled),
        ("peak_gib", "peaks of {:.1f} and {:.1f} GiB against {:.1f}", operator.lt, compiled),
        ("moved_gb", "{:.1f} and {:.1f} GB moved against {:.1f}", operator.le, rows.get("Liger Kernel")),
    ]
    met, figures = True, []
    for column, text, holds, peer in targets:
        if peer is None:
            met = False
            figures.append("bytes not compared, since Liger Kernel is not installed")
            continue
        is_met = all(holds(row[column], peer[column]) for row in ours)
        met = met and is_met
        figures.append(text.format(*(row[column] for row in (*ours, peer))) + ("" if is_met else " (missed)"))
    return met, f"`shard` and `shard_module`: {'; '.join(figures)}"


def _fused_call_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    times = {op: row["in_plan_us"] for op, row in found.items()}
    slowest = max(times, key=times.__getitem__)
    return times[slowest] <= 20, f"{min(times.values()):.1f} to {times[slowest]:.1f} us ({slowest})"


def _llama_batch_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    ours = {name: found[name] for name in ("shard", "shard_module")}
    met = all(row["fits"] and abs(row["allocated_over_planned"] - 1) <= 0.03 for row in ours.values())
    return met, "; ".join(f"`{name}`: {_memory_figures(row)}" for name, row in ours.items())


def _llama_long_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    return found["shard_module"]["fits"], _memory_figures(found["shard_module"])


def _lengths_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    figures = "{extra_ms:.1f} ms more than the {repeated_ms:.0f} of a repeated length; {captures} captures"
    return found["extra_ms"] <= 20, figures.format(**found)


def _memory_figures(row: dict[str, Any]) -> str:
    if not row["fits"]:
        return f"out of memory in step {row['steps'] + 1}"
    return "{steps} steps in {allocated_gib:.1f} GiB, {allocated_over_planned:.3f} of the plan's".format(
        **row
    )


def _agreement_verdict(found: dict[str, Any]) -> tuple[bool, str]:
    ratio, small, large = (found[key]["busiest_rank_cpu_ms"] for key in ("ratio", "4", "32"))
    return ratio <= 3, f"{large:.2f} ms of CPU a step against {small:.2f}, which is {ratio:.1f} times"


_PEERS_TARGET = (
    "No more launches and no more host time than `torch.compile`, and a lower peak; no more bytes outside "
    "matmuls and attention than Liger Kernel"
)
PARTS = {
    "gpt2": Part(
        "GPT-2, dropout on, bfloat16, 8 x 1,024, AdamW",
        "No more launches and no more host time than eager; no sync",
        "gpu_host",
        "measure_gpt2",
        _gpt2_verdict,
    ),
    "llama-1b": Part(
        "Llama-3.2-1B, bfloat16, 4 x 2,048, AdamW",
        _PEERS_TARGET,
        "gpu_peers",
        "measure_llama",
        _peers_verdict,
    ),
    "gemma-1b": Part(
        "Gemma 3 1B, bfloat16, 4 x 2,048, AdamW", _PEERS_TARGET, "gpu_peers", "measure_gemma", _peers_verdict
    ),
    "fused-call": Part(
        "A fused op's call inside a plan",
        "At most 20 us of the host",
        "gpu_host",
        "measure_fused_calls",
        _fused_call_verdict,
    ),
    "llama-batch": Part(
        "Llama-3-8B, 16 x 8,192 tokens on 8 cards, default limit, through `shard` and `shard_module`",
        "10 steps without running out of memory; allocated peak within 3% of the plan's",
        "gpu_memory",
        "measure_batch",
        _llama_batch_verdict,
        cards=8,
    ),
    "llama-long": Part(
        "Llama-3-8B, one sequence of 131,072 tokens on 8 cards, through `shard_module`",
        "Fits",
        "gpu_memory",
        "measure_long",
        _llama_long_verdict,
        cards=8,
    ),
    "llama-lengths": Part(
        "Llama-3-8B, 8 padded sequences on 8 cards through `shard_module`, at a length never seen",
        "At most 20 ms more of the host",
        "gpu_lengths",
        "measure",
        _lengths_verdict,
        cards=8,
    ),
    "agreement": Part(
        "The agreement, 32 ranks",
        "At most 3 times its cost at 4",
        "agreement",
        "measure",
        _agreement_verdict,
        cards=0,
    ),
}


def measure_here(part: Part, into: Path) -> None:
    sys.path += [str(HERE.parent)]  # for tests.mock_gpu
    found = getattr(importlib.import_module(part.module), part.function)()
    if os.environ.get("RANK", "0") == "0":
        into.write_text(json.dumps(found))


def launcher_of(part: Part, real_cards: int) -> tuple[str, list[str]]:
    """Returns what kind of figures the part gives here, and the arguments of Python that start it."""
    if not part.cards:
        return "CPU time, measured", []
    if real_cards < part.cards:
        return "counts on the mock card", ["-m", "tests.mock_gpu", "--no-values"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={part.cards}"]
    return f"measured on {part.cards} x {torch.cuda.get_device_name()}", torchrun if part.cards > 1 else []


def measure_apart(name: str, launcher: list[str]) -> Any:
    """Runs the part in a process of its own. Returns its measurements, or None if it failed."""
    with tempfile.TemporaryDirectory() as folder:
        into = Path(folder, "found.json")
        command = [sys.executable, *launcher, str(HERE / "gpu_step.py"), name, "--into", str(into)]
        failed = subprocess.run(command, cwd=HERE.parent, check=False).returncode
        return None if failed else json.loads(into.read_text())


def main(names: list[str], folder: Path) -> bool:
    """Measures these parts, and keeps the others' earlier results. Returns whether all of them ran."""
    from measuring import write_results

    real_cards = 0 if "MOCK_GPU" in os.environ else torch.cuda.device_count()
    stem = "gpu_step_cuda" if real_cards else "gpu_step_mock"
    earlier = folder / f"{stem}.json"
    results = json.loads(earlier.read_text())["results"] if earlier.exists() else {}
    rows, all_ran = [], True
    for name in names:
        part = PARTS[name]
        source, launcher = launcher_of(part, real_cards)
        print(f"\n{name}: {source}", flush=True)
        if (found := measure_apart(name, launcher)) is None:
            all_ran = False
            rows.append((part.case, part.target, "It failed to run", source, "no"))
            continue
        met, figures = part.verdict(found)
        results[name] = {"case": part.case, "target": part.target, "source": source, "met": met, **found}
        write_results(stem, results, folder)
        rows.append((part.case, part.target, figures, source, "yes" if met else "no"))
    header = ("case", "target", "found", "source", "met")
    print()
    for row in (header, ("---",) * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    if real_cards < max(PARTS[name].cards for name in names):
        print("\nCounts are not timings. Host time on the mock is CPU time, without the driver's share.")
    return all_ran


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="the folder for the results")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if options.into:
        measure_here(PARTS[options.parts[0]], options.into)
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        sys.exit(not main(options.parts or list(PARTS), options.out))
