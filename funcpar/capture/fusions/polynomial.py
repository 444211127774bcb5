"""Recognises GELU however its formula is spelled, by multiplying the formula out.

An expression is a polynomial in `x` and in one `t`, which is the tanh or the erf of a polynomial in `x`. Each
operation returns None for what can no longer become GELU, such as a second `t` or too high a power.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

Powers = tuple[int, int]
"""A term's power of `x` and its power of `t`."""
Terms = dict[Powers, float]
"""The coefficient of each term."""


class Sigmoid(NamedTuple):
    """The definition of `t`: an S-shaped function, `"tanh"` or `"erf"`, of a polynomial in `x`."""

    function: str
    argument: Terms


class Polynomial(NamedTuple):
    """A polynomial in `x` and, if `t` is defined, in `t`."""

    terms: Terms
    t: Sigmoid | None = None


X = Polynomial({(1, 0): 1.0})
_CONSTANT_TERM = (0, 0)
_GELU: Terms = {(1, 0): 0.5, (1, 1): 0.5}  # x / 2 + x * t / 2
_TANH_SCALE = math.sqrt(2 / math.pi)
_T_OF_GELU = {
    "tanh": Sigmoid("tanh", {(1, 0): _TANH_SCALE, (3, 0): _TANH_SCALE * 0.044715}),
    "none": Sigmoid("erf", {(1, 0): math.sqrt(0.5)}),
}
"""What `t` is for each value of `F.gelu`'s `approximate`."""


def constant(value: float) -> Polynomial:
    """Returns a number as a polynomial."""
    return Polynomial({_CONSTANT_TERM: float(value)})


def _collect(a: Polynomial, b: Polynomial, new_terms: list[tuple[Powers, float]]) -> Polynomial | None:
    """Adds up the like terms that an operation on `a` and `b` gave."""
    if a.t and b.t and a.t != b.t:
        return None
    terms: Terms = defaultdict(float)
    for (x_power, t_power), coefficient in new_terms:
        if x_power > 3 or t_power > 1:
            return None
        terms[x_power, t_power] += coefficient
    return Polynomial(dict(terms), a.t or b.t)


def add(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Returns `a + b`."""
    return _collect(a, b, [*a.terms.items(), *b.terms.items()])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Returns `a * b`."""
    products = []
    for (a_x, a_t), a_coefficient in a.terms.items():
        for (b_x, b_t), b_coefficient in b.terms.items():
            products.append(((a_x + b_x, a_t + b_t), a_coefficient * b_coefficient))
    return _collect(a, b, products)


def divide(a: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Returns `a / divisor`, if the divisor is a constant other than zero."""
    if list(divisor.terms) != [_CONSTANT_TERM] or divisor.terms[_CONSTANT_TERM] == 0:
        return None
    return multiply(a, constant(1 / divisor.terms[_CONSTANT_TERM]))


def power(a: Polynomial, exponent: Polynomial) -> Polynomial | None:
    """Returns `a ** exponent`, if the exponent is 2 or 3."""
    square = multiply(a, a)
    if exponent == constant(2):
        return square
    if exponent == constant(3) and square is not None:
        return multiply(square, a)
    return None


def tanh(a: Polynomial) -> Polynomial | None:
    """Returns `tanh(a)`, which becomes `t`."""
    return None if a.t else Polynomial({(0, 1): 1.0}, Sigmoid("tanh", a.terms))


def erf(a: Polynomial) -> Polynomial | None:
    """Returns `erf(a)`, which becomes `t`."""
    return None if a.t else Polynomial({(0, 1): 1.0}, Sigmoid("erf", a.terms))


def gelu_form(expression: Polynomial, dtype: torch.dtype) -> str | None:
    """Returns the `approximate` for which `F.gelu` is this expression on a tensor of `dtype`, if any."""
    # The constants must be GELU's to within rounding, and to float32's digits even in a 16-bit model.
    tolerance = 4 * min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)

    def are_close(a: Terms, b: Terms) -> bool:
        return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=tolerance) for key in a)

    if expression.t is None or not are_close(expression.terms, _GELU):
        return None
    for approximate, t in _T_OF_GELU.items():
        if expression.t.function == t.function and are_close(expression.t.argument, t.argument):
            return approximate
    return None
