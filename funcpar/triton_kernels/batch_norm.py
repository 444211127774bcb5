"""The kernels of `batch_norm`, on matrices `[rows, C]`.

Each direction is a *reduction* down the columns, then a *sweep* that writes a matrix. In both, a program
takes a strip: several tiles, one below the other, which share the vectors that it loaded once.

A reduction's strips are fixed by the shape and the grid's bound, and their partial results are merged in
order by a second launch. So there are no atomics, the bits repeat, and the only scratch memory is the call's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.bitmask import load_bits, store_bits
from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.tiles import (
    coarse_tile,
    fit,
    load_tile,
    locate,
    store_column_sums,
    store_tile,
    strided,
    sum_partials,
    with_shape,
)

# (elements, widest row, warps). The grid is bounded, so each program must keep many bytes in flight. The tile
# decides the order of a sum, and so its bits: there is only one.
REDUCTION_TILE = (4096, 64, 8)
MERGE_TILE = Tile(64, 32, 8)

# The default first. A thread also keeps its columns' vectors in registers, and tiles of 4,096 spill.
SWEEP_SPACE = ((2048, 256, 4), (1024, 128, 4), (2048, 256, 8))

# A strip's two float32 partial results are written once and read at most twice: 20 bytes a column, which is
# 1.3% of what three passes over this many 16-bit rows move.
LEAST_STRIP_ROWS = 256

# A sweep's strip has up to 8 tiles, to pay for loading its vectors. It has only one for each 2**21 elements
# of the matrix, or a small matrix would leave multiprocessors idle.
_SWEEP_STEPS = 8
_SWEEP_ELEMENTS = 2**21
_MULTIPROCESSORS = 132  # An H100's, for the interpreter and for compiling with no GPU.


class Occupancy(NamedTuple):
    """The limit on a reduction's programs: so many on each multiprocessor of the GPU, less a margin."""

    max_cta_per_sm: int
    cta_launch_margin: int

    def programs(self, device: torch.device) -> int:
        on_gpu = device.type == "cuda"
        count = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _MULTIPROCESSORS
        return max(count * self.max_cta_per_sm - self.cta_launch_margin, 1)


def statistics(run: Runner, x: Tensor, moments: Tensor, occupancy: Occupancy) -> None:
    """Fills the contiguous `moments [3, C]` with each column's count, mean and sum of squared deviations."""
    max_programs = occupancy.programs(x.device)
    partials, strip_rows = _reduce(
        run, batch_norm_statistics, x, moments.dtype, max_programs, **strided("x", x)
    )
    n_cols = x.shape[1]
    merge_args = {"partials": partials, "moments": moments, "strip_rows": strip_rows, "total": len(x)}
    run(
        KernelLaunch(
            batch_norm_merge,
            with_shape(merge_args, torch.Size((len(partials), n_cols)), moments.dtype),
            lambda tile: min(triton.cdiv(n_cols, tile.cols), max_programs),
            (MERGE_TILE,),
            coarse_tile(len(partials), n_cols),
        )
    )


def update(
    run: Runner,
    moments: Tensor,
    mean: Tensor,
    var: Tensor,
    new_mean: Tensor,
    new_var: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous vectors `new_mean` and `new_var`."""
    vectors = {"moments": moments, "mean": mean, "var": var, "new_mean": new_mean, "new_var": new_var}
    args = with_shape({**_contiguous(vectors), "momentum": momentum}, moments.shape, dtype)
    run(
        KernelLaunch(
            batch_norm_update, args, lambda tile: triton.cdiv(len(mean), tile.cols), (Tile(1, 1024, 4),)
        )
    )


def forward(
    run: Runner,
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    mask: Tensor | None,
    vectors: dict[str, Tensor | None],
    eps: float,
    relu: bool,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous `y` and `mask`. `vectors` are `mean`, `squares`, `count`, `weight` and `bias`."""
    args = {**strided("x", x), **strided("residual", residual), "y": y, "mask": mask, **_contiguous(vectors)}
    _sweep(run, batch_norm_forward, x.shape, dtype, **args, eps=eps, RELU=relu)


def backward_sums(
    run: Runner,
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    sums: Tensor,
    masked_grad: Tensor | None,
    vectors: dict[str, Tensor | None],
    eps: float,
    relu: bool,
    occupancy: Occupancy,
) -> None:
    """Fills the contiguous `sums [2, C]` and, given a mask, `masked_grad`: `grad` where its bit is set."""
    args = {
        **strided("grad", grad),
        **strided("x", x),
        "mask": mask,
        "masked_grad": masked_grad,
        **_contiguous(vectors),
    }
    max_programs = occupancy.programs(x.device)
    partials, _ = _reduce(
        run, batch_norm_backward_sums, x, sums.dtype, max_programs, **args, eps=eps, RELU=relu
    )
    args = with_shape({"partials": partials, "sums": sums}, partials.shape, sums.dtype)
    coarse = coarse_tile(*partials.shape)
    run(
        KernelLaunch(
            sum_partials, args, lambda tile: triton.cdiv(sums.numel(), tile.cols), (MERGE_TILE,), coarse
        )
    )


def backward(
    run: Runner,
    grad: Tensor,
    x: Tensor,
    sums: Tensor | None,
    dx: Tensor,
    vectors: dict[str, Tensor | None],
    eps: float,
    relu: bool,
    dtype: torch.dtype,
) -> None:
    """Fills the contiguous `dx`. Without `sums`, the statistics are constants."""
    dbias, dweight = (None, None) if sums is None else sums
    vectors = _contiguous({**vectors, "dbias": dbias, "dweight": dweight})
    args = {**strided("grad", grad), **strided("x", x), "dx": dx, **vectors}
    _sweep(run, batch_norm_backward, x.shape, dtype, **args, eps=eps, RELU=relu)


def _contiguous(vectors: dict[str, Any]) -> dict[str, Tensor | None]:
    return {name: None if vector is None else vector.contiguous() for name, vector in vectors.items()}


def _reduce(
    run: Runner, kernel: Any, x: Tensor, dtype: torch.dtype, max_programs: int, /, **args: Any
) -> tuple[Tensor, int]:
    """Launches a reduction. Returns its partial results, `[strips, 2 * C]`, and the rows in a strip."""
    n_rows, n_cols = x.shape
    elements, widest, warps = REDUCTION_TILE
    # A float64 value takes two registers, so half as many fit in a thread.
    tile = fit(x.shape, elements * 4 // dtype.itemsize, widest, warps)
    n_strips = max(min(max_programs // triton.cdiv(n_cols, tile.cols), n_rows // LEAST_STRIP_ROWS), 1)
    strip_rows = triton.cdiv(triton.cdiv(n_rows, n_strips), tile.rows) * tile.rows
    partials = x.new_empty((triton.cdiv(n_rows, strip_rows), 2 * n_cols), dtype=dtype)
    args = with_shape({**args, "partials": partials, "strip_rows": strip_rows}, x.shape, dtype)

    def programs(tile: Tile) -> int:
        return min(len(partials) * triton.cdiv(n_cols, tile.cols), max_programs)

    run(KernelLaunch(kernel, args, programs, (tile,), coarse_tile(min(n_rows, strip_rows), n_cols)))
    return partials, strip_rows


def _sweep(run: Runner, kernel: Any, shape: torch.Size, dtype: torch.dtype, **args: Any) -> None:
    """Launches a kernel that writes a matrix, in which each program takes `steps` tiles."""
    n_rows, n_cols = shape
    steps = min(max(n_rows * n_cols // _SWEEP_ELEMENTS, 1), _SWEEP_STEPS)
    tiles = dict.fromkeys(fit(shape, *choice) for choice in SWEEP_SPACE)

    def programs(tile: Tile) -> int:
        return triton.cdiv(n_rows, steps * tile.rows) * triton.cdiv(n_cols, tile.cols)

    args = with_shape({**args, "steps": steps}, shape, dtype)
    run(KernelLaunch(kernel, args, programs, tuple(tiles), coarse_tile(n_rows, n_cols)))


@triton.jit
def _vector(
    vector: tl.tensor, cols: tl.tensor, n_cols: tl.tensor, DEFAULT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Reads a contiguous vector's entries as a row. They are `DEFAULT` past its end, or if it is None."""
    if vector is None:
        return tl.full(cols.shape, DEFAULT, DTYPE)
    else:
        return tl.load(vector + cols, mask=cols < n_cols, other=DEFAULT).to(DTYPE)


@triton.jit
def _coefficients(
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    cols: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
) -> Any:
    """Returns the mean, inverse standard deviation, scale and bias of these columns.

    The result is `fma(x - center, scale, offset)` in every kernel, so that backward finds forward's signs.
    """
    variance = _vector(squares, cols, n_cols, 1.0, DTYPE) / _vector(count, cols, n_cols, 1.0, DTYPE)
    inverse = 1 / tl.sqrt(variance + tl.full((), eps, DTYPE))
    scale = inverse * _vector(weight, cols, n_cols, 1.0, DTYPE)
    return _vector(mean, cols, n_cols, 0.0, DTYPE), inverse, scale, _vector(bias, cols, n_cols, 0.0, DTYPE)


@triton.jit(do_not_specialize=["n_rows", "strip_rows"])
def batch_norm_statistics(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x`, and writes each strip's means, then its sums of squared deviations, as a row of `partials`.

    A program takes every `num_programs`-th strip. Each place in the tile runs Welford's recurrence on the
    elements that pass through it, less the strip's first, so a large mean costs no precision. The next tile
    is loaded meanwhile, since one operand and few programs would not keep the memory busy.
    """
    tiles_in_row = (n_cols + (TILE_COLS - 1)) // TILE_COLS
    lanes = tl.arange(0, TILE_ROWS)[:, None]
    STORED_DTYPE: tl.constexpr = x.dtype.element_ty
    item = tl.program_id(0).to(INDEX)
    while item // tiles_in_row * strip_rows < n_rows:
        strip = item // tiles_in_row
        cols = item % tiles_in_row * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
        top = strip * strip_rows
        height = tl.minimum(strip_rows, n_rows - top)
        bottom = top + height
        shift = load_tile(x, x_row_stride, x_col_stride, top, cols, cols < n_cols, DTYPE)
        mean = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
        squares = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
        seen = tl.zeros((), DTYPE)
        inside = (top + lanes < bottom) & (cols < n_cols)
        ahead = load_tile(x, x_row_stride, x_col_stride, top + lanes, cols, inside, STORED_DTYPE)
        while top < bottom:
            value, counted = ahead, top + lanes < bottom
            top += TILE_ROWS
            inside = (top + lanes < bottom) & (cols < n_cols)
            ahead = load_tile(x, x_row_stride, x_col_stride, top + lanes, cols, inside, STORED_DTYPE)
            delta = tl.where(counted, value.to(DTYPE) - shift - mean, 0.0)
            seen += 1
            step = delta * (1 / seen)
            mean += step
            squares += delta * (delta - step)
        counts = ((height - lanes + (TILE_ROWS - 1)) // TILE_ROWS).to(DTYPE)
        center = tl.sum(counts * mean, 0)[None, :] / height.to(DTYPE)
        store_tile(partials, n_cols, 2 * strip, cols, cols < n_cols, shift + center)
        squares += counts * (mean - center) * (mean - center)
        store_column_sums(partials, n_cols, 2 * strip + 1, cols, squares)
        item += tl.num_programs(0)


@triton.jit(do_not_specialize=["n_rows", "strip_rows", "total"])
def batch_norm_merge(
    partials: tl.tensor,
    moments: tl.tensor,
    strip_rows: tl.tensor,
    total: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads the `n_rows` rows of `partials`, whose strips cover `total` rows, and writes `moments [3, C]`.

    A program walks down its columns twice: for the mean, and for the squares about it.
    """
    lanes = tl.arange(0, TILE_ROWS)[:, None]
    left = tl.program_id(0).to(INDEX) * TILE_COLS
    while left < n_cols:
        cols = left + tl.arange(0, TILE_COLS)[None, :]
        center = _vector(partials, cols, n_cols, 0.0, DTYPE)
        for is_second_walk in tl.static_range(2):
            sums = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
            top = tl.zeros((), INDEX)
            while top < n_rows:
                rows = top + lanes
                inside = (rows < n_rows) & (cols < n_cols)
                counts = tl.minimum(total - rows.to(tl.int64) * strip_rows, strip_rows).to(DTYPE)
                delta = load_tile(partials, n_cols, 1, 2 * rows, cols, inside, DTYPE) - center
                delta = tl.where(inside, delta, 0.0)
                if is_second_walk:
                    sums += counts * delta * delta
                    sums += load_tile(partials, n_cols, 1, 2 * rows + 1, cols, inside, DTYPE)
                else:
                    sums += counts * delta
                top += TILE_ROWS
            if is_second_walk:
                store_column_sums(moments, n_cols, 2, cols, sums)
            else:
                center += tl.sum(sums, 0)[None, :] / total.to(DTYPE)
        store_tile(moments, n_cols, 0, cols, cols < n_cols, tl.zeros((1, TILE_COLS), DTYPE) + total.to(DTYPE))
        store_tile(moments, n_cols, 1, cols, cols < n_cols, center)
        left += tl.num_programs(0) * TILE_COLS


@triton.jit(do_not_specialize=["n_rows"])
def batch_norm_update(
    moments: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    new_mean: tl.tensor,
    new_var: tl.tensor,
    momentum: tl.float64,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `moments` and the running `mean` and `var`, and writes the new ones. A program has one tile."""
    cols = tl.program_id(0).to(INDEX) * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    count = _vector(moments, cols, n_cols, 0.0, DTYPE)
    share = tl.where(count > 0, tl.full((), momentum, DTYPE), 0.0)
    center = _vector(moments + n_cols, cols, n_cols, 0.0, DTYPE)
    unbiased = _vector(moments + 2 * n_cols, cols, n_cols, 0.0, DTYPE) / tl.maximum(count - 1, 1.0)
    center = share * center + (1 - share) * _vector(mean, cols, n_cols, 0.0, DTYPE)
    unbiased = share * unbiased + (1 - share) * _vector(var, cols, n_cols, 0.0, DTYPE)
    store_tile(new_mean, n_cols, 0, cols, cols < n_cols, center)
    store_tile(new_var, n_cols, 0, cols, cols < n_cols, unbiased)


@triton.jit(do_not_specialize=["n_rows", "steps"])
def batch_norm_forward(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    residual: tl.tensor,
    residual_row_stride: tl.tensor,
    residual_col_stride: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float64,
    steps: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    RELU: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `x` and `residual`, and writes `y`, and to `mask` where the ReLU passes a gradient.

    Each program walks down one strip of `steps` tiles.
    """
    strip, left = locate(n_cols, TILE_COLS, INDEX)
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    center, _, scale, offset = _coefficients(mean, squares, count, weight, bias, eps, cols, n_cols, DTYPE)
    top = strip * steps * TILE_ROWS
    bottom = tl.minimum(top + steps * TILE_ROWS, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        centered = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE) - center
        value = _affine(centered, scale, offset)
        if residual is not None:
            value += load_tile(residual, residual_row_stride, residual_col_stride, rows, cols, inside, DTYPE)
        if RELU:
            value = tl.where(value <= 0, 0.0, value)  # NaN stays, and passes its gradient, as in eager.
        if mask is not None:
            store_bits(mask, rows, left, bottom, n_cols, ~(value <= 0), TILE_ROWS, TILE_COLS)
        store_tile(y, n_cols, rows, cols, inside, value)
        top += TILE_ROWS


@triton.jit
def _affine(centered: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.fma(centered, tl.broadcast_to(scale, centered.shape), tl.broadcast_to(offset, centered.shape))


@triton.jit(do_not_specialize=["n_rows", "strip_rows"])
def batch_norm_backward_sums(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    mask: tl.tensor,
    masked_grad: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float64,
    partials: tl.tensor,
    strip_rows: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    RELU: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad`, `x` and `mask`, and writes to `masked_grad` the gradient that the mask lets through.

    With `RELU` there is no mask, and the signs are computed again. A program takes every `num_programs`-th
    strip, and writes as a row of `partials` the sums of that gradient, then of it times the normalised `x`.
    """
    tiles_in_row = (n_cols + (TILE_COLS - 1)) // TILE_COLS
    item = tl.program_id(0).to(INDEX)
    while item // tiles_in_row * strip_rows < n_rows:
        strip, left = item // tiles_in_row, item % tiles_in_row * TILE_COLS
        cols = left + tl.arange(0, TILE_COLS)[None, :]
        center, inverse, scale, offset = _coefficients(
            mean, squares, count, weight, bias, eps, cols, n_cols, DTYPE
        )
        grad_sum = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
        grad_x_sum = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
        top = strip * strip_rows
        bottom = tl.minimum(top + strip_rows, n_rows)
        while top < bottom:
            rows = top + tl.arange(0, TILE_ROWS)[:, None]
            inside = (rows < bottom) & (cols < n_cols)
            centered = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE) - center
            value = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
            if RELU:
                value = tl.where(_affine(centered, scale, offset) <= 0, 0.0, value)
            if mask is not None:
                value = tl.where(
                    load_bits(mask, rows, left, bottom, n_cols, TILE_ROWS, TILE_COLS), value, 0.0
                )
                store_tile(masked_grad, n_cols, rows, cols, inside, value)
            grad_sum += value
            grad_x_sum += value * centered
            top += TILE_ROWS
        store_column_sums(partials, n_cols, 2 * strip, cols, grad_sum)
        store_column_sums(partials, n_cols, 2 * strip + 1, cols, grad_x_sum * inverse)
        item += tl.num_programs(0)


@triton.jit(do_not_specialize=["n_rows", "steps"])
def batch_norm_backward(
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_col_stride: tl.tensor,
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_col_stride: tl.tensor,
    dx: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dbias: tl.tensor,
    dweight: tl.tensor,
    eps: tl.float64,
    steps: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    RELU: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `grad`, and `x` unless there are neither sums nor signs to find, and writes `dx`.

    Each program walks down one strip of `steps` tiles.
    """
    strip, left = locate(n_cols, TILE_COLS, INDEX)
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    center, inverse, scale, offset = _coefficients(
        mean, squares, count, weight, bias, eps, cols, n_cols, DTYPE
    )
    if dbias is not None:
        share = 1 / _vector(count, cols, n_cols, 1.0, DTYPE)
        through_mean = _vector(dbias, cols, n_cols, 0.0, DTYPE) * share
        through_variance = _vector(dweight, cols, n_cols, 0.0, DTYPE) * share * inverse
    top = strip * steps * TILE_ROWS
    bottom = tl.minimum(top + steps * TILE_ROWS, n_rows)
    while top < bottom:
        rows = top + tl.arange(0, TILE_ROWS)[:, None]
        inside = (rows < bottom) & (cols < n_cols)
        value = load_tile(grad, grad_row_stride, grad_col_stride, rows, cols, inside, DTYPE)
        if RELU or dbias is not None:
            centered = load_tile(x, x_row_stride, x_col_stride, rows, cols, inside, DTYPE) - center
            if RELU:
                value = tl.where(_affine(centered, scale, offset) <= 0, 0.0, value)
            if dbias is not None:
                value -= centered * through_variance + through_mean
        store_tile(dx, n_cols, rows, cols, inside, value * scale)
        top += TILE_ROWS
