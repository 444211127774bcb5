"""The pattern `activation(gate) * up`, for SiLU and GELU, either called or written out."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions import polynomial
from funcpar.capture.fusions.expressions import ADD, DIVIDE, MULTIPLY, SPLITS, Replacement, Value, is_last_dim
from funcpar.capture.fusions.polynomial import Polynomial
from funcpar.ops import gated
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten

_ON_POLYNOMIALS: dict[Any, Callable[..., Polynomial | None]] = {
    **dict.fromkeys(MULTIPLY, polynomial.multiply),
    **dict.fromkeys(DIVIDE, polynomial.divide),
    **dict.fromkeys(ADD, polynomial.add),
    aten.pow.Tensor_Scalar: polynomial.power,
    aten.tanh.default: polynomial.tanh,
    aten.erf.default: polynomial.erf,
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_DEEPEST_FORMULA = 9


class Activated(NamedTuple):
    """A value that is an activation of a gate."""

    gate: Value
    activation: str


def replacements(y: Value) -> Iterator[Replacement]:
    """Yields the ways to compute `y` as a gated activation, if it is one."""
    found = _as_gated(y.arguments[0] if y.is_cast else y)
    if found:
        (gate, activation), up = found
        for gate_form, up_form in zip(gate.before_widening(), up.before_widening()):
            yield from _replacements(gate_form, up_form, activation, y.fake)


def _as_gated(product: Value) -> tuple[Activated, Value] | None:
    """Returns the activated gate and `up`, if the value is their product."""
    for left, right in factors(product):
        if activated := as_activated(left):
            return activated, right
        for inner, up in factors(left):  # SiLU's own two factors may have `up` between them.
            for gate, sigmoid in (inner, right), (right, inner):
                if _is_sigmoid_of(sigmoid, gate):
                    return Activated(gate, "silu"), up
    return None


def factors(value: Value) -> Iterable[tuple[Value, Value]]:
    """Returns the factors of a product of two tensors, in both orders."""
    return itertools.permutations(value.operands, 2) if value.op is aten.mul.Tensor else ()


def _replacements(gate: Value, up: Value, activation: str, y: Tensor) -> Iterator[Replacement]:
    for x in gate.fake, up.fake:
        if (x.dtype, x.device) != (y.dtype, y.device) or not always_equal(x.shape, y.shape):
            return
    if y.dtype not in DTYPES or y.ndim == 0 or not y.is_contiguous():
        return
    (whole, gate_half), (other_whole, up_half) = as_half(gate), as_half(up)
    if whole and whole is other_whole and gate_half != up_half:
        yield Replacement(lambda: gated.of_halves(whole.held, activation, gate_half == 0), [whole], [whole])
    yield Replacement(lambda: gated.swiglu(gate.held, up.held, activation), [gate, up], [gate, up])


def as_half(value: Value) -> tuple[Value | None, int]:
    """Returns the value that this one is half of along the last dimension, if any, and which half it is."""
    if value.op not in (*SPLITS, aten.slice.Tensor):
        return None, 0
    whole, width = value.arguments[0], value.fake.shape[-1]
    is_half = (
        type(width) is int
        and width > 0
        and always_equal(whole.fake.shape, (*value.fake.shape[:-1], 2 * width))
    )
    if not is_half:
        return None, 0
    if value.op in SPLITS:
        assert value.record
        return (whole if len(value.record.results) == 2 else None), value.position
    _, dim, start, _, step = value.arguments
    start = start or 0
    is_aligned = is_last_dim(dim, whole) and step == 1 and type(start) is int and start in (0, width, -width)
    return (whole if is_aligned else None), int(is_aligned and start != 0)


def as_activated(value: Value) -> Activated | None:
    """Returns the gate and the activation, if the value is SiLU or GELU of another."""
    if value.is_cast:
        return as_activated(value.arguments[0])
    if value.op is aten.silu.default:
        return Activated(value.arguments[0], "silu")
    if value.op is aten.gelu.default:
        return Activated(value.arguments[0], _GELUS[value.arguments[1]])
    for gate, sigmoid in factors(value):
        if _is_sigmoid_of(sigmoid, gate):
            return Activated(gate, "silu")
    for gate in _possible_gates(value) if value.fake.dtype in DTYPES else ():
        expression = _as_polynomial(value, gate, _DEEPEST_FORMULA)
        if expression and (approximate := polynomial.gelu_form(expression, value.fake.dtype)):
            return Activated(gate, _GELUS[approximate])
    return None


def _is_sigmoid_of(value: Value, gate: Value) -> bool:
    return value.op is aten.sigmoid.default and value.arguments[0] is gate


def _possible_gates(value: Value) -> Iterator[Value]:
    """Yields the few values nearest to this one from which arithmetic leads to it."""
    level = [value]
    for _ in range(3):  # GELU is a product of the gate and at most two more factors.
        level = [operand for each in level if each.op in _ON_POLYNOMIALS for operand in each.operands]
        yield from level


def _as_polynomial(value: object, gate: Value, depth: int) -> Polynomial | None:
    if value is gate:
        return polynomial.X
    if type(value) is int or type(value) is float:
        return polynomial.constant(value)
    if not isinstance(value, Value) or depth == 0 or value.op not in _ON_POLYNOMIALS:
        return None
    if value.op in ADD and value.arguments[2] != 1:
        return None
    operands = [_as_polynomial(argument, gate, depth - 1) for argument in value.arguments[:2]]
    return _ON_POLYNOMIALS[value.op](*operands) if all(operands) else None


LAST_OPS = frozenset({aten.mul.Tensor})
