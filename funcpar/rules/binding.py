"""Reads a row against one call: which factors make up each dimension, and how large each is."""

import itertools
import math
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
    """A row applied to one call. Factors that stay whole by their spelling are named `_0`, `_1` and so on."""

    call: Call
    rule: Rule | None
    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    sizes: dict[str, int]
    splittable: dict[str, str | None]
    """Each factor that may be split, with its monoid if some result lacks it."""
    linear: tuple[frozenset[int], ...] = ()
    addends: frozenset[int] = frozenset()
    invariant: frozenset[int] = frozenset()
    """The results written as `?`."""


def replicated_bound(call: Call) -> Bound:
    """What an op without a row gets: no factor can be split."""
    terms = [tuple(((),) * meta.ndim for meta in metas) for metas in (call.operands, call.results)]
    return Bound(call, None, terms[0], terms[1], {}, {})


def bind(rule: Rule, call: Call) -> Bound:
    def field(value: PerCall[T]) -> T:
        return value(call) if callable(value) else value

    signature = field(rule.signature)
    if signature is None:
        return replicated_bound(call)
    parameters = [p.name for p in parameters_of(call.op) if p.takes_tensors]
    left, right = parse(signature)
    try:
        terms = _pair(left if parameters else [], [call.arguments[name] for name in parameters], "operands")
        terms += _pair(right, list(call.returns), "results")
        dims, sizes = _measure(terms, call.operands + call.results)
    except RuleError as error:
        raise RuleError(f"The signature {signature!r} does not fit {call.op}: {error}") from None

    count = len(call.operands)
    invariant = frozenset(i for i, term in enumerate(terms[count:]) if term is None)
    reduce, whole = field(rule.reduce), field(rule.whole)
    if unknown := set(reduce.values()) - set(MONOIDS):
        raise RuleError(f"The rule for {call.op} reduces by {min(unknown)!r}. Use one of {list(MONOIDS)}.")
    splittable: dict[str, str | None] = {}
    for factor, size in sizes.items():
        uses = [sum(dim.count(factor) for dim in term) for term in dims]
        if size < 2 or max(uses) > 1 or {factor, family(factor)} & {"_", *whole}:
            continue
        if all(used or i in invariant for i, used in enumerate(uses[count:])):
            splittable[factor] = None
        elif monoid := reduce.get(factor, reduce.get(family(factor))):
            splittable[factor] = monoid

    owners = [name for name in parameters for _ in metas_in(call.arguments[name])]
    groups = [group.split() for group in field(rule.linear)]
    linear = tuple(
        frozenset(i for i, owner in enumerate(owners) if owner in group)
        for group in groups
        if not invariant and _passes_sums(call, [call.arguments[name] for name in group])
    )
    addends = frozenset(i for i, owner in enumerate(owners) if owner in rule.addends)
    return Bound(
        call, rule, tuple(dims[:count]), tuple(dims[count:]), sizes, splittable, linear, addends, invariant
    )


def _passes_sums(call: Call, values: list[Any]) -> bool:
    """A Python number would be added once per rank, and a narrower result would round before the sum."""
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


def _pair(terms: list[list[Term | None]], values: list[Any], side: str) -> list[Term | None]:
    """One term for each tensor among the values. A side with a single term gives it to all."""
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


def _measure(terms: list[Term | None], metas: tuple[Meta, ...]) -> tuple[list[Term], dict[str, int]]:
    """Writes out the ellipses, names the whole factors, and finds every factor's size."""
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
            at = dims.index(ELLIPSIS)
            dims[at : at + 1] = [(f"...{i}",) for i in reversed(range(meta.ndim - len(dims) + 1))]
        if len(dims) != meta.ndim:
            raise RuleError(f"a term with {len(dims)} dimensions meets a tensor of shape {list(meta.shape)}.")
        tensors.append([(tuple(map(named, dim)), size) for dim, size in zip(dims, meta.shape)])

    every = [pair for tensor in tensors for pair in tensor]
    for dim, size in every:
        if len(dim) == 1 and sizes.get(dim[0], 1) == 1:
            sizes[dim[0]] = size
    groups = [(dim, size) for dim, size in every if len(dim) > 1]
    for _ in groups:  # a factor found in one group may complete another that stands before it
        for dim, size in groups:
            if len(unknown := [factor for factor in dim if factor not in sizes]) == 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(factor, 1) for factor in dim), 1)
    for dim, size in every:
        if missing := [factor for factor in dim if factor not in sizes]:
            raise RuleError(f"nothing gives the size of {missing[0]!r}.")
        if size not in (1, wanted := math.prod(sizes[factor] for factor in dim)):
            raise RuleError(f"{' '.join(dim)!r} has size {wanted} in one place and {size} in another.")
    return [tuple(dim if size != 1 else () for dim, size in tensor) for tensor in tensors], sizes
