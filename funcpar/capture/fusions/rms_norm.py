"""The pattern `x * (mean(x ** 2) + eps) ** -0.5 * weight`, with its factors and casts in any order."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions.expressions import (
    ADD,
    DIVIDE,
    MULTIPLY,
    Replacement,
    Value,
    is_last_dim,
    number_and_value,
)
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.ops import norm
from funcpar.ops.operands import DTYPES, compute_dtype

aten = torch.ops.aten

_ROOTS = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5}
_DEEPEST_PRODUCT = 7
"""Through how many ops in a row a product is taken apart."""


class _Product(NamedTuple):
    """A number times some values, each to a power."""

    scale: float
    factors: list[tuple[Value, float]]


def _product(
    value: Value, power: int = 1, whole: Value | None = None, depth: int = _DEEPEST_PRODUCT
) -> _Product:
    """Takes `value ** power` apart, for a power of 1 or -1. `whole` and its wider copies stay whole."""
    op, arguments = value.op, value.arguments
    if depth == 0 or value.narrowest is whole:
        return _Product(1, [(value, power)])
    if value.is_cast:
        inner = _product(arguments[0], power, whole, depth - 1)
        is_one_factor = inner == _Product(1, [(arguments[0], power)])
        return _Product(1, [(value, power)]) if is_one_factor else inner
    if _adds_last_dim(value):
        inner = _product(arguments[0], power, whole, depth - 1)
        is_one_root = [abs(its_power) for _, its_power in inner.factors] == [0.5]
        return inner if is_one_root else _Product(1, [(value, power)])
    if op is aten.reciprocal.default:
        return _product(arguments[0], -power, whole, depth - 1)
    if op in _ROOTS or (op is aten.pow.Tensor_Scalar and arguments[1] in _ROOTS.values()):
        return _Product(1, [(arguments[0], power * (_ROOTS[op] if op in _ROOTS else arguments[1]))])
    if op not in MULTIPLY and op not in DIVIDE:
        return _Product(1, [(value, power)])

    scale = 1.0
    factors: list[tuple[Value, float]] = []
    for operand, its_power in zip(arguments, (power, power if op in MULTIPLY else -power)):
        if type(operand) in (int, float) and operand > 0:
            scale *= operand**its_power
        elif isinstance(operand, Value):
            part = _product(operand, its_power, whole, depth - 1)
            scale, factors = scale * part.scale, factors + part.factors
        else:
            return _Product(1, [(value, power)])
    return _Product(scale, factors)


def _adds_last_dim(value: Value) -> bool:
    return value.op is aten.unsqueeze.default and is_last_dim(value.arguments[1], value)


def _before_last_dim(value: Value) -> Value:
    return value.arguments[0] if _adds_last_dim(value) else value


class _Variance(NamedTuple):
    """A value that equals `scale * (mean(x ** 2) + eps)` along the last dimension."""

    x: Value
    eps: float
    scale: float
    keeps_dim: bool
    """Whether the mean does. If not, the last dimension must be added again at some later point."""


def _as_variance(value: Value) -> _Variance | None:
    eps, value = 0.0, _before_last_dim(value)
    if value.op in ADD and value.arguments[2] == 1 and (found := number_and_value(value.arguments)):
        eps, value = found
    scale, factors = _product(value)
    if len(factors) != 1 or factors[0][1] != 1 or not eps >= 0:
        return None
    reduction = _before_last_dim(factors[0][0])
    if reduction.op not in (aten.mean.dim, aten.sum.dim_IntList):
        return None
    squares, dims, keeps_dim, _ = reduction.arguments
    x = _base_of_square(squares.narrowest)
    if x is None or not (dims and len(dims) == 1 and is_last_dim(dims[0], x) and x.fake.ndim):
        return None
    if reduction.op is aten.sum.dim_IntList:
        if type(x.fake.shape[-1]) is not int or x.fake.shape[-1] == 0:
            return None
        scale *= x.fake.shape[-1]
    return _Variance(x, eps / scale, scale, keeps_dim)


def _base_of_square(value: Value) -> Value | None:
    if value.op is aten.pow.Tensor_Scalar and value.arguments[1] == 2:
        return value.arguments[0]
    if value.op is aten.mul.Tensor and len(value.operands) == 2:
        left, right = value.operands
        return left if left.narrowest is right.narrowest else None
    return None


def _as_weight(value: Value, x: Value) -> tuple[Value, float] | None:
    """Returns the vector and the offset whose sum is this factor, if it scales the columns of `x`."""
    offset, value = 0.0, value.narrowest
    if value.op in ADD and value.arguments[2] == 1 and (found := number_and_value(value.arguments)):
        offset, value = found[0], found[1].narrowest
    vector = value.fake
    is_like_x = vector.device == x.fake.device and always_equal(vector.shape, x.fake.shape[-1:])
    return (value, float(offset)) if is_like_x and vector.dtype in DTYPES else None


def _can_normalise(x: Value) -> bool:
    """A float64 model that normalises in float32 would get other rounding errors, far above its own."""
    is_narrowed_float64 = x.is_cast and not x.is_widening and x.arguments[0].fake.dtype == torch.float64
    return x.fake.dtype in DTYPES and not is_narrowed_float64


def replacements(y: Value) -> Iterator[Replacement]:
    """Yields the ways to compute `y` as a norm, if it is one."""
    roots = [value for value, power in _product(y).factors if power == -0.5]
    variance = _as_variance(roots[0]) if len(roots) == 1 else None
    if variance is None:
        return
    x = variance.x.narrowest
    if not _can_normalise(x) or not always_equal(x.fake.shape, y.fake.shape):
        return

    # The factors must be that root, `x` itself, and at most one more, which is the weight.
    scale, factors = _product(y, whole=x)
    copy = next((value for value, power in factors if power == 1 and value.narrowest is x), None)
    if copy is None or (roots[0], -0.5) not in factors or len(factors) > 3:
        return
    if not math.isclose(scale, math.sqrt(variance.scale), rel_tol=1e-14):
        return  # The constants leave a factor over.
    factors.remove((roots[0], -0.5))
    factors.remove((copy, 1))
    weight, offset = None, 0.0
    if factors:
        ((factor, power),) = factors
        found = _as_weight(factor, x) if power == 1 else None
        if found is None:
            return
        weight, offset = found
    added_dims = sum(map(_adds_last_dim, y.back_to([x, weight] if weight else [x])))
    if added_dims != (0 if variance.keeps_dim else 1):
        return

    # If a wider copy of `x` has another use, the fused op must start from that.
    for start in copy.before_widening():
        if start in variance.x.before_widening():
            yield _replacement(start, weight, variance.eps, offset, y.fake.dtype)


def _replacement(
    x: Value, weight: Value | None, eps: float, offset: float, dtype: torch.dtype
) -> Replacement:
    def compute() -> Tensor:
        return norm.normalise(x.held, weight.held if weight else None, eps, offset, dtype)

    operands = [x, weight] if weight else [x]
    return Replacement(compute, operands, saved=operands)


def _rms_norm(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    eps: Any = None,
) -> Any:
    """Replaces a call of PyTorch's own function."""
    y = run()  # It checks the arguments.
    eps = torch.finfo(compute_dtype(input)).eps if eps is None else eps
    are_floating = all(x is None or x.dtype in DTYPES for x in (input, weight))
    x = fusion.expressions.value_of(input)
    if (
        len(normalized_shape) != 1
        or (x is not None and not _can_normalise(x))
        or not are_floating
        or type(eps) not in (int, float)
        or not input.is_contiguous()
    ):
        return y
    return norm.normalise(input, weight, float(eps), 0.0, y.dtype)


STEPS: Steps = [(_rms_norm, [F.rms_norm, torch.rms_norm])]
LAST_OPS = MULTIPLY | DIVIDE
