"""Computes, during capture, the values on a tape that depend on no input, such as `torch.arange(n)`."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values, draws, may_alias, split_arguments
from funcpar._torch.sizes import template_of, traced_value
from funcpar._torch.tracing import really
from funcpar.capture.equal_rows import arguments_for_one_row, one_row
from funcpar.capture.tape import LITERALS, Record, Recorder
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.core.symbols import SymbolValues, is_symbolic

T = TypeVar("T")
aten = torch.ops.aten

MOST_ELEMENTS = 1 << 24
"""Nothing larger is computed, which keeps capture quick. Rows that must be equal count once."""

_VIEWS_OF_ANY_STRIDES = (aten.expand.default, aten.slice.Tensor, aten.unsqueeze.default, aten.alias.default)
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
    args, kwargs = split_arguments(op, _on_cpu(argument_values(op, args, kwargs)))
    return op(*args, **kwargs)


def _on_cpu(arguments: Sequence[Any]) -> list[Any]:
    return [torch.device("cpu") if isinstance(value, torch.device) else value for value in arguments]


class Constants:
    """Computes values of a growing tape on demand. Its methods take the fake tensors that are on the tape."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._records_read = 0
        # These go by a fake tensor's `id`. The tape keeps those tensors alive.
        self._makers: dict[int, Record] = {}
        self._computable: set[int] = set()
        self._depends_on_sizes: set[int] = set()
        self._values: dict[int, Tensor] = {}
        self._conclusions: list[_Conclusion] = []

    def maker(self, fake: Tensor) -> Record | None:
        """Returns the record that has this result, or None for an input."""
        self._read_new_records()
        return self._makers.get(id(fake))

    def value(self, fake: Tensor) -> Tensor | None:
        """Returns the value as a real CPU tensor, or None if it differs between calls or is too large."""
        self._read_new_records()
        if id(fake) not in self._computable or id(fake) in self._depends_on_sizes:
            return None
        return self._values[id(fake)] if self._compute([fake]) else None

    def conclude(self, analyse: Callable[..., T | None], *fakes: Tensor) -> T | None:
        """Returns `analyse` of the values as real CPU tensors, or None if any depends on an input's data.

        It may get just one of a value's equal rows. If they depend on symbolic sizes, the trace will serve
        only sizes that give an equal answer.
        """
        self._read_new_records()
        if not self._computable.issuperset(map(id, fakes)) or not self._compute(fakes):
            return None
        with really():
            answer = _analysed(analyse, fakes, self._values)
        if answer is not None and not self._depends_on_sizes.isdisjoint(map(id, fakes)):
            self._conclusions.append(_Conclusion(analyse, fakes, answer))
        return answer

    def conditions(self) -> list[Callable[[SymbolValues], bool]]:
        """Returns, for each conclusion that depends on sizes, a function that says if it holds at others."""
        conditions: list[Callable[[SymbolValues], bool]] = []
        for conclusion in self._conclusions:
            steps = [_step(record, template_of) for record in self._records_for(conclusion.fakes, known=())]
            conditions.append(functools.partial(_still_holds, conclusion, steps))
        return conditions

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
                sized_operands = self._depends_on_sizes.intersection(map(id, _data_operands(record)))
                if sized_operands or _has_symbolic_sizes(record):
                    self._depends_on_sizes.update(map(id, record.results))
        self._records_read = len(self._recorder.tape)

    def _compute(self, fakes: Sequence[Tensor]) -> bool:
        """Computes these values at the traced sizes. Returns False if something on the way is too large."""
        steps = [_step(record, traced_value) for record in self._records_for(fakes, known=self._values)]
        with really():
            return all(_run(step, self._values, SymbolValues()) for step in steps)

    def _records_for(self, fakes: Sequence[Tensor], known: Container[int]) -> list[Record]:
        """Returns the records that compute these values from the `known` ones, in an order to run them in."""
        records = []
        made: set[int] = set()
        wanted = list(fakes)  # A long chain of ops would overflow Python's own stack.
        while wanted:
            if id(wanted[-1]) in known or id(wanted[-1]) in made:
                wanted.pop()
                continue
            record = self._makers[id(wanted[-1])]
            missing = [x for x in _data_operands(record) if id(x) not in known and id(x) not in made]
            if missing:
                wanted += missing
            else:
                records.append(record)
                made.update(map(id, record.results))
        return records


class _Conclusion(NamedTuple):
    """What an analysis has found in values that depend on symbolic sizes."""

    analyse: Callable[..., Any]
    fakes: tuple[Tensor, ...]
    answer: Any


class _Step(NamedTuple):
    """A recorded op, in a form that runs on the CPU at any size."""

    op: Op | None
    """None for a literal, which is its own one argument."""
    arguments: tuple[Any, ...]
    """The template of all its arguments, in the schema's order."""
    results: list[Tensor]
    shapes: tuple[Any, ...]


def _step(record: Record, read_sizes: Callable[[Any], Any]) -> _Step:
    shapes = read_sizes([result.shape for result in record.results])
    if record.op in LITERALS:
        return _Step(None, record.args, record.results, shapes)
    if (number := fill_value(record)) is not None:
        op, args, kwargs = aten.full.default, (record.out.shape, number), {"dtype": record.out.dtype}
        kwargs["device"] = torch.device("cpu")
    else:
        op, args, kwargs = record.op, record.args, record.kwargs
    return _Step(op, read_sizes(_on_cpu(argument_values(op, args, kwargs))), record.results, shapes)


def _run(step: _Step, values: dict[int, Tensor], sizes: SymbolValues) -> bool:
    """Runs a step on the real tensors in `values`, and adds its results. Returns False if it is too large."""
    if step.op is None:
        values[id(step.results[0])] = step.arguments[0].cpu()
        return True
    arguments = list(map_tensors(lambda fake: values[id(fake)], sizes.fill(step.arguments)))
    shapes = result_shapes = sizes.fill(step.shapes)
    if len(shapes) == 1 and (for_one_row := arguments_for_one_row(step.op, arguments, len(shapes[0]))):
        arguments, result_shapes = for_one_row, [shapes[0][1:]]
    if step.op not in _VIEWS_OF_ANY_STRIDES:
        operand_shapes = [x.shape for x in tensors_in(arguments)]
        if any(math.prod(shape) > MOST_ELEMENTS for shape in (*operand_shapes, *result_shapes)):
            return False
        if may_alias(step.op):  # An operand with equal rows lacks the strides that it was traced with.
            arguments = map_tensors(Tensor.contiguous, arguments)
    args, kwargs = split_arguments(step.op, arguments)
    results = tensors_in(step.op(*args, **kwargs))
    for fake, result, shape in zip(step.results, results, shapes, strict=True):
        values[id(fake)] = result.expand(shape)
    return True


def _analysed(
    analyse: Callable[..., T | None], fakes: Sequence[Tensor], values: dict[int, Tensor]
) -> T | None:
    # The last two dimensions are left whole, since they may be a mask's queries and keys.
    tensors = [one_row(x) if x.ndim > 2 else x for x in (values[id(fake)] for fake in fakes)]
    return analyse(*tensors) if all(x.numel() <= MOST_ELEMENTS for x in tensors) else None


def _still_holds(conclusion: _Conclusion, steps: Sequence[_Step], sizes: SymbolValues) -> bool:
    values: dict[int, Tensor] = {}
    with really():
        if not all(_run(step, values, sizes) for step in steps):
            return False
        return _analysed(conclusion.analyse, conclusion.fakes, values) == conclusion.answer


def _has_symbolic_sizes(record: Record) -> bool:
    shapes = [result.shape for result in record.results]
    return is_symbolic(template_of((record.args, tuple(record.kwargs.values()), shapes)))


def _data_operands(record: Record) -> list[Tensor]:
    """Returns the values on the tape whose data the op reads, and not only their shapes."""
    if record.op in LITERALS or fill_value(record) is not None:
        return []
    return record.operands


def _is_computable(record: Record) -> bool:
    """Returns whether the op's results are the same on every device. That rules out uninitialised memory,
    random draws and ops that read strides."""
    op = record.op
    if op.namespace != "aten" or "empty" in op.name() or "strided" in op.name():
        return False
    return not draws(op, record.args, record.kwargs)
