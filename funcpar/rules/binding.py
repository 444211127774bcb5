"""Applies a rule to one call: finds the factors of each dimension, their sizes, and which may be split."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from funcpar._torch.ops import parameters_of
from funcpar.core.meta import Meta
from funcpar.core.monoids import MONOIDS
from funcpar.errors import RuleError
from funcpar.rules.notation import ELLIPSIS, Call, Dimension, PerCall, Rule, Term, family, metas_in, parse

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Bound:
    """A rule applied to one call of its op.

    Factors that are written as `_` or as a number, and so stay whole, are named `_0`, `_1` and so on.
    """

    call: Call
    rule: Rule | None
    operands: tuple[Term, ...]
    """The factors of each dimension of each operand. A dimension of size 1 has none."""
    results: tuple[Term, ...]
    sizes: dict[str, int]
    """Each factor's size in the whole call."""
    splittable: dict[str, str | None]
    """Each factor that may be split. Its value is how results combine, or None if every result has it."""
    linear: tuple[frozenset[int], ...] = ()
    """The groups of operands, by position, that may be partial sums together."""
    addends: frozenset[int] = frozenset()
    """The positions of the operands that are added to a reduced result, such as a bias."""
    invariant: frozenset[int] = frozenset()
    """The positions of the results that are written as `?`, and are never split or partial."""


def replicated_bound(call: Call) -> Bound:
    """Binds a call that no rule covers. It has no factors, so it can only run replicated."""
    operands = tuple(((),) * meta.ndim for meta in call.operands)
    results = tuple(((),) * meta.ndim for meta in call.results)
    return Bound(call, None, operands, results, {}, {})


def bind(rule: Rule, call: Call) -> Bound:
    """Applies a rule to a call, or raises a `RuleError` if its signature does not fit the call's shapes."""
    signature = _for_call(rule.signature, call)
    if signature is None:
        return replicated_bound(call)
    parameters = [p.name for p in parameters_of(call.op) if p.takes_tensors]
    left, right = parse(signature)
    try:
        arguments = [call.arguments[name] for name in parameters]
        written = _term_for_each_tensor(left if parameters else [], arguments, "operands")
        written += _term_for_each_tensor(right, list(call.returns), "results")
        terms, sizes = _resolve_factors(written, call.operands + call.results)
    except RuleError as error:
        raise RuleError(f"The signature {signature!r} does not fit {call.op}: {error}") from None

    count = len(call.operands)
    operands, results = tuple(terms[:count]), tuple(terms[count:])
    invariant = frozenset(i for i, term in enumerate(written[count:]) if term is None)
    reduce, whole = _for_call(rule.reduce, call), _for_call(rule.whole, call)
    if unknown := set(reduce.values()) - set(MONOIDS):
        raise RuleError(f"The rule for {call.op} reduces by {min(unknown)!r}. Use one of {list(MONOIDS)}.")
    splittable: dict[str, str | None] = {}
    for factor, size in sizes.items():
        uses = [sum(dim.count(factor) for dim in term) for term in terms]
        is_kept_whole = factor in whole or family(factor) in whole or family(factor) == "_"
        if size < 2 or max(uses) > 1 or is_kept_whole:
            continue
        if all(used or i in invariant for i, used in enumerate(uses[count:])):
            splittable[factor] = None
        elif monoid := reduce.get(factor, reduce.get(family(factor))):
            splittable[factor] = monoid

    operand_names = [name for name in parameters for _ in metas_in(call.arguments[name])]

    def positions_of(names: Sequence[str]) -> frozenset[int]:
        return frozenset(i for i, name in enumerate(operand_names) if name in names)

    linear = []
    for group in _for_call(rule.linear, call):
        names = group.split()
        if not invariant and _may_be_partial(call, [call.arguments[name] for name in names]):
            linear.append(positions_of(names))
    addends = positions_of(rule.addends)
    return Bound(call, rule, operands, results, sizes, splittable, tuple(linear), addends, invariant)


def _for_call(field: PerCall[T], call: Call) -> T:
    """Returns the value that a rule's field has for this call."""
    return field(call) if callable(field) else field


def _may_be_partial(call: Call, values: list[Any]) -> bool:
    """Says whether these arguments of a linear op may be partial sums.

    All must be floating-point tensors, and no result narrower than they: a Python number would be added once
    by each rank, and a narrower result would be rounded before the sum.
    """
    metas = [meta for value in values for meta in metas_in(value)]
    if not metas or any(value is not None and not any(metas_in(value)) for value in values):
        return False
    return all(
        meta.dtype.is_floating_point
        and result.dtype.is_floating_point
        and (meta.dtype == result.dtype or meta.dtype.itemsize < result.dtype.itemsize)
        for meta in metas
        for result in call.results
    )


def _term_for_each_tensor(terms: list[list[Term | None]], values: list[Any], side: str) -> list[Term | None]:
    """Returns one term for each tensor among the values. A side with a single term gives it to all."""
    if len(terms) == 1:
        terms = terms * len(values)
    if len(terms) != len(values):
        raise RuleError(f"it has {len(terms)} terms for the {side}, but the op's schema has {len(values)}.")
    paired: list[Term | None] = []
    for options, value in zip(terms, values):
        items = value if isinstance(value, tuple) else (value,)
        if len(options) not in (1, len(items)):
            raise RuleError(f"it has {len(options)} terms for a list of {len(items)}.")
        paired += [options[i % len(options)] for i, item in enumerate(items) if isinstance(item, Meta)]
    return paired


def _resolve_factors(terms: list[Term | None], metas: tuple[Meta, ...]) -> tuple[list[Term], dict[str, int]]:
    """Writes out the ellipses and names the unnamed factors. Returns the terms, and each factor's size."""
    sizes: dict[str, int] = {}
    anonymous = itertools.count()

    def named(atom: str) -> str:
        if atom != "_" and not atom.isdigit():
            return atom
        name = f"_{next(anonymous)}"
        if atom.isdigit():
            sizes[name] = int(atom)
        return name

    tensors: list[list[tuple[Dimension, int]]] = []
    for term, meta in zip(terms, metas):
        dims = list(term) if term is not None else [("_",)] * meta.ndim
        if ELLIPSIS in dims:
            start = dims.index(ELLIPSIS)
            dims[start : start + 1] = [(f"...{i}",) for i in reversed(range(meta.ndim - len(dims) + 1))]
        if len(dims) != meta.ndim:
            raise RuleError(f"a term with {len(dims)} dimensions meets a tensor of shape {list(meta.shape)}.")
        tensors.append([(tuple(map(named, dim)), size) for dim, size in zip(dims, meta.shape)])

    all_dims = [pair for tensor in tensors for pair in tensor]
    for dim, size in all_dims:
        if len(dim) == 1 and sizes.get(dim[0], 1) == 1:
            sizes[dim[0]] = size
    groups = [(dim, size) for dim, size in all_dims if len(dim) > 1]
    for _ in groups:  # a factor found in one group may complete another that stands before it
        for dim, size in groups:
            unknown = [factor for factor in dim if factor not in sizes]
            if len(unknown) == 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(factor, 1) for factor in dim), 1)
    for dim, size in all_dims:
        if missing := [factor for factor in dim if factor not in sizes]:
            raise RuleError(f"nothing gives the size of {missing[0]!r}.")
        wanted = math.prod(sizes[factor] for factor in dim)
        if size not in (1, wanted):
            raise RuleError(f"{' '.join(dim)!r} has size {wanted} in one place and {size} in another.")
    # A dimension of size 1 broadcasts, so it has no factors.
    return [tuple(dim if size != 1 else () for dim, size in tensor) for tensor in tensors], sizes
