"""The tiles of the norms' kernels, in which a program holds whole rows."""

import torch
import triton

from funcpar.triton_kernels.launch import Tile

# A tile's elements, unless one row has more. Backward has few programs, so each must have much in flight.
FORWARD_ELEMENTS, BACKWARD_ELEMENTS = 2048, 4096
_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16  # AMD's warps have 64 threads, and a program at most 1,024.

# Writing and reading a strip's float32 sums costs 8 bytes a column: 2.1% of the traffic of its 64 rows.
STRIP_ROWS = 64


def whole_rows(shape: tuple[int, ...], elements: int, dtype: torch.dtype) -> Tile:
    """Returns the one tile for this width. It decides the order of a row's sum, so it is not tuned."""
    cols = max(triton.next_power_of_2(shape[1]), 8)
    rows = max(elements // cols, 1)
    warps = rows * cols // _ELEMENTS_PER_WARP * (2 if dtype == torch.float64 else 1)
    return Tile(rows, cols, min(warps, _MOST_WARPS))


def coarse_rows(shape: tuple[int, ...]) -> Tile:
    """Returns a large tile of whole rows, with which Triton's interpreter runs few programs."""
    rows, cols = map(triton.next_power_of_2, shape)
    return Tile(min(rows, max(2**16 // cols, 1)), cols, warps=4)
