"""Keeps float16's partial sums in float32, since a rank's share can overflow although the whole does not.

A piece's dtype thus follows from its layout. An op that makes such pieces runs in float32, on copies of its
operands unless its row knows a quicker way, and the collective that completes the sum rounds it to float16.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import parameters_of, split_arguments
from funcpar.core.layout import Layout
from funcpar.core.meta import Meta
from funcpar.rules.binding import Bound
from funcpar.rules.notation import Site, metas_in, replace_metas

_MAY_OVERFLOW = ("sum", "prod")
_KNOWN_TO_TAKE_FLOAT32 = ("aten", "funcpar")


def piece_dtype(meta: Meta, layout: Layout) -> torch.dtype:
    """The dtype in which ranks hold this tensor in this layout."""
    return torch.float32 if meta.dtype == torch.float16 and layout.monoid in _MAY_OVERFLOW else meta.dtype


class Widening(NamedTuple):
    """How one strategy of an op comes by its float32 results."""

    copied: tuple[int, ...]
    """The operands that are copied to float32 first."""
    dtype_arguments: tuple[str, ...]
    """The parameters that are set to `torch.float32`."""
    function: Callable[..., Any] | None
    """The row's own way, which makes the copies itself."""
    rounded: tuple[int, ...]
    """The results that are computed in float32 although they are complete, and are then rounded."""
    in_float32: bool
    """Whether the arithmetic has the speed of float32."""

    @property
    def changes_the_call(self) -> bool:
        """Whether anything is to be done. A view or an addition of float32 pieces gives float32 as it is."""
        return bool(self.copied or self.dtype_arguments or self.rounded) or not self.in_float32


def widening(bound: Bound, operands: Sequence[Layout], results: Sequence[Layout]) -> Widening | None:
    """None if the strategy with these layouts leaves no partial float16 result."""
    call, rule = bound.call, bound.rule
    if rule is None or all(piece_dtype(meta, x) == meta.dtype for meta, x in zip(call.results, results)):
        return None
    # A row's quicker way is for float16 operands, and a sum that passes through comes in float32.
    passes_sums = any(layout.partial for at, layout in enumerate(operands) if at not in bound.addends)
    widened = None if passes_sums else rule.widened(call) if callable(rule.widened) else rule.widened
    function = None if passes_sums else rule.wide
    narrow = [at for at, pair in enumerate(zip(call.operands, operands)) if _is_held_in_float16(*pair)]
    if widened is None:
        named = tuple(name for name, value in call.arguments.items() if value is torch.float16)
        complete = [at for at, pair in enumerate(zip(call.results, results)) if _is_held_in_float16(*pair)]
        return Widening(tuple(narrow), named, function, () if function else tuple(complete), not function)
    owners = [name for name, value in call.arguments.items() for _ in metas_in(value)]
    copied = tuple(at for at in narrow if owners[at] in widened)
    return Widening(copied, tuple(name for name in widened if name not in owners), function, (), False)


def _is_held_in_float16(meta: Meta, layout: Layout) -> bool:
    return piece_dtype(meta, layout) == torch.float16


def widened_op(how: Widening, site: Site, run: Callable[..., Any], values: list[Any]) -> Callable[..., Any]:
    """`run` as a function of a rank's operands alone, which returns each result in its piece's dtype.

    `values` are the op's arguments in the schema's order, with `Meta`s for the operands.
    """
    call = site.call
    dtypes = [piece_dtype(meta, piece.layout) for meta, piece in zip(call.results, site.results)]
    names = [parameter.name for parameter in parameters_of(call.op)]
    wide_values = [torch.float32 if name in how.dtype_arguments else x for name, x in zip(names, values)]
    copied = () if how.function else how.copied

    def run_on(operands: Sequence[Tensor], values: list[Any]) -> Any:
        items = iter(operands)
        args, kwargs = split_arguments(call.op, [replace_metas(value, items) for value in values])
        returned = run(*args, **kwargs)
        return _converted(returned, call.returns[0] if len(call.returns) == 1 else call.returns, list(dtypes))

    def in_float32(*operands: Tensor) -> Any:
        return run_on([x.float() if at in copied else x for at, x in enumerate(operands)], wide_values)

    def in_float32_if_it_can(*operands: Tensor) -> Any:
        try:
            return in_float32(*operands)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            returned = run_on([x.to(meta.dtype) for x, meta in zip(operands, call.operands)], values)
            warnings.warn(
                f"{call.op} refuses float32 ({type(error).__name__}), so a rank's share of its float16 sum "
                "may overflow although the whole does not. Let the op take float32, or use bfloat16.",
                stacklevel=1,
            )
            return returned

    function = in_float32 if call.op.namespace in _KNOWN_TO_TAKE_FLOAT32 else in_float32_if_it_can
    function.__name__ = function.__qualname__ = f"wide_{call.op.overloadpacket.__name__}"
    return function


def _converted(returned: Any, expected: Any, dtypes: list[torch.dtype]) -> Any:
    """What an op returned, with each tensor that the graph expects in the next of `dtypes`."""
    if isinstance(expected, Meta):
        return returned.to(dtypes.pop(0))
    if isinstance(expected, tuple):
        return tuple(_converted(*pair, dtypes) for pair in zip(returned, expected))
    return returned
