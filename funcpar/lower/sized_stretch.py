"""Compiles a stretch of a program with symbolic sizes, so that its code serves other sizes too."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcpar._torch.inductor import SymbolicOperand, compile_boxed
from funcpar.core.layout import dense_order, dense_strides, has_dense_strides
from funcpar.core.meta import Meta
from funcpar.core.symbols import Expression

Code = Callable[[list[Any]], Any]
_MOST_SIZES = 4096


class _Numbers(NamedTuple):
    """All sizes and strides of a stretch's operands that may change between calls."""

    orders: tuple[tuple[int, ...] | None, ...]
    """For each tensor, its dimensions' order in memory, or None if that does not give its strides."""
    values: tuple[int, ...]


class _Variant(NamedTuple):
    """Compiled code, and the numbers for which it holds."""

    orders: tuple[tuple[int, ...] | None, ...]
    symbols: tuple[int | None, ...]
    """The symbol of each number, or None for a 0 or a 1, which is compiled in."""
    traced: tuple[int, ...]
    guard: Callable[[Sequence[int]], bool]
    code: Code

    def serves(self, numbers: _Numbers) -> bool:
        if numbers.orders != self.orders:
            return False
        sizes: dict[int, int] = {}
        for symbol, traced, value in zip(self.symbols, self.traced, numbers.values, strict=True):
            if value != (traced if symbol is None else sizes.setdefault(symbol, value)):
                return False
        return self.guard(list(sizes.values()))


class SizedStretch:
    """Runs a function of tensors and sizes as compiled code, and compiles again where none holds.

    Args:
        metas: For each operand, the value of which it is a piece, or None if it is a size.
    """

    def __init__(self, function: Callable[..., Any], metas: Sequence[Meta | None]) -> None:
        self._function = function
        self._metas = metas
        self._variants: list[_Variant] = []
        self._by_shapes: dict[tuple[Any, ...], Code] = {}

    def code_for(self, operands: list[Any]) -> Code:
        key = tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in operands])
        if key not in self._by_shapes:
            if len(self._by_shapes) >= _MOST_SIZES:
                self._by_shapes.clear()
            numbers = self._numbers_of(operands)
            variant = next((each for each in self._variants if each.serves(numbers)), None)
            self._by_shapes[key] = (variant or self._compile(operands, numbers)).code
        return self._by_shapes[key]

    def _numbers_of(self, operands: list[Any]) -> _Numbers:
        orders: list[tuple[int, ...] | None] = []
        values = []
        for x, meta in zip(operands, self._metas):
            if meta is None:
                values.append(x)
                continue
            values += [size for size, each in zip(x.shape, meta.template) if isinstance(each, Expression)]
            orders.append(tuple(dense_order(x)) if has_dense_strides(x) else None)
            if orders[-1] is None:
                values += x.stride()
        return _Numbers(tuple(orders), tuple(values))

    def _compile(self, operands: list[Any], numbers: _Numbers) -> _Variant:
        from funcpar._torch.symbols import Symbols  # imports SymPy

        # Numbers that are equal now share a symbol. If that was chance, a later call compiles again.
        distinct = list(dict.fromkeys(value for value in numbers.values if type(value) is int and value > 1))
        is_symbol = [type(value) is int and value > 1 for value in numbers.values]
        indices = tuple(
            distinct.index(value) if flag else None for value, flag in zip(numbers.values, is_symbol)
        )
        symbols = Symbols(distinct)
        sizes = (
            value if index is None else symbols.sizes[index] for value, index in zip(numbers.values, indices)
        )
        code = compile_boxed(self._function, self._symbolic(operands, numbers, sizes), symbols)
        self._variants.append(_Variant(numbers.orders, indices, numbers.values, symbols.guard(), code))
        return self._variants[-1]

    def _symbolic(self, operands: list[Any], numbers: _Numbers, sizes: Iterator[Any]) -> list[Any]:
        """Describes the operands with these sizes in the places of their numbers."""
        orders = iter(numbers.orders)
        described = []
        for x, meta in zip(operands, self._metas):
            if meta is None:
                described.append(next(sizes))
                continue
            pairs = zip(x.shape, meta.template)
            shape = [next(sizes) if isinstance(each, Expression) else size for size, each in pairs]
            order = next(orders)
            strides = [next(sizes) for _ in shape] if order is None else dense_strides(shape, order)
            described.append(SymbolicOperand(shape, strides, x.dtype, x.device))
        return described
