"""The pattern of a rotary position embedding: pairs of a tensor's features, rotated by two tables.

The pairs may be halves or neighbours, complex numbers too, and the last features may stay as they are.
Queries and keys are found apart, and `ir/merges/` puts them into one launch.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions.expressions import RESHAPES, Replacement, Value
from funcpar.capture.fusions.features import Feature, Features, Table, Term, possible_sources
from funcpar.ops import rotary
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten


class _Rotated(NamedTuple):
    """How the features of an expression come from those of its source."""

    cos: Table
    sin: Table
    width: int
    interleaved: bool
    is_shared: bool
    """Whether the two features of a pair have one entry of a table."""
    is_reversed: bool
    """Whether they turn the other way, as they would with the sine negated."""

    def features(self, depth: int) -> list[Feature]:
        found = [Feature((Term(feature),)) for feature in range(depth)]
        for pair in range(self.width // 2):
            first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + self.width // 2)
            of_first, of_second = (pair, pair) if self.is_shared else (first, second)
            if self.is_reversed:
                first, second, of_first, of_second = second, first, of_second, of_first
            found[first] = Feature((Term(first, self.cos, of_first),), (Term(second, self.sin, of_first),))
            found[second] = Feature((Term(second, self.cos, of_second), Term(first, self.sin, of_second)))
        return found


def _as_rotated(features: list[Feature]) -> _Rotated | None:
    terms = [*features[0].added, *features[0].subtracted]
    if len(terms) != 2:
        return None
    (_, cos, _), (_, sin, _) = sorted(terms, key=lambda term: term.feature)
    if cos is None or sin is None:
        return None
    width = sum(feature != Feature((Term(position),)) for position, feature in enumerate(features))
    for interleaved, is_shared in itertools.product((False, True), repeat=2):
        rotated = _Rotated(cos, sin, width, interleaved, is_shared, is_reversed=not features[0].subtracted)
        if _in_any_order(features) == _in_any_order(rotated.features(len(features))):
            return rotated
    return None


def _in_any_order(features: list[Feature]) -> list[tuple[Counter[Term], ...]]:
    return [tuple(map(Counter, feature)) for feature in features]


def replacements(y: Value) -> Iterator[Replacement]:
    """Yields the ways to compute `y` as a rotation, if it is one."""
    if not 2 <= y.fake.ndim <= 4 or y.fake.dtype not in DTYPES:
        return
    depth = y.fake.shape[-1]
    if type(depth) is not int or not 2 <= depth <= rotary.WIDEST_ROTATION:
        return
    for source in possible_sources(y):
        follower = Features(source)
        features = follower.of(y) if source.fake.dtype in DTYPES else None
        rotated = _as_rotated(features) if features else None
        if rotated:
            for x in source.before_widening():
                yield from _replacements(x, y, rotated, follower)
            return


def _replacements(x: Value, y: Value, rotated: _Rotated, follower: Features) -> Iterator[Replacement]:
    tables = [value for values in follower.tables.values() for value in values]
    if any(
        table.tensor is None or table.tensor.requires_grad or table.fake.device != x.fake.device
        for table in tables
    ):
        return
    cos_shape, sin_shape = (_shape_of(table, follower) for table in (rotated.cos, rotated.sin))
    entries = rotated.width // 2 if rotated.is_shared else rotated.width
    if not always_equal(cos_shape, sin_shape) or cos_shape[-1] != entries:
        return
    if any(table.fake.dtype.to_real() not in DTYPES for table in tables):
        return
    # The op's heads are a dimension along which the tables broadcast.
    heads_dims = [dim for dim in (1, 2) if always_equal(cos_shape[dim : dim + 1], [1])]
    if not heads_dims:
        return

    def as_operand(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = tensor if tensor.ndim == 4 and always_equal(tensor.shape, shape) else tensor.reshape(shape)
        return tensor if heads_dims[0] == 1 else tensor.transpose(1, 2)

    def table_operand(table: Table) -> Tensor:
        tensor = follower.tables[table.key][0].held
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor).select(-1, int(table.is_imaginary))
        return as_operand(tensor, cos_shape)

    def compute() -> Tensor:
        shape = _with_four_dims(x.fake.shape)
        strides = _with_four_dims(y.fake.stride())
        heads_first = rotary.is_heads_first(strides[heads_dims[0]], strides[3 - heads_dims[0]])
        rotation = rotary.Rotation(rotated.width, rotated.interleaved, False, heads_first, y.fake.dtype)
        cos, sin = table_operand(rotated.cos), table_operand(rotated.sin)
        out = rotary.SINGLE(as_operand(x.held, shape), cos, -sin if rotated.is_reversed else sin, *rotation)
        out = out if heads_dims[0] == 1 else out.transpose(1, 2)
        return out if x.fake.ndim == 4 else out.view(x.fake.shape)

    yield Replacement(compute, [x, *tables], saved=tables)


def _shape_of(table: Table, follower: Features) -> tuple[int, ...]:
    """Returns a table's shape with four dimensions, of which the last has all of its entries for a token."""
    shape, trailing_dims = follower.tables[table.key][0].fake.shape, follower.trailing_dims[table.key]
    return _with_four_dims((*shape[:-trailing_dims], math.prod(shape[-trailing_dims:])))


def _with_four_dims(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(sizes)) + tuple(sizes)


LAST_OPS = frozenset({aten.add.Tensor, aten.sub.Tensor, aten.cat.default, *RESHAPES})
