"""Describes every entry of a value that may become a mask, by a table of 16 numbers.

Each of the table's four dimensions answers one question about a query and a key, with yes second:

1. Does the key lie in the future, beyond the diagonal of a square mask?
2. Is its flag set? The flags are one boolean tensor that the data may decide, such as which keys are padding.
3. Is it within a window of the query?
4. Is it in the query's document?
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import argument_values
from funcpar._torch.sizes import always_equal, traced_value
from funcpar._torch.tracing import really, to_functional
from funcpar.capture.constants import run_on_cpu
from funcpar.capture.fusions.masks.bands import ByDistance, Positions
from funcpar.capture.tape import Record
from funcpar.core.layout import Shape
from funcpar.core.nested import map_tensors

aten = torch.ops.aten

_BROADCASTS = (aten.expand.default, aten.alias.default, aten.detach.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
TAKE_SHAPES = (*_BROADCASTS, *_RESHAPES, aten.slice.Tensor)
TABLE_SHAPE = (2, 2, 2, 2)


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
            last_two = queries_and_keys(self.shape)
            old, new = old[:-2] + last_two, new[:-2] + last_two
        return MaskFlags(self.source, (*self.reshapes, (old, new)))

    def traced(self) -> Tensor:
        """Returns the flags as a tensor that the traced function could have made."""
        flags = to_functional(self.source, requires_grad=False, leaf=True)
        for old, new in self.reshapes:
            flags = flags.expand(old).reshape(new)
        return flags


class MaskTable(NamedTuple):
    """A value's table, and what its questions refer to."""

    table: Tensor
    """A real tensor in the value's dtype. Only the flag matters unless the value is square."""
    flags: MaskFlags | None = None
    window: int = 0
    documents: MaskFlags | None = None
    """The number of each key's document, which never falls along the sequence."""
    relies_on: Positions | None = None
    """If given, the table is right only where these positions count up from the key to the query."""


def without_flags(sides: list[Any], dtype: torch.dtype) -> MaskTable:
    """Describes a value that has one number throughout the past, and one throughout the future."""
    past, future = sides
    return MaskTable(_table([[past, past], [future, future]], dtype))


def as_flags(x: Tensor) -> MaskTable:
    """Describes a boolean value of which nothing is known."""
    return MaskTable(_table([[False, True], [False, True]], torch.bool), MaskFlags(x))


def _table(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
    with really():
        return torch.tensor(rows, dtype=dtype, device="cpu")[..., None, None].expand(TABLE_SHAPE)


def table_by_distance(outcomes: ByDistance) -> MaskTable:
    near, future, window = outcomes
    with really():
        table = torch.tensor([[near != bool(window), near], [future, future]], device="cpu")
        return MaskTable(table[:, None, :, None].expand(TABLE_SHAPE), window=window)


def of_pointwise(record: Record, operands: dict[int, MaskTable | None]) -> MaskTable | None:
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
        table = run_on_cpu(record.op, args, kwargs).expand(TABLE_SHAPE)
    only_flags, only_documents = (next(iter(found.values()), None) for found in (flags, documents))
    return MaskTable(table, only_flags, max(windows, default=0), only_documents, relies_on)


def of_rearranged(record: Record, operand: MaskTable) -> MaskTable | None:
    """Describes a view or a triangle of a value that has a description."""
    op, (table, flags, window, documents, relies_on) = record.op, operand
    old, new = tuple(record.args[0].shape), tuple(record.out.shape)
    if op in _BROADCASTS or (op is aten.slice.Tensor and always_equal(old, new)):
        return operand
    if op in (aten.tril.default, aten.triu.default):
        return _triangle(record, operand) if is_square(record.out) else None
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
    if not 0 <= window < traced_value(record.out.shape[-1]):
        return None
    if window and operand.window not in (0, window):
        return None
    outcomes = ByDistance(near=is_upper == (window > 0), future=is_upper, window=window)
    is_kept = table_by_distance(outcomes).table
    with really():
        table = operand.table.masked_fill(~is_kept, 0)
    return operand._replace(table=table, window=window or operand.window)


def queries_and_keys(shape: Sequence[int]) -> Shape:
    """Returns the last two sizes of a shape, with 1 for any that it lacks."""
    return (1, 1, *shape)[-2:]


def is_square(x: Tensor) -> bool:
    return x.ndim >= 2 and always_equal(x.shape[-2:-1], x.shape[-1:]) and x.shape[-1] > 1


def only_value(x: Tensor) -> Any:
    """Returns the number that all entries of `x` equal, or None if there is none."""
    first = x.flatten()[:1]
    return first.item() if x.numel() and (x == first).all() else None
