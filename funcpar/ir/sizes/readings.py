"""Finds whether an op's rule makes the same of its call at other sizes."""

from typing import Any, NamedTuple, NoReturn

from funcpar.core.symbols import Expression, SymbolValues
from funcpar.ir.sizes.shapes import Shapes
from funcpar.rules.notation import Call, Rule


class Reading(NamedTuple):
    """The fields of a rule for one call. Where two sizes give the same, the op has the same factors."""

    signature: Any
    reduce: Any
    whole: Any
    linear: Any


def reading_of(rule: Rule, call: Call) -> Reading:
    fields = rule.signature, rule.reduce, rule.whole, rule.linear
    return Reading(*[field(call) if callable(field) else field for field in fields])


def looks_at_sizes(rule: Rule, call: Call) -> bool:
    """Returns whether the rule's reading of the call may change with the symbolic sizes. Most rules look
    only at ranks and at arguments such as `dim`, and so need not be asked again."""
    try:
        return reading_of(rule, Shapes(_UnknownValues()).call(call)) != reading_of(rule, call)
    except TypeError:
        return True


class _Unknown:
    """Stands for a symbolic size, and raises `TypeError` on any use but a test of identity."""

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError("The size is symbolic.")

    __eq__ = __ne__ = __bool__ = __repr__ = _refuse


class _UnknownValues(SymbolValues):
    def __missing__(self, expression: Expression) -> _Unknown:
        unknown = self[expression] = _Unknown()
        return unknown
