"""Says which values a guard compares with `==` and never looks into, and how it compares them."""

import dataclasses
import enum
import functools
import io
import logging
import numbers
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CONSTANT_TYPES = (
    types.NoneType,
    types.EllipsisType,
    types.NotImplementedType,
    types.CodeType,
    numbers.Number,
    str,
    bytes,
    range,
    enum.Enum,
    dataclasses.Field,
    io.IOBase,
    logging.Handler,
    np.generic,
    np.dtype,
    torch.dtype,
    torch.device,
    torch.Size,
    torch.layout,
    torch.memory_format,
)
_CONSTANT_MODULES = (
    "logging",
    "pathlib",
    "datetime",
    "re",
    "typing",
    "importlib",
    "_frozen_importlib",
    "_abc",
    "torch._ops",
    "torch._C",
    "torch._library",
    "torch.library",
    "torch._dynamo",
    "torch.distributed",
    "funcpar.core.mesh",
    "funcpar.core.spec",
    "funcpar.planner.plan",
    "funcpar.core.hardware",
    "funcpar.ops",
    "funcpar.capture",
    "triton",
)
"""Every class that these modules or their submodules define counts as constant."""


def is_constant(value: Any) -> bool:
    """Returns whether the value cannot change, or holds only a library's bookkeeping, as a file does."""
    cls: Any = type(value)
    return _is_constant_type(cls)


@functools.lru_cache(maxsize=4096)
def _is_constant_type(cls: type) -> bool:
    if issubclass(cls, Tensor | nn.Module | type | logging.Logger):
        return False
    prefixes = tuple(f"{module}." for module in _CONSTANT_MODULES)
    return issubclass(cls, _CONSTANT_TYPES) or f"{cls.__module__}.".startswith(prefixes)


def is_same(first: Any, second: Any) -> bool:
    """Returns whether two values are one object, or constants that no code could tell apart.

    `==` alone would not do: 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not equal to itself.
    """
    if first is second:
        return True
    if type(first) is not type(second) or not is_constant(first):
        return False
    if isinstance(first, float | complex | np.inexact):
        return repr(first) == repr(second)
    return bool(first == second)
