"""The pattern of a cross-entropy over integer classes, with the cast and the soft cap that come before it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.sizes import traced_value
from funcpar.capture.fusions.expressions import (
    DIVIDE,
    MULTIPLY,
    RESHAPES,
    Replacement,
    Value,
    is_last_dim,
    number_and_value,
)
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.ops import loss
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten


def _sources(logits: Value) -> Iterator[tuple[Value, float | None]]:
    """Yields the values from which the loss can start, each with its cap, and the earliest first."""
    # Of a value and its views, the last serves as well as any, and skips no view that other code may need.
    last_of_each_dtype, value = [logits], logits
    while value.is_widening or value.op in RESHAPES:
        value = value.arguments[0]
        if value.fake.dtype != last_of_each_dtype[-1].fake.dtype:
            last_of_each_dtype.append(value)
    if capped := _as_capped(value):
        yield capped
    for source in reversed(last_of_each_dtype):
        yield source, None


def _as_capped(value: Value) -> tuple[Value, float] | None:
    """Returns `x` and `cap`, if the value is `cap * tanh(x / cap)`."""
    outer = number_and_value(value.arguments) if value.op in MULTIPLY else None
    if outer is None or outer[1].op is not aten.tanh.default or not 0 < outer[0] < math.inf:
        return None
    cap, scaled = outer[0], outer[1].arguments[0]
    inner = number_and_value(scaled.arguments) if scaled.op in MULTIPLY | DIVIDE else None
    if inner is None or inner[1].fake.dtype not in DTYPES:
        return None
    factor, x = inner
    is_over_cap = math.isclose(factor * cap, 1, rel_tol=1e-14) if scaled.op in MULTIPLY else factor == cap
    return (x.narrowest, float(cap)) if is_over_cap and scaled.arguments[0] is x else None


def _fused(
    fusion: Fusion,
    y: Tensor,
    logits: Value,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    since: Value,
) -> Tensor:
    """Returns the fused form of `y`, which the call has computed from `since`, or else `y` itself."""
    shape = logits.fake.shape
    has_rows = logits.fake.ndim <= 2 or traced_value(logits.fake.stride(1)) == 1
    has_plain_settings = (
        type(ignore_index) is int and type(smoothing) in (int, float) and reduction in loss.REDUCTIONS
    )
    if not (has_rows and has_plain_settings and logits.fake.dtype in DTYPES and target.dtype == torch.int64):
        return y
    if logits.fake.numel() == 0 or target.ndim != logits.fake.ndim - 1:
        return y

    def replacement(source: Value, cap: float | None) -> Replacement:
        def compute() -> Tensor:
            rows = source.held.reshape(shape)
            rows = rows.movedim(1, -1) if rows.ndim > 2 else rows
            return loss.loss_of(rows, target, ignore_index, reduction, float(smoothing), cap).to(y.dtype)

        return Replacement(compute, [source], saved=[source])

    found = fusion.replace(since, (replacement(*source) for source in _sources(logits)))
    return y if found is None else found


def _cross_entropy(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    logits = fusion.expressions.value_of(input)
    if logits is None or any(each is not None for each in (weight, size_average, reduce)):
        return NotImplemented
    return _fused(fusion, run(), logits, target, ignore_index, reduction, label_smoothing, since=logits)


def _nll_loss(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
    value = fusion.expressions.value_of(input)
    if value is None or any(each is not None for each in (weight, size_average, reduce)):
        return NotImplemented
    if (
        value.op is not aten._log_softmax.default
        or input.ndim > 2
        or not is_last_dim(value.arguments[1], value)
    ):
        return NotImplemented
    return _fused(fusion, run(), value.arguments[0], target, ignore_index, reduction, 0.0, since=value)


STEPS: Steps = [(_cross_entropy, [F.cross_entropy]), (_nll_loss, [F.nll_loss])]
