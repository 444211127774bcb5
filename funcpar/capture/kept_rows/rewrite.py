"""Copies a tape, and has the ops that `groups.py` found work on the kept rows alone."""

import torch
from torch import Tensor

from funcpar.capture.devices import without_autocast
from funcpar.capture.kept_rows.groups import SOFTMAXES, Role, Rows, find_roles
from funcpar.capture.tape import Record, Recorder, prune
from funcpar.core.layout import conform
from funcpar.core.nested import map_tensors

aten = torch.ops.aten

Kept = dict[int, Tensor]
"""The kept rows of each value in a group, by its `id`. They have the slice's shape, whatever the value's."""


def with_kept_rows(
    tape: list[Record], outputs: list[Tensor], recorder: Recorder
) -> tuple[list[Record], list[Tensor]]:
    """Returns the new tape, and the values on it that correspond to `outputs`."""
    while roles := find_roles(tape, outputs):  # Once a slice has moved, a slice of it may follow.
        tape, outputs = _rewritten(tape, outputs, recorder, roles)
    return tape, outputs


def _rewritten(
    tape: list[Record], outputs: list[Tensor], recorder: Recorder, roles: dict[int, tuple[Role, Rows]]
) -> tuple[list[Record], list[Tensor]]:
    kept: Kept = {}
    replacements: dict[int, Tensor] = {}

    def current(x: Tensor) -> Tensor:
        return replacements.get(id(x), x)

    recorder.tape = []
    with recorder, torch.no_grad(), without_autocast():
        for position, record in enumerate(tape):
            args, kwargs = map_tensors(current, (record.args, record.kwargs))
            record = record._replace(args=args, kwargs=kwargs)
            if position not in roles:
                recorder.tape.append(record)
                continue
            recorder.stand_for(record)
            role, rows = roles[position]
            if role in _MAKERS:
                kept[id(record.out)] = _MAKERS[role](record, rows, kept)
            else:
                result = _READERS[role](record, rows, kept)
                replacements[id(record.out)] = conform(result, record.out.stride())
    outputs = [current(x) for x in outputs]
    return prune(recorder.tape, outputs), outputs


def _matmul(record: Record, rows: Rows, kept: Kept) -> Tensor:
    *bias, left, right = record.args
    taken = aten.slice(left.unflatten(0, rows.sizes), rows.dim, rows.start, rows.end)
    product: Tensor = record.op(*bias, taken.flatten(0, -2), right, **record.kwargs)
    return product.unflatten(0, taken.shape[:-1])


def _row_by_row(record: Record, rows: Rows, kept: Kept) -> Tensor:
    args, kwargs = map_tensors(lambda x: kept.get(id(x), x), (list(record.args), record.kwargs))
    if record.op in SOFTMAXES:
        args[len(record.operands)] = -1
    return record.op(*args, **kwargs)


def _of_operand(record: Record, rows: Rows, kept: Kept) -> Tensor:
    return kept[id(record.args[0])]


def _input_gradient(record: Record, rows: Rows, kept: Kept) -> Tensor:
    gradient, weight = _of_operand(record, rows, kept), record.args[1]
    product = gradient.flatten(0, -2).mm(weight).unflatten(0, gradient.shape[:-1])
    sizes = *rows.sizes, weight.shape[1]
    return aten.slice_backward(product, sizes, rows.dim, rows.start, rows.end, 1).flatten(0, -2)


def _weight_gradient(record: Record, rows: Rows, kept: Kept) -> Tensor:
    left, right = record.args
    if id(left) in kept:
        return kept[id(left)].flatten(0, -2).t().mm(_kept_inputs(right, rows))
    return _kept_inputs(left.t(), rows).t().mm(kept[id(right)].flatten(0, -2))


def _kept_inputs(matrix: Tensor, rows: Rows) -> Tensor:
    """Returns the kept rows of a layer's input, for its weight's gradient.

    Eager multiplies the other rows by zero. So an overflow in one of them gives NaN, by which a `GradScaler`
    knows to skip the step. That NaN is added to the kept rows.
    """
    whole = matrix.unflatten(0, rows.sizes)
    zero_or_nan = (whole * 0).sum(rows.dim, keepdim=True)
    return (aten.slice(whole, rows.dim, rows.start, rows.end) + zero_or_nan).flatten(0, -2)


def _bias_gradient(record: Record, rows: Rows, kept: Kept) -> Tensor:
    return record.op(_of_operand(record, rows, kept).flatten(0, -2), *record.args[1:], **record.kwargs)


_MAKERS = {
    Role.MATMUL: _matmul,
    Role.PADDING: lambda record, rows, kept: record.args[0],
    Role.VIEW: _of_operand,
    Role.ROW_BY_ROW: _row_by_row,
}
"""These record the ops that make the kept rows of a result."""
_READERS = {
    Role.SLICE: _of_operand,
    Role.INPUT_GRADIENT: _input_gradient,
    Role.WEIGHT_GRADIENT: _weight_gradient,
    Role.BIAS_GRADIENT: _bias_gradient,
}
"""These record the ops that make a whole result from kept rows."""
