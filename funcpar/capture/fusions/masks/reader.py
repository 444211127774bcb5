"""Follows the ops that made an attention mask, and states it in a simpler form if there is one."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import draws
from funcpar._torch.sizes import always_equal, template_of
from funcpar._torch.tracing import really
from funcpar.capture.constants import Constants, fill_value
from funcpar.capture.fusions.masks.bands import (
    Positions,
    positions_in,
)
from funcpar.capture.fusions.masks.comparisons import of_comparison
from funcpar.capture.fusions.masks.tables import (
    TABLE_SHAPE,
    TAKE_SHAPES,
    MaskTable,
    as_flags,
    is_square,
    of_pointwise,
    of_rearranged,
    only_value,
    queries_and_keys,
    without_flags,
)
from funcpar.capture.tape import Record
from funcpar.core.symbols import is_symbolic

aten = torch.ops.aten

_MAX_DEPTH = 64
"""How many ops back from a mask the search goes."""
_LIKE_POINTWISE = (aten._to_copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)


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
            if flags is None or queries_and_keys(flags.shape) != (1, mask.shape[-1]):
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
            sides = self._constants.conclude(functools.partial(_sides_by_values, is_square(x)), x)
            description = None if sides is None else without_flags(sides, x.dtype)
        if description is None and x.dtype == torch.bool and x.ndim:
            description = as_flags(x)
        self._described[id(x)] = description
        return description

    def _by_op(self, record: Record, depth: int) -> MaskTable | None:
        op = record.op
        if op not in TAKE_SHAPES and is_symbolic(template_of(_numbers_of(record))):
            return None
        if (number := fill_value(record)) is not None:
            with really():
                return MaskTable(torch.full(TABLE_SHAPE, number, dtype=record.out.dtype, device="cpu"))
        if comparison := of_comparison(self._constants, record):
            return comparison
        if _is_pointwise(record):
            operands = [self._describe(x, depth) for x in record.operands]
            result = of_pointwise(record, dict(zip(map(id, record.operands), operands)))
            if result and result.relies_on and op in _CONJUNCTIONS:
                is_settled = any(self._hides_other_documents(each, result.relies_on) for each in operands)
                return result._replace(relies_on=None) if is_settled else result
            return result
        if op in (*TAKE_SHAPES, aten.tril.default, aten.triu.default):
            operand = self._describe(record.args[0], depth)
            return None if operand is None else of_rearranged(record, operand)
        return None

    def _hides_other_documents(self, mask: MaskTable | None, positions: Positions) -> bool:
        """Says whether a mask is false wherever these positions do not count up from key to query."""
        if mask is None or mask.relies_on or mask.documents is None or mask.documents.reshapes:
            return False
        with really():
            hides_others = not mask.table[..., 0].any()
        return hides_others and positions.equals(positions_in(self._constants, mask.documents.source))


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


def _numbers_of(record: Record) -> Any:
    """Returns the arguments of an op that may decide its result's entries."""
    number = fill_value(record)
    return (record.args, tuple(record.kwargs.values())) if number is None else number


def _is_pointwise(record: Record) -> bool:
    tagged = torch.Tag.pointwise in record.op.tags and not draws(record.op, record.args, record.kwargs)
    return isinstance(record.out, Tensor) and (tagged or record.op in _LIKE_POINTWISE)


def _sides_by_values(has_sides: bool, value: Tensor) -> list[Any] | None:
    """Returns the number in the past and that in the future of a constant, however it was made."""
    if has_sides:
        is_past = torch.ones(value.shape[-2:], dtype=torch.bool, device="cpu").tril()
        sides = [only_value(value.masked_select(side)) for side in (is_past, ~is_past)]
    else:
        sides = [only_value(value)] * 2
    return None if None in sides else sides
