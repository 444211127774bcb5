"""`SizeHistory`: the sizes that a function's arguments have had, which decide the symbolic dimensions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from funcpar.capture import SymbolicDims
from funcpar.core.layout import Shape
from funcpar.core.numbering import first_positions

Dimension = tuple[int, int]
"""A tensor's index among the arguments' tensors, and one of its dimensions."""


class SizeHistory(NamedTuple):
    """What is known of the sizes in calls that are alike in all else.

    A dimension is symbolic from the second size that it takes. Dimensions that have always been equal share
    a symbol. Calls with the first call's shapes keep a trace and a plan of their own, which know every size.
    """

    first: Sequence[Shape]
    groups: Mapping[Dimension, int] = {}
    """The dimensions that have changed. Those with the same number have always been equal."""
    fixed_at: Mapping[Dimension, frozenset[int]] = {}
    """The sizes to which the function has fixed each symbolic dimension. One may be a special case in its
    code. After two, the dimension is no longer symbolic."""
    allows_symbols: bool = True
    """False once a trace with symbolic sizes has failed."""

    def with_call(self, shapes: Sequence[Shape]) -> "SizeHistory":
        """The history after one more call."""
        pasts: dict[Dimension, tuple[object, int]] = {}
        with_groups = {tensor for tensor, _ in self.groups}
        for tensor, (first, shape) in enumerate(zip(self.first, shapes, strict=True)):
            if shape == first and tensor not in with_groups:
                continue
            for dim, size in enumerate(shape):
                if (tensor, dim) in self.groups:
                    pasts[tensor, dim] = self.groups[tensor, dim], size
                elif size != first[dim]:
                    pasts[tensor, dim] = ("always", first[dim]), size
        return self._replace(groups=dict(zip(pasts, first_positions(pasts.values()))))

    def with_fixed(self, dims: SymbolicDims, symbols: Sequence[int]) -> "SizeHistory":
        """The history after a trace has fixed these symbols to their values."""
        fixed_at = dict(self.fixed_at)
        for tensor, its_symbols in dims.symbols.items():
            for dim, symbol in enumerate(its_symbols):
                if symbol is not None and symbol in symbols:
                    fixed_at[tensor, dim] = fixed_at.get((tensor, dim), frozenset()) | {dims.sizes[symbol]}
        return self._replace(fixed_at=fixed_at)

    def symbolic_dims(self, shapes: Sequence[Shape]) -> SymbolicDims | None:
        """The symbolic dimensions of a call that the history includes, or None if it has none.

        A size of 0 or 1 is never symbolic, since ops treat those differently.
        """
        if not self.allows_symbols or shapes == self.first:
            return None
        symbols: dict[int, list[int | None]] = {}
        numbers: dict[int, int] = {}
        sizes: list[int] = []
        for (tensor, dim), group in self.groups.items():
            size = shapes[tensor][dim]
            if size < 2 or len(self.fixed_at.get((tensor, dim), ())) > 1:
                continue
            if group not in numbers:
                numbers[group] = len(sizes)
                sizes.append(size)
            symbols.setdefault(tensor, [None] * len(shapes[tensor]))[dim] = numbers[group]
        if not sizes:
            return None
        return SymbolicDims({tensor: tuple(each) for tensor, each in symbols.items()}, tuple(sizes))
