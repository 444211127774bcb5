"""What the compiler makes of the attention kernels, and, where there is a GPU, their time beside PyTorch's.

python benchmarks/attention.py
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton.testing
from kernel_cases import DROPOUT, RESULTS, dtype_name, environment, write_results
from torch import Tensor

from funcpar import random
from funcpar.ops.attention import attention
from funcpar.ops.backends import use
from funcpar.triton_kernels.aot import Compiler

DTYPES, WIDTHS = (torch.bfloat16, torch.float32), (64, 128, 256)


def operands(shape: tuple[int, int, int], width: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Queries, keys, values and a cotangent, in the memory order that a model's projections give."""
    batch, heads, length = shape
    stacked = torch.randn(4, batch, length, heads, width, dtype=dtype, device=device)
    return [x.transpose(1, 2).requires_grad_() for x in stacked]


def fused_pass(key: Tensor, q: Tensor, k: Tensor, v: Tensor, cotangent: Tensor) -> None:
    out = attention(q, k, v, None, key, DROPOUT, 0, True, q.shape[-1] ** -0.5)
    torch.autograd.grad(out, (q, k, v), cotangent)


def eager_pass(q: Tensor, k: Tensor, v: Tensor, cotangent: Tensor) -> None:
    out = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT, is_causal=True)
    torch.autograd.grad(out, (q, k, v), cotangent)


def compiled_rows(targets: list[str]) -> Iterator[dict[str, Any]]:
    for dtype, width, target in itertools.product(DTYPES, WIDTHS, targets):
        with use(compiler := Compiler(target)):
            fused_pass(random.key(0), *operands((2, 2, 256), width, dtype, "cpu"))
        for kernel in compiler.compiled:
            yield {
                "dtype": dtype_name(dtype),
                "width": width,
                "target": target,
                "kernel": kernel.name,
                "registers": kernel.registers,
                "spilled_bytes": kernel.spilled_bytes,
                "shared_bytes": kernel.shared_bytes,
                "products": next(
                    (name for name in ("wgmma", "mma") if f"{name}." in kernel.code["ptx"]), "fma"
                ),
            }


def timed_row(shape: tuple[int, int, int], width: int, dtype: torch.dtype) -> dict[str, Any]:
    key, args = random.key(0).cuda(), operands(shape, width, dtype, "cuda")
    return {
        "dtype": dtype_name(dtype),
        "shape": [*shape, width],
        "fused_ms": triton.testing.do_bench(lambda: fused_pass(key, *args), return_mode="median"),
        "eager_ms": triton.testing.do_bench(lambda: eager_pass(*args), return_mode="median"),
    }


def printed(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        print(*(f"{name}={value}" for name, value in row.items()), flush=True)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="*", default=["sm_80", "sm_90"])
    parser.add_argument("--out", type=Path, default=RESULTS / "attention.json")
    options = parser.parse_args()
    sections = {"environment": environment(), "compiled": list(printed(compiled_rows(options.targets)))}
    if torch.cuda.is_available():
        cases = itertools.product([(8, 12, 1024), (1, 32, 8192)], WIDTHS, DTYPES)
        sections["timed"] = list(printed(itertools.starmap(timed_row, cases)))
    write_results(options.out, sections)


if __name__ == "__main__":
    main()
