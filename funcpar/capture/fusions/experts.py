"""The pattern `project -> gate -> project_and_sum`, for any gate that a `Gate` can state.

The two projections are calls of `capture/experts.py`. The gate between them is the model's own arithmetic,
and is read from the expression of its result.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.experts import project, project_and_sum
from funcpar.capture.fusions import swiglu
from funcpar.capture.fusions.expressions import (
    ADD,
    MULTIPLY,
    Replacement,
    Value,
    is_last_dim,
    number_and_value,
)
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.ops.experts.gates import ALONE, HALVES, INTERLEAVED, Gate
from funcpar.ops.experts.layer import experts

aten = torch.ops.aten


class _Projection(NamedTuple):
    """The fact that a tensor is the result of `project` with these arguments."""

    x: Tensor
    ids: Tensor
    up: Tensor
    bias: Tensor | None
    transposed: bool


class _GateOf(NamedTuple):
    """A gate, or as much of it as has been read, and the value that it is applied to."""

    operand: Value
    gate: Gate


class _Clamped(NamedTuple):
    operand: Value
    low: float = -math.inf
    high: float = math.inf


def _project(fusion: Fusion, run: Run, *args: Any) -> Tensor:
    fact = _Projection(*args)
    with fusion.recorder.watch() as records:
        projected = run()
    matmuls = [record for record in records if record.op.namespace == "funcpar"]
    return fusion.note(projected, fusion.start(matmuls).relying_on(*fact[:4]), fact)


def _project_and_sum(
    fusion: Fusion, run: Run, hidden: Tensor, ids: Tensor, weights: Tensor, down: Tensor, transposed: bool
) -> Any:
    result = fusion.expressions.value_of(hidden)
    found = result and _as_gate(result)
    note = found and fusion.recall(found.operand.tensor, _Projection)
    if not (result and found and note):
        return NotImplemented
    x, _, up, bias, _ = note.fact

    def compute() -> Tensor:
        return experts(x, ids, weights, up, down, bias, transposed, found.gate)

    fused = fusion.replace(result, [Replacement(compute, [found.operand])])
    return NotImplemented if fused is None else fusion.finish(note.match, fused)


def _as_gate(result: Value) -> _GateOf | None:
    """Returns the gate whose result this is, if there is one, with the whole tensor that it starts from."""
    product = _before_casts(result)
    if activated := _as_activated(product):
        return _GateOf(activated.operand, activated.gate._replace(arrangement=ALONE))
    for left, right in swiglu.factors(product):
        if activated := _as_activated(left):
            up, offset = _without_offset(right)
            up, low, high = _as_clamped(up)
            gate = activated.gate._replace(up_min=low, up_max=high, up_offset=offset)
            for arrangement, as_part in (HALVES, swiglu.as_half), (INTERLEAVED, _as_every_other):
                (whole, gate_index), (other, up_index) = as_part(activated.operand), as_part(up)
                if whole and whole is other and (gate_index, up_index) == (0, 1):
                    return _GateOf(_before_casts(whole), gate._replace(arrangement=arrangement))
    return None


def _as_activated(value: Value) -> _GateOf | None:
    """Reads an activation, with any upper limits before and after it."""
    activated, low_after, high_after = _as_clamped(value)
    found = _as_plain_activation(activated)
    if found is None:
        return None
    operand, low_before, high_before = _as_clamped(found.operand)
    if low_before != -math.inf or low_after != -math.inf:
        return None
    return _GateOf(operand, found.gate._replace(gate_max=high_before, activated_max=high_after))


def _as_plain_activation(value: Value) -> _GateOf | None:
    if known := swiglu.as_activated(value):
        return _GateOf(known.gate, Gate(known.activation))
    if value.op is aten.relu.default:
        return _GateOf(value.arguments[0], Gate("relu"))
    if value.op is aten.pow.Tensor_Scalar and value.arguments[1] == 2:
        base = _before_casts(value.arguments[0])
        return _GateOf(base.arguments[0], Gate("relu_squared")) if base.op is aten.relu.default else None
    for gate, sigmoid in swiglu.factors(value):
        if sigmoid.op is aten.sigmoid.default and sigmoid.arguments[0].op in MULTIPLY:
            scaled = number_and_value(sigmoid.arguments[0].arguments)
            if scaled and scaled[1] is gate:
                return _GateOf(gate, Gate("silu", steepness=float(scaled[0])))
    return None


def _as_clamped(value: Value) -> _Clamped:
    """Reads a value as a clamp between Python numbers. One that is no clamp has no limits."""
    value = _before_casts(value)
    if value.op is not aten.clamp.default:
        return _Clamped(value)
    operand, low, high = value.arguments
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not (type(low) in (int, float) and type(high) in (int, float) and low <= high):
        return _Clamped(value)
    return _Clamped(_before_casts(operand), float(low), float(high))


def _without_offset(value: Value) -> tuple[Value, float]:
    """Reads a value as another plus a Python number, which may be 0."""
    value = _before_casts(value)
    if value.op in ADD and value.arguments[2] == 1 and (found := number_and_value(value.arguments)):
        offset, operand = found
        return operand, float(offset)
    return value, 0.0


def _as_every_other(value: Value) -> tuple[Value | None, int]:
    """Returns the value of which this one is every other column, if any, and the first of those columns."""
    if value.op is not aten.slice.Tensor:
        return None, 0
    whole, dim, start, _, step = value.arguments
    has_half = always_equal(whole.fake.shape, (*value.fake.shape[:-1], 2 * value.fake.shape[-1]))
    return (whole if has_half and is_last_dim(dim, whole) and step == 2 else None), start or 0


def _before_casts(value: Value) -> Value:
    """Looks behind changes of dtype. `Fusion.replace` refuses any that round more than the layer does."""
    while value.is_cast:
        value = value.arguments[0]
    return value


STEPS: Steps = [(_project, [project]), (_project_and_sum, [project_and_sum])]
