"""Works out each feature of an expression as a sum of one tensor's features, times entries of tables.

A *feature* is a position along the last dimension. The expression may slice, join, regroup and negate those,
and view them as complex numbers. It is run on a NumPy array with one `Feature` for each, so any spelling of
the same rotation gives the same answer.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from funcpar._torch.sizes import always_equal, identity_of
from funcpar.capture.fusions.expressions import COPIES, RESHAPES, SPLITS, Value

aten = torch.ops.aten

_SELECTIONS = frozenset({aten.slice.Tensor, aten.select.int, aten.unbind.int, *SPLITS})
_REGROUPINGS = frozenset({*RESHAPES, *COPIES, aten.view_as_complex.default, aten.view_as_real.default})
_JOINS: dict[Any, Any] = {aten.cat.default: np.concatenate, aten.stack.default: np.stack}
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_LINEAR_OPS = frozenset({*_SELECTIONS, *_REGROUPINGS, *_JOINS, *_SIGNS, aten.neg.default})
_DEEPEST = 12


class Table(NamedTuple):
    """A value by which features are multiplied, or one part of a complex one."""

    key: Hashable
    """It is equal for values that are the same view of one value."""
    is_imaginary: bool


class Term(NamedTuple):
    """One feature of the source, perhaps times one entry of a table."""

    feature: int
    table: Table | None = None
    entry: int = 0


class Feature(NamedTuple):
    """A sum of terms. Those with a minus sign stand apart, since a term and its negation may give NaN."""

    added: tuple[Term, ...]
    subtracted: tuple[Term, ...] = ()


class _Sum:
    """Holds a `Feature` in an array, which would take a tuple for a dimension of its own."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature

    def __neg__(self) -> "_Sum":
        return _Sum(Feature(self.feature.subtracted, self.feature.added))

    def __add__(self, other: "_Sum") -> "_Sum":
        (added, subtracted), (more_added, more_subtracted) = self.feature, other.feature
        return _Sum(Feature(added + more_added, subtracted + more_subtracted))

    def times(self, table: Table, entry: int) -> "_Sum":
        if any(term.table for terms in self.feature for term in terms):
            raise _Unknown
        added, subtracted = (
            tuple(Term(term.feature, table, entry) for term in terms) for terms in self.feature
        )
        return _Sum(Feature(added, subtracted))


class _Unknown(Exception):
    """The expression does something that cannot be followed feature by feature."""


def possible_sources(y: Value) -> list[Value]:
    """Returns the values of y's shape from which, with tables, `y` may be computed, the nearest first."""
    sources, level = [], [y]
    for _ in range(_DEEPEST):
        followed = [value for value in level if _is_linear(value) or value.op is aten.mul.Tensor]
        level = list(dict.fromkeys(operand for value in followed for operand in value.operands))
        sources += [value for value in level if always_equal(value.fake.shape, y.fake.shape)]
    return [source for source in dict.fromkeys(sources) if _table_depth(y, source, _DEEPEST) == 1]


def _is_linear(value: Value) -> bool:
    return value.op in _LINEAR_OPS or value.is_cast


def _table_depth(value: Value, source: Value, depth: int) -> int | None:
    """Returns by how many tables at most the source is multiplied, or None if it is not the only source."""
    if value is source:
        return 0
    is_product = value.op is aten.mul.Tensor and len(value.operands) == 2
    if depth == 0 or not (is_product or _is_linear(value)):
        return None
    depths = [_table_depth(operand, source, depth - 1) for operand in value.operands]
    known = [each for each in depths if each is not None]
    if is_product:
        return known[0] + 1 if len(known) == 1 else None
    return max(known) if len(known) == len(depths) else None


class Features:
    """Follows the features of `source` through expressions that keep its other dimensions as they are."""

    def __init__(self, source: Value) -> None:
        self._source = source
        self._leading = source.fake.shape[:-1]
        self._arrays: dict[Value, np.ndarray] = {}
        self.tables: dict[Hashable, list[Value]] = {}
        """The values that each table's key stands for."""
        self.trailing_dims: dict[Hashable, int] = {}
        """How many of each table's last dimensions go along the features."""

    def of(self, y: Value) -> list[Feature] | None:
        """Returns each feature of `y`, or None if they cannot be told."""
        try:
            return [each.feature for each in self._array(y)]
        except _Unknown:
            return None

    def _array(self, value: Value) -> np.ndarray:
        """Returns an array of the value's shape after the leading dimensions, and a last of 2 if complex."""
        if value not in self._arrays:
            leading, trailing = value.fake.shape[: len(self._leading)], value.fake.shape[len(self._leading) :]
            if not always_equal(leading, self._leading) or any(type(size) is not int for size in trailing):
                raise _Unknown
            shape = (*trailing, 2) if value.fake.is_complex() else tuple(trailing)
            array = np.asarray(self._compute(value, shape))
            if array.shape != shape:
                raise _Unknown
            self._arrays[value] = array
        return self._arrays[value]

    def _compute(self, value: Value, shape: tuple[int, ...]) -> Any:
        op, arguments = value.op, value.arguments
        if value is self._source:
            return np.array([_Sum(Feature((Term(feature),))) for feature in range(shape[0])])
        if op is aten.mul.Tensor:
            return self._product(value)
        if op in _JOINS:
            return _JOINS[op]([self._array(each) for each in arguments[0]], self._axis(arguments[1], value))
        x = self._array(arguments[0])
        if op in _SIGNS:
            if (
                len(value.operands) != 2
                or arguments[2] != 1
                or arguments[0].fake.dtype.is_complex != arguments[1].fake.dtype.is_complex
            ):
                raise _Unknown
            other = self._array(arguments[1])
            return x + (other if _SIGNS[op] > 0 else -other)
        if op is aten.neg.default:
            return -x
        return self._selected(value, x) if op in _SELECTIONS else x.reshape(shape)

    def _selected(self, value: Value, x: np.ndarray) -> np.ndarray:
        op, (whole, *settings) = value.op, value.arguments
        if op is aten.slice.Tensor and always_equal(whole.fake.shape, value.fake.shape):
            return x
        dim = settings[1] if op in SPLITS else settings[0]
        axis = self._axis(dim, whole)
        if op is aten.unbind.int:
            return x.take(value.position, axis)
        if op in SPLITS:
            assert value.record
            start = sum(part.shape[dim] for part in value.record.results[: value.position])
            settings = [dim, start, start + value.fake.shape[dim], 1]
        if any(each is not None and type(each) is not int for each in settings):
            raise _Unknown
        indices = np.arange(x.shape[axis])[settings[1] if op is aten.select.int else slice(*settings[1:])]
        return x.take(indices, axis)

    def _axis(self, dim: int, value: Value) -> int:
        """Returns the array's axis for one of the value's dimensions."""
        axis = dim % value.fake.ndim - len(self._leading)
        if axis < 0:
            raise _Unknown
        return axis

    def _product(self, value: Value) -> np.ndarray:
        factor, table = value.operands
        if _table_depth(factor, self._source, _DEEPEST) is None:
            factor, table = table, factor
        x, trailing_dims = self._array(factor), value.fake.ndim - len(self._leading)
        shape = table.fake.shape[table.fake.ndim - trailing_dims :]
        is_alike = (
            table.fake.is_complex() == factor.fake.is_complex() and table.fake.ndim >= trailing_dims > 0
        )
        if (
            not is_alike
            or factor.fake.ndim != value.fake.ndim
            or any(type(size) is not int for size in shape)
        ):
            raise _Unknown
        key = _key_of(table)
        if self.trailing_dims.setdefault(key, trailing_dims) != trailing_dims:
            raise _Unknown
        self.tables.setdefault(key, []).append(table)
        entries = np.arange(math.prod(shape)).reshape(shape)

        def times(part: np.ndarray, is_imaginary: bool) -> np.ndarray:
            multiply = np.frompyfunc(
                lambda each, entry: each.times(Table(key, is_imaginary), int(entry)), 2, 1
            )
            return multiply(part, entries)

        if not table.fake.is_complex():
            return times(x, False)
        real, imaginary = x[..., 0], x[..., 1]
        return np.stack(
            [times(real, False) + -times(imaginary, True), times(imaginary, False) + times(real, True)], -1
        )


def _key_of(value: Value) -> Hashable:
    """Code may take the same view of a table anew for each use, as with `angles[..., 0]`."""
    if value.op not in _SELECTIONS | RESHAPES:
        return value
    return _key_of(value.arguments[0]), identity_of(
        (*value.fake.shape, *value.fake.stride(), value.fake.storage_offset())
    )
