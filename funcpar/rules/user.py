"""Defines `register_rule`, which adds a rule for a user's op after checking it against the op's schema."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from funcpar._torch.ops import Op, as_op, is_composite, is_mutable, parameters_of, result_count
from funcpar.core.monoids import MONOIDS
from funcpar.core.spec import listed
from funcpar.errors import RuleError
from funcpar.rules.formulas import Cost, read_cost
from funcpar.rules.notation import ELLIPSIS, Dimension, Rule, Term, family, parse
from funcpar.rules.tables import REGISTERED, find_rule

Operand = str | int
_Side = list[list[Term | None]]
"""The terms on one side of a signature's arrow, as `parse` returns them."""
_history: list[Op] = []


def rules_version() -> int:
    """Returns a number that grows with each registration, so that a cache can tell which plans are stale."""
    return len(_history)


def register_rule(
    op: Any,
    signature: str,
    *,
    reduce: Mapping[str, str] | None = None,
    whole: str | Iterable[str] = (),
    linear: Operand | Iterable[Operand | Sequence[Operand]] = (),
    flops: Cost | None = None,
    bytes: Cost | None = None,
) -> None:
    """Says how a `torch.library` op may be divided, in place of any rule registered for it before.

    funcpar trusts the rule, so test it with `check_rule`.

    Args:
        op: An overload such as `torch.ops.my.matmul.default`, or what `torch.library.custom_op` returns.
        signature: A term for each tensor parameter and for each result, as in `"m k, k n -> m n"`.
        reduce: For each factor that may be split although a result lacks it, how the ranks' results combine:
            `"sum"`, `"prod"`, `"max"`, `"min"` or `"logsumexp"`.
        whole: Factors that must not be split although every result has them.
        linear: The operands in which the op is linear, by name or by position among the signature's terms.
            A tuple among them is linear in its members together, as addition is.
        flops: A number for each element of the largest tensor, an expression such as `"2*m*k*n"`, or a
            function of one rank's sizes, which it takes by keyword or as one mapping.
        bytes: The memory traffic, likewise. By default each operand is read and each result written once.
    """
    op = as_op(op)
    _check_op(op)
    operands = [parameter.name for parameter in parameters_of(op) if parameter.takes_tensors]
    left, right = _read_signature(op, signature, operands)
    factors = _factors(left + right)
    whole_factors = _read_whole(op, whole, factors)
    factors_by_result = [_factors([[term]]) for terms in right for term in terms]
    in_every_result = [f for f in factors if all(f in of_result for of_result in factors_by_result)]
    monoids = _read_reduce(op, {} if reduce is None else reduce, factors, in_every_result, whole_factors)
    if in_no_operand := [
        factor for factor in factors if factor not in _factors(left) and factor not in whole_factors
    ]:
        raise RuleError(
            f"The signature {signature!r} does not fit {op}: no operand has the result's "
            f"{in_no_operand[0]!r}, so no rank could tell its share. Correct the name, or list it in whole=."
        )
    # In a rule's `reduce`, `k` also names `k2`. The user has promised that only of `k`, so `k2` stays whole.
    whole_factors += [
        f for f in factors if family(f) in monoids and f not in monoids and f not in in_every_result
    ]
    if flops is None:
        flops = (lambda **sizes: math.prod(sizes.values())) if monoids else 1
    rule = Rule(
        signature,
        reduce=monoids,
        whole=whole_factors,
        linear=_read_linear(op, linear, operands),
        flops=read_cost(flops, factors, f"flops= for {op}"),
        bytes=None if bytes is None else read_cost(bytes, factors, f"bytes= for {op}"),
    )
    if is_composite(op):
        warnings.warn(
            f"{op} is CompositeImplicitAutograd, so capture sees the ops inside it and this rule goes "
            "unused. Define it with torch.library.custom_op to keep it in one piece.",
            stacklevel=2,
        )
    REGISTERED[op] = rule
    _history.append(op)


def _check_op(op: Op) -> None:
    """Raises unless the op is one that a user may register a rule for."""
    if op not in REGISTERED and op.namespace in ("aten", "funcpar") and find_rule(op):
        raise RuleError(
            f"{op} has a built-in rule, which cannot be replaced. Wrap it in an op of your own with "
            "torch.library.custom_op, and register a rule for that."
        )
    if is_mutable(op) or not result_count(op):
        raise RuleError(
            f"{op} changes its arguments or returns nothing. Give it a form that returns new tensors."
        )
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise RuleError(
            f"{op} draws random numbers, which would depend on how it is split. Draw them outside the op, "
            "and pass them in as an operand."
        )


def _read_signature(op: Op, signature: str, operands: list[str]) -> tuple[_Side, _Side]:
    """Parses a signature, and checks that it fits the op's schema and that every factor's size can be
    found."""
    if not isinstance(signature, str):
        raise RuleError(f"The signature must be a string such as 'm k, k n -> m n', but it is {signature!r}.")
    left, right = parse(signature)
    misfit = f"The signature {signature!r} does not fit {op}:"
    sides = (
        (left, len(operands), f"tensor parameters ({', '.join(operands)})"),
        (right, result_count(op), "results"),
    )
    for terms, count, what in sides:
        # One term may serve several tensors only if it says nothing of their dimensions.
        if len(terms) != count and terms != [[(ELLIPSIS,) if count else ()]]:
            raise RuleError(
                f"{misfit} it has {len(terms)} terms for the op's {count} {what}. Write one for each, with "
                "commas between them."
            )
    if any(None in terms for terms in right):
        raise RuleError(f"{misfit} a result is '?'. Write '_' for each of its dimensions that stays whole.")
    dims = _dimensions(left + right)
    known = {dim[0] for dim in dims if len(dim) == 1 and dim[0] != "_"}

    def unknown_in(dim: Dimension) -> list[str]:
        return [atom for atom in dim if atom not in known and not atom.isdigit()]

    # A dimension with one unknown factor gives its size, which may in turn complete another dimension.
    for dim in dims * len(dims):
        unknown = unknown_in(dim)
        if len(unknown) == 1 and unknown != ["_"]:
            known.update(unknown)
    for dim in dims:
        if len(unknown_in(dim)) > 1:
            raise RuleError(
                f"{misfit} nothing gives the sizes within ({' '.join(dim)}). Write a number for one of "
                "them, or give the dimension a single name."
            )
    return left, right


def _dimensions(side: _Side) -> list[Dimension]:
    return [dim for terms in side for term in terms for dim in term or ()]


def _factors(side: _Side) -> list[str]:
    """Returns the named factors in these terms, in order of appearance."""
    atoms = (atom for dim in _dimensions(side) for atom in dim)
    return list(dict.fromkeys(atom for atom in atoms if atom != "_" and not atom.isdigit()))


def _check_factor(op: Op, option: str, name: Any, factors: list[str]) -> None:
    if name not in factors:
        known = listed(map(repr, factors)) if factors else "none"
        raise RuleError(
            f"{option}= for {op} names the factor {name!r}, but the signature has {known}. Use one of those."
        )


def _read_whole(op: Op, whole: Any, factors: list[str]) -> list[str]:
    """Checks the user's `whole=`, and returns it as a list of factors."""
    if isinstance(whole, str):
        names = whole.split()
    else:
        names = list(whole) if isinstance(whole, Iterable) else [whole]
    for name in names:
        _check_factor(op, "whole", name, factors)
    return names


def _read_reduce(
    op: Op, reduce: Any, factors: list[str], in_every_result: list[str], whole: list[str]
) -> dict[str, str]:
    """Checks the user's `reduce=`, and returns it as a dict from factors to monoids."""
    if not isinstance(reduce, Mapping):
        raise RuleError(
            f"reduce= for {op} is {reduce!r}. Map each factor to its monoid, as in {{'k': 'sum'}}."
        )
    for factor, monoid in reduce.items():
        _check_factor(op, "reduce", factor, factors)
        if monoid not in list(MONOIDS):
            raise RuleError(
                f"reduce= for {op} combines {factor!r} by {monoid!r}, which is no monoid. Use one of "
                f"{', '.join(map(repr, MONOIDS))}; a mean is a sum that is divided outside the op."
            )
        if factor in in_every_result:
            raise RuleError(f"reduce= for {op} names {factor!r}, which every result has. Leave it out.")
        if factor in whole:
            raise RuleError(f"reduce= and whole= for {op} both name {factor!r}. Keep one.")
    return dict(reduce)


def _read_linear(op: Op, linear: Any, operands: list[str]) -> list[str]:
    """Checks the user's `linear=`, and returns each group as its parameters' names with spaces between."""

    def name(operand: Any) -> str:
        if type(operand) is int and 0 <= operand < len(operands):
            return operands[operand]
        if operand not in operands:
            raise RuleError(
                f"linear= for {op} names the operand {operand!r}, but its tensor parameters are "
                f"{operands}. Use one of those, or its position among them."
            )
        return operand

    def members(group: Any) -> Iterable[Any]:
        if isinstance(group, str):
            return group.split()
        return group if isinstance(group, tuple | list) else [group]

    groups = linear if isinstance(linear, Iterable) and not isinstance(linear, str) else [linear]
    return [" ".join(map(name, members(group))) for group in groups]
