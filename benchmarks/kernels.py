"""Times the fused ops, forward and backward, on GPT-2's and ResNet-50's shapes and a few odd ones.

    python benchmarks/kernels.py [--device cpu|cuda] [--ops NAME ...] [--quick] [--out FOLDER]

On a GPU the Triton kernels meet eager PyTorch (cuDNN for batch norm), `torch.compile` and a plain copy. The
targets: 90% of the copy's bandwidth from 32 MB up, never slower than `torch.compile`, and faster than eager
by 90% of the ratio of bytes moved. Those are device times, of CUDA graphs replayed on a cold cache. The time
of plain calls, which includes Python's, is given beside them.

On a CPU the PyTorch path meets eager. The target: no more kept for backward than `kernel_cases.py` says.
Time has no target there. It is CPU time on one thread, with the two sides taking turns.

Each device writes `kernels_<device>.json` and a plot. `--quick` has one shape, and writes only to `--out`.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from kernel_cases import (
    CASES,
    RESULTS,
    Case,
    Function,
    dtype_name,
    environment,
    gradients,
    kept_bytes,
    write_results,
)
from kernel_traffic import PASSES, eager_bytes
from torch import Tensor

Row = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

GPU_SHARE = 0.9
LARGE = 32e6

_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.float16, torch.bfloat16)}
# Sequences of 1,024 tokens and images in a batch: what each kind of device would train on.
_BATCHES = {"cpu": (2, 16), "cuda": (32, 256)}


def shapes_of(name: str, device: str, quick: bool) -> Shapes:
    if quick:
        return {"quick": (2, 8, 8, 64)}
    sequences, images = _BATCHES[device]
    if name.startswith("bias"):
        width = 3072 if "gelu" in name else 768
        model: Shapes = {"GPT-2": (sequences, 1024, width), "GPT-2, 128 tokens": (sequences // 2, 128, width)}
        return model | {"odd": (sequences * 1024 + 3, 515), "odd, tiny": (3, 33, 65)}
    # A bottleneck's sum has four times the channels of the batch norms inside it.
    width = 256 if "add" in name else 64
    model = {f"ResNet-50, stage {i + 1}": (images, 56 >> i, 56 >> i, width << i) for i in range(4)}
    odd = {"odd": (images // 4 - 1, 100, 100, 65), "odd, 3 channels": (images + 1, 111, 111, 3)}
    return model | odd | {"odd, tiny": (3, 3, 11, 65)}


def measure_cpu(case: Case, args: list[Tensor], cotangent: Tensor, seconds: float) -> Row:
    def once(function: Function) -> tuple[float, float]:
        start = time.process_time()
        y = function(*args)
        middle = time.process_time()
        gradients(y, args, cotangent)
        return middle - start, time.process_time() - middle

    sides = {"fused": case.fused, "eager": case.eager}
    times: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    for function in sides.values():
        once(function)
    deadline = time.process_time() + seconds
    while len(times["fused"]) < 10 or time.process_time() < deadline:
        # Each side goes first as often as second, since it inherits the other's cache and heap.
        for side in "fused", "eager", "eager", "fused":
            times[side].append(once(sides[side]))
    row: Row = {
        f"{side}_us": {
            name: round(1e6 * statistics.median(each), 1) for name, each in zip(PASSES, zip(*pairs))
        }
        for side, pairs in times.items()
    }
    fused, eager = ([sum(pair) for pair in times[side]] for side in sides)
    ratios = [sum(fused[i : i + 2]) / sum(eager[i : i + 2]) for i in range(0, len(fused), 2)]
    low, ratio, high = (round(value, 3) for value in statistics.quantiles(ratios, method="inclusive"))
    kept = {side: kept_bytes(function, args) for side, function in sides.items()}
    met = {"kept": kept["fused"] <= case.least_bytes(args[0])["kept"]}
    return row | {"ratio": ratio, "quartiles": [low, high], "kept_bytes": kept, "met": met}


def _device_us(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    from triton.testing import do_bench  # It empties the L2 cache before each replay.

    return round(1e3 * do_bench(graph.replay, warmup=10, rep=100 * seconds, return_mode="median"), 2)


def _time_on_gpu(function: Function, args: list[Tensor], cotangent: Tensor, seconds: float) -> Row:
    """Each pass's device time, and the wall time of both when Python launches them."""

    def wall_us(steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            gradients(function(*args), args, cotangent)
        torch.cuda.synchronize()
        return round(1e6 * (time.perf_counter() - start) / steps, 1)

    wall_us(3)  # Compiles and tunes, which a graph's capture does not allow.
    wall, stream = wall_us(30), torch.cuda.current_stream()
    forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward, stream=stream):
        y = function(*args)
    # With a pool of its own, backward cannot reuse what forward saved, and so can be replayed alone.
    with torch.cuda.graph(backward, stream=stream):
        gradients(y, args, cotangent)
    return {"forward": _device_us(forward, seconds), "backward": _device_us(backward, seconds), "wall": wall}


def _copy_bandwidth(x: Tensor, seconds: float) -> float:
    """Bytes read and written per microsecond by a copy of the activation."""
    source, target, graph = x.detach(), torch.empty_like(x), torch.cuda.CUDAGraph()
    target.copy_(source)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        target.copy_(source)
    return 2 * x.nbytes / _device_us(graph, seconds)


def measure_gpu(case: Case, args: list[Tensor], cotangent: Tensor, seconds: float) -> Row:
    torch.compiler.reset()
    compiled = torch.compile(case.eager, fullgraph=True, dynamic=False)
    sides = {"fused": case.fused, "eager": case.eager, "compiled": compiled}
    least, moved = case.least_bytes(args[0]), eager_bytes(case, args, cotangent)
    torch.cuda.synchronize()
    # A graph cannot be captured on the default stream, and backward runs on the stream that forward had.
    with torch.cuda.stream(torch.cuda.Stream()):
        times = {side: _time_on_gpu(function, args, cotangent, seconds) for side, function in sides.items()}
        copy = _copy_bandwidth(args[0], seconds)
    return judge_gpu(times, copy, least, moved, args[0].nbytes)


def judge_gpu(
    times: dict[str, Row], copy: float, least: dict[str, int], moved: dict[str, int], size: int
) -> Row:
    """Sets the times against the targets. `least` and `moved` are the bytes of the fused op and of eager."""
    fused = times["fused"]
    share = {name: round(least[name] / fused[name] / copy, 3) for name in PASSES}
    met = {
        "bandwidth": size < LARGE or min(share.values()) >= GPU_SHARE,
        "compiled": all(fused[name] <= times["compiled"][name] for name in PASSES),
        "eager": all(times["eager"][n] / fused[n] >= GPU_SHARE * moved[n] / least[n] for n in PASSES),
    }
    both = {side: sum(found[name] for name in PASSES) for side, found in times.items()}
    return {f"{side}_us": found for side, found in times.items()} | {
        "copy_gb_per_s": round(copy / 1e3),
        "share_of_copy": share,
        "eager_bytes_ratio": {name: round(moved[name] / least[name], 3) for name in PASSES},
        "ratio": round(both["fused"] / both["eager"], 3),
        "compiled_ratio": round(both["compiled"] / both["eager"], 3),
        "met": met,
    }


def run(device: str, names: Sequence[str], quick: bool) -> Iterator[Row]:
    measure: Callable[..., Row] = measure_cpu if device == "cpu" else measure_gpu
    for name in names:
        for label, shape in shapes_of(name, device, quick).items():
            for dtype in _DTYPES[device]:
                torch.manual_seed(0)
                found = measure(CASES[name], *CASES[name].make(shape, dtype, device), 0.05 if quick else 1.0)
                row = {"op": name, "case": label, "shape": shape, "dtype": dtype_name(dtype), **found}
                print(describe(row), flush=True)
                yield row


def describe(row: Row) -> str:
    times = [
        f"{side} {row[key]['forward']:8.0f} +{row[key]['backward']:8.0f} us"
        for side in ("fused", "eager", "compiled")
        if (key := f"{side}_us") in row
    ]
    if share := row.get("share_of_copy"):
        times.append(f"{share['forward']:.0%} and {share['backward']:.0%} of a copy")
    missed = ", ".join(target for target, met in row["met"].items() if not met)
    what = f"{row['op']:20}{'x'.join(map(str, row['shape'])):16}{row['dtype']:9}"
    return f"{what}{'  '.join(times)}  {row['ratio']:.2f} of eager" + (f"  MISSES {missed}" if missed else "")


def plot(rows: list[Row], device: str, path: Path) -> None:
    """One bar for each measurement: its time over eager's and, on a GPU, its share of a copy's bandwidth."""
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(f"{row['op']}: {row['case']}" for row in rows))
    dtypes = list(dict.fromkeys(row["dtype"] for row in rows))
    panels: list[tuple[str, Callable[[Row], float], float]] = [
        ("forward and backward: time over eager's", lambda row: row["ratio"], 1)
    ]
    if device == "cuda":
        panels += [
            ("time over torch.compile's", lambda row: row["ratio"] / row["compiled_ratio"], 1),
            (
                "slower pass: share of a copy's bandwidth",
                lambda row: min(row["share_of_copy"].values()),
                GPU_SHARE,
            ),
        ]
    figure = Figure(figsize=(4 + 4.5 * len(panels), 1.5 + 0.25 * len(labels)), layout="constrained")
    height = 0.8 / len(dtypes)
    for axes, (title, value, target) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels
    ):
        for index, dtype in enumerate(dtypes):
            values = [value(row) for row in rows if row["dtype"] == dtype]
            axes.barh(
                [at - 0.4 + (index + 0.5) * height for at in range(len(labels))], values, height, label=dtype
            )
        axes.axvline(
            target,
            color="black",
            linestyle="--",
            linewidth=1,
            label="target" if device == "cuda" else "eager",
        )
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
    figure.axes[0].legend()
    figure.suptitle(str(environment()["cpu" if device == "cpu" else "gpu"]))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=list(_DTYPES), help="by default, both")
    parser.add_argument(
        "--ops", nargs="+", choices=list(CASES), help="like --quick, this writes only to --out"
    )
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    out = options.out or (None if options.quick or options.ops else RESULTS)
    torch.set_num_threads(1)
    for device in [options.device] if options.device else _DTYPES:
        path = out / f"kernels_{device}.json" if out else None
        if device == "cuda" and not torch.cuda.is_available():
            print("GPU: not measured, because there is none.")
            if path and not path.exists():  # An earlier run's figures are worth more than this line.
                write_results(path, {"status": "not measured"})
            continue
        rows = list(run(device, options.ops or list(CASES), options.quick))
        print(f"{device}: {sum(all(row['met'].values()) for row in rows)} of {len(rows)} meet every target.")
        if path:
            write_results(path, {"status": "measured", "environment": environment(), "rows": rows})
            if importlib.util.find_spec("matplotlib"):
                plot(rows, device, path.with_suffix(".png"))
            else:
                print("No plot, because matplotlib is not installed.")


if __name__ == "__main__":
    main()
