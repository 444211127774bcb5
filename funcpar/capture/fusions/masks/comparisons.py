"""Describes the comparison of a number for each query with one for each key, in linear time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.sizes import identity_of
from funcpar._torch.tracing import really
from funcpar.capture.constants import MOST_ELEMENTS, Constants
from funcpar.capture.fusions.masks.bands import (
    ByDistance,
    are_documents,
    by_distance,
    shifted_positions,
)
from funcpar.capture.fusions.masks.tables import (
    TABLE_SHAPE,
    MaskFlags,
    MaskTable,
    is_square,
    only_value,
    queries_and_keys,
    table_by_distance,
    without_flags,
)
from funcpar.capture.tape import Record

aten = torch.ops.aten

_ORDERINGS = (aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor)
_ORDERINGS_WITH_NUMBER = (aten.le.Scalar, aten.lt.Scalar, aten.ge.Scalar, aten.gt.Scalar)
_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)


def of_comparison(constants: Constants, record: Record) -> MaskTable | None:
    """Describes the op's result, if it is such a comparison and follows a pattern that a table can state."""
    if record.op in _ORDERINGS_WITH_NUMBER:
        return _comparison_of_distance(constants, record)
    return _comparison(constants, record) if record.op in _ORDERINGS + _EQUALITIES else None


def _comparison(constants: Constants, record: Record) -> MaskTable | None:
    op, (left, right) = record.op, record.args
    keys_first = _has_keys_first(record)
    if keys_first is None:
        return None
    outcomes = constants.conclude(functools.partial(_sides_of_comparison, op, keys_first), left, right)
    if outcomes is not None:
        return without_flags(outcomes, torch.bool)
    if op in _ORDERINGS:
        return _by_distance(constants, op, record) or _within_documents(constants, record, keys_first)
    keys, queries = (left, right) if keys_first else (right, left)
    if not are_documents(constants, queries, keys):
        return None
    if_same = op is aten.eq.Tensor
    with really():
        table = torch.tensor([not if_same, if_same], device="cpu").expand(TABLE_SHAPE)
    return MaskTable(table, documents=MaskFlags(keys))


def _within_documents(constants: Constants, record: Record, keys_first: bool) -> MaskTable | None:
    """Describes an ordering of positions from the data, such as `keys > queries - 512`."""
    left, right = (shifted_positions(constants, x) for x in record.args)
    if left is None or right is None or not left[0].equals(right[0]):
        return None
    (positions, left_shift), (_, right_shift) = left, right
    if abs(left_shift - right_shift) > MOST_ELEMENTS:
        return None
    with really():
        steps = torch.arange(abs(left_shift - right_shift) + 3, device="cpu")
        column, row = steps[:, None], steps[None]
        left_steps, right_steps = (row, column) if keys_first else (column, row)
        found = _in_order(record.op, keys_first, left_steps + left_shift, right_steps + right_shift)
    return None if found is None else table_by_distance(found)._replace(relies_on=positions)


def _comparison_of_distance(constants: Constants, record: Record) -> MaskTable | None:
    """Describes a comparison such as `queries - keys < 512`."""
    difference, number = constants.maker(record.args[0]), record.args[1]
    if difference is None or difference.op is not aten.sub.Tensor or difference.kwargs:
        return None
    return _by_distance(constants, lambda left, right: record.op(left - right, number), difference)


def _by_distance(
    constants: Constants, compare: Callable[[Tensor, Tensor], Tensor], record: Record
) -> MaskTable | None:
    """Describes `compare` of a record's two operands, if those are the queries' and keys' positions."""
    keys_first = _has_keys_first(record)
    if keys_first is None:
        return None
    found = constants.conclude(functools.partial(_in_order, compare, keys_first), *record.args)
    return None if found is None else table_by_distance(found)


def _in_order(
    compare: Callable[..., Tensor], keys_first: bool, left: Tensor, right: Tensor
) -> ByDistance | None:
    """Does `by_distance` for `compare(left, right)`, whichever of the two holds the keys."""
    if keys_first:
        return by_distance(lambda queries, keys: compare(keys, queries), right, left)
    return by_distance(compare, left, right)


def _has_keys_first(record: Record) -> bool | None:
    """Says which of two operands is a row for the keys, if the other is a column for as many queries."""
    are_two_tensors = len(record.args) == len(record.operands) == 2
    if not are_two_tensors or not is_square(record.out):
        return None
    length, (left, right) = record.out.shape[-1], record.args
    row, column = identity_of((1, length)), identity_of((length, 1))
    shapes = [identity_of(queries_and_keys(x.shape)) for x in (left, right)]
    if shapes not in ([row, column], [column, row]) or left.dtype != right.dtype:
        return None
    return shapes[0] == row


def _sides_of_comparison(op: Any, keys_first: bool, left: Tensor, right: Tensor) -> list[bool] | None:
    """Returns the outcome of `op(left, right)` in the past and in the future, or None if it varies there."""

    def sides(ordering: Any) -> list[bool] | None:
        if keys_first:
            return _on_each_side(ordering, left, right)
        return _on_each_side(lambda key, query: ordering(query, key), right, left)

    if op not in _EQUALITIES:
        return sides(op)
    at_most, at_least = sides(torch.le), sides(torch.ge)
    if at_most is None or at_least is None:
        return None
    return [(a and b) == (op is aten.eq.Tensor) for a, b in zip(at_most, at_least)]


def _on_each_side(ordering: Callable[..., Tensor], keys: Tensor, queries: Tensor) -> list[bool] | None:
    """Returns `ordering(key, query)` in the past and in the future, or None if it varies within either.

    An ordering is monotonic in the key, so only the least and the greatest key on a side need be tried.
    """
    keys, queries = keys.reshape(*keys.shape[:-2], -1), queries.squeeze(-1)
    past, future = [], []
    for running_extreme in (torch.cummin, torch.cummax):
        up_to_each = running_extreme(keys, -1).values
        from_each_on = running_extreme(keys.flip(-1), -1).values.flip(-1)
        past.append(ordering(up_to_each, queries))
        future.append(ordering(from_each_on[..., 1:], queries[..., :-1]))
    outcomes = [only_value(torch.stack(side)) for side in (past, future)]
    return None if None in outcomes or keys.isnan().any() else outcomes
