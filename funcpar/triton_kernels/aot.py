"""Compiles launches for a named GPU with none present, and reads what the compiler made of them."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from funcpar.errors import ArgumentError
from funcpar.triton_kernels.launch import KernelLaunch, Tile


@dataclass(frozen=True)
class CompiledKernel:
    """The resources that one kernel uses at one tile, as the compiler reports them.

    `loads` and `stores` count the instructions on global memory, by their width in bits.
    """

    name: str
    tile: Tile
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loads: Counter[int]
    stores: Counter[int]
    code: dict[str, Any] = field(repr=False)
    """The compiler's stages by name, such as `"ttir"` and `"ptx"`."""


class Compiler:
    """A runner that runs nothing, and appends to `compiled` instead. Meta tensors serve as arguments.

    `target` is a name such as `"sm_90"` or `"gfx942"`. With `every_tile` it compiles the autotuning space.
    """

    def __init__(self, target: str, *, every_tile: bool = False) -> None:
        if re.fullmatch(r"sm_\d+", target):
            self.target = GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
        elif re.fullmatch(r"gfx9\w+", target):
            self.target = GPUTarget("hip", target, 64)
        else:
            raise ArgumentError(f"The target must be a name such as 'sm_90' or 'gfx942', not {target!r}.")
        self.every_tile = every_tile
        self.compiled: list[CompiledKernel] = []

    def __call__(self, launch: KernelLaunch) -> None:
        kernel, backend = launch.kernel, make_backend(self.target)
        # With Triton's own binder, the code is specialised on alignment exactly as a real launch's is.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        read = _read_nvidia if self.target.backend == "cuda" else _read_amd
        tiles = launch.tiles if self.every_tile else launch.tiles[:1]
        for tile in tiles:
            keywords = launch.keywords(tile)
            options, *source = kernel._pack_args(backend, keywords, *bind(**keywords))
            binary = triton.compile(ASTSource(kernel, *source), target=self.target, options=vars(options))
            self.compiled.append(
                CompiledKernel(
                    kernel.__name__,
                    tile,
                    shared_bytes=binary.metadata.shared,
                    code=binary.asm,
                    **read(binary.asm),
                )
            )


def _read_nvidia(code: dict[str, Any]) -> dict[str, Any]:
    """Reads a kernel's registers and spills from its binary, and its memory accesses from its PTX."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def widths(verb: str) -> Counter[int]:
        instructions = re.findall(rf"\b{verb}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", code["ptx"])
        return Counter(int(lanes or 1) * int(bits) for lanes, bits in instructions)

    return {
        "registers": _number("REG:", usage),
        "spilled_bytes": _number("STACK:", usage) + _number("LOCAL:", usage),
        "loads": widths("ld"),
        "stores": widths("st"),
    }


def _read_amd(code: dict[str, Any]) -> dict[str, Any]:
    """Reads a kernel's registers, spills and memory accesses from its assembly."""
    text = code["amdgcn"]

    def widths(verb: str) -> Counter[int]:
        instructions = re.findall(rf"\b(?:global|buffer)_{verb}_[su]?(byte|short|dword)(?:x(\d))?", text)
        return Counter(
            {"byte": 8, "short": 16, "dword": 32}[unit] * int(lanes or 1) for unit, lanes in instructions
        )

    return {
        "registers": _number(".vgpr_count:", text),
        "spilled_bytes": _number(".private_segment_fixed_size:", text),
        "loads": widths("load"),
        "stores": widths("store"),
    }


def _number(label: str, text: str) -> int:
    """Returns the number that follows the first mention of the label."""
    return int(re.findall(rf"{re.escape(label)}\s*(\d+)", text)[0])
