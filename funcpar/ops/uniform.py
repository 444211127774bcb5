"""The op `funcpar::uniform`: random numbers in [0, 1) that do not depend on how the tensor is split.

A float32 is the top 24 bits of one Philox word. A float64 is the low 21 bits of one word above all 32 of the
next. `rows` and `cols` are the indices, in the whole tensor, of the rows and columns of a rank's piece.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar.core.philox import WORD, Words, check_position, draw, matrix_shape, philox
from funcpar.errors import ArgumentTypeError
from funcpar.ops.fused_op import FusedOp, FusedPass
from funcpar.ops.pieces import random_op_rule

_CPU_BLOCK, _GPU_BLOCK = 1 << 16, 1 << 24
"""How many elements are drawn at a time without a kernel. Their words take memory that no plan counts."""


def _fake(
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


def _kernel(
    runner: Any,
    out: Tensor,
    key: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> None:
    from funcpar.triton_kernels.uniform import fill

    fill(runner, out.view(matrix_shape(size)), key, stream, rows, cols)


def _blockwise(
    out: Tensor,
    key: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> None:
    """Fills `out` in tiles. A row may be cut too, since a flat tensor is one long row."""
    n_rows, n_cols = matrix_shape(size)
    matrix = out.view(n_rows, n_cols)
    elements = _CPU_BLOCK if out.is_cpu else _GPU_BLOCK
    width = min(n_cols, elements)
    height = elements // width

    def indices_of_tile(indices: Tensor | None, total: int, start: int, length: int) -> Tensor | None:
        if indices is not None:
            return indices[start : start + length]
        if length == total:
            return None
        return torch.arange(start, start + length, device=out.device)

    for top in range(0, n_rows, height):
        for left in range(0, n_cols, width):
            tile = matrix[top : top + height, left : left + width]
            tile_rows = indices_of_tile(rows, n_rows, top, tile.shape[0])
            tile_cols = indices_of_tile(cols, n_cols, left, tile.shape[1])
            _fill(tile, key, stream, tile_rows, tile_cols)


def _fill(tile: Tensor, key: Tensor, stream: int, rows: Tensor | None, cols: Tensor | None) -> None:
    if tile.dtype == torch.float32:
        tile.copy_(draw(key, stream, tile.shape, rows, cols, 4, _integers_of_24_bits)).mul_(2.0**-24)
    else:
        tile.copy_(draw(key, stream, tile.shape, rows, cols, 2, _integers_of_53_bits)).mul_(2.0**-53)


def _integers_of_24_bits(words: Words) -> list[Any]:
    return [word >> 8 for word in words]


def _integers_of_53_bits(words: Words) -> list[Any]:
    return [((high & (2**21 - 1)) << 32) | low for high, low in (words[:2], words[2:])]


FORWARD = FusedPass(
    "uniform(Tensor key, SymInt[] size, ScalarType dtype, int stream, Tensor? rows=None, Tensor? cols=None)"
    " -> Tensor",
    fake=_fake,
    formula=None,
    kernel=_kernel,
    blockwise=_blockwise,
    rule=random_op_rule("_, _, _ -> ...", size="size", flops=30),
)
uniform = FORWARD.op


def _reference(
    key: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    stream: int,
    rows: Tensor | None = None,
    cols: Tensor | None = None,
) -> Tensor:
    """Writes out the definition for a matrix, with a counter of its own for each element."""
    n_rows, n_cols = size
    rows = torch.arange(n_rows, device=key.device) if rows is None else rows
    cols = torch.arange(n_cols, device=key.device) if cols is None else cols
    group_size = 4 if dtype == torch.float32 else 2
    counter = cols // group_size, rows[:, None] >> 32, rows[:, None] & WORD, stream
    words = torch.stack(philox(counter, key.tolist()), dim=-1)
    if dtype == torch.float32:
        numbers = (words >> 8).to(dtype) * 2.0**-24
    else:
        numbers = ((words[..., 0::2] % 2**21) * 2**32 + words[..., 1::2]).to(dtype) * 2.0**-53
    return numbers[:, torch.arange(n_cols, device=key.device), cols % group_size]


UNIFORM = FusedOp(
    name="uniform", function=uniform, reference=_reference, forward=FORWARD, is_counted=lambda call: False
)
