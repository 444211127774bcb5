"""Provides PyTorch's symbolic sizes, which only `torch.compile` and `torch.export` offer in public.

A `SymInt` acts as the number that it has in the traced call. Its `ShapeEnv` notes every comparison that code
makes with it, and the trace holds for all sizes that compare alike. Importing this module imports SymPy.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from funcpar._torch.shared_nodes import SharedNode, shared
from funcpar.core.symbols import Expression


class _Printer(PythonPrinter):
    """Writes a SymPy expression as Python source, with `sizes[0]` for the first symbol and so on."""

    def __init__(self, numbers: dict[sympy.Symbol, int]) -> None:
        super().__init__()
        self._numbers = numbers

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return f"sizes[{self._numbers[symbol]}]"


class _OnProxies(PythonReferenceAnalysis):
    """Says how SymPy's functions are computed on fx's proxies. PyTorch's own table lacks these."""

    int_truediv = staticmethod(operator.truediv)

    @staticmethod
    def trunc_to_int(x: Any, dtype: Any) -> Any:
        return torch.sym_int(x)

    @staticmethod
    def floor_to_int(x: Any, dtype: Any) -> Any:
        return x.tracer.create_proxy("call_function", math.floor, (x,), {})

    @staticmethod
    def ceil_to_int(x: Any, dtype: Any) -> Any:
        return x.tracer.create_proxy("call_function", math.ceil, (x,), {})

    @staticmethod
    def round_to_int(x: Any, dtype: Any) -> Any:
        return x.tracer.create_proxy("call_function", round, (x,), {})


class Symbols(ShapeEnv):
    """The symbols of one trace, and all that the trace has assumed of them.

    Args:
        values: Each symbol's value in the traced call, which is at least 2.
        on_fixed: Is called with a symbol's number, at the moment at which code fixes it to its value.
        on_equality: Is called whenever code assumes that any two numbers are equal, as `range(n // 4)` does.
    """

    symbolic_shapes = staticmethod(enable_python_dispatcher)
    """Ops must be traced in this context. Without it, some of them turn their sizes into plain numbers."""

    def __init__(
        self,
        values: Sequence[int],
        on_fixed: Callable[[int], None] = lambda symbol: None,
        on_equality: Callable[[], None] = lambda: None,
    ) -> None:
        # Sizes that depend on data stay errors, as they are without symbols.
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._on_fixed = on_fixed
        self._on_equality = on_equality
        self._numbers: dict[sympy.Symbol, int] = {}
        self._print = functools.cache(_Printer(self._numbers).doprint)
        self.sizes: list[Any] = []
        """A `SymInt` for each symbol."""
        for number, value in enumerate(values):
            source = ConstantSource(f"size{number}")
            symbol = self.create_symbol(value, source, DimDynamic.DYNAMIC)
            self._numbers[symbol] = number
            self.sizes.append(self.create_symintnode(symbol, hint=value, source=source))

    def share_nodes(self) -> None:
        """Has all numbers that are computed from the sizes be `SharedNode`s, which are much quicker."""
        all_nodes: dict[Hashable, SharedNode] = {}
        for size in self.sizes:
            shared(size.node, all_nodes)

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        """Is called when a comparison shows that the symbol `a` equals the expression `tgt`."""
        super()._set_replacement(a, tgt, msg)
        if tgt.is_number and a in self._numbers:
            self._on_fixed(self._numbers[a])

    def _maybe_guard_rel(self, expr: sympy.Expr) -> None:  # type: ignore[override]
        """Is called with each new assumption."""
        super()._maybe_guard_rel(expr)
        if isinstance(expr, sympy.Eq):
            self._on_equality()

    def expression_of(self, number: Any) -> Expression:
        """Returns the source that computes a symbolic number."""
        return Expression(self._print(number.node.expr))

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """Returns a function that says whether all that was assumed so far holds for these values."""
        code = compile(self.produce_guards_expression(self.sizes) or "True", "<guard of sizes>", "eval")

        def holds(values: Sequence[int]) -> bool:
            by_name = {f"t{number}": value for number, value in enumerate(values)}
            return eval(code, dict(SYMPY_INTERP), {"L": by_name})

        return holds

    def ranges(self) -> dict[sympy.Symbol, Any]:
        """Returns the bounds of each symbol that is still free, as an `ExportedProgram` takes them."""
        return {each: self.var_to_range[each] for each in self._numbers if each not in self.replacements}

    def node_for(self, number: Any, sizes: Sequence[tuple[Any, fx.Node]]) -> fx.Node:
        """Adds nodes that compute a symbolic number, given a `SymInt` and a node for each free symbol."""
        tracer = fx.proxy.GraphAppendingTracer(sizes[0][1].graph)
        proxies = {size.node.expr: fx.Proxy(node, tracer) for size, node in sizes}
        return sympy_interp(_OnProxies, proxies, number.node.expr).node
