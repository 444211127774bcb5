"""Finds the values of a tape of which only a slice of rows matters.

A *group* is a set of values that are made from each other row by row, such as logits, their views and their
casts. It can do with a slice of its rows if every op that makes or reads one of its values has a `Role`.
"""

import enum
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import argument_values
from funcpar._torch.sizes import always_equal, identity_of, traced_value
from funcpar.capture.tape import Record

aten = torch.ops.aten

_LEAST_WIDENING = 2
"""A matmul's other tensor is copied for the slice, so its rows must be so many times shorter."""
_IMAGE_FORMATS = (torch.channels_last, torch.channels_last_3d)
_SLICES = (aten.slice.Tensor, aten.slice_backward.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default)
_SOFTMAX_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
SOFTMAXES = (aten._softmax.default, aten._log_softmax.default, *_SOFTMAX_GRADIENTS)
"""These take a dimension after their tensors."""
_KEEP_ZEROS = (
    *_VIEWS,
    *_SOFTMAX_GRADIENTS,
    aten.t.default,
    aten._to_copy.default,
    aten.clone.default,
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
    aten.tanh_backward.default,
)
"""These make a row of zeros from such a row of their first operand."""


class Role(enum.Enum):
    """What an op is to a group."""

    MATMUL = enum.auto()
    """Makes a value of the group, each row from one of its left operand."""
    PADDING = enum.auto()
    """Makes a gradient that is zero outside the slice."""
    VIEW = enum.auto()
    ROW_BY_ROW = enum.auto()
    SLICE = enum.auto()
    INPUT_GRADIENT = enum.auto()
    """Is `gradient @ weight`."""
    WEIGHT_GRADIENT = enum.auto()
    """Is `gradient.t() @ input` or `input.t() @ gradient`."""
    BIAS_GRADIENT = enum.auto()


class Rows(NamedTuple):
    """A slice of a tensor along another dimension than its last."""

    sizes: tuple[int, ...]
    """The whole tensor's sizes, but for the last."""
    dim: int
    start: int
    end: int

    def key(self) -> Hashable:
        return identity_of((*self.sizes, self.dim, self.start, self.end))


def find_roles(tape: Sequence[Record], outputs: Sequence[Tensor]) -> dict[int, tuple[Role, Rows]]:
    """Returns the role of each op in a group that can do with a slice, and that slice, by its position."""
    slices = [(record, rows) for record in tape if (rows := _rows_of(record))]
    if not slices:
        return {}
    positions_of: dict[int, list[int]] = defaultdict(list)  # the ops that make or read a value, by its `id`
    for position, record in enumerate(tape):
        for value in record.operands + record.results:
            positions_of[id(value)].append(position)

    found: dict[int, tuple[Role, Rows]] = {}
    seen: set[int] = set()
    for record, rows in slices:
        whole = _whole_of(record)
        if id(whole) in seen:
            continue
        members = _group_of(whole, tape, positions_of)
        seen |= members
        positions = sorted({position for value in members for position in positions_of[value]})
        group = _Group(members, rows, traced_value(whole.shape[-1]))
        roles = {position: role for position in positions if (role := group.role_of(tape[position]))}
        is_whole_needed = len(roles) < len(positions) or not members.isdisjoint(map(id, outputs))
        if not is_whole_needed and group.is_all_made() and found.keys().isdisjoint(roles):
            found.update((position, (role, rows)) for position, role in roles.items())
    return found


def _whole_of(record: Record) -> Tensor:
    """Returns the tensor that is sliced, or its gradient."""
    return record.args[0] if record.op is aten.slice.Tensor else record.out


def _rows_of(record: Record) -> Rows | None:
    """Returns the rows that an op slices, or around which it pads."""
    if record.op not in _SLICES:
        return None
    *_, dim, start, end, step = argument_values(record.op, record.args, record.kwargs)
    shape = _whole_of(record).shape
    if not always_equal([step], [1]) or dim % len(shape) == len(shape) - 1:
        return None
    start, end = 0 if start is None else start, sys.maxsize if end is None else end
    return Rows(tuple(shape[:-1]), dim % len(shape), start, end)


def _group_of(first: Tensor, tape: Sequence[Record], positions_of: dict[int, list[int]]) -> set[int]:
    """Returns the `id`s of the values in a value's group. A transpose is in it, but nothing beyond that."""
    members, pending = {id(first)}, [first]
    while pending:
        value = pending.pop()
        for position in positions_of[id(value)]:
            record = tape[position]
            if record.op is aten.t.default and record.args[0] is value:
                members.add(id(record.out))
            elif _goes_row_by_row(record):
                joined = [x for x in (*record.operands, record.out) if x.ndim > 1 and id(x) not in members]
                members.update(map(id, joined))
                pending += joined
    return members


def _goes_row_by_row(record: Record) -> bool:
    """Says whether each row of the result comes from that row of the operands, and from any vectors."""
    op, out = record.op, record.out
    if not isinstance(out, Tensor) or out.ndim < 2 or not record.operands:
        return False
    if op in _VIEWS:
        return record.args[0].ndim > 1 and always_equal(record.args[0].shape[-1:], out.shape[-1:])
    if op in SOFTMAXES:
        return bool(record.args[len(record.operands)] % out.ndim == out.ndim - 1)
    if torch.Tag.pointwise not in op.tags and op is not aten._to_copy.default:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or record.kwargs.get("memory_format") in _IMAGE_FORMATS:
        return False
    return all(x.ndim < 2 or always_equal(x.shape, out.shape) for x in record.operands)


class _Group:
    """Tells the roles of a group's ops, which must come in the tape's order. Its sets hold values' `id`s."""

    def __init__(self, members: set[int], rows: Rows, width: int) -> None:
        self._members, self._rows, self._width = members, rows, width
        self._made: set[int] = set()
        self._transposed: set[int] = set()
        self._padded: set[int] = set()
        """The gradients that are zero outside the slice."""

    def is_all_made(self) -> bool:
        """Says whether an op has made each value, so that none is an input."""
        return self._made == self._members

    def role_of(self, record: Record) -> Role | None:
        if self._members.isdisjoint(map(id, record.results)):
            return self._role_of_reader(record)
        self._made.add(id(record.out))
        if record.op is aten.t.default:
            self._transposed.add(id(record.out))
        if self._is_zero_outside(record):
            self._padded.add(id(record.out))
        return self._role_of_maker(record)

    def _is_zero_outside(self, record: Record) -> bool:
        if record.op is aten.add.Tensor:
            return self._padded.issuperset(map(id, record.args))
        keeps_zeros = record.op in _KEEP_ZEROS and id(record.args[0]) in self._padded
        return keeps_zeros or record.op is aten.slice_backward.default

    def _role_of_maker(self, record: Record) -> Role | None:
        operands = set(map(id, record.operands))
        if not self._transposed.isdisjoint(operands):
            return None
        if not self._members.isdisjoint(operands):
            if record.op is aten.t.default:
                return Role.VIEW
            if _goes_row_by_row(record):
                return Role.VIEW if record.op in _VIEWS else Role.ROW_BY_ROW
            return None
        if record.op is aten.slice_backward.default:
            return Role.PADDING if self._has_the_rows(record) else None
        if record.op in (aten.mm.default, aten.addmm.default):
            *bias, left, _ = record.args
            if all(x.ndim < 2 for x in bias) and self._is_narrow(left.shape[1]):
                return Role.MATMUL
        return None

    def _role_of_reader(self, record: Record) -> Role | None:
        read = [x for x in record.operands if id(x) in self._members]
        if len(read) > 1:
            return None
        is_transposed = id(read[0]) in self._transposed
        if record.op is aten.slice.Tensor and not is_transposed:
            return Role.SLICE if self._has_the_rows(record) else None
        if id(read[0]) not in self._padded:
            return None
        if record.op is aten.sum.dim_IntList and not is_transposed:
            return Role.BIAS_GRADIENT if read[0].ndim == 2 and record.args[1] == [0] else None
        if record.op is not aten.mm.default:
            return None
        left, right = record.args
        if read[0] is left and self._is_narrow(right.shape[1]):
            return Role.WEIGHT_GRADIENT if is_transposed else Role.INPUT_GRADIENT
        if read[0] is right and self._is_narrow(left.shape[0]) and not is_transposed:
            return Role.WEIGHT_GRADIENT
        return None

    def _has_the_rows(self, record: Record) -> bool:
        rows = _rows_of(record)
        return rows is not None and rows.key() == self._rows.key()

    def _is_narrow(self, width: int) -> bool:
        return bool(_LEAST_WIDENING * traced_value(width) <= self._width)
