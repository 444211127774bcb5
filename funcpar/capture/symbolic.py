"""Gives some dimensions of a trace's arguments symbolic sizes, and finds for which sizes the trace holds."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.capture.explain import current_lines
from funcpar.capture.plain_numbers import sizes_as_plain_numbers
from funcpar.core.layout import dense_order, dense_strides
from funcpar.core.symbols import SymbolValues


class SymbolicDims(NamedTuple):
    """Says which dimensions of a call's arguments are symbolic. Those that share a symbol have one size."""

    symbols: Mapping[int, tuple[int | None, ...]] = {}
    """For each tensor that has any, by its index among the arguments' tensors: each dimension's symbol."""
    sizes: tuple[int, ...] = ()
    """Each symbol's value in this call."""


class SizeGuard(NamedTuple):
    """All that a trace has assumed of its symbolic sizes."""

    dims: SymbolicDims = SymbolicDims()
    """The symbolic dimensions, and their sizes in the traced call."""
    conditions: tuple[Callable[[SymbolValues], bool], ...] = ()
    fixed: Mapping[int, str] = {}
    """For each symbol that the function has fixed to its traced value, the lines of code that did so."""
    narrowed_at: str = ""
    """The first lines of code that assumed an equality, which few other sizes are likely to meet."""

    def holds(self, values: SymbolValues) -> bool:
        return all(condition(values) for condition in self.conditions)


class SymbolicSizes:
    """The symbolic sizes of one trace."""

    def __init__(self, dims: SymbolicDims) -> None:
        from funcpar._torch.symbols import Symbols  # imports SymPy

        self._dims = dims
        self._fixed: dict[int, str] = {}
        self._narrowed_at = ""
        self.symbols = Symbols(dims.sizes, self._note_fixed, self._note_equality)
        self.symbols.share_nodes()

    def shape_and_strides(self, index: int, real: Tensor) -> tuple[Sequence[Any], Sequence[Any]]:
        """Returns those of the stand-in for one of the arguments' tensors. If it has a symbolic size, it has
        no gaps, since their widths would change too."""
        if index not in self._dims.symbols:
            return real.shape, real.stride()
        pairs = zip(real.shape, self._dims.symbols[index], strict=True)
        shape = [size if symbol is None else self.symbols.sizes[symbol] for size, symbol in pairs]
        return shape, dense_strides(shape, dense_order(real))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Encloses the whole trace. To the user's code, a symbolic size then looks like the plain number."""
        with self.symbols.symbolic_shapes(), sizes_as_plain_numbers():
            yield

    def guard(self, conditions: Sequence[Callable[[SymbolValues], bool]]) -> SizeGuard:
        """Returns the guard of the finished trace, which has made these further assumptions."""
        compare_alike = self.symbols.guard()
        all_conditions = (lambda values: compare_alike(values.sizes), *conditions)
        return SizeGuard(self._dims, all_conditions, self._fixed, self._narrowed_at)

    def _note_equality(self) -> None:
        self._narrowed_at = self._narrowed_at or current_lines()

    def _note_fixed(self, symbol: int) -> None:
        self._fixed.setdefault(symbol, current_lines())
