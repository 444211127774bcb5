"""Gives some dimensions of a trace's arguments symbolic sizes, and finds for which sizes the trace holds."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from funcpar._torch.patches import Patch, patched
from funcpar._torch.sizes import template_of
from funcpar.capture.explain import current_lines
from funcpar.capture.state import without_listening
from funcpar.capture.state.frameworks import is_framework_file
from funcpar.core.layout import dense_order, dense_strides
from funcpar.core.symbols import SymbolValues
from funcpar.ops.value_check import size_placeholder

_is_quoting = ContextVar("is quoting sizes", default=False)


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
        with (
            self.symbols.symbolic_shapes(),
            patched(Patch.CLASS_OF_SIZE, _class_of_size),
            patched(Patch.PRINT_SIZE, _print_size),
        ):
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


@contextlib.contextmanager
def quoting_sizes() -> Iterator[None]:
    """Has a symbolic size print as a placeholder, for the message of a check that later calls make."""
    token = _is_quoting.set(True)
    try:
        yield
    finally:
        _is_quoting.reset(token)


def _is_asked_by_user() -> bool:
    """Returns whether the code that called the patched method is outside PyTorch and the other frameworks.
    Call it straight from a replacement."""
    frame: Any = sys._getframe(3)  # above this function, the replacement and the patch
    if frame.f_code.co_name == "__instancecheck__":  # as for `numbers.Integral`
        frame = frame.f_back
    return not is_framework_file(frame.f_code.co_filename)


def _class_of_size(size: Any) -> type:
    return size.node.pytype if _is_asked_by_user() else type(size)


def _print_size(original: Callable[[Any], str], size: Any) -> str:
    """Fixes a size that the user's code turns into text, since that text may decide what the code does."""
    if _is_quoting.get():
        return size_placeholder(template_of(size))
    return repr(without_listening(size.node.pytype, size)) if _is_asked_by_user() else original(size)
