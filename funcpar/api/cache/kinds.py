"""`CallKinds`: sorts a function's calls into kinds, which may differ within only in their symbolic sizes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcpar.api.arguments import Arguments
from funcpar.api.cache.recent import Recent
from funcpar.api.call_key import CallKey
from funcpar.api.function import UserFunction
from funcpar.api.tracing.size_history import SizeHistory
from funcpar.api.tracing.target import Target
from funcpar.capture import SymbolicDims
from funcpar.core.layout import Shape
from funcpar.core.symbols import SymbolValues
from funcpar.runtime import is_dtensor

_MOST_FAMILIES = 64
_NO_LENGTH = -1


@dataclass(eq=False)
class Family:
    """The calls that are alike in all but their arguments' sizes."""

    history: SizeHistory | None = None
    """It has only calls on which all ranks have agreed, so every rank picks the same symbolic dimensions."""
    largest: list[Shape] | None = None
    """The shapes in the largest call that has run."""


class KindOfCall(NamedTuple):
    """What all calls with equal keys share."""

    key: CallKey
    """The key, with symbols in the place of symbolic sizes. Later calls go on with this very object, since
    it is quick to compare to itself."""
    trace_key: CallKey
    """The key with only what tracing sees of the tensors, so that plain ones and DTensors share a trace."""
    target: Target
    family: Family
    shapes: list[Shape]
    """Each tensor's shape, or nothing for a parameter or a buffer, whose sizes never become symbolic."""
    history: SizeHistory
    """The family's history, with this call."""
    dims: SymbolicDims | None = None
    sizes: SymbolValues = SymbolValues()

    def with_symbols(self, tensors: list[Tensor]) -> "KindOfCall":
        """The kind in which the dimensions that have changed are symbolic."""
        dims = self.history.symbolic_dims(self.shapes)
        if dims is None:
            return self
        placed, traced = list(self.key.tensors), list(self.trace_key.tensors)
        for index, symbols in dims.symbols.items():
            x: Any = tensors[index]
            shape = tuple(size if symbol is None else str(symbol) for size, symbol in zip(x.shape, symbols))
            placement = (x.device_mesh, x.placements) if is_dtensor(x) else None
            placed[index] = type(x), shape, x.dtype, x.device, placement
            traced[index] = shape, x.dtype, self.target.device_of(x)
        return self._replace(
            key=self.key._replace(tensors=placed),
            trace_key=self.trace_key._replace(tensors=traced),
            dims=dims,
            sizes=SymbolValues(dims.sizes),
        )

    def note_run(self) -> None:
        """Notes that a call of this kind has run."""
        largest = self.family.largest
        if largest is not self.shapes and (largest is None or _elements(self.shapes) >= _elements(largest)):
            self.family.largest = self.shapes

    def largest_sizes(self) -> SymbolValues | None:
        """The symbols' values in the family's largest call, if that is larger and differs only in those."""
        largest = self.family.largest
        if self.dims is None or largest is None or _elements(largest) <= _elements(self.shapes):
            return None
        values: dict[int, int] = {}
        for index, (shape, large_shape) in enumerate(zip(self.shapes, largest)):
            symbols = self.dims.symbols.get(index, [None] * len(shape))
            for symbol, size, large in zip(symbols, shape, large_shape):
                if large != (size if symbol is None else values.setdefault(symbol, large)):
                    return None
        return SymbolValues([values[symbol] for symbol in range(len(values))])


def _elements(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


class CallKinds:
    """Finds the kind of each call of one function."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._families = Recent[Family](_MOST_FAMILIES)

    def with_fixed_sizes(self, key: CallKey, arguments: Arguments, target: Target) -> KindOfCall:
        """The kind of a call, as if none of its sizes were symbolic."""
        tensors = [(x.shape, x.dtype, target.device_of(x)) for x in arguments.tensors]
        trace_key = key._replace(tensors=tensors, devices=target.planned_for)

        state_count = 0
        if self._function.options.is_module:
            parameters, buffers, *_ = arguments.args
            state_count = len(parameters) + len(buffers)
        shapes: list[Shape] = [()] * len(tensors)
        without_sizes: list[Any] = list(tensors)
        for index in range(state_count, len(tensors)):
            if type(arguments.tensors[index]) is not nn.Parameter:
                shapes[index], dtype, device = tensors[index]
                without_sizes[index] = len(shapes[index]), dtype, device

        family = self._families.get(trace_key._replace(tensors=without_sizes), Family)
        history = family.history or SizeHistory(self._first_shapes(arguments, shapes))
        return KindOfCall(key, trace_key, target, family, shapes, history.with_call(shapes))

    def _first_shapes(self, arguments: Arguments, shapes: list[Shape]) -> list[Shape]:
        """The shapes that a new history starts from. A ragged argument gets a length that no call has."""
        first = list(shapes)
        for index, name in enumerate(arguments.tensor_names):
            if name in self._function.options.ragged and len(shapes[index]) > 1:
                rows, _, *others = shapes[index]
                first[index] = (rows, _NO_LENGTH, *others)
        return first
