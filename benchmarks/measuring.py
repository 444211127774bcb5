"""What the benchmarks of whole steps share: the step, interleaved timing, peak memory and results files."""

import argparse
import ctypes
import json
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import funcpar

# transformers imports a package called `kernels`, and would find the benchmark of that name in this folder.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]

RESULTS = Path(__file__).parent / "results"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def share_allocator_settings() -> str:
    """Gives every contender in this process the same settings of `malloc`, and returns a description of them.

    On a CPU funcpar has glibc keep freed buffers while a plan runs, which would speed it up and not its
    peers. So this makes the same setting for the whole process. Call it before any plan has run.
    """
    if platform.libc_ver()[0] != "glibc":
        return "the C library's defaults"
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if is_tuned:
        return "glibc as the environment tunes it"
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    # glibc has read the environment by now. The variable only tells funcpar to leave the settings alone.
    os.environ["MALLOC_MMAP_MAX_"] = "0"
    return "glibc keeps every freed buffer"


def adamw_step(
    model: torch.nn.Module, loss: Callable[..., torch.Tensor] | None = None
) -> tuple[Callable[..., Any], dict[str, torch.Tensor], Any]:
    """Returns a whole training step of the model, with its first parameters and optimizer state.

    `loss(run, batch)` computes the loss, where `run` calls the model. The default is a language model's.
    """
    optimizer = funcpar.optim.adamw(1e-4)

    def loss_fn(params: Any, batch: Any) -> torch.Tensor:
        def run(*args: Any, **kwargs: Any) -> Any:
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            return torch.func.functional_call(model, (params, buffers), args, kwargs)

        return loss(run, batch) if loss else run(batch, labels=batch, use_cache=False).loss

    def train_step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, torch.Tensor]:
        grads, value = torch.func.grad_and_value(loss_fn)(params, batch)
        return *optimizer.update(params, grads, state), value

    params = {name: p.detach() for name, p in model.named_parameters()}
    return train_step, params, optimizer.init(params)


def interleaved(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, self_timed: bool = False
) -> dict[str, dict[str, float]]:
    """Times each contender `rounds` times after one warm-up call, and returns a `summarise` of its seconds.

    The contenders take turns, so that the machine's noise affects all alike. If `self_timed`, each call
    returns its own seconds.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds + 1):
        order.reverse()
        for name in order:
            start = time.perf_counter()
            returned = contenders[name]()
            times[name].append(returned if self_timed else time.perf_counter() - start)
            del returned
    return {name: summarise(seconds[1:]) for name, seconds in times.items()}


def host_seconds(step: Callable[[], Any]) -> float:
    """Returns how long the host takes to queue the step, starting from an idle card.

    On the mock card that is CPU time, which other processes disturb less. On a real card it is wall time,
    because the driver spins while it waits.
    """
    clock = time.process_time if "MOCK_GPU" in os.environ else time.perf_counter
    torch.cuda.synchronize()
    start = clock()
    step()
    return clock() - start


def summarise(times: Sequence[float]) -> dict[str, float]:
    """Returns the median of the times, their range, and a 95% confidence interval for the median.

    The interval runs from `low` to `high`, and assumes nothing about the distribution. With fewer than six
    times no such interval exists, and it is their whole range.
    """
    ordered, count = sorted(times), len(times)
    # Each time falls below the true median with probability 1/2, so the number that do is binomial.
    left_out = 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) / 2**count <= 0.025:
        left_out += 1
    return {
        "median": statistics.median(ordered),
        "least": ordered[0],
        "most": ordered[-1],
        "low": ordered[left_out],
        "high": ordered[-1 - left_out],
    }


def peak_bytes(run: Callable[[], Any], device: torch.device | None = None) -> int:
    """Returns the most bytes that the device's allocator holds during `run()`, beyond what it held before."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def write_results(name: str, results: Any, folder: Path = RESULTS) -> None:
    """Writes the results to `<name>.json` in the folder, with a description of this machine."""
    machine = {"processor": _processor(), "cores": os.cpu_count(), "torch": torch.__version__}
    if torch.cuda.is_initialized():
        machine["gpu"] = torch.cuda.get_device_name()
    text = json.dumps({"machine": machine, "results": results}, indent=1)
    (folder / f"{name}.json").write_text(text + "\n")


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if "model name" in line:
                return line.partition(": ")[2]
    return platform.processor()


def run_part(name: str, parts: Sequence[Callable[[], Any]], description: str | None) -> None:
    """Runs the part of a benchmark that the command line names, and updates its entry in the results."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=by_name)
    part = parser.parse_args().part
    found = by_name[part]()
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(found, indent=1))
        path = RESULTS / f"{name}.json"
        earlier = json.loads(path.read_text())["results"] if path.exists() else {}
        write_results(name, earlier | {part: found})
