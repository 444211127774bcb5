"""Turns a cost as a user writes it (a number, an expression or a function) into a rule's formula."""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from funcpar.core.spec import listed
from funcpar.errors import RuleError
from funcpar.rules.notation import Formula

Cost = float | str | Callable[..., float]
_CostFunction = Callable[[Mapping[str, int]], Any]
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def read_cost(cost: Cost, factors: Sequence[str], subject: str) -> float | Formula:
    """Returns a user's cost as a rule holds it, or raises a `RuleError` that starts with `subject`.

    A formula is tried at once on made-up sizes, so that it cannot fail in the middle of a search.
    """
    if _is_amount(cost):
        return cost  # type: ignore[return-value]
    if not isinstance(cost, str) and not callable(cost):
        raise RuleError(
            f"{subject} is {cost!r}. Give a number of at least 0 for each element, an expression such as "
            "'2*m*k*n', or a function of the factors' sizes."
        )
    made_up_sizes = {factor: 64 + i for i, factor in enumerate(factors)}
    faults: list[str] = []
    for interpretation in _interpretations(cost, factors):
        try:
            value = interpretation(made_up_sizes)
        except KeyError as error:
            faults.insert(0, f"names {error.args[0]!r}, which is not in the signature")
        except (SyntaxError, TypeError, AttributeError) as error:
            faults.append(f"cannot be computed ({error.args[0]})")
        else:
            if _is_amount(value):
                return _formula(interpretation, factors)
            faults.append(f"gives {value!r}, which is no amount")
    names = listed(map(repr, factors)) if factors else "no factor"
    raise RuleError(
        f"{subject} {faults[0]}. Write it in the sizes of {names}, like '2*m*k*n' or "
        "`lambda m, k, n: 2 * m * k * n`."
    )


def _is_amount(value: Any) -> bool:
    """Says whether a value is a finite number that is not negative."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _formula(interpretation: _CostFunction, factors: Sequence[str]) -> Formula:
    return lambda sizes: interpretation({factor: sizes[factor] for factor in factors})


def _interpretations(cost: str | Callable[..., float], factors: Sequence[str]) -> list[_CostFunction]:
    """Returns the functions of the factors' sizes that a cost may mean, the likelier first.

    There can be two: in `lambda n: ...`, `n` may be a factor's size or the mapping of all sizes.
    """
    if isinstance(cost, str):
        return [lambda sizes: _evaluate(ast.parse(cost.strip(), mode="eval").body, sizes)]
    try:
        parameters = inspect.signature(cost).parameters.values()
    except ValueError:  # a built-in
        return [cost]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return [lambda sizes: cost(**sizes)]
    names = [p.name for p in parameters if p.name in factors or p.default is p.empty]

    def by_keyword(sizes: Mapping[str, int]) -> float:
        return cost(**{name: sizes[name] for name in names})

    if len(names) != 1:
        return [by_keyword]
    return [by_keyword, cost] if names[0] in factors else [cost]


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    """Computes an expression that has only numbers, factors and arithmetic."""
    match node:
        case ast.Name(id=factor):
            return sizes[factor]
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Constant(value=value) if value is ...:
            return sizes["..."]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes))
    raise SyntaxError(f"{ast.unparse(node)!r} is not arithmetic on numbers and factors")
