"""Finds out from the tape that an attention mask is causal, or that it hides the same keys from every query.

Models write such masks out, with an entry for each query and key. This module follows the ops that made one,
and describes each value on the way by a table of four numbers:

                        flag is False    flag is True
    key <= query              .                .
    key > query               .                .

The first row covers the past, up to the diagonal of a square mask, and the second the future beyond it.
The flags are one boolean tensor that the data may decide, such as which keys are padding. A pointwise op is
simply run on its operands' tables, so any spelling of the same mask is understood, at any length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import argument_values, draws
from funcpar._torch.sizes import always_equal, identity_of, template_of
from funcpar._torch.tracing import really, to_functional
from funcpar.capture.constants import Constants, fill_value, run_on_cpu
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


class MaskFlags(NamedTuple):
    """The boolean tensor that selects a table's column: a value on the tape, and its reshapes since."""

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
    """A real `[2, 2]` tensor in the value's dtype. Its rows differ only if the value is square."""
    flags: MaskFlags | None = None


class SimpleMask(NamedTuple):
    """An attention mask as `is_causal` and a mask of the keys alone, which together hide the same."""

    causal: bool
    keys: Tensor | None
    """A boolean mask with one row for all the queries, or None if it would hide nothing."""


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
            table, flags = description.table.tolist(), description.flags
        if mask.dtype != torch.bool:
            # The lowest finite number hides a key too, provided that every query sees some other key.
            hidden = -math.inf if flags else torch.finfo(mask.dtype).min
            if not all(entry == 0 or entry <= hidden for row in table for entry in row):
                return None
            table = [[entry == 0 for entry in row] for row in table]
        past, future = table
        causal = not any(future)
        if not any(past) or not (causal or future == past):
            return None
        if all(past):
            return SimpleMask(causal, None)
        if flags is None or _queries_and_keys(flags.shape) != (1, mask.shape[-1]):
            return None
        _, visible_if_flagged = past
        keys = flags.traced() if visible_if_flagged else ~flags.traced()
        return SimpleMask(causal, keys.reshape((1,) * (mask.ndim - keys.ndim) + keys.shape))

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
                return MaskTable(torch.full((2, 2), number, dtype=record.out.dtype, device="cpu"))
        if op in (*_ORDERINGS, aten.eq.Tensor) and (comparison := self._comparison(record)):
            return comparison
        if _is_pointwise(record):
            return _pointwise(record, {id(x): self._describe(x, depth) for x in record.operands})
        if op in (*_TAKE_SHAPES, aten.tril.default, aten.triu.default):
            operand = self._describe(record.args[0], depth)
            return None if operand is None else _rearranged(record, operand)
        return None

    def _comparison(self, record: Record) -> MaskTable | None:
        """Describes the comparison of a constant for each query with one for each key, in linear time."""
        left, right = record.args
        if not (isinstance(left, Tensor) and isinstance(right, Tensor) and _is_square(record.out)):
            return None
        length = record.out.shape[-1]
        row, column = identity_of((1, length)), identity_of((length, 1))
        shapes = [identity_of(_queries_and_keys(x.shape)) for x in (left, right)]
        if shapes not in ([row, column], [column, row]) or left.dtype != right.dtype:
            return None
        analyse = functools.partial(_sides_of_comparison, record.op, shapes[0] == row)
        outcomes = self._constants.conclude(analyse, left, right)
        return None if outcomes is None else _without_flags(outcomes, torch.bool)


def _sides_of_comparison(op: Any, keys_first: bool, left: Tensor, right: Tensor) -> list[bool] | None:
    """Returns the outcome of `op(left, right)` in the past and in the future, or None if it varies there."""

    def sides(ordering: Any) -> list[bool] | None:
        if keys_first:
            return _on_each_side(ordering, left, right)
        return _on_each_side(lambda key, query: ordering(query, key), right, left)

    if op is not aten.eq.Tensor:
        return sides(op)
    at_most, at_least = sides(torch.le), sides(torch.ge)
    if at_most is None or at_least is None:
        return None
    return [a and b for a, b in zip(at_most, at_least)]


def _queries_and_keys(shape: Sequence[int]) -> Shape:
    """Returns the last two sizes of a shape, with 1 for any that it lacks."""
    return (1, 1, *shape)[-2:]


def _without_flags(sides: list[Any], dtype: torch.dtype) -> MaskTable:
    """Describes a value that has one number throughout the past, and one throughout the future."""
    past, future = sides
    return MaskTable(_table([[past, past], [future, future]], dtype))


def _table(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
    with really():
        return torch.tensor(rows, dtype=dtype, device="cpu")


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
    if len(known) < len(operands) or len(flags) > 1:
        return None

    def table_of(x: Tensor) -> Tensor:
        """A 0-dim operand stays 0-dim, since that decides the result's dtype."""
        return known[id(x)].table if x.ndim else known[id(x)].table[0, 0]

    with really():
        args, kwargs = map_tensors(table_of, (record.args, record.kwargs))
        kwargs.pop("memory_format", None)
        table = run_on_cpu(record.op, args, kwargs).expand(2, 2)
    return MaskTable(table, next(iter(flags.values()), None))


def _rearranged(record: Record, operand: MaskTable) -> MaskTable | None:
    """Describes a view or a triangle of a value that has a description."""
    op, table, flags = record.op, operand.table, operand.flags
    old, new = tuple(record.args[0].shape), tuple(record.out.shape)
    if op in _BROADCASTS or (op is aten.slice.Tensor and always_equal(old, new)):
        return operand
    with really():
        past, future = table
        if op in _RESHAPES and new and (always_equal(old[-2:], new[-2:]) or torch.equal(past, future)):
            return MaskTable(table, None if flags is None else flags.reshaped(old, new))
        if op in (aten.tril.default, aten.triu.default) and _is_square(record.out):
            _, diagonal = argument_values(op, record.args, record.kwargs)
            zeros = torch.zeros_like(past)
            if op is aten.tril.default and diagonal == 0:
                return MaskTable(torch.stack([past, zeros]), flags)
            if op is aten.triu.default and diagonal == 1:
                return MaskTable(torch.stack([zeros, future]), flags)
    return None
