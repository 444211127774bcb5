"""`funcpar::uniform`: random numbers in [0, 1) that do not depend on how the tensor is split."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from funcpar.core.philox import WORD, check_position, draw, matrix_shape
from funcpar.errors import ArgumentTypeError
from funcpar.ops.autograd import define
from funcpar.ops.backends import triton_runner

_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 24
"""Elements that the PyTorch path draws at a time. Their words take more memory, which no plan counts."""


def _empty(
    key: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> Tensor:
    if dtype not in (torch.float32, torch.float64):
        raise ArgumentTypeError(f"uniform draws float32 or float64, not {dtype}: rounding could give 1.")
    check_position(key, size, stream, rows, cols)
    return key.new_empty(size, dtype=dtype)


def _run(
    key: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> Tensor:
    out = _empty(key, size, dtype, stream, rows, cols)
    if out.numel() == 0:
        return out
    matrix = out.view(matrix_shape(size))
    if run := triton_runner(out.device):
        from funcpar.triton_kernels.uniform import fill

        fill(run, matrix, key, stream, rows, cols)
        return out
    block = _CPU_BLOCK if out.is_cpu else _GPU_BLOCK
    width = min(matrix.shape[1], block)
    height = block // width

    def part(index: Tensor | None, dim: int, start: int, length: int) -> Tensor | None:
        if index is not None:
            return index[start : start + length]
        return None if length == matrix.shape[dim] else torch.arange(start, start + length, device=out.device)

    for top, left in itertools.product(range(0, matrix.shape[0], height), range(0, matrix.shape[1], width)):
        tile = matrix[top : top + height, left : left + width]
        _fill(tile, key, stream, part(rows, 0, top, tile.shape[0]), part(cols, 1, left, tile.shape[1]))
    return out


def _fill(tile: Tensor, key: Tensor, stream: int, rows: Tensor | None, cols: Tensor | None) -> None:
    """A float32 is the top 24 bits of one word; a float64 is 21 bits of one word above all 32 of the next."""
    words, columns = draw(key, stream, tile.shape, rows, cols, group_size=16 // tile.itemsize)
    if tile.dtype == torch.float32:
        bits, integers = 24, (words >> 8) & (2**24 - 1)
    else:
        bits, integers = 53, ((words[:, 0::2].long() & (2**21 - 1)) << 32) | (words[:, 1::2].long() & WORD)
    tile.copy_(integers[:, columns]).mul_(2.0**-bits)


uniform = define(
    "uniform(Tensor key, SymInt[] size, ScalarType dtype, int stream, Tensor? rows=None, Tensor? cols=None)"
    " -> Tensor",
    _run,
    _empty,
)
