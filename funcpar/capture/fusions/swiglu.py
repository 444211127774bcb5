"""The pattern `activation(gate) * up`, for SiLU and GELU, either called or written out."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions import polynomial
from funcpar.capture.fusions.expressions import ADD, DIVIDE, MULTIPLY, SPLITS, Replacement, Value, is_last_dim
from funcpar.capture.fusions.polynomial import Polynomial
from funcpar.ops import gated
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten

_ON_POLYNOMIALS = {
    **dict.fromkeys(MULTIPLY, polynomial.multiply),
    **dict.fromkeys(DIVIDE, polynomial.divide),
    **dict.fromkeys(ADD, polynomial.add),
    aten.pow.Tensor_Scalar: polynomial.power,
    aten.tanh.default: polynomial.tanh,
    aten.erf.default: polynomial.erf,
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_DEEPEST_FORMULA = 9


def replacements(y: Value) -> Iterator[Replacement]:
    """Yields the ways to compute `y` as a gated activation, if it is one."""
    product = y.arguments[0] if y.is_cast else y
    if product.op is not aten.mul.Tensor or len(product.operands) != 2:
        return
    for left, right in itertools.permutations(product.operands):
        found = _as_activation(left) or _as_activation_in_two_parts(left, right)
        if found is None:
            continue
        gate, activation, up = found[0], found[1], found[2] or right
        for gate_form, up_form in zip(gate.before_widening(), up.before_widening()):
            yield from _replacements(gate_form, up_form, activation, y.fake)
        return


def _replacements(gate: Value, up: Value, activation: str, y: Tensor) -> Iterator[Replacement]:
    for x in gate.fake, up.fake:
        if (x.dtype, x.device) != (y.dtype, y.device) or not always_equal(x.shape, y.shape):
            return
    if y.dtype not in DTYPES or y.ndim == 0 or not y.is_contiguous():
        return
    (whole, gate_half), (other_whole, up_half) = _as_half(gate), _as_half(up)
    if whole and whole is other_whole and gate_half != up_half:
        yield Replacement(lambda: gated.of_halves(whole.held, activation, gate_half == 0), [whole], [whole])
    yield Replacement(lambda: gated.swiglu(gate.held, up.held, activation), [gate, up], [gate, up])


def _as_half(value: Value) -> tuple[Value | None, int]:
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


def _as_activation(value: Value) -> tuple[Value, str, None] | None:
    """Returns the gate and the name of its activation, if that is what the value is."""
    if value.is_cast:
        return _as_activation(value.arguments[0])
    if value.op is aten.silu.default:
        return value.arguments[0], "silu", None
    if value.op is aten.gelu.default:
        return value.arguments[0], _GELUS[value.arguments[1]], None
    if value.op is aten.mul.Tensor:
        for gate, sigmoid in itertools.permutations(value.operands, 2):
            if _is_sigmoid_of(sigmoid, gate):
                return gate, "silu", None

    # The constants must be GELU's to within rounding, and to float32's digits even in a 16-bit model.
    tolerance = 4 * min(
        torch.finfo(torch.float32).eps, torch.finfo(value.fake.dtype).eps if value.fake.dtype in DTYPES else 0
    )
    for gate in _possible_gates(value):
        expression = _as_polynomial(value, gate, _DEEPEST_FORMULA)
        if expression and (approximate := polynomial.gelu_form(expression, tolerance)):
            return gate, _GELUS[approximate], None
    return None


def _as_activation_in_two_parts(product: Value, last: Value) -> tuple[Value, str, Value] | None:
    """Reads `product * last` as the gate, its sigmoid and `up`, where `up` is one of the first two."""
    if product.op is aten.mul.Tensor:
        for first, up in itertools.permutations(product.operands, 2):
            for gate, sigmoid in (first, last), (last, first):
                if _is_sigmoid_of(sigmoid, gate):
                    return gate, "silu", up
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
    return _ON_POLYNOMIALS[value.op](*operands) if all(operands) else None  # type: ignore[operator]


LAST_OPS = frozenset({aten.mul.Tensor})
