"""Runs a launch on the CPU through Triton's interpreter, and counts the bytes that it moves.

`TRITON_INTERPRET=1` would make every kernel in the process an interpreted one, and must be set before Triton
is imported. This module instead lends the interpreter one compiled-mode kernel for the length of one launch.
"""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from funcpar.triton_kernels.launch import KernelLaunch, Tile

# The interpreter keeps the program's id in a global, and patches `triton.language` while it runs.
_lock = threading.RLock()
_builder = interpreter.interpreter_builder
_tritons_dot, _tritons_patch_tensor = _builder.create_dot, interpreter._patch_lang_tensor


def interpret(launch: KernelLaunch, tile: Tile | None = None) -> None:
    """Runs the launch at `tile`: by default its coarse tile, which is interpreted many times faster."""
    tile = tile or launch.coarse or launch.tiles[0]
    # A GPU gives infinities and NaN without a warning.
    with _lock, np.errstate(all="ignore"), contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call_device_function))
        patches.enter_context(mock.patch.object(_builder, "cast_impl", _cast))
        patches.enter_context(mock.patch.object(_builder, "create_dot", _dot))
        patches.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
        # Triton computes overflow checks that only its debug mode reads, and they take a third of the time.
        unchecked = dataclasses.replace(_builder.options, sanitize_overflow=False)
        patches.enter_context(mock.patch.object(_builder, "options", unchecked))
        # Triton's own device functions, such as `tl.sum`, reach the builtins through another module.
        patches.callback(interpreter._patch_lang(tl.sum.fn).restore)
        _interpreted(launch.kernel.fn)[(launch.programs(tile),)](**launch.keywords(tile))


@functools.cache
def _interpreted(fn: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(fn)


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    # Calling the `InterpretedFunction` itself would leave Triton patched, and break later compilation.
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _cast(source: Any, target_type: Any) -> Any:
    """Converts as a GPU does. The interpreter truncates to bfloat16, and misreads it next to other types."""
    data = source.data
    if source.dtype.scalar == tl.bfloat16:
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if target_type.scalar == tl.bfloat16:
        data = torch.tensor(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target_type)), target_type.scalar)


def _dot(a: Any, b: Any, *rest: Any) -> Any:
    """Multiplies as tensor cores do. The interpreter takes the bits of bfloat16 for integers."""
    if a.dtype.scalar in (tl.bfloat16, tl.float16):
        a, b = _cast(a, tl.float32), _cast(b, tl.float32)
    return _tritons_dot(a, b, *rest)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Lets a scalar bound a loop. Triton 3.6 converts it in a way that NumPy 2.4 refuses."""
    _tritons_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


class Traffic:
    """A runner that interprets at a GPU's default tile, and counts the bytes loaded and stored.

    They are counted under each argument's name; those of arguments that share memory, under the first's.
    """

    def __init__(self) -> None:
        self.loaded: Counter[str] = Counter()
        self.stored: Counter[str] = Counter()

    def __call__(self, launch: KernelLaunch) -> None:
        storages = {name: tensor.untyped_storage() for name, tensor in launch.tensors.items()}

        def count(totals: Counter[str], pointers: Any, mask: Any) -> None:
            addresses = pointers.data[mask.data.astype(bool)]  # A mask made of a scalar holds integers.
            for name, storage in storages.items():
                start = storage.data_ptr()
                inside = (addresses >= start) & (addresses < start + storage.nbytes())
                if inside.any():
                    totals[name] += int(inside.sum()) * pointers.get_element_ty().primitive_bitwidth // 8
                addresses = addresses[~inside]
            if addresses.size:
                raise IndexError(f"{launch.kernel.__name__} reaches outside the memory of its arguments.")

        load, store = _builder.create_masked_load, _builder.create_masked_store

        def counted_load(pointers: Any, mask: Any, *rest: Any) -> Any:
            count(self.loaded, pointers, mask)
            return load(pointers, mask, *rest)

        def counted_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            count(self.stored, pointers, mask)
            return store(pointers, value, mask, *rest)

        counted = mock.patch.multiple(
            _builder, create_masked_load=counted_load, create_masked_store=counted_store
        )
        with _lock, counted:
            interpret(launch, launch.tiles[0])
