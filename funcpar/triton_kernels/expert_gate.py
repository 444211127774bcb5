"""The kernels of the gate between an expert's two matmuls. `funcpar.ops.experts.gates` defines it.

Activations are contiguous, with a row for each choice of each token. The kernels go through the rows in the
order of `routing.py`, and touch only those that have an expert.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.gelu import gelu_gate, gelu_slope
from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.routing import Groups
from funcpar.triton_kernels.tiles import (
    cdiv,
    coarse_tile,
    launch_pointwise,
    load_tile,
    locate,
    store_tile,
    strided,
    with_shape,
)

_BACKWARD_TILE = Tile(8, 128, 4)  # It decides the order of a row's sum, so it is not tuned.


def forward(run: Runner, groups: Groups, gate: Any, projected: Tensor, hidden: Tensor) -> None:
    """Fills `hidden [tokens, choices, width]`. `gate` is a `Gate`."""
    args = {"projected": projected, "hidden": hidden, **groups.arguments(), **_gate_arguments(gate)}
    launch_pointwise(run, gate_forward, torch.Size([groups.n_rows, hidden.shape[2]]), torch.float32, **args)


def backward(
    run: Runner,
    groups: Groups,
    gate: Any,
    projected: Tensor,
    weights: Tensor,
    hidden: Tensor,
    dprojected: Tensor,
    dweights: Tensor,
) -> None:
    """Fills `dprojected` and `dweights`. `hidden` comes in as the gradient of the product of the gate's
    result and `weights`, and is overwritten with that product itself."""
    shape = torch.Size([groups.n_rows, hidden.shape[2]])
    tensors = {"projected": projected, "hidden": hidden, "dprojected": dprojected, "dweights": dweights}
    args = {**tensors, **strided("weights", weights), **groups.arguments(), **_gate_arguments(gate)}
    args = with_shape({**args, "CHOICES": groups.choices}, shape, torch.float32)

    def programs(tile: Tile) -> int:
        return cdiv(groups.n_rows, tile.rows)

    run(KernelLaunch(gate_backward, args, programs, (_BACKWARD_TILE,), coarse_tile(*shape)))


def _gate_arguments(gate: Any) -> dict[str, Any]:
    numbers = {name: float(value) for name, value in gate._asdict().items() if not isinstance(value, str)}
    return {**numbers, "ACTIVATION": gate.activation, "ARRANGEMENT": gate.arrangement}


@triton.jit
def _activate(h: tl.tensor, steepness: tl.tensor, ACTIVATION: tl.constexpr) -> Any:
    """Computes the activation at `h`, and its derivative there."""
    if ACTIVATION == "silu":
        sigmoid = 1 / (1 + tl.exp(-steepness * h))
        return h * sigmoid, sigmoid * (1 + steepness * h * (1 - sigmoid))
    elif ACTIVATION == "relu":
        return tl.where(h <= 0, 0.0, h), tl.where(h <= 0, 0.0, 1.0)
    elif ACTIVATION == "relu_squared":
        positive = tl.where(h <= 0, 0.0, h)
        return positive * positive, 2 * positive
    else:
        return h * gelu_gate(h, ACTIVATION == "gelu_tanh"), gelu_slope(h, ACTIVATION == "gelu_tanh")


@triton.jit
def _gate_factor(
    h: tl.tensor,
    steepness: tl.tensor,
    gate_max: tl.tensor,
    activated_max: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> Any:
    """Computes the factor that comes from the gate, and its derivative. A limit keeps NaN."""
    activated, slope = _activate(tl.where(h > gate_max, gate_max, h), steepness, ACTIVATION)
    is_limited = (h > gate_max) | (activated > activated_max)
    return tl.where(activated > activated_max, activated_max, activated), tl.where(is_limited, 0.0, slope)


@triton.jit
def _up_factor(up: tl.tensor, up_min: tl.tensor, up_max: tl.tensor, up_offset: tl.tensor) -> tl.tensor:
    at_least_min = tl.where(up < up_min, up_min, up)
    return tl.where(at_least_min > up_max, up_max, at_least_min) + up_offset


@triton.jit
def _load_parts(
    projected: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    left: tl.tensor,
    n_cols: tl.tensor,
    ARRANGEMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> Any:
    """Reads a tile of the gate and one of `up`, which is ones if the gate is alone."""
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = is_row & (cols < n_cols)
    if ARRANGEMENT == "interleaved":  # Whole pairs are read, so that the loads are wide.
        both = 2 * left + tl.arange(0, 2 * TILE_COLS)[None, :]
        pairs = load_tile(projected, 2 * n_cols, 1, rows, both, is_row & (both < 2 * n_cols), tl.float32)
        gate, up = tl.split(tl.reshape(pairs, (TILE_ROWS, TILE_COLS, 2)))
    elif ARRANGEMENT == "halves":
        gate = load_tile(projected, 2 * n_cols, 1, rows, cols, inside, tl.float32)
        up = load_tile(projected + n_cols, 2 * n_cols, 1, rows, cols, inside, tl.float32)
    else:
        gate = load_tile(projected, n_cols, 1, rows, cols, inside, tl.float32)
        up = tl.full((TILE_ROWS, TILE_COLS), 1.0, tl.float32)
    return gate, up


@triton.jit
def _store_parts(
    projected: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    left: tl.tensor,
    n_cols: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    ARRANGEMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Writes two tiles to where `_load_parts` would read them."""
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    inside = is_row & (cols < n_cols)
    if ARRANGEMENT == "interleaved":
        both = 2 * left + tl.arange(0, 2 * TILE_COLS)[None, :]
        pairs = tl.reshape(tl.join(gate, up), (TILE_ROWS, 2 * TILE_COLS))
        store_tile(projected, 2 * n_cols, rows, both, is_row & (both < 2 * n_cols), pairs)
    elif ARRANGEMENT == "halves":
        store_tile(projected, 2 * n_cols, rows, cols, inside, gate)
        store_tile(projected + n_cols, 2 * n_cols, rows, cols, inside, up)
    else:
        store_tile(projected, n_cols, rows, cols, inside, gate)


@triton.jit(do_not_specialize=["n_rows", "n_experts"])
def gate_forward(
    projected: tl.tensor,
    hidden: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    n_experts: tl.tensor,
    steepness: tl.tensor,
    gate_max: tl.tensor,
    activated_max: tl.tensor,
    up_min: tl.tensor,
    up_max: tl.tensor,
    up_offset: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    ARRANGEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `projected`, and writes `hidden`. Each program has one tile."""
    tile_row, left = locate(n_cols, TILE_COLS, INDEX)
    n_routed = tl.load(ends + n_experts - 1)
    if tile_row * TILE_ROWS >= n_routed:
        return
    positions = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    is_routed = positions < n_routed
    rows = tl.load(order + positions, mask=is_routed, other=0).to(INDEX)
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    h, up = _load_parts(projected, rows, is_routed, left, n_cols, ARRANGEMENT, TILE_ROWS, TILE_COLS)
    activated, _ = _gate_factor(h, steepness, gate_max, activated_max, ACTIVATION)
    gated = activated * _up_factor(up, up_min, up_max, up_offset)
    store_tile(hidden, n_cols, rows, cols, is_routed & (cols < n_cols), gated)


@triton.jit(do_not_specialize=["n_rows", "n_experts"])
def gate_backward(
    projected: tl.tensor,
    hidden: tl.tensor,
    dprojected: tl.tensor,
    dweights: tl.tensor,
    weights: tl.tensor,
    weights_row_stride: tl.tensor,
    weights_col_stride: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    n_experts: tl.tensor,
    steepness: tl.tensor,
    gate_max: tl.tensor,
    activated_max: tl.tensor,
    up_min: tl.tensor,
    up_max: tl.tensor,
    up_offset: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    CHOICES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ARRANGEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `projected`, `weights` and `hidden`, and writes `dprojected`, `dweights` and `hidden`. Each
    program walks along its rows. A row without an expert gets only a zero in `dweights`."""
    top, n_routed = tl.program_id(0) * TILE_ROWS, tl.load(ends + n_experts - 1)
    positions = top + tl.arange(0, TILE_ROWS)[:, None]
    is_routed = positions < n_routed
    rows = tl.load(order + positions, mask=positions < n_rows, other=0).to(INDEX)
    tokens, choices = rows // CHOICES, rows % CHOICES
    weight = load_tile(weights, weights_row_stride, weights_col_stride, tokens, choices, is_routed, DTYPE)

    products = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    for left in range(0, tl.where(top < n_routed, n_cols, 0), TILE_COLS):
        cols = left + tl.arange(0, TILE_COLS)[None, :]
        inside = is_routed & (cols < n_cols)
        grad = load_tile(hidden, n_cols, 1, rows, cols, inside, DTYPE)
        h, up = _load_parts(projected, rows, is_routed, left, n_cols, ARRANGEMENT, TILE_ROWS, TILE_COLS)
        activated, slope = _gate_factor(h, steepness, gate_max, activated_max, ACTIVATION)
        factor = _up_factor(up, up_min, up_max, up_offset)
        products += grad * activated * factor
        # Another thread may have loaded the entries of `hidden` that this one is about to overwrite.
        tl.debug_barrier()
        store_tile(hidden, n_cols, rows, cols, inside, weight * activated * factor)
        dgate = weight * grad * factor * slope
        dup = tl.where((up < up_min) | (up > up_max), 0.0, weight * grad * activated)
        _store_parts(dprojected, rows, is_routed, left, n_cols, dgate, dup, ARRANGEMENT, TILE_ROWS, TILE_COLS)
    sums = tl.sum(products, 1)[:, None]
    tl.store(dweights + rows, sums.to(dweights.dtype.element_ty), mask=positions < n_rows)
