"""Flash attention (Dao et al., 2022) with windows, documents, and the dropout of `ops.dropout_mask`.

Every kernel gives a program one block of one head, and walks along the other sequence, so each number is
written once, by one program, and no sum needs an atomic. Forward is one launch, and backward two.

Tensors are `[batch, heads, length, width]`, and each is passed with the tuple of its strides. `stats` is
contiguous, `[batch, heads, 2, queries]`: each query's highest score, then its highest weight. Their usual
sum, the log-sum-exp, would round the second away in a row that a mask fills with -1e9.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcpar.triton_kernels.attention_reach import keys_to_meet, queries_to_meet, reach_of
from funcpar.triton_kernels.dropout import KernelMask, swap_halves
from funcpar.triton_kernels.launch import KernelLaunch, Runner, Tile
from funcpar.triton_kernels.philox import draw, load_key
from funcpar.triton_kernels.tiles import cdiv

LOG2_E = tl.constexpr(math.log2(math.e))

# Knowing that one of these is 1 or a multiple of 16 is not worth a compilation.
_VARYING = ["key", "threshold", "stream_id", "n_heads", "window"]


class Tiling(NamedTuple):
    """A program's block of `tile.rows` positions, which meets `tile.cols` of the other sequence at a time."""

    tile: Tile
    stages: int
    """How many of those steps are loaded ahead into shared memory."""


class Tilings(NamedTuple):
    """The tiling of each of the three kernels."""

    forward: Tiling
    backward_queries: Tiling
    backward_keys: Tiling


def _tilings(*numbers: tuple[int, int, int, int]) -> Tilings:
    tilings = [Tiling(Tile(rows, cols, warps), stages) for rows, cols, warps, stages in numbers]
    return Tilings(*tilings)


# By the bytes of an element and the widest head served: rows, columns, warps and stages for each kernel.
# The tile decides the order of the sums, and so their bits: there is no tuning. These spill few registers or
# none, and fit the 99 KB of shared memory of sm_86. Hopper's asynchronous products need 64 rows.
# Float32 stays below that: it would keep their operands in registers, which CUDA 12's assembler can overwrite
# too early (triton-lang/triton#9433).
TILINGS = {
    (2, 64): _tilings((64, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
    (2, 128): _tilings((64, 64, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    (2, 256): _tilings((32, 32, 4, 2), (32, 16, 4, 2), (32, 16, 4, 2)),
    (4, 64): _tilings((32, 32, 2, 1), (32, 16, 2, 1), (32, 16, 4, 1)),
    (4, 128): _tilings((32, 16, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1)),
    (4, 256): _tilings((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}


class AttentionInputs(NamedTuple):
    """The inputs of all three kernels. `k` and `v` may have fewer heads than `q`; `mask` broadcasts."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: KernelMask | None
    causal: bool
    scale: float
    window: int = 0
    starts: Tensor | None = None
    positions: Tensor | None = None
    """The last three say which keys a causal query sees, as in `funcpar.ops.attention.formula`."""

    @property
    def padded_width(self) -> int:
        return _padded(max(self.q.shape[3], self.v.shape[3]))

    @property
    def tilings(self) -> Tilings:
        return TILINGS[self.q.itemsize, self.padded_width]

    @property
    def precision(self) -> str:
        """The way to multiply float32: never plain TF32, which PyTorch's own attention does not use either.

        Three TF32 products keep float32's precision on tensor cores. They take too many registers for the
        widest heads, and AMD's cards lack them.
        """
        uses_tensor_cores = (
            self.q.dtype == torch.float32 and self.padded_width <= 128 and not torch.version.hip
        )
        return "tf32x3" if uses_tensor_cores else "ieee"


def forward(run: Runner, inputs: AttentionInputs, out: Tensor, stats: Tensor) -> None:
    """Fills `out` and `stats`."""
    tiling = inputs.tilings.forward
    run(_launch(attention_forward, tiling, inputs, inputs.q, inputs.k, {"out": out}, stats=stats))


def backward(
    run: Runner,
    inputs: AttentionInputs,
    grad: Tensor,
    out: Tensor,
    stats: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """Fills `dq`, `dk` and `dv`, from the gradient of `out` and what `forward` wrote."""
    q, k, tilings = inputs.q, inputs.k, inputs.tilings
    by_query = {"stats": stats.contiguous(), "deltas": stats.new_empty(q.shape[:3])}
    strided = {"grad": grad, "out": out, "dq": dq}
    run(_launch(attention_backward_queries, tilings.backward_queries, inputs, q, k, strided, **by_query))
    strided = {"grad": grad, "dk": dk, "dv": dv}
    run(_launch(attention_backward_keys, tilings.backward_keys, inputs, k, q, strided, **by_query))


def _launch(
    kernel: Any,
    tiling: Tiling,
    inputs: AttentionInputs,
    outer: Tensor,
    inner: Tensor,
    strided: dict[str, Tensor],
    **contiguous: Tensor,
) -> KernelLaunch:
    """Describes a launch with one program for each block of each head of `outer`. It walks along `inner`."""
    q, k, v, mask, dropout, causal, scale, window, starts, positions = inputs
    strided = {"q": q, "k": k, "v": v, **strided}
    strides = {name: x.stride() for name, x in strided.items()}
    last_offsets = [x.shape[2] * x.stride(2) + x.shape[3] * x.stride(3) for x in strided.values()]
    strides["mask"] = (0, 0, 0, 0) if mask is None else _broadcast_strides(mask)
    last_offsets.append(q.shape[2] * strides["mask"][2] + k.shape[2] * strides["mask"][3])
    args = {
        **strided,
        **contiguous,
        **{f"{name}_strides": each for name, each in strides.items()},
        "mask": mask,
        **_dropout_arguments(dropout),
        "window": window or None,
        "starts": starts,
        "starts_strides": (0, 0) if starts is None else _broadcast_strides(starts)[2:],
        "positions": None if positions is None else positions.contiguous(),
        "scale": float(scale),
        "n_heads": q.shape[1],
        "n_queries": q.shape[2],
        "n_keys": k.shape[2],
        "GROUP": q.shape[1] // k.shape[1],
        "CAUSAL": causal,
        "BANDED": bool(window) or starts is not None,
        "MASK_BY_KEY": strides["mask"][2] == 0,
        "WIDTH": q.shape[3],
        "VALUE_WIDTH": v.shape[3],
        "PRECISION": inputs.precision,
        # A head's start is always found in 64 bits. Offsets within it take registers, so only if they must.
        "INDEX": tl.int64 if max(last_offsets) >= 2**31 else tl.int32,
        "num_stages": tiling.stages,
    }
    batch, heads, length, _ = outer.shape
    coarse = Tile(_coarse_side(length), _coarse_side(inner.shape[2]), warps=4)
    return KernelLaunch(
        kernel, args, lambda tile: batch * heads * cdiv(length, tile.rows), (tiling.tile,), coarse
    )


def _dropout_arguments(dropout: KernelMask | None) -> dict[str, Any]:
    if dropout is None:
        return {"key": None, "threshold": 0, "stream_id": 0, "global_rows": None, "kept_scale": 1.0}
    return {
        "key": dropout.key.contiguous(),
        "threshold": dropout.signed_threshold,
        "stream_id": dropout.stream,
        "global_rows": None if dropout.rows is None else dropout.rows.contiguous(),
        "kept_scale": float(dropout.scale),
    }


def _coarse_side(length: int) -> int:
    return min(max(triton.next_power_of_2(length), 16), 256)


def _broadcast_strides(mask: Tensor) -> tuple[int, ...]:
    """Returns the four strides that `mask` would have if it were expanded to the shape of the scores."""
    strides = (stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride()))
    return (0,) * (4 - mask.ndim) + tuple(strides)


@triton.constexpr_function
def _padded(size: int) -> int:
    """Returns the side of a tile that holds `size`.

    It is at least 64, because kernels like these fault on Hopper with narrower heads, from Triton 3.6 on
    (triton-lang/triton#10573).
    """
    return max(1 << (size - 1).bit_length(), 64)


@triton.jit
def _locate(n_heads: tl.tensor, length: tl.tensor, TILE_ROWS: tl.constexpr, LAST_FIRST: tl.constexpr) -> Any:
    """Returns this program's batch, head and first position. Neighbours share a head, for the cache."""
    blocks = tl.cdiv(length, TILE_ROWS)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    return (sequence // n_heads).to(tl.int64), (sequence % n_heads).to(tl.int64), block * TILE_ROWS


@triton.jit
def _block(
    x: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
) -> Any:
    """Returns the addresses `[positions, padded width]` within one head, and which of them are inside it."""
    features = tl.arange(0, _padded(WIDTH)).to(positions.dtype)[None, :]
    inside = positions[:, None] < length
    if _padded(WIDTH) != WIDTH:
        inside = inside & (features < WIDTH)
    start = x + batch * strides[0] + head * strides[1]
    return start + (positions[:, None] * strides[2] + features * strides[3]), inside


@triton.jit
def _load(
    x: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    addresses, inside = _block(x, strides, batch, head, positions, length, WIDTH)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def _store(
    x: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    value: tl.tensor,
) -> None:
    addresses, inside = _block(x, strides, batch, head, positions, length, WIDTH)
    tl.store(addresses, value.to(x.dtype.element_ty), mask=inside)


@triton.jit
def _masked(
    scores: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_keys: tl.tensor,
    last_keys: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    on_edge: tl.tensor,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    MASK_BY_KEY: tl.constexpr,
) -> tl.tensor:
    """Applies the mask to a tile of scores. One of `queries` and `keys` is a column, and the other a row.

    Only a tile `on_edge` may have keys beyond the end, or out of a query's reach, whose scores are -inf.
    """
    if mask is not None:
        start = mask + batch * strides[0] + head * strides[1]
        if MASK_BY_KEY:
            entries = tl.load(start + keys * strides[3], mask=keys < n_keys, other=0)
        else:
            inside = (queries < n_queries) & (keys < n_keys)
            entries = tl.load(start + (queries * strides[2] + keys * strides[3]), mask=inside, other=0)
        if mask.dtype.element_ty == tl.int1:
            scores = tl.where(entries != 0, scores, -float("inf"))
        else:
            scores += entries.to(tl.float32)
    if on_edge:
        visible = keys < n_keys
        if CAUSAL:
            visible = visible & (keys <= last_keys)
        if BANDED:
            visible = visible & (keys >= first_keys)
        scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit
def _dropout_rows(
    global_rows: tl.tensor, sequence: tl.tensor, queries: tl.tensor, n_queries: tl.tensor
) -> tl.tensor:
    """Returns the rows that these queries of one head have in the whole, unsplit matrix of weights."""
    rows = sequence * n_queries + queries
    if global_rows is not None:
        rows = tl.load(global_rows + rows, mask=queries < n_queries, other=0)
    return rows


@triton.jit
def _two_bits(word: tl.tensor, least: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Returns whether a word's two columns are kept, as the bits at `PLACE` and the one above."""
    return tl.where(swap_halves(word) >= least, 1 << PLACE, 0) | tl.where(word >= least, 2 << PLACE, 0)


@triton.jit
def _kept(
    k0: tl.tensor,
    k1: tl.tensor,
    threshold: tl.tensor,
    stream_id: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """Returns which weights of a tile dropout keeps, for `KEYS` keys that lie along `KEY_AXIS`.

    Tensor cores spread the 8 keys that share a draw over several threads, each of which would repeat it. So
    a query's decisions for 32 keys are packed into one word, and that is all that the threads exchange.
    """
    least = threshold.to(tl.uint32, bitcast=True)
    byte = tl.arange(0, 4)[None, :]
    place = tl.expand_dims(tl.arange(0, KEYS), 1 - KEY_AXIS)
    words = tl.expand_dims(tl.zeros(rows.shape, tl.int32), KEY_AXIS)
    for index in tl.static_range((KEYS + 31) // 32):
        w0, w1, w2, w3 = draw(k0, k1, stream_id, rows[:, None], first_key // 8 + 4 * index + byte)
        bits = _two_bits(w0, least, 0) | _two_bits(w1, least, 2)
        bits |= _two_bits(w2, least, 4) | _two_bits(w3, least, 6)
        word = tl.expand_dims(tl.sum(bits << (8 * byte), 1), KEY_AXIS)
        words = tl.where(place // 32 == index, word, words)
    return (words & (1 << (place % 32))) != 0


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Computes `exp(x)` in fewer instructions than `tl.exp`, which also gives subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    out_strides: tl.tuple,
    key: tl.tensor,
    threshold: tl.tensor,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    kept_scale: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    scale: tl.tensor,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    MASK_BY_KEY: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads `q`, `k`, `v` and `mask`, and writes `out` and `stats`.

    A program has `TILE_ROWS` queries, and meets the keys that they may see `TILE_COLS` at a time. Its sums
    are relative to the highest score so far, and shrink whenever that rises.
    """
    # Under a causal mask the last queries have the most to do, so they start first.
    batch, head, top = _locate(n_heads, n_queries, TILE_ROWS, CAUSAL)
    sequence = batch * n_heads + head
    queries = (top + tl.arange(0, TILE_ROWS)).to(INDEX)
    q_tile = _load(q, q_strides, batch, head, queries, n_queries, WIDTH)
    rows = _dropout_rows(global_rows, sequence, queries, n_queries)
    if key is not None:
        k0, k1 = load_key(key)

    peak = tl.full((TILE_ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    result = tl.zeros((TILE_ROWS, _padded(VALUE_WIDTH)), tl.float32)
    first_keys, last_keys = reach_of(queries, batch, window, starts, starts_strides, positions, n_queries)
    begin, end, begin_of_all, end_of_all = keys_to_meet(
        top, batch, window, starts, starts_strides, positions, n_queries, n_keys,
        CAUSAL, BANDED, TILE_ROWS, TILE_COLS,
    )  # fmt: skip
    for left in range(begin, end, TILE_COLS):
        keys = (left + tl.arange(0, TILE_COLS)).to(INDEX)
        k_tile = _load(k, k_strides, batch, head // GROUP, keys, n_keys, WIDTH)
        v_tile = _load(v, v_strides, batch, head // GROUP, keys, n_keys, VALUE_WIDTH)
        if key is not None:
            kept = _kept(k0, k1, threshold, stream_id, rows, left, KEYS=TILE_COLS, KEY_AXIS=1)
        on_edge = left + TILE_COLS > end_of_all
        if BANDED:
            on_edge = on_edge | (left < begin_of_all)
        scores = _masked(
            tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION) * scale,
            mask, mask_strides, batch, head, queries[:, None], keys[None, :],
            first_keys[:, None], last_keys[:, None], n_queries, n_keys, on_edge, CAUSAL, BANDED, MASK_BY_KEY,
        )  # fmt: skip
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # A query that has seen no key yet must not subtract -inf from -inf.
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, shrink = _exp(scores - shift[:, None]), _exp(peak - shift)
        total = total * shrink + tl.sum(weights, 1)
        if key is not None:
            weights = tl.where(kept, weights, 0.0)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * shrink[:, None], input_precision=PRECISION)
        peak = new_peak

    top_weight = tl.where(total == 0, 0.0, 1 / total)
    result *= (top_weight * kept_scale)[:, None]
    _store(out, out_strides, batch, head, queries, n_queries, VALUE_WIDTH, result)
    query_stats = stats + 2 * sequence * n_queries + queries
    tl.store(query_stats, tl.where(total == 0, 0.0, peak), mask=queries < n_queries)
    tl.store(query_stats + n_queries, top_weight, mask=queries < n_queries)


@triton.jit
def _load_stats(stats: tl.tensor, sequence: tl.tensor, queries: tl.tensor, n_queries: tl.tensor) -> Any:
    """Reads each query's highest score and highest weight. Past the last query, all weights become zero."""
    query_stats, inside = stats + 2 * sequence * n_queries + queries, queries < n_queries
    peak = tl.load(query_stats, mask=inside, other=float("inf"))
    return peak, tl.load(query_stats + n_queries, mask=inside, other=0.0)


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    dq: tl.tensor,
    stats: tl.tensor,
    deltas: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    grad_strides: tl.tuple,
    out_strides: tl.tuple,
    dq_strides: tl.tuple,
    key: tl.tensor,
    threshold: tl.tensor,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    kept_scale: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    scale: tl.tensor,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    MASK_BY_KEY: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads forward's operands and results and `grad`, and writes `dq` and `deltas`. It is tiled as forward.

    A query's delta is `grad . out`, which the softmax's derivative subtracts from each weight's gradient.
    """
    batch, head, top = _locate(n_heads, n_queries, TILE_ROWS, CAUSAL)
    sequence = batch * n_heads + head
    queries = (top + tl.arange(0, TILE_ROWS)).to(INDEX)
    q_tile = _load(q, q_strides, batch, head, queries, n_queries, WIDTH)
    grad_tile = _load(grad, grad_strides, batch, head, queries, n_queries, VALUE_WIDTH)
    out_tile = _load(out, out_strides, batch, head, queries, n_queries, VALUE_WIDTH)
    delta = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    tl.store(deltas + sequence * n_queries + queries, delta, mask=queries < n_queries)
    peak, top_weight = _load_stats(stats, sequence, queries, n_queries)
    rows = _dropout_rows(global_rows, sequence, queries, n_queries)
    if key is not None:
        k0, k1 = load_key(key)

    dq_tile = tl.zeros((TILE_ROWS, _padded(WIDTH)), tl.float32)
    first_keys, last_keys = reach_of(queries, batch, window, starts, starts_strides, positions, n_queries)
    begin, end, begin_of_all, end_of_all = keys_to_meet(
        top, batch, window, starts, starts_strides, positions, n_queries, n_keys,
        CAUSAL, BANDED, TILE_ROWS, TILE_COLS,
    )  # fmt: skip
    for left in range(begin, end, TILE_COLS):
        keys = (left + tl.arange(0, TILE_COLS)).to(INDEX)
        k_tile = _load(k, k_strides, batch, head // GROUP, keys, n_keys, WIDTH)
        v_tile = _load(v, v_strides, batch, head // GROUP, keys, n_keys, VALUE_WIDTH)
        if key is not None:
            kept = _kept(k0, k1, threshold, stream_id, rows, left, KEYS=TILE_COLS, KEY_AXIS=1)
        on_edge = left + TILE_COLS > end_of_all
        if BANDED:
            on_edge = on_edge | (left < begin_of_all)
        scores = _masked(
            tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION) * scale,
            mask, mask_strides, batch, head, queries[:, None], keys[None, :],
            first_keys[:, None], last_keys[:, None], n_queries, n_keys, on_edge, CAUSAL, BANDED, MASK_BY_KEY,
        )  # fmt: skip
        weights = _exp(scores - peak[:, None]) * top_weight[:, None]
        dweights = tl.dot(grad_tile, tl.trans(v_tile), input_precision=PRECISION)
        if key is not None:
            dweights = tl.where(kept, dweights, 0.0)
        dscores = weights * (dweights * kept_scale - delta[:, None])
        dq_tile = tl.dot(dscores.to(k_tile.dtype), k_tile, dq_tile, input_precision=PRECISION)
    _store(dq, dq_strides, batch, head, queries, n_queries, WIDTH, dq_tile * scale)


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    stats: tl.tensor,
    deltas: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    grad_strides: tl.tuple,
    dk_strides: tl.tuple,
    dv_strides: tl.tuple,
    key: tl.tensor,
    threshold: tl.tensor,
    stream_id: tl.tensor,
    global_rows: tl.tensor,
    kept_scale: tl.tensor,
    window: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tuple,
    positions: tl.tensor,
    scale: tl.tensor,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    BANDED: tl.constexpr,
    MASK_BY_KEY: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Reads forward's operands, `stats`, `grad` and `deltas`, and writes `dk` and `dv`.

    A program has `TILE_ROWS` keys. For each query head that shares them, it meets the queries that may see
    them `TILE_COLS` at a time. Its scores are transposed, so that they feed the next product as they lie.
    """
    batch, key_head, top = _locate(n_heads // GROUP, n_keys, TILE_ROWS, False)
    keys = (top + tl.arange(0, TILE_ROWS)).to(INDEX)
    k_tile = _load(k, k_strides, batch, key_head, keys, n_keys, WIDTH)
    v_tile = _load(v, v_strides, batch, key_head, keys, n_keys, VALUE_WIDTH)
    if key is not None:
        k0, k1 = load_key(key)

    dk_tile = tl.zeros((TILE_ROWS, _padded(WIDTH)), tl.float32)
    dv_tile = tl.zeros((TILE_ROWS, _padded(VALUE_WIDTH)), tl.float32)
    begin, end = queries_to_meet(
        top, batch, window, starts, starts_strides, positions, n_queries, CAUSAL, BANDED, TILE_ROWS, TILE_COLS
    )  # fmt: skip
    for member in range(GROUP):
        head = key_head * GROUP + member
        sequence = batch * n_heads + head
        for left in range(begin, end, TILE_COLS):
            queries = (left + tl.arange(0, TILE_COLS)).to(INDEX)
            q_tile = _load(q, q_strides, batch, head, queries, n_queries, WIDTH)
            grad_tile = _load(grad, grad_strides, batch, head, queries, n_queries, VALUE_WIDTH)
            peak, top_weight = _load_stats(stats, sequence, queries, n_queries)
            delta = tl.load(deltas + sequence * n_queries + queries, mask=queries < n_queries, other=0.0)
            rows = _dropout_rows(global_rows, sequence, queries, n_queries)
            if key is not None:
                kept = _kept(k0, k1, threshold, stream_id, rows, top, KEYS=TILE_ROWS, KEY_AXIS=0)
            first_keys, last_keys = reach_of(
                queries, batch, window, starts, starts_strides, positions, n_queries
            )
            # A key past the last only spoils its own gradients, which are not stored.
            if BANDED or positions is not None:
                on_edge = CAUSAL
            else:
                on_edge = left < top + TILE_ROWS if CAUSAL else False
            scores = _masked(
                tl.dot(k_tile, tl.trans(q_tile), input_precision=PRECISION) * scale,
                mask, mask_strides, batch, head, queries[None, :], keys[:, None], first_keys[None, :],
                last_keys[None, :], n_queries, n_keys, on_edge, CAUSAL, BANDED, MASK_BY_KEY,
            )  # fmt: skip
            weights = _exp(scores - peak[None, :]) * top_weight[None, :]
            kept_weights = weights if key is None else tl.where(kept, weights, 0.0)
            dv_tile = tl.dot(kept_weights.to(grad_tile.dtype), grad_tile, dv_tile, input_precision=PRECISION)
            dweights = tl.dot(v_tile, tl.trans(grad_tile), input_precision=PRECISION)
            if key is not None:
                dweights = tl.where(kept, dweights, 0.0)
            dscores = weights * (dweights * kept_scale - delta[None, :])
            dk_tile = tl.dot(dscores.to(q_tile.dtype), q_tile, dk_tile, input_precision=PRECISION)
    _store(dk, dk_strides, batch, key_head, keys, n_keys, WIDTH, dk_tile * scale)
    _store(dv, dv_strides, batch, key_head, keys, n_keys, VALUE_WIDTH, dv_tile * kept_scale)
