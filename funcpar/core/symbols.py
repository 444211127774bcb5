"""Defines symbolic sizes: numbers that a graph states as expressions, and that each call works out anew.

A *symbol* stands for the dimensions of a function's arguments that change between calls. A *template* is any
number or nested tuple in which an `Expression` takes the place of each number that depends on a symbol.
"""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import torch


class Expression(str):
    """Python source that computes a number from the symbols' values, such as `4*sizes[0]*sizes[1]`."""

    __slots__ = ()


Size = int | Expression
"""The template of one size."""


class SymbolValues(dict[Expression, Any]):
    """Maps each expression to its value in one call, which it works out when it is first asked."""

    def __init__(self, sizes: Sequence[int] = ()) -> None:
        self.sizes = tuple(sizes)
        """The value of each symbol."""
        self._namespace = {"sizes": self.sizes, "math": math, "torch": torch}

    @property
    def has_symbols(self) -> bool:
        """Whether any of the call's sizes is symbolic."""
        return bool(self.sizes)

    def __missing__(self, expression: Expression) -> Any:
        value = self[expression] = eval(_compiled(expression), self._namespace)
        return value

    def fill(self, template: Any) -> Any:
        """Returns the template with each expression's value in its place."""
        if type(template) is Expression:
            return self[template]
        if type(template) in (tuple, list):
            return type(template)([self.fill(item) for item in template])
        return template


@functools.lru_cache(maxsize=1 << 14)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "<size>", "eval")


def is_symbolic(template: Any) -> bool:
    """Returns whether a template holds any expression."""
    if type(template) in (tuple, list):
        return any(map(is_symbolic, template))
    return type(template) is Expression


def product(sizes: Sequence[Size]) -> Size:
    """Returns the template of the sizes' product. The order of the sizes does not change its text."""
    constant = math.prod(size for size in sizes if isinstance(size, int))
    expressions = sorted(size for size in sizes if isinstance(size, Expression))
    if not expressions:
        return constant
    if constant == 1 and len(expressions) == 1:
        return expressions[0]
    return Expression("*".join([str(constant), *(f"({each})" for each in expressions)]))


def quotient(size: Size, divisor: Size) -> Size:
    """Returns the template of `size // divisor`."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    return size if divisor == 1 else Expression(f"({size})//({divisor})")
