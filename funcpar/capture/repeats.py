"""Computes once what a forward pass computes again and again, such as the mask that each block converts.

A shared value lives until its last use. So only two kinds are shared: what depends on no weight or
activation, and casts of an activation, which autocast makes anew for each layer that reads it.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import draws, may_alias
from funcpar._torch.sizes import SYMBOLIC_NUMBERS, identity_of
from funcpar.capture.tape import Record
from funcpar.core.nested import map_tensors
from funcpar.ir.graph import FORWARD


def without_repeats(tape: list[Record], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Record]:
    """Returns the tape without the ops that repeat an earlier one of the same forward pass."""
    # These three hold values' `id`s.
    weights = {id(x) for x in inputs if x.is_floating_point() and x.ndim > 1}
    from_weights = set(weights)
    returned = _memory_of(outputs, tape)

    earlier: dict[Hashable, Record] = {}
    replacements: dict[int, Tensor] = {}
    new_tape = []
    for record in tape:
        if replacements:
            args, kwargs = map_tensors(lambda x: replacements.get(id(x), x), (record.args, record.kwargs))
            record = record._replace(args=args, kwargs=kwargs)
        operands, results = set(map(id, record.operands)), set(map(id, record.results))
        is_view, reads_weight = may_alias(record.op), not weights.isdisjoint(operands)
        if is_view and reads_weight:
            weights |= results
        if not from_weights.isdisjoint(operands):
            from_weights |= results
        is_cast = record.op is torch.ops.aten._to_copy.default and not reads_weight

        if record.phase != FORWARD:
            earlier.clear()
        elif (
            (is_cast or from_weights.isdisjoint(operands))
            and returned.isdisjoint(results)
            and _is_pure(record)
        ):
            key = record.op, _key_of((record.args, [*record.kwargs.items()])), record.origin.checkpoints
            first = earlier.setdefault(key, record)
            if first is not record:
                replacements.update(zip(map(id, record.results), first.results))
                continue
        new_tape.append(record)
    return new_tape


def _memory_of(outputs: Sequence[Tensor], tape: list[Record]) -> set[int]:
    """Returns the `id`s of the outputs and of what they are views of, which the caller may change."""
    found = set(map(id, outputs))
    for record in reversed(tape):
        if may_alias(record.op) and not found.isdisjoint(map(id, record.results)):
            found.update(map(id, record.operands))
    return found


def _is_pure(record: Record) -> bool:
    is_random = draws(record.op, record.args, record.kwargs)
    return record.op.namespace == "aten" and bool(record.results) and not is_random


def _key_of(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return id(argument)
    if isinstance(argument, list | tuple):
        return tuple(map(_key_of, argument))
    if type(argument) in SYMBOLIC_NUMBERS:
        return type(argument).__name__, identity_of([argument])
    return repr(argument)  # 1, 1.0 and True are equal, but do not compute alike.
