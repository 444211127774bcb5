"""`CallKey`: what two calls must have in common for one to reuse the other's work."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcpar._torch.autocast_blocks import cuda_autocast_dtype
from funcpar._torch.interception import function_modes
from funcpar._torch.tracing import is_transformed
from funcpar._torch.wrappers import local_of, spec_of
from funcpar.api.arguments import Arguments
from funcpar.capture.state import is_object
from funcpar.core.numbering import first_positions
from funcpar.errors import ArgumentTypeError
from funcpar.rules.user import rules_version
from funcpar.runtime.donation import Donated
from funcpar.runtime.ranks import dtensor_type

_SETTINGS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch.are_deterministic_algorithms_enabled,
    torch.backends.mha.get_fastpath_enabled,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
    lambda: torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    cuda_autocast_dtype,
    function_modes,
    rules_version,
)
"""Functions that each read one global setting, which decides a function's ops or how they may be split."""


class CallKey(NamedTuple):
    """All that is known of a call before the function runs. Keys are compared with `==`, and never hashed.

    The Python state that the function goes on to read is not in it. A trace's guard checks that.
    """

    settings: tuple[Hashable, ...]
    """The global settings, and whether the call is to have a backward pass or is under a transform."""
    constants: tuple[Hashable, ...]
    """The leaves of the arguments that are no tensors."""
    repeats: tuple[int, ...]
    """If any tensor is passed twice, the index of the first occurrence of each."""
    structure: list[Any]
    """The containers around the leaves."""
    tensors: list[Any]
    """A description of each tensor."""
    devices: Any
    """A description of where the call computes."""


def call_key(arguments: Arguments, devices: Any) -> CallKey:
    """The key of a call. This runs in every call, so it does little for each tensor."""
    settings = (arguments.backward, arguments.under_transform, *(read() for read in _SETTINGS))
    tensors = arguments.tensors
    return CallKey(
        settings, _constants(arguments), _repeats(tensors), arguments.structure, tensor_keys(tensors), devices
    )


def tensor_keys(tensors: Sequence[Tensor]) -> list[Any]:
    """For each tensor, a value that stands for its type, shape, dtype, device and placements."""
    dtensor = dtensor_type() or ()
    are_all_dtensors = all(issubclass(each, dtensor) for each in set(map(type, tensors)))
    if are_all_dtensors and Donated not in map(type, map(local_of, tensors)):
        return list(map(spec_of, tensors))  # the same as the loop below, without a step of Python for each

    keys: list[Any] = []
    for x in tensors:
        tensor_type = type(x)
        if issubclass(tensor_type, dtensor):
            keys.append(Donated if type(local_of(x)) is Donated else spec_of(x))
        elif tensor_type is Donated:
            keys.append(Donated)
        else:
            keys.append((tensor_type, x.shape, x.dtype, x.device, is_transformed(x)))
    return keys


def _repeats(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    if len(set(map(id, tensors))) == len(tensors):
        return ()
    return tuple(first_positions(map(id, tensors)))


def _constants(arguments: Arguments) -> tuple[Hashable, ...]:
    if len(arguments.leaves) == len(arguments.tensors):
        return ()
    return tuple(
        (index, _constant_key(leaf, arguments, index))
        for index, leaf in enumerate(arguments.leaves)
        if not isinstance(leaf, Tensor)
    )


def _constant_key(leaf: Any, arguments: Arguments, index: int) -> Any:
    if isinstance(leaf, np.ndarray) or not (is_object(leaf) or isinstance(leaf, Hashable)):
        raise ArgumentTypeError(
            f"Argument '{arguments.leaf_names[index]}' is a {type(leaf).__name__}, which is neither a "
            "tensor, a pytree nor hashable. Convert it to tensors or a dict, or close over it."
        )
    if is_object(leaf):  # the guard checks whatever the function reads of it
        return type(leaf)
    # Equality alone would mix up 1, 1.0 and True, or 0.0 and -0.0, and would never match a NaN.
    if isinstance(leaf, float | complex | np.inexact):
        return type(leaf), repr(leaf)
    return type(leaf), leaf
