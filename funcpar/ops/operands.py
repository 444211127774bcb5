"""What the fused ops ask of their operands, and the views and dtypes in which they compute."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar.core.philox import matrix_shape
from funcpar.errors import ArgumentError, ArgumentTypeError

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_BLOCK = 2**18  # Elements for each thread: enough to outweigh an op's overhead, few enough to stay in cache.


def check_activation(op: str, x: Tensor) -> None:
    """Raises unless `x` is a floating-point tensor `[..., C]`."""
    check_floating(op, "x", x)
    if x.ndim == 0:
        raise ArgumentError(f"{op}: x must have at least one dimension, but it is 0-dim.")


def check_operand(op: str, name: str, operand: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    """Raises unless `operand` is a floating-point tensor of this shape on the device of `x`."""
    check_floating(op, name, operand)
    if operand.shape != shape:
        raise ArgumentError(
            f"{op}: x has shape {tuple(x.shape)}, so {name} must have shape {tuple(shape)}, "
            f"but it has {tuple(operand.shape)}."
        )
    if operand.device != x.device:
        raise ArgumentError(f"{op}: x is on {x.device}, but {name} is on {operand.device}. Move one of them.")


def check_floating(op: str, name: str, value: object) -> None:
    """Raises unless `value` is a tensor of a dtype that the kernels take."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{op}: {name} must be a tensor, but it is of type {type(value).__name__}.")
    if value.dtype not in DTYPES:
        raise ArgumentTypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, but it is {value.dtype}."
        )


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any operand is, and otherwise float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def as_matrix(x: Tensor) -> Tensor:
    """`[..., C]` as `[rows, C]`: a view, unless no single stride steps through the leading dimensions."""
    return x if x.ndim == 2 else x.reshape(matrix_shape(x.shape))


def column_sums(x: Tensor) -> Tensor:
    """`[..., C]` summed to `[C]`."""
    # An empty list of dimensions would sum them all.
    return x.sum(tuple(range(x.ndim - 1))) if x.ndim > 1 else x.clone()


def block_length(length: int, elements: int) -> int:
    """The length of equal runs that cut `length` rows, of so many elements in all, to fit a CPU's cache."""
    return -(-length // max(elements // (_BLOCK * torch.get_num_threads()), 1))


def fill_blocks(out: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a non-empty matrix's rows, each with a tensor of `dtype` for the caller to fill with that run.

    That is `out`'s own memory if it has the dtype, and is otherwise rounded into `out` after the loop's body.
    On a CPU, a chain of PyTorch ops on one run stays in cache, and so crosses memory once as a kernel would.
    """
    n_rows, n_cols = out.shape
    step = block_length(n_rows, out.numel()) if out.is_cpu else n_rows
    scratch = None if out.dtype == dtype else out.new_empty((step, n_cols), dtype=dtype)
    for start in range(0, n_rows, step):
        block = slice(start, start + step)
        if scratch is None:
            yield block, out[block]
        else:
            work = scratch[: n_rows - start]
            yield block, work
            out[block] = work


def in_blocks(
    out: Tensor, dtype: torch.dtype, *operands: Tensor | None, cut: bool = True
) -> Iterator[tuple[Any, ...]]:
    """`fill_blocks` for `[..., C]`: each tensor to fill, then the same run of each operand that is not None.

    Without `cut` all is one run. One run is not even viewed: on a small tensor a view costs as much as a sum.
    """
    if cut and out.is_cpu and block_length(out.numel(), out.numel()) < out.numel():
        matrices = [None if operand is None else as_matrix(operand) for operand in operands]
        for block, work in fill_blocks(as_matrix(out), dtype):
            yield work, *(None if matrix is None else matrix[block] for matrix in matrices)
    elif out.dtype == dtype:
        yield out, *operands
    else:
        yield (work := torch.empty_like(out, dtype=dtype)), *operands
        out.copy_(work)


def total(sums: list[Tensor], dtype: torch.dtype) -> Tensor:
    """The blocks' column sums, added up and rounded once."""
    found = sums[0] if len(sums) == 1 else torch.stack(sums).sum(0)
    return found if found.dtype == dtype else found.to(dtype)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous result of the shape of `x`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def add_into(work: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    """Fills `work` with `x + bias`, added in its dtype."""
    # An op on mixed dtypes would allocate a converted copy of `x`.
    return torch.add(x if x.dtype == work.dtype else work.copy_(x), bias, out=work)
