"""Recognises GELU however its formula is spelled, by multiplying the formula out.

An expression is a polynomial in `x` and in one `t`, the tanh or erf of a polynomial in `x`.
"""

import math
from collections import defaultdict
from typing import NamedTuple

Terms = dict[tuple[int, int], float]
"""The coefficient of each `(power of x, power of t)`."""


class Polynomial(NamedTuple):
    terms: Terms
    inner: tuple[str, Terms] | None = None
    """What `t` is."""


X = Polynomial({(1, 0): 1.0})
_SCALE = math.sqrt(2 / math.pi)
_GELU: Terms = {(1, 0): 0.5, (1, 1): 0.5}
_FORMS: dict[str, tuple[str, Terms]] = {
    "tanh": ("tanh", {(1, 0): _SCALE, (3, 0): _SCALE * 0.044715}),
    "erf": ("none", {(1, 0): math.sqrt(0.5)}),
}


def constant(value: float) -> Polynomial:
    return Polynomial({(0, 0): float(value)})


def _combine(a: Polynomial, b: Polynomial, pairs: list[tuple[tuple[int, int], float]]) -> Polynomial | None:
    """None for what can no longer become GELU: a second kind of `t`, or too high a power."""
    if (a.inner and b.inner and a.inner != b.inner) or any(x > 3 or t > 1 for (x, t), _ in pairs):
        return None
    terms: Terms = defaultdict(float)
    for powers, coefficient in pairs:
        terms[powers] += coefficient
    return Polynomial(dict(terms), a.inner or b.inner)


def add(a: Polynomial, b: Polynomial) -> Polynomial | None:
    return _combine(a, b, [*a.terms.items(), *b.terms.items()])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial | None:
    pairs = [((i + k, j + m), c * d) for (i, j), c in a.terms.items() for (k, m), d in b.terms.items()]
    return _combine(a, b, pairs)


def divide(a: Polynomial, b: Polynomial) -> Polynomial | None:
    return multiply(a, constant(1 / b.terms[0, 0])) if list(b.terms) == [(0, 0)] and b.terms[0, 0] else None


def power(a: Polynomial, b: Polynomial) -> Polynomial | None:
    square = multiply(a, a)
    if square is None or b not in (constant(2), constant(3)):
        return None
    return square if b == constant(2) else multiply(square, a)


def apply(function: str, a: Polynomial) -> Polynomial | None:
    return None if a.inner else Polynomial({(0, 1): 1.0}, (function, a.terms))


def gelu_form(expression: Polynomial, tolerance: float) -> str | None:
    """`F.gelu`'s `approximate` if the expression is that function, to within the tolerance."""

    def same(a: Terms, b: Terms) -> bool:
        return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=tolerance) for key in a)

    if expression.inner is None or not same(expression.terms, _GELU):
        return None
    approximate, argument = _FORMS[expression.inner[0]]
    return approximate if same(expression.inner[1], argument) else None
