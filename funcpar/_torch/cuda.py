"""Provides the quick calls to a GPU that Inductor's code makes. The public ones cost microseconds each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_guards: Any = torch._C._dynamo.guards  # A C module, which does not import Dynamo.

empty_on_current_device: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
empty_on_current_device = _guards._empty_strided_cuda
"""Does `torch.empty_strided(shape, strides, dtype=dtype, device="cuda")` without the dispatcher."""

# Builds without CUDA lack these two, and never call them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

dispatch_mode_count = torch._C._len_torch_dispatch_stack
in_function_mode = torch._C._is_torch_function_mode_enabled
is_profiling = torch._C._autograd._profiler_enabled


def look_alike_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a quick test of whether other tensors have these types, dtypes, devices, shapes and strides.

    It also compares their dispatch keys and the thread's, so it fails under a new dispatch mode or transform.
    """
    if len(set(map(id, tensors))) < len(tensors):  # One guard refuses a tensor that comes twice.
        checks = [look_alike_check([tensor]) for tensor in tensors]
        return lambda *others: all([check(other) for check, other in zip(checks, others)])
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class LightDispatchMode(TorchDispatchMode):
    """A dispatch mode whose first op does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
