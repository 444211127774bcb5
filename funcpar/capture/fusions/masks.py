"""Finds out from the tape that an attention mask is made of causality, padding, a window and documents.

Models write such masks out, with an entry for each query and key. This module follows the ops that made one,
and describes each value on the way by a table of four numbers:

                        flag is False    flag is True
    key <= query              .                .
    key > query               .                .

The first row covers the past, up to the diagonal of a square mask, and the second the future beyond it.
The flags are one boolean tensor that the data may decide, such as which keys are padding. A pointwise op is
simply run on its operands' tables, so any spelling of the same mask is understood, at any length.

Two more dimensions of the table say whether the key is within a window of the query, and whether it is in the
same document. Along each, the second entry is for the keys that are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import argument_values, draws
from funcpar._torch.sizes import always_equal, identity_of, template_of, traced_value
from funcpar._torch.tracing import really, to_functional
from funcpar.capture.constants import Constants, fill_value, run_on_cpu
from funcpar.capture.fusions.bands import (
    ByDistance,
    Positions,
    are_documents,
    by_distance,
    positions_in,
    shifted_positions,
)
from funcpar.capture.tape import Record
from funcpar.core.layout import Shape
from funcpar.core.nested import map_tensors
from funcpar.core.symbols import is_symbolic

aten = torch.ops.aten

_MAX_DEPTH = 64
"""How many ops back from a mask the search goes."""
_LIKE_POINTWISE = (aten._to_copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_BROADCASTS = (aten.expand.default, aten.alias.default, aten.detach.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
_TAKE_SHAPES = (*_BROADCASTS, *_RESHAPES, aten.slice.Tensor)
_ORDERINGS = (aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor)
_ORDERINGS_WITH_NUMBER = (aten.le.Scalar, aten.lt.Scalar, aten.ge.Scalar, aten.gt.Scalar)
_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)
_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)
_TABLE_SHAPE = (2, 2, 2, 2)


class MaskFlags(NamedTuple):
    """The tensor that decides where in a table an entry is: a value on the tape, and its reshapes since."""

    source: Tensor
    reshapes: tuple[tuple[Shape, Shape], ...] = ()
    """For each, the shape to which it was broadcast, and the shape that it was then given."""

    @property
    def shape(self) -> Shape:
        return self.reshapes[-1][1] if self.reshapes else tuple(self.source.shape)

    def reshaped(self, old: Shape, new: Shape) -> "MaskFlags":
        if len(old) >= 2 and always_equal(old[-2:], new[-2:]):  # Then the flags need no entry for each query.
            last_two = _queries_and_keys(self.shape)
            old, new = old[:-2] + last_two, new[:-2] + last_two
        return MaskFlags(self.source, (*self.reshapes, (old, new)))

    def traced(self) -> Tensor:
        """Returns the flags as a tensor that the traced function could have made."""
        flags = to_functional(self.source, requires_grad=False, leaf=True)
        for old, new in self.reshapes:
            flags = flags.expand(old).reshape(new)
        return flags


class MaskTable(NamedTuple):
    """Describes every entry of a value on the tape, by its side of the diagonal and by its flag."""

    table: Tensor
    """A real tensor in the value's dtype, by side, flag, window and document. Only the flag matters unless
    the value is square."""
    flags: MaskFlags | None = None
    window: int = 0
    documents: MaskFlags | None = None
    """The number of each key's document, which never falls along the sequence."""
    relies_on: Positions | None = None
    """If given, the table is right only where these positions count up from the key to the query."""


class SimpleMask(NamedTuple):
    """An attention mask in parts that have no entry for each query and key, and together hide the same."""

    causal: bool
    keys: Tensor | None
    """A boolean mask with one row for all the queries, or None if it would hide nothing."""
    window: int = 0
    starts: Tensor | None = None
    """The last two are as our attention op takes them."""

    @property
    def is_banded(self) -> bool:
        return bool(self.window) or self.starts is not None


class Masks:
    """Describes the masks of one trace, and remembers them, since every layer asks about the same one."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._described: dict[int, MaskTable | None] = {}

    def simplify(self, mask: Tensor) -> SimpleMask | None:
        """Returns the simple form of a boolean or additive mask on the tape, or None if it has none."""
        if (description := self._describe(mask, _MAX_DEPTH)) is None:
            return None
        with really():
            reach = _reach_of(description)
        if reach is None or description.relies_on:
            return None
        flags, documents = description.flags, description.documents
        keys = starts = None
        if not all(reach.sees_by_flag):
            if flags is None or _queries_and_keys(flags.shape) != (1, mask.shape[-1]):
                return None
            keys = flags.traced() if reach.sees_by_flag[True] else ~flags.traced()
            keys = keys.reshape((1,) * (mask.ndim - keys.ndim) + keys.shape)
        if documents and reach.ends_at_document:
            if not always_equal((1, 1, *documents.shape)[-3:-1], (1, 1)) or len(documents.shape) > 4:
                return None  # Each head has its own.
            numbers = documents.traced().reshape(-1, mask.shape[-1]).contiguous()
            starts = torch.searchsorted(numbers, numbers)
        return SimpleMask(reach.is_causal, keys, description.window if reach.ends_at_window else 0, starts)

    def _describe(self, x: Tensor, depth: int) -> MaskTable | None:
        """Describes `x` by the op that made it, or else by its values, or else as being the flags itself."""
        if id(x) in self._described:
            return self._described[id(x)]
        description = None
        record = self._constants.maker(x)
        if record and depth > 0 and x.numel():
            description = self._by_op(record, depth - 1)
        if description is None:
            sides = self._constants.conclude(functools.partial(_sides_by_values, _is_square(x)), x)
            description = None if sides is None else _without_flags(sides, x.dtype)
        if description is None and x.dtype == torch.bool and x.ndim:
            description = MaskTable(_table([[False, True], [False, True]], torch.bool), MaskFlags(x))
        self._described[id(x)] = description
        return description

    def _by_op(self, record: Record, depth: int) -> MaskTable | None:
        op = record.op
        if op not in _TAKE_SHAPES and is_symbolic(template_of(_numbers_of(record))):
            return None
        if (number := fill_value(record)) is not None:
            with really():
                return MaskTable(torch.full(_TABLE_SHAPE, number, dtype=record.out.dtype, device="cpu"))
        if op in _ORDERINGS + _EQUALITIES and (comparison := self._comparison(record)):
            return comparison
        if op in _ORDERINGS_WITH_NUMBER and (comparison := self._comparison_of_distance(record)):
            return comparison
        if _is_pointwise(record):
            operands = [self._describe(x, depth) for x in record.operands]
            result = _pointwise(record, dict(zip(map(id, record.operands), operands)))
            if result and result.relies_on and op in _CONJUNCTIONS:
                is_settled = any(self._hides_other_documents(each, result.relies_on) for each in operands)
                return result._replace(relies_on=None) if is_settled else result
            return result
        if op in (*_TAKE_SHAPES, aten.tril.default, aten.triu.default):
            operand = self._describe(record.args[0], depth)
            return None if operand is None else _rearranged(record, operand)
        return None

    def _hides_other_documents(self, mask: MaskTable | None, positions: Positions) -> bool:
        """Says whether a mask is false wherever these positions do not count up from key to query."""
        if mask is None or mask.relies_on or mask.documents is None or mask.documents.reshapes:
            return False
        with really():
            hides_others = not mask.table[..., 0].any()
        return hides_others and positions.equals(positions_in(self._constants, mask.documents.source))

    def _comparison(self, record: Record) -> MaskTable | None:
        """Describes the comparison of a number for each query with one for each key, in linear time."""
        op, (left, right) = record.op, record.args
        keys_first = _has_keys_first(record)
        if keys_first is None:
            return None
        outcomes = self._constants.conclude(
            functools.partial(_sides_of_comparison, op, keys_first), left, right
        )
        if outcomes is not None:
            return _without_flags(outcomes, torch.bool)
        if op in _ORDERINGS:
            return self._by_distance(op, record) or self._within_documents(record, keys_first)
        keys, queries = (left, right) if keys_first else (right, left)
        if not are_documents(self._constants, queries, keys):
            return None
        if_same = op is aten.eq.Tensor
        with really():
            table = torch.tensor([not if_same, if_same], device="cpu").expand(_TABLE_SHAPE)
        return MaskTable(table, documents=MaskFlags(keys))

    def _within_documents(self, record: Record, keys_first: bool) -> MaskTable | None:
        """Describes an ordering of positions from the data, such as `keys > queries - 512`."""
        left, right = (shifted_positions(self._constants, x) for x in record.args)
        if left is None or right is None or not left[0].equals(right[0]):
            return None
        (positions, left_shift), (_, right_shift) = left, right
        with really():
            steps = torch.arange(abs(left_shift - right_shift) + 3, device="cpu")
            column, row = steps[:, None], steps[None]
            left_steps, right_steps = (row, column) if keys_first else (column, row)
            found = _in_order(record.op, keys_first, left_steps + left_shift, right_steps + right_shift)
        return None if found is None else _table_by_distance(found)._replace(relies_on=positions)

    def _comparison_of_distance(self, record: Record) -> MaskTable | None:
        """Describes a comparison such as `queries - keys < 512`."""
        difference, number = self._constants.maker(record.args[0]), record.args[1]
        if difference is None or difference.op is not aten.sub.Tensor or difference.kwargs:
            return None
        return self._by_distance(lambda left, right: record.op(left - right, number), difference)

    def _by_distance(self, compare: Callable[[Tensor, Tensor], Tensor], record: Record) -> MaskTable | None:
        """Describes `compare` of a record's two operands, if those are the queries' and keys' positions."""
        keys_first = _has_keys_first(record)
        if keys_first is None:
            return None
        found = self._constants.conclude(functools.partial(_in_order, compare, keys_first), *record.args)
        return None if found is None else _table_by_distance(found)


def _in_order(
    compare: Callable[..., Tensor], keys_first: bool, left: Tensor, right: Tensor
) -> ByDistance | None:
    """Does `by_distance` for `compare(left, right)`, whichever of the two holds the keys."""
    if keys_first:
        return by_distance(lambda queries, keys: compare(keys, queries), right, left)
    return by_distance(compare, left, right)


class _Reach(NamedTuple):
    """Which keys a mask lets a query see."""

    sees_by_flag: list[bool]
    is_causal: bool
    ends_at_window: bool
    ends_at_document: bool


def _reach_of(mask: MaskTable) -> _Reach | None:
    """Reads a boolean or additive mask's table, or returns None if no `SimpleMask` can state it."""
    is_visible = mask.table
    if is_visible.dtype != torch.bool:
        # The lowest finite number hides a key too, provided that every query sees some other key.
        hidden = -math.inf if mask.flags else torch.finfo(mask.table.dtype).min
        is_visible = mask.table == 0
        if not (is_visible | (mask.table <= hidden)).all():
            return None
    past, future = is_visible
    nearby = past[:, 1:, 1:]
    reach = _Reach(nearby.flatten().tolist(), not future.any(), not past[:, 0].any(), not past[:, :, 0].any())

    stated = nearby.expand(past.shape).clone()
    stated[:, 0] &= not reach.ends_at_window
    stated[:, :, 0] &= not reach.ends_at_document
    if not nearby.any() or not torch.equal(past, stated):
        return None
    hides_by_flag_alone = torch.equal(future, past) and not (reach.ends_at_window or reach.ends_at_document)
    return reach if reach.is_causal or hides_by_flag_alone else None


def _has_keys_first(record: Record) -> bool | None:
    """Says which of two operands is a row for the keys, if the other is a column for as many queries."""
    if (
        len(record.args) != 2
        or not all(isinstance(x, Tensor) for x in record.args)
        or not _is_square(record.out)
    ):
        return None
    length, (left, right) = record.out.shape[-1], record.args
    row, column = identity_of((1, length)), identity_of((length, 1))
    shapes = [identity_of(_queries_and_keys(x.shape)) for x in (left, right)]
    if shapes not in ([row, column], [column, row]) or left.dtype != right.dtype:
        return None
    return shapes[0] == row


def _table_by_distance(outcomes: ByDistance) -> MaskTable:
    near, future, window = outcomes
    with really():
        table = torch.tensor([[near != bool(window), near], [future, future]], device="cpu")
        return MaskTable(table[:, None, :, None].expand(_TABLE_SHAPE), window=window)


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


def _queries_and_keys(shape: Sequence[int]) -> Shape:
    """Returns the last two sizes of a shape, with 1 for any that it lacks."""
    return (1, 1, *shape)[-2:]


def _without_flags(sides: list[Any], dtype: torch.dtype) -> MaskTable:
    """Describes a value that has one number throughout the past, and one throughout the future."""
    past, future = sides
    return MaskTable(_table([[past, past], [future, future]], dtype))


def _table(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
    with really():
        return torch.tensor(rows, dtype=dtype, device="cpu")[..., None, None].expand(_TABLE_SHAPE)


def _is_square(x: Tensor) -> bool:
    return x.ndim >= 2 and always_equal(x.shape[-2:-1], x.shape[-1:]) and x.shape[-1] > 1


def _numbers_of(record: Record) -> Any:
    """Returns the arguments of an op that may decide its result's entries."""
    number = fill_value(record)
    return (record.args, tuple(record.kwargs.values())) if number is None else number


def _is_pointwise(record: Record) -> bool:
    tagged = torch.Tag.pointwise in record.op.tags and not draws(record.op, record.args, record.kwargs)
    return isinstance(record.out, Tensor) and (tagged or record.op in _LIKE_POINTWISE)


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
    outcomes = [_only_value(torch.stack(side)) for side in (past, future)]
    return None if None in outcomes or keys.isnan().any() else outcomes


def _only_value(x: Tensor) -> Any:
    """Returns the number that all entries of `x` equal, or None if there is none."""
    first = x.flatten()[:1]
    return first.item() if x.numel() and (x == first).all() else None


def _sides_by_values(is_square: bool, value: Tensor) -> list[Any] | None:
    """Returns the number in the past and that in the future of a constant, however it was made."""
    if is_square:
        is_past = torch.ones(value.shape[-2:], dtype=torch.bool, device="cpu").tril()
        sides = [_only_value(value.masked_select(side)) for side in (is_past, ~is_past)]
    else:
        sides = [_only_value(value)] * 2
    return None if None in sides else sides


def _pointwise(record: Record, operands: dict[int, MaskTable | None]) -> MaskTable | None:
    """Describes a pointwise op's result, by running the op on the tables of its operands, given by `id`."""
    known = {key: each for key, each in operands.items() if each is not None}
    flags = {id(each.flags): each.flags for each in known.values() if each.flags}
    documents = {id(each.documents): each.documents for each in known.values() if each.documents}
    windows = {each.window for each in known.values() if each.window}
    if len(known) < len(operands) or max(len(flags), len(documents), len(windows)) > 1:
        return None
    relied_on = [each.relies_on for each in known.values() if each.relies_on]
    relies_on = relied_on[0] if relied_on else None
    if not all(each.equals(relies_on) for each in relied_on):
        return None

    def table_of(x: Tensor) -> Tensor:
        """A 0-dim operand stays 0-dim, since that decides the result's dtype."""
        return known[id(x)].table if x.ndim else known[id(x)].table[0, 0, 0, 0]

    with really():
        args, kwargs = map_tensors(table_of, (record.args, record.kwargs))
        kwargs.pop("memory_format", None)
        table = run_on_cpu(record.op, args, kwargs).expand(_TABLE_SHAPE)
    only_flags, only_documents = (next(iter(found.values()), None) for found in (flags, documents))
    return MaskTable(table, only_flags, max(windows, default=0), only_documents, relies_on)


def _rearranged(record: Record, operand: MaskTable) -> MaskTable | None:
    """Describes a view or a triangle of a value that has a description."""
    op, (table, flags, window, documents, relies_on) = record.op, operand
    old, new = tuple(record.args[0].shape), tuple(record.out.shape)
    if op in _BROADCASTS or (op is aten.slice.Tensor and always_equal(old, new)):
        return operand
    if op in (aten.tril.default, aten.triu.default):
        return _triangle(record, operand) if _is_square(record.out) else None
    with really():
        is_by_flags_alone = torch.equal(*table) and not window and not documents
    if op not in _RESHAPES or not new or relies_on:
        return None
    if not (always_equal(old[-2:], new[-2:]) or is_by_flags_alone):
        return None
    return MaskTable(
        table, flags and flags.reshaped(old, new), window, documents and documents.reshaped(old, new)
    )


def _triangle(record: Record, operand: MaskTable) -> MaskTable | None:
    _, diagonal = argument_values(record.op, record.args, record.kwargs)
    is_upper = record.op is aten.triu.default
    # The upper triangle, or what the lower one leaves out, is the future and so many keys of the past.
    window = is_upper - diagonal
    if (
        window < 0
        or window >= traced_value(record.out.shape[-1])
        or (window and operand.window not in (0, window))
    ):
        return None
    is_kept = _table_by_distance(
        ByDistance(near=is_upper == (window > 0), future=is_upper, window=window)
    ).table
    with really():
        table = operand.table.masked_fill(~is_kept, 0)
    return operand._replace(table=table, window=window or operand.window)
