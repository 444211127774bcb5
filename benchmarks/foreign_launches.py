"""Hands the Triton launches of another library to an interpreting runner, to count them like ours."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile


@dataclasses.dataclass(frozen=True)
class _ForeignLaunch(KernelLaunch):
    """A launch whose arguments already say how it is tiled."""

    def keywords(self, tile: Tile) -> dict[str, Any]:
        return self.args


def _call_builtin(name: str, *args: Any) -> Any:
    """Looks the function up when it is called, since the interpreter replaces it while it runs."""
    return getattr(tl, name)(*args)


@contextlib.contextmanager
def sent_to(runner: Runner) -> Iterator[None]:
    """Gives the runner every launch that would have gone to Triton. Its grid must have one dimension."""

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        if math.prod(grid) != grid[0]:
            raise ValueError(f"{kernel.__name__} has the grid {grid}, but a runner takes one dimension.")
        named = dict(zip(kernel.arg_names, args)) | kwargs
        for parameter in kernel.params:
            # A compiled kernel gets a float as a tensor, but the interpreter would leave it a number.
            if isinstance(named.get(parameter.name), float) and not parameter.is_constexpr:
                handle = TensorHandle(np.array([named[parameter.name]], np.float32), tl.float32)
                named[parameter.name] = tl.tensor(handle, tl.float32)
        module = sys.modules[kernel.fn.__module__]
        with contextlib.ExitStack() as patches:
            # The interpreter cannot run libdevice's functions, so Triton's own of the same name stand in.
            for name, value in list(vars(module).items()):
                if callable(value) and value is getattr(libdevice, name, None) and hasattr(tl, name):
                    patches.enter_context(
                        mock.patch.object(module, name, functools.partial(_call_builtin, name))
                    )
            runner(_ForeignLaunch(kernel, named, lambda tile: grid[0], (Tile(1, 1, 1),)))

    with mock.patch.object(triton.JITFunction, "run", run):
        yield
