"""Gives the mock card values: each CUDA op is also run on the CPU, over the same bytes.

PyTorch's CUDA code runs first. It checks the arguments and allocates the results, with CUDA's strides, but
its kernels do nothing. The CPU's results are then copied in. Triton kernels go through the interpreter.
"""

import contextlib
import ctypes
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from funcpar._torch.ops import Op, argument_values, may_alias, split_arguments
from funcpar.triton_kernels import launch as launching
from funcpar.triton_kernels.interpreter import interpret
from tests.mock_gpu.counters import library
from tests.mock_gpu.reference import REFERENCES

_NEEDS_NO_CPU = re.compile(
    r"aten::((new_)?empty|_local_scalar_dense|record_stream|is_pinned|_pin_memory|set_|_fused_sdp_choice"
    r"|is_set_to|_use_cudnn|_has_|is_same_size|_lazy_clone)"
)
"""Ops that compute nothing, or only copy, which the card does itself."""
_CPU_ONLY = re.compile(r"aten::(convolution|_?linalg_(?!vector_norm)|_fft_|.*cudnn|cholesky|_?unique|equal)")
"""Ops whose CUDA code calls a library that is not mocked, or reads what its kernels should have written."""
_16_BITS = (torch.float16, torch.bfloat16)
_run_on_gpu = launching.run_on_gpu


def on_host(x: Tensor) -> Tensor:
    """A CPU tensor over a CUDA tensor's own bytes."""
    if not x.is_cuda:
        return x
    if x.numel() == 0:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(view, x.is_conj())
    torch._C._set_neg(view, x.is_neg())
    return view


def _cuda_device(value: Any) -> torch.device | None:
    device = value.device if isinstance(value, Tensor) else value
    return device if isinstance(device, torch.device) and device.type == "cuda" else None


def _for_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return on_host(value)
    if isinstance(value, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _widened(value: Any) -> Any:
    """A card computes 16-bit ops in float32, and takes mixes of dtypes that the CPU refuses."""
    if isinstance(value, Tensor) and value.dtype in _16_BITS:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _16_BITS else value


def _is_written(argument: torch.Argument) -> bool:
    """Batch norm updates its running statistics without saying so in its schema."""
    return argument.is_write or argument.name in ("running_mean", "running_var")


def _fill(on_card: Any, computed: Any) -> None:
    """Results that the CPU leaves out or empty are bookkeeping, which it does not read in backward either."""
    if isinstance(on_card, list | tuple):
        for pair in zip(on_card, computed):
            _fill(*pair)
    elif isinstance(on_card, Tensor) and computed is not None and on_card.numel() and computed.numel():
        assert on_card.shape == computed.shape, f"CUDA gave {on_card.shape}, and the CPU {computed.shape}"
        on_host(on_card).copy_(computed)


def _to_card(x: Tensor, device: torch.device) -> Tensor:
    moved = torch.empty_like(x, device=device)
    on_host(moved).copy_(x)
    return moved


@contextlib.contextmanager
def _seeded_like_the_card(op: Op, values: list[Any], device: torch.device) -> Iterator[None]:
    """Has the CPU draw numbers that depend on the state of the card's generator, and on nothing else."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    given = [value for value in values if isinstance(value, torch.Generator)]
    torch.cuda.init()
    generator = (
        given[0] if given else torch.cuda.default_generators[device.index or torch.cuda.current_device()]
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        yield


def _compute(op: Op, values: list[Any]) -> Any:
    args, kwargs = split_arguments(op, values)
    return REFERENCES.get(op, op)(*args, **kwargs)


def _run_on_both(op: Op, args: Any, kwargs: Any, values: list[Any]) -> Any:
    written = [at for at, argument in enumerate(op._schema.arguments) if _is_written(argument)]
    cpu_values = tree_map(lambda value: _widened(_for_cpu(value)), values)
    for at in written:  # CUDA's code may fill them, or copy over them
        cpu_values[at] = tree_map_only(Tensor, torch.clone, cpu_values[at])
    result = op(*args, **kwargs)
    computed = _compute(op, cpu_values)
    for at in written:
        _fill(values[at], cpu_values[at])
    if not may_alias(op):
        _fill(result, computed)
    return result


def _run_on_cpu(op: Op, values: list[Any], device: torch.device) -> Any:
    computed = _compute(op, tree_map(_for_cpu, values))
    if op._schema.is_mutable:
        written = [value for value, argument in zip(values, op._schema.arguments) if argument.is_write]
        return written[0] if len(written) == 1 else tuple(written)
    return tree_map_only(Tensor, lambda x: _to_card(x, device), computed)


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, FakeTensor) for kind in types):
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass, such as DTensor, first turns this into ops on plain tensors
        device = next(filter(None, map(_cuda_device, tree_leaves((args, kwargs)))), None)
        if device is None or active_fake_mode() or not isinstance(op, Op) or op.namespace in ("c10d", "prim"):
            return op(*args, **kwargs)
        if op.namespace != "aten" or _is_composite(op):
            with self:  # it is made of other ops, which need values in turn
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        is_view = torch.Tag.inplace_view in op.tags or (may_alias(op) and not op._schema.is_mutable)
        if is_view or _NEEDS_NO_CPU.match(op.name()):
            return op(*args, **kwargs)
        values = argument_values(op, args, kwargs)
        if _CPU_ONLY.match(op.name()) or _is_sized_by_data(op, values):
            return _run_on_cpu(op, values, device)
        with _seeded_like_the_card(op, values, device):
            return _run_on_both(op, args, kwargs, values)


def _is_composite(op: Op) -> bool:
    """Autograd takes such an op apart first, unless inference mode has turned autograd off."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


def _is_sized_by_data(op: Op, values: list[Any]) -> bool:
    if op.name().startswith(("aten::index.", "aten::index_put", "aten::_index_put")):
        return any(index is not None and index.dtype == torch.bool for index in values[1])
    return torch.Tag.dynamic_output_shape in op.tags


def _interpret(launch: launching.KernelLaunch) -> None:
    with _disable_current_modes():
        for name, x in launch.tensors.items():
            assert x.is_cuda, f"{launch.kernel.__name__} was given {name} on {x.device}"
        on_cpu = {name: on_host(x) for name, x in launch.tensors.items()}
        interpret(dataclasses.replace(launch, args=launch.args | on_cpu))
    ctypes.c_long.in_dll(library(), "mock_launches").value += 1


def _moves_data() -> ctypes.c_int:
    return ctypes.c_int.in_dll(library(), "mock_moves_data")


def turn_on() -> None:
    """For the rest of this thread, and for the backward passes that it starts."""
    _moves_data().value = 1
    launching.run_on_gpu = _interpret
    Values().__enter__()


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """The bare card: Triton really compiles and launches, memory is not touched, and cuDNN is off."""
    moves_data = _moves_data()
    before, moves_data.value = moves_data.value, 0
    try:
        with (
            _disable_current_modes(),
            mock.patch.object(launching, "run_on_gpu", _run_on_gpu),
            torch.backends.cudnn.flags(enabled=False),
        ):
            yield
    finally:
        moves_data.value = before
