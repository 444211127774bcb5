"""Finds how a schedule's splits depend on symbolic sizes.

A split's `outer` and `inner` are plain numbers, which hold at the size that was searched. Say that a batch
`B` is split, and `view(B * S, D)` follows. The rows' split then has `inner = S`, but where `B` divides evenly
its standard form has `inner = 1`. So the expression comes from the op that merges the dimensions, and all
other tensors with such a dimension and such a split take it over.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from funcpar.core.layout import Grid, Split, Splits, canonical, fits, nest
from funcpar.core.symbols import Size, SymbolValues, product, quotient
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy

SymbolicCuts = tuple[tuple[int, Size, Size], ...]
"""The axis, `outer` and `inner` of each split of a dimension. Each views the whole dimension."""


class SplitDimension(NamedTuple):
    """A dimension, and the splits that it has at the size that was searched."""

    size: Size
    splits: Splits


class _SplitGroup(NamedTuple):
    """The factors that make up one dimension of one op's tensor, and the op's splits of them."""

    size: Size
    factors: tuple[Size, ...]
    splits: tuple[tuple[int, Split], ...]
    """Each split, with the position of its factor."""


def factor_sizes(bound: Bound) -> dict[str, Size]:
    """Returns the template of each factor's size. One that no dimension gives keeps its number."""
    metas = bound.call.operands + bound.call.results
    dims = [
        (factors, size)
        for term, meta in zip(bound.operands + bound.results, metas)
        for factors, size in zip(term, meta.template)
    ]
    sizes: dict[str, Size] = {name: size for name, size in bound.sizes.items() if size == 1}
    for _ in bound.sizes:  # a factor found in one dimension may complete another
        for factors, size in sorted(dims, key=lambda dim: len(dim[0])):
            unknown = [factor for factor in factors if factor not in sizes]
            if len(unknown) == 1:
                known = [sizes[factor] for factor in factors if factor in sizes]
                sizes[unknown[0]] = quotient(size, product(known))
        if len(sizes) == len(bound.sizes):
            break
    return bound.sizes | sizes


class CutTable:
    """Holds the symbolic form of each split that these ops make of a dimension.

    Args:
        searched: The symbols' values at which the strategies were chosen.
    """

    def __init__(self, ops: Iterable[tuple[Bound, Strategy]], grid: Grid, searched: SymbolValues) -> None:
        self._grid = grid
        self._searched = searched
        self._forms: dict[SplitDimension, list[SymbolicCuts]] = {}
        """Each form that some op needs. They agree at the searched size, and must at any that is served."""
        groups = dict.fromkeys(group for bound, strategy in ops for group in _groups_of(bound, strategy))
        # A factor is settled before the dimensions that it is part of, and those before their other uses.
        for group in sorted(groups, key=lambda each: (searched.fill(each.size), -len(each.factors))):
            self._add_group(group)

    def splits_at(self, values: SymbolValues) -> dict[SplitDimension, Splits] | None:
        """Returns each dimension's splits at these sizes, or None if its ops need different ones."""
        found = {}
        for dimension, forms in self._forms.items():
            results = {self._nested(dimension.size, form, values) for form in forms}
            if isinstance(dimension.size, int):
                results.add(dimension.splits)
            splits = results.pop()
            if results or splits is None:
                return None
            found[dimension] = splits
        return found

    def cuts_of_factor(self, size: Size, splits: Sequence[Split]) -> SymbolicCuts:
        """Returns the symbolic form of a strategy's splits of one factor."""
        constant = tuple(splits)
        nested = self._nested(size, constant, self._searched)
        assert nested is not None
        (first, *_) = self._forms.setdefault(SplitDimension(size, nested), [constant])
        return first

    def _add_group(self, group: _SplitGroup) -> None:
        cuts: list[tuple[int, Size, Size]] = []
        for position in dict.fromkeys(position for position, _ in group.splits):
            splits = [split for its_position, split in group.splits if its_position == position]
            before, after = group.factors[:position], group.factors[position + 1 :]
            for axis, outer, inner in self.cuts_of_factor(group.factors[position], splits):
                cuts.append((axis, product([*before, outer]), product([inner, *after])))

        self._add_form(group.size, tuple(cuts), is_needed=True)
        # A reshard passes through the layouts that have some of these splits.
        for count in range(1, len(cuts)):
            for some in itertools.combinations(cuts, count):
                self._add_form(group.size, some, is_needed=False)

    def _add_form(self, size: Size, cuts: SymbolicCuts, is_needed: bool) -> None:
        nested = self._nested(size, cuts, self._searched)
        if nested is None:
            return
        forms = self._forms.setdefault(SplitDimension(size, nested), [cuts])
        if is_needed and cuts not in forms:
            forms.append(cuts)

    def _nested(self, size: Size, cuts: SymbolicCuts, values: SymbolValues) -> Splits | None:
        length = values.fill(size)
        splits = [Split(axis, values.fill(outer), values.fill(inner)) for axis, outer, inner in cuts]
        if not all(split.outer and split.inner for split in splits):
            return None
        nested = nest(length, splits, self._grid)
        return None if nested is None else canonical(length, nested, self._grid)


def same_splits_at(length: int, splits: Splits, grid: Grid) -> Splits | None:
    """Returns the splits of a dimension that no op splits so, with the numbers that they had."""
    return canonical(length, splits, grid) if fits(length, splits, grid) else None


def _groups_of(bound: Bound, strategy: Strategy) -> Iterable[_SplitGroup]:
    """Yields each dimension of the op's tensors that the strategy splits."""
    sizes = factor_sizes(bound)
    for term, meta in zip(bound.operands + bound.results, bound.call.operands + bound.call.results):
        for factors, size in zip(term, meta.template):
            splits = [
                (factors.index(factor), split) for factor, split in strategy.splits if factor in factors
            ]
            if splits:
                yield _SplitGroup(size, tuple(sizes[factor] for factor in factors), tuple(splits))
