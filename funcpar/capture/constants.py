"""Computes, during capture, the values on a tape that depend on no input, such as `torch.arange(n)`."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values, draws, split_arguments
from funcpar._torch.tracing import really
from funcpar.capture.tape import LITERALS, Record, Recorder
from funcpar.core.nested import map_tensors, tensors_in

aten = torch.ops.aten

MOST_ELEMENTS = 1 << 24
"""Nothing larger is computed, which keeps capture quick."""

_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
_ONES = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_FILL_VALUE_POSITION = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.fill.Scalar: 1,
    aten.new_full.default: 2,
}


def fill_value(record: Record) -> Any:
    """Returns the number with which the op fills its result, or None if it is no such op."""
    if record.op in _FILL_VALUE_POSITION:
        return record.args[_FILL_VALUE_POSITION[record.op]]
    if record.op in _ZEROS:
        return 0
    if record.op in _ONES:
        return 1
    return None


def run_on_cpu(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a recorded op on real CPU tensors, whatever device its arguments name."""
    values = argument_values(op, args, kwargs)
    values = [torch.device("cpu") if isinstance(value, torch.device) else value for value in values]
    args, kwargs = split_arguments(op, values)
    return op(*args, **kwargs)


class Constants:
    """Computes values of a growing tape on demand. Its methods take the fake tensors that are on the tape."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._records_read = 0
        # All three go by a fake tensor's `id`. The tape keeps those tensors alive.
        self._makers: dict[int, Record] = {}
        self._computable: set[int] = set()
        self._values: dict[int, Tensor] = {}

    def maker(self, fake: Tensor) -> Record | None:
        """Returns the record that has this result, or None for an input."""
        self._read_new_records()
        return self._makers.get(id(fake))

    def value(self, fake: Tensor) -> Tensor | None:
        """Returns the value as a real CPU tensor, or None if it depends on an input or is too large."""
        self._read_new_records()
        if id(fake) not in self._computable:
            return None
        wanted = [fake]  # A long chain of ops would overflow Python's own stack.
        while wanted:
            if id(wanted[-1]) in self._values:
                wanted.pop()
                continue
            record = self._makers[id(wanted[-1])]
            missing = [operand for operand in _data_operands(record) if id(operand) not in self._values]
            if missing:
                wanted += missing
            else:
                with really():
                    self._compute(record)
        return self._values[id(fake)]

    def is_impossible_draw(self, fake: Tensor) -> bool:
        """Returns whether the value is `torch.rand(...) < 0`, as in a layer drop that is turned off."""
        comparison = self.maker(fake)
        if comparison is None or comparison.op is not aten.lt.Scalar or comparison.args[1] > 0:
            return False
        draw = self.maker(comparison.args[0])
        return draw is not None and draw.op is aten.rand.default

    def _read_new_records(self) -> None:
        for record in self._recorder.tape[self._records_read :]:
            self._makers.update((id(result), record) for result in record.results)
            if _is_computable(record) and self._computable.issuperset(map(id, _data_operands(record))):
                self._computable.update(map(id, record.results))
        self._records_read = len(self._recorder.tape)

    def _compute(self, record: Record) -> None:
        if record.op in LITERALS:
            out = record.args[0].cpu()
        elif (number := fill_value(record)) is not None:
            out = torch.full(record.out.shape, number, dtype=record.out.dtype, device="cpu")
        else:
            args, kwargs = map_tensors(lambda fake: self._values[id(fake)], (record.args, record.kwargs))
            out = run_on_cpu(record.op, args, kwargs)
        for fake, real in zip(record.results, tensors_in(out), strict=True):
            self._values[id(fake)] = real


def _data_operands(record: Record) -> list[Tensor]:
    """Returns the values on the tape whose data the op reads, and not only their shapes."""
    if record.op in LITERALS or fill_value(record) is not None:
        return []
    return record.operands


def _is_computable(record: Record) -> bool:
    """Returns whether the op's results are small, and the same on every device. The latter rules out
    uninitialised memory, random draws and ops that read strides."""
    op = record.op
    if op.namespace != "aten" or "empty" in op.name() or "strided" in op.name():
        return False
    if draws(op, record.args, record.kwargs):
        return False
    return all(result.numel() <= MOST_ELEMENTS for result in record.results)
