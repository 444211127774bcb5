"""Counts the bytes that the Triton source moves, and reads what it compiles to. It needs no GPU.

    python benchmarks/kernel_traffic.py [--ops NAME ...] [--quick] [--out FOLDER]

Traffic: Triton's interpreter runs each launch at a GPU's default tile, and counts every load and store,
partial sums included. Vectors of size C, which stay in cache, are left out. The target is within 3% of the
fewest bytes in `kernel_cases.py`. Eager's figure is the operands and results of the ATen ops that a GPU runs.
For the ops of `language_cases.py`, Liger Kernel's source is counted in the same way, if it is installed. On a
CPU it sums a weight's gradient in one strip, so the partial sums that it has on a GPU are not in its figure.

Code: every kernel is compiled at every tile of its autotuning space, for four GPUs. The target is no spills,
and 128-bit loads and stores for every matrix of an aligned size.

It writes `kernel_traffic.json`. `--quick` compiles one tile for one GPU, and writes only to `--out`. So does
`--ops`, which keeps the other ops' rows if that folder has the file.
"""

import argparse
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from kernel_cases import CASES, RESULTS, Case, dtype_name, environment, gradients, is_vector, write_results
from language_cases import LANGUAGE_CASES, Function, Operands, Shape
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcpar._torch.tracing import TorchDispatchMode
from funcpar.cli.check.peers import has_liger
from funcpar.core.nested import tensors_in
from funcpar.ops.backends import use

Row = dict[str, Any]
PASSES = ("forward", "backward")
TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")
LIMIT = 1.03


class _GpuDropout(TorchFunctionMode):
    """Dropout as a GPU runs it: one op with a bool mask, where a CPU has three and a float mask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **(kwargs or {}))


class _OpBytes(TorchDispatchMode):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels, self.total = channels, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace != "aten" or "empty" in op.name():  # A fused op's launches are counted apart.
            return result
        read, written = (
            sum(x.nbytes for x in tensors_in(side) if not is_vector(x, self.channels))
            for side in (args, result)
        )
        # Batch norm can write nothing before it has reduced everything, so it reads its operands twice.
        self.total += 0 if op.is_view else read * (2 if "batch_norm" in op.name() else 1) + written
        return result


def eager_bytes(case: Case, args: Sequence[Tensor], cotangent: Tensor) -> dict[str, int]:
    with _GpuDropout(), _OpBytes(args[0].shape[-1]) as forward:
        y = case.eager(*args)
    with _OpBytes(args[0].shape[-1]) as backward:
        gradients(y, args, cotangent)
    return {"forward": forward.total, "backward": backward.total}


def launch_bytes(launch: Any, channels: int) -> int:
    """Interprets a launch, and returns what it loads and stores, without the vectors."""
    from funcpar.triton_kernels.interpreter import Traffic

    traffic = Traffic()
    traffic(launch)
    return sum(
        moved
        for name, moved in (traffic.loaded + traffic.stored).items()
        if name == "partials" or not is_vector(launch.args[name], channels)
    )


def fused_bytes(case: Case, args: Sequence[Tensor], cotangent: Tensor) -> dict[str, int]:
    totals: list[int] = []

    def count(launch: Any) -> None:
        totals[-1] += launch_bytes(launch, args[0].shape[-1])

    with use(count):
        totals.append(0)
        y = case.fused(*args)
        totals.append(0)
        gradients(y, args, cotangent)
    return dict(zip(PASSES, totals))


def _cotangents(results: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the results that have gradients, and a gradient for each. A loss's is 1, as in training."""
    learned = [y for y in tensors_in(results) if y.requires_grad]
    return learned, [torch.randn_like(y) if y.ndim else torch.ones_like(y) for y in learned]


def language_bytes(function: Function, operands: Operands, redirect: Callable[..., Any]) -> dict[str, int]:
    """Returns what each pass moves, in Triton kernels and in any ATen ops around them.

    `redirect(runner)` is a context in which the function's launches go to the runner.
    """
    channels = operands.args[0].shape[-1]
    counter = _OpBytes(channels)

    def count(launch: Any) -> None:
        before = counter.total  # The interpreter has ATen ops of its own, which must not count.
        counter.total = launch_bytes(launch, channels) + before

    with redirect(count):
        with counter:
            results = function(*operands.args)
        forward = counter.total
        learned, cotangents = _cotangents(results)
        with counter:
            gradients(learned, operands.args, cotangents)
    return {"forward": forward, "backward": counter.total - forward}


def _traffic_row(name: str, shape: Shape, dtype: torch.dtype, size: int, sides: dict[str, Row]) -> Row:
    """Judges and prints one row. `sides` has each contender's bytes for each pass, and `size` is N."""
    fused, least = sides["fused"], sides["least"]
    row: Row = {"op": name, "shape": shape, "dtype": dtype_name(dtype)}
    line = f"{name:20}{'x'.join(map(str, shape)):13}{row['dtype']:9}"
    for part in PASSES:
        row[part] = {side: round(moved[part] / size, 4) for side, moved in sides.items()}
        line += f"  {part} " + ", ".join(f"{side} {n:.3f}N" for side, n in row[part].items())
    row["excess"] = round(max(fused[part] / least[part] for part in PASSES) - 1, 4)
    # Fewer bytes than the fewest possible would mean that a launch has escaped the count.
    row["met"] = all(least[part] <= fused[part] <= LIMIT * least[part] for part in PASSES)
    print(f"{line}  {row['excess']:+.1%}{'' if row['met'] else '  MISSES'}", flush=True)
    return row


def _dtypes(name: str, quick: bool) -> Sequence[torch.dtype]:
    dtypes = LANGUAGE_CASES[name].dtypes if name in LANGUAGE_CASES else (torch.float32, torch.bfloat16)
    return dtypes[-1:] if quick else dtypes


def traffic_rows(names: Sequence[str], quick: bool) -> Iterator[Row]:
    for name in names:
        yield from _language_traffic(name, quick) if name in LANGUAGE_CASES else _traffic(name, quick)


def _traffic(name: str, quick: bool) -> Iterator[Row]:
    case = CASES[name]
    # The interpreter is slow, and the share of partial sums goes by a strip's height, not by the size.
    for shape in [(1, 16, 16, 64)] if quick else [(2, 16, 32, 256), (1, 33, 31, 65)]:
        for dtype in _dtypes(name, quick):
            args, cotangent = case.make(shape, dtype)
            sides = {
                "fused": fused_bytes(case, args, cotangent),
                "least": case.least_bytes(args[0]),
                "eager": eager_bytes(case, args, cotangent),
            }
            yield _traffic_row(name, shape, dtype, args[0].nbytes, sides)


def _language_traffic(name: str, quick: bool) -> Iterator[Row]:
    from foreign_launches import sent_to

    case = LANGUAGE_CASES[name]
    for shape in case.shapes[:1] if quick else case.shapes:
        for dtype in _dtypes(name, quick):
            operands = case.make(shape, dtype)
            size = operands.activation_bytes
            sides = {
                "fused": language_bytes(case.fused, operands, use),
                "least": {"forward": case.forward * size, "backward": case.backward * size},
                "eager": language_bytes(case.eager, operands, use),
            }
            if has_liger():  # It goes last, because it overwrites operands.
                sides["liger"] = language_bytes(case.liger, operands, sent_to)
            yield _traffic_row(name, shape, dtype, size, sides)


def code_rows(names: Sequence[str], quick: bool) -> Iterator[Row]:
    """One row for each op, shape, kernel, GPU and dtype, with the worst figures over its tiles."""
    for name in names:
        shapes = LANGUAGE_CASES[name].shapes if name in LANGUAGE_CASES else [(8, 32, 32, 256)]
        targets = TARGETS[1:2] if quick else TARGETS
        for shape, target, dtype in itertools.product(
            shapes[:1] if quick else shapes, targets, _dtypes(name, quick)
        ):
            if name in LANGUAGE_CASES:
                launches, elements = language_launches(name, shape, dtype)
            else:
                launches, elements = launches_of(CASES[name], shape, dtype), math.prod(shape)
            for launch in launches:
                row = {"op": name, "shape": shape, "target": target, "dtype": dtype_name(dtype)}
                row |= inspect(launch, target, elements, every_tile=not quick)
                print(
                    f"{name:20}{'x'.join(map(str, shape)):13}{row['kernel']:27}{target:8}{row['dtype']:9}"
                    f"{row['registers']:4} registers, {row['spilled_bytes']} bytes spilled, "
                    f"widest load {row['widest_load']}, "
                    f"store {row['widest_store']}{'' if row['met'] else '  MISSES'}",
                    flush=True,
                )
                yield row


def language_launches(name: str, shape: Shape, dtype: torch.dtype) -> tuple[list[Any], int]:
    """Returns the launches of both passes, and the number of elements in the smallest activation."""
    launches: list[Any] = []
    args = LANGUAGE_CASES[name].make(shape, dtype).args
    with use(launches.append):
        learned, cotangents = _cotangents(LANGUAGE_CASES[name].fused(*args))
        gradients(learned, args, cotangents)
    return launches, min(x.numel() for x in (args[0], *learned) if x.ndim)


def launches_of(case: Case, shape: Sequence[int], dtype: torch.dtype) -> list[Any]:
    launches: list[Any] = []
    args, cotangent = case.make(shape, dtype)
    with use(launches.append):
        gradients(case.fused(*args), args, cotangent)
    return launches


def inspect(launch: Any, target: str, elements: int, every_tile: bool) -> Row:
    from funcpar.triton_kernels.aot import Compiler

    compiler = Compiler(target, every_tile=every_tile)
    compiler(launch)
    matrix_bits = sum(8 * x.itemsize for x in launch.tensors.values() if x.numel() >= elements)
    # A tile of `rope` has both features of each pair, for several heads.
    depth = 2 * launch.args["TILE_HEADS"] if "TILE_HEADS" in launch.args else 1

    def is_wide(kernel: Any) -> bool:
        """Whether a thread's 128-bit accesses are enough to cover its share of every matrix's tile."""
        threads = kernel.tile.warps * compiler.target.warp_size
        share = depth * kernel.tile.rows * kernel.tile.cols // threads
        accesses: Counter[int] = kernel.loads + kernel.stores
        return sum(bits * count for bits, count in accesses.items() if bits >= 128) >= share * matrix_bits

    kernels = compiler.compiled
    spilled, wide = max(kernel.spilled_bytes for kernel in kernels), all(map(is_wide, kernels))
    return {
        "kernel": kernels[0].name,
        "tiles": len(kernels),
        "registers": max(kernel.registers for kernel in kernels),
        "spilled_bytes": spilled,
        "widest_load": min(max(kernel.loads) for kernel in kernels),
        "widest_store": min(max(kernel.stores) for kernel in kernels),
        "matrices_128_bit": wide if matrix_bits else None,
        "met": wide and spilled == 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    every_op = [*CASES, *LANGUAGE_CASES]
    parser.add_argument("--ops", nargs="+", choices=every_op, help="like --quick, this writes only to --out")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    names = options.ops or every_op
    if not has_liger() and LANGUAGE_CASES.keys() & names:
        print("Liger Kernel is not installed, and is left out.")
    found = {
        "traffic": list(traffic_rows(names, options.quick)),
        "code": list(code_rows(names, options.quick)),
    }
    for section, rows in found.items():
        print(f"{section}: {sum(row['met'] for row in rows)} of {len(rows)} meet the target.")
    if out := options.out or (None if options.quick or options.ops else RESULTS):
        path = out / "kernel_traffic.json"
        if options.ops and path.exists():
            earlier = json.loads(path.read_text())
            for section, rows in found.items():
                rows += [row for row in earlier[section] if row["op"] not in names]
                rows.sort(key=lambda row: every_op.index(row["op"]))
        write_results(path, {"environment": environment(), **found})


if __name__ == "__main__":
    main()
