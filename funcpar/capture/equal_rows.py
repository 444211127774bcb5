"""Runs an op on one row of tensors that are expanded along their first dimension.

A model makes the same positions for every sample, and its mask from those. With one row standing for all,
capture can compute such constants for a batch of any size.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.core.nested import map_tensors, tensors_in

aten = torch.ops.aten


def one_row(x: Tensor) -> Tensor:
    """Returns the first row of a tensor that is expanded along its first dimension, and any other whole."""
    return x[:1] if x.ndim and x.stride(0) == 0 else x


def arguments_for_one_row(op: Op, arguments: list[Any], ndim: int) -> list[Any] | None:
    """Returns the arguments with which an op makes one row of its result, if all its rows are equal.

    Args:
        arguments: All of the op's, in the schema's order.
        ndim: That of the result.
    """
    if op is aten.index.Tensor:
        x, indices = arguments
        are_integers = all(index is not None and index.dtype == torch.int64 for index in indices)
        if not are_integers or len(one_row(x)) != 1 or len(indices) != x.ndim:
            return None
        arguments = [x, [indices[0].new_zeros(()), *indices[1:]]]  # Any row will do.
        broadcast = arguments[1]
    elif op in (aten.cat.default, aten.cumsum.default):
        if arguments[1] % max(ndim, 1) == 0:
            return None
        broadcast = tensors_in(arguments)
    elif torch.Tag.pointwise in op.tags or op is aten._to_copy.default:
        broadcast = tensors_in(arguments)
    else:
        return None
    if ndim == 0 or any(x.ndim == ndim and len(one_row(x)) != 1 for x in broadcast):
        return None
    return map_tensors(one_row, arguments)
