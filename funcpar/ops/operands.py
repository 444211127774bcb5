"""Checks the operands of fused ops, and views them as the matrices and blocks of rows that ops work on."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.sizes import traced_value
from funcpar.core.layout import memory_order
from funcpar.core.philox import matrix_shape
from funcpar.errors import ArgumentError, ArgumentTypeError

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_CPU_BLOCK = 2**18
"""A block's elements for each CPU thread: enough to outweigh an op's overhead, few enough for the cache."""
_GPU_BLOCK = 2**24
"""A block's elements on a GPU, where blocks only bound the temporaries, which a plan does not count."""


def check_activation(op: str, x: Tensor, name: str = "x") -> None:
    """Raises unless `x` is a floating-point tensor `[..., C]`. `op` names the caller in the message."""
    check_floating(op, name, x)
    if x.ndim == 0:
        raise ArgumentError(f"{op}: {name} must have at least one dimension, but it is 0-dim.")


def check_operand(
    op: str, name: str, operand: Tensor, shape: tuple[int, ...], x: Tensor, x_name: str = "x"
) -> None:
    """Raises unless `operand` is a floating-point tensor of this shape on the device of `x`."""
    check_floating(op, name, operand)
    if operand.shape != shape:
        raise ArgumentError(
            f"{op}: {x_name} has shape {tuple(x.shape)}, so {name} must have shape {tuple(shape)}, "
            f"but it has {tuple(operand.shape)}."
        )
    if operand.device != x.device:
        raise ArgumentError(
            f"{op}: {x_name} is on {x.device}, but {name} is on {operand.device}. Move one of them."
        )


def check_floating(op: str, name: str, value: object) -> None:
    """Raises unless `value` is a tensor of a dtype that the kernels take."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{op}: {name} must be a tensor, but it is of type {type(value).__name__}.")
    if value.dtype not in DTYPES:
        raise ArgumentTypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, but it is {value.dtype}."
        )


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """Returns the dtype to compute in: float64 if any of the tensors is, and otherwise float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def dtype_of_sum(x: Tensor, residual: Tensor | None) -> torch.dtype:
    """Returns the dtype of `x + residual`, or of `x` if there is no residual."""
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def empty_contiguous(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialised, contiguous tensor with the shape of `like`."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def as_matrix(x: Tensor) -> Tensor:
    """Reshapes `[..., C]` to `[rows, C]`. It copies if no one stride steps through the leading dimensions."""
    return x if x.ndim == 2 else x.reshape(matrix_shape(x.shape))


def as_optional_matrix(x: Tensor | None) -> Tensor | None:
    """Reshapes an operand to `[rows, C]`, unless it is None."""
    return None if x is None else as_matrix(x)


def on_rows_in_memory_order(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function of rows to `x` with its leading dimensions in their order in memory, and puts them
    back. A transposed tensor is then a matrix without a copy, and the result is transposed like it."""
    strides = traced_value(x.stride())[:-1]
    order = [*memory_order(strides), x.ndim - 1]
    if order == sorted(order) or x.is_contiguous():
        return function(x)
    return function(x.permute(order)).permute([order.index(dim) for dim in range(x.ndim)])


def column_sums(x: Tensor) -> Tensor:
    """Sums `[..., C]` to `[C]`."""
    if x.ndim == 1:
        return x.clone()  # An empty list of dimensions would sum them all.
    return x.sum(tuple(range(x.ndim - 1)))


def block_elements(x: Tensor) -> int:
    """Returns how many elements a formula should work on at a time, on the device of `x`."""
    return _CPU_BLOCK * torch.get_num_threads() if x.is_cpu else _GPU_BLOCK


def row_blocks(first: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Cuts non-empty tensors `[..., C]` into blocks of rows, and yields the same block of each as a matrix.

    None stays None. A contiguous tensor's blocks are views, so results can be written through them.
    """
    matrices = [as_optional_matrix(tensor) for tensor in (first, *others)]
    n_rows, n_cols = matrix_shape(first.shape)
    block_rows = max(block_elements(first) // n_cols, 1)
    for start in range(0, n_rows, block_rows):
        yield tuple(None if matrix is None else matrix[start : start + block_rows] for matrix in matrices)
