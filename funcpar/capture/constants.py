"""Computes, during capture, the values on a tape that depend on no input, such as `torch.arange(n)`."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values, draws, split_arguments
from funcpar._torch.tracing import really
from funcpar.capture.tape import Record, Recorder, map_tensors, tensors_in

aten = torch.ops.aten

MOST_ELEMENTS = 1 << 24
"""Nothing larger is computed, which keeps capture quick."""

_LITERALS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
_ONES = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_NUMBER_AT = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.fill.Scalar: 1,
    aten.new_full.default: 2,
}


def fill_value(record: Record) -> Any:
    """The number with which the op fills its result, or None if it is no such op."""
    if record.op in _NUMBER_AT:
        return record.args[_NUMBER_AT[record.op]]
    if record.op in _ZEROS:
        return 0
    return 1 if record.op in _ONES else None


def run_on_cpu(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a recorded op on real CPU tensors, whatever device its arguments name."""
    values = argument_values(op, args, kwargs)
    values = [torch.device("cpu") if isinstance(value, torch.device) else value for value in values]
    args, kwargs = split_arguments(op, values)
    return op(*args, **kwargs)


class Constants:
    """Follows a tape as it grows. Its methods take the fake tensors that are on it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._seen = recorder, 0
        # All three go by a fake tensor's `id`. The tape keeps those tensors alive.
        self._makers: dict[int, Record] = {}
        self._computable: set[int] = set()
        self._values: dict[int, Tensor] = {}

    def maker(self, x: Tensor) -> Record | None:
        """The record whose result `x` is, or None for an input."""
        self._catch_up()
        return self._makers.get(id(x))

    def value(self, x: Tensor) -> Tensor | None:
        """`x` as a real CPU tensor, or None if it depends on an input or on something too large."""
        self._catch_up()
        if id(x) not in self._computable:
            return None
        wanted = [x]
        while wanted:
            record = self._makers[id(wanted[-1])]
            if id(wanted[-1]) in self._values:
                wanted.pop()
            elif missing := [y for y in _needed(record) if id(y) not in self._values]:
                wanted += missing
            else:
                with really():
                    self._compute(record)
        return self._values[id(x)]

    def _catch_up(self) -> None:
        for record in self._recorder.tape[self._seen :]:
            self._makers.update((id(x), record) for x in record.results)
            if _is_computable(record) and self._computable.issuperset(map(id, _needed(record))):
                self._computable.update(map(id, record.results))
        self._seen = len(self._recorder.tape)

    def _compute(self, record: Record) -> None:
        if record.op in _LITERALS:
            found = record.args[0].cpu()
        elif (number := fill_value(record)) is not None:
            found = torch.full(record.out.shape, number, dtype=record.out.dtype, device="cpu")
        else:
            args, kwargs = map_tensors(lambda x: self._values[id(x)], (record.args, record.kwargs))
            found = run_on_cpu(record.op, args, kwargs)
        self._values.update(zip(map(id, record.results), tensors_in(found), strict=True))


def _needed(record: Record) -> list[Tensor]:
    """The operands whose values the op reads."""
    return [] if record.op in _LITERALS or fill_value(record) is not None else record.operands


def _is_computable(record: Record) -> bool:
    """Every device must give the same values, which rules out fresh memory, draws and reading strides."""
    op = record.op
    if op.namespace != "aten" or "empty" in op.name() or "strided" in op.name():
        return False
    return not draws(op, record.args, record.kwargs) and all(
        x.numel() <= MOST_ELEMENTS for x in record.results
    )
