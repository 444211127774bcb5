"""Counts the bytes that a step on CUDA moves outside matmuls and attention, whoever wrote its kernels.

One rule serves ATen's ops, Triton kernels and Inductor's: a launch moves each tensor that it reads once, and
each that it writes once. So a kernel that goes over a row twice is not charged twice, and one that picks a
few rows of a table is charged for the table. Only sizes are looked at, so the mock card needs no values.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from funcpar._torch.ops import argument_values
from funcpar._torch.tracing import TorchDispatchMode
from funcpar.core.nested import tensors_in
from funcpar.ops.backends import use
from funcpar.triton_kernels.launch import run_on_gpu

_LEFT_OUT = re.compile(r"aten::((add|b|badd)?b?mm\b|.*attention|(new_)?empty|_lazy_clone)")
"""Matmuls, attention, and ops that only allocate or share memory."""
_IGNORES_SELF = re.compile(r"aten::(copy_|fill_|zero_|new_|\w+_like)")
"""Ops that overwrite their first argument, or only look at its shape."""
_SSA_NAME = r"%[\w.$-]+"


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """Returns the size of the tensors, counting neither a repeated tensor nor a broadcast twice."""
    sizes = {}
    for x in tensors:
        shape = tuple(size for size, stride in zip(x.shape, x.stride()) if stride)
        sizes[x.data_ptr(), shape] = torch.Size(shape).numel() * x.itemsize
    return sum(sizes.values())


def op_bytes(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Returns what one call of an ATen op moves, going by its schema."""
    if _LEFT_OUT.match(op.name()) or torch.Tag.inplace_view in op.tags:
        return 0
    read, written = [], []
    for argument, value in zip(op._schema.arguments, argument_values(op, args, kwargs)):
        if not argument.is_out and not (argument.name == "self" and _IGNORES_SELF.match(op.name())):
            read += tensors_in(value)
        # A fused optimizer declares that it writes the gradients, but does so only to unscale them.
        if argument.is_write and argument.name != "grads":
            written += tensors_in(value)
    given = {x.untyped_storage().data_ptr() for x in tensors_in([*args, *kwargs.values()])}
    written += [x for x in tensors_in(result) if x.untyped_storage().data_ptr() not in given]
    return distinct_bytes(read) + distinct_bytes(written) if written else 0


@functools.cache
def accessed_parameters(ttir: str) -> tuple[set[str], set[str]]:
    """Returns the parameters that a Triton kernel loads from and those that it stores to, from its IR."""
    header, _, body = ttir.partition("tt.func public")[2].partition("\n")
    # For each value that is a pointer, the parameters that it may point into.
    origins = {name: {name[1:]} for name in re.findall(rf"({_SSA_NAME}): !tt\.ptr", header)}
    loaded: set[str] = set()
    stored: set[str] = set()
    for line in body.splitlines():
        if access := re.search(rf"tt\.(load|store|atomic)\w* [^%]*({_SSA_NAME})", line):
            verb, pointer = access.groups()
            if verb != "store":
                loaded |= origins[pointer]
            if verb != "load":
                stored |= origins[pointer]
        for carried, initial in re.findall(rf"({_SSA_NAME}) = ({_SSA_NAME})", line):  # into a loop
            origins[carried] = origins.get(initial, set())
        if defined := re.match(rf"\s*({_SSA_NAME})(:\d+)? = (.*)", line):
            operands = re.findall(_SSA_NAME, defined[3]) if "!tt.ptr" in line and not access else []
            origins[defined[1]] = set().union(*(origins.get(name, ()) for name in operands))
    return loaded, stored


def _kernel_bytes(arguments: dict[str, Any], loaded: Iterable[str], stored: Iterable[str]) -> int:
    return sum(distinct_bytes(arguments[name] for name in names) for names in (loaded, stored))


class _OpCounter(TorchDispatchMode):
    """Adds the bytes of each ATen op to `moved`. It looks inside other libraries' ops for their launches."""

    supports_higher_order_operators = True

    def __init__(self, moved: Counter[str]) -> None:
        super().__init__()
        self.moved = moved

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, `torch.compile` would run its functions eagerly under the mode."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # A subclass, such as DTensor, first turns this into ops on plain tensors.
        makes_on_card = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
        if not makes_on_card and not any(x.is_cuda for x in tensors_in([*args, *kwargs.values()])):
            return op(*args, **kwargs)
        if op.namespace == "aten":
            result = op(*args, **kwargs)
            self.moved[op.name()] += op_bytes(op, args, kwargs, result)
            return result
        with self:
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)


def bytes_by_kernel(step: Callable[[], object]) -> Counter[str]:
    """Runs a step whose kernels are already compiled and tuned, and returns what each op or kernel moved."""
    moved: Counter[str] = Counter()
    run_triton, run_inductor = triton.JITFunction.run, CachingAutotuner.run

    def count_triton(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = run_triton(kernel, *args, **kwargs)
        if not kernel.__name__.startswith("attention_"):  # It is left out, as PyTorch's attention is.
            arguments = dict(zip(kernel.arg_names, args)) | kwargs
            moved[kernel.__name__] += _kernel_bytes(arguments, *accessed_parameters(compiled.asm["ttir"]))
        return compiled

    def count_inductor(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # Inductor keeps no IR, but its source names the parameter in every access.
        loaded = re.findall(r"tl\.(?:load|atomic_\w+)\((\w+)", kernel.fn.src)
        stored = re.findall(r"tl\.(?:store|atomic_\w+)\((\w+)", kernel.fn.src)
        arguments = dict(zip(kernel.triton_meta["signature"], args))
        moved[kernel.inductor_meta["kernel_name"]] += _kernel_bytes(arguments, loaded, stored)
        return run_inductor(kernel, *args, **kwargs)

    with (
        mock.patch.object(triton.JITFunction, "run", count_triton),
        mock.patch.object(CachingAutotuner, "run", count_inductor),
        use(run_on_gpu),  # A prepared launch would go past Triton's `run`.
        _OpCounter(moved),
    ):
        step()
    return +moved
