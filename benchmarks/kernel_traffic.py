"""Counts the bytes that the Triton source moves, and reads what it compiles to. It needs no GPU.

    python benchmarks/kernel_traffic.py [--ops NAME ...] [--quick] [--out FOLDER]

Traffic: Triton's interpreter runs each launch at a GPU's default tile, and counts every load and store,
partial sums included. Vectors of size C, which stay in cache, are left out. The target is within 3% of the
fewest bytes in `kernel_cases.py`. Eager's figure is the operands and results of the ATen ops that a GPU runs.

Code: every kernel is compiled at every tile of its autotuning space, for four GPUs. The target is no spills,
and 128-bit loads and stores for every matrix of an aligned size.

It writes `kernel_traffic.json`. `--quick` compiles one tile for one GPU, and writes only to `--out`.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from kernel_cases import CASES, RESULTS, Case, dtype_name, environment, gradients, is_vector, write_results
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcpar._torch.tracing import TorchDispatchMode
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


def fused_bytes(case: Case, args: Sequence[Tensor], cotangent: Tensor) -> dict[str, int]:
    from funcpar.triton_kernels.interpreter import Traffic

    totals: list[int] = []

    def count(launch: Any) -> None:
        traffic = Traffic()
        traffic(launch)
        totals[-1] += sum(
            moved
            for name, moved in (traffic.loaded + traffic.stored).items()
            if name == "partials" or not is_vector(launch.args[name], args[0].shape[-1])
        )

    with use(count):
        totals.append(0)
        y = case.fused(*args)
        totals.append(0)
        gradients(y, args, cotangent)
    return dict(zip(PASSES, totals))


def traffic_rows(names: Sequence[str], quick: bool) -> Iterator[Row]:
    # The interpreter is slow, and the share of partial sums goes by a strip's height, not by the size.
    shapes = [(1, 16, 16, 64)] if quick else [(2, 16, 32, 256), (1, 33, 31, 65)]
    for name in names:
        for shape in shapes:
            for dtype in (torch.bfloat16,) if quick else (torch.float32, torch.bfloat16):
                case = CASES[name]
                args, cotangent = case.make(shape, dtype)
                least, size = case.least_bytes(args[0]), args[0].nbytes
                fused, eager = fused_bytes(case, args, cotangent), eager_bytes(case, args, cotangent)
                row: Row = {"op": name, "shape": shape, "dtype": dtype_name(dtype)}
                line = f"{name:20}{'x'.join(map(str, shape)):13}{row['dtype']:9}"
                for part in PASSES:
                    sizes = {"fused": fused[part], "least": least[part], "eager": eager[part]}
                    row[part] = {side: round(moved / size, 4) for side, moved in sizes.items()}
                    line += f"  {part} " + ", ".join(f"{side} {n:.3f}N" for side, n in row[part].items())
                row["excess"] = round(max(fused[part] / least[part] for part in PASSES) - 1, 4)
                row["met"] = all(fused[part] <= LIMIT * least[part] for part in PASSES)
                print(f"{line}  {row['excess']:+.1%}{'' if row['met'] else '  MISSES'}", flush=True)
                yield row


def code_rows(names: Sequence[str], quick: bool) -> Iterator[Row]:
    """One row for each op, kernel, GPU and dtype, with the worst figures over its tiles."""
    shape = (8, 32, 32, 256)
    for name in names:
        for target in TARGETS[1:2] if quick else TARGETS:
            for dtype in (torch.bfloat16,) if quick else (torch.float32, torch.bfloat16):
                for launch in launches_of(CASES[name], shape, dtype):
                    row = {"op": name, "target": target, "dtype": dtype_name(dtype)}
                    row |= inspect(launch, target, math.prod(shape), every_tile=not quick)
                    print(
                        f"{name:20}{row['kernel']:27}{target:8}{row['dtype']:9}"
                        f"{row['registers']:4} registers, {row['spilled_bytes']} bytes spilled, "
                        f"widest load {row['widest_load']}, "
                        f"store {row['widest_store']}{'' if row['met'] else '  MISSES'}",
                        flush=True,
                    )
                    yield row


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
    matrix_bits = sum(8 * x.itemsize for x in launch.tensors.values() if x.numel() == elements)

    def is_wide(kernel: Any) -> bool:
        """Whether a thread's 128-bit accesses are enough to cover its share of every matrix's tile."""
        share = kernel.tile.rows * kernel.tile.cols // (kernel.tile.warps * compiler.target.warp_size)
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
    parser.add_argument(
        "--ops", nargs="+", choices=list(CASES), help="like --quick, this writes only to --out"
    )
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    names = options.ops or list(CASES)
    found = {
        "traffic": list(traffic_rows(names, options.quick)),
        "code": list(code_rows(names, options.quick)),
    }
    for section, rows in found.items():
        print(f"{section}: {sum(row['met'] for row in rows)} of {len(rows)} meet the target.")
    if out := options.out or (None if options.quick or options.ops else RESULTS):
        write_results(out / "kernel_traffic.json", {"environment": environment(), **found})


if __name__ == "__main__":
    main()
