"""Keeps float16's partial sums in float32, since a rank's share can overflow although the whole does not.

A piece's dtype thus follows from its layout. An op that makes such pieces runs in float32, on copies of its
operands unless its rule has a quicker way, and the collective that completes the sum rounds it to float16.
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
    """Returns the dtype in which ranks hold their pieces of this tensor in this layout."""
    return torch.float32 if meta.dtype == torch.float16 and layout.monoid in _MAY_OVERFLOW else meta.dtype


class Widening(NamedTuple):
    """How a float16 op computes its partial results in float32, under one strategy."""

    copied: tuple[int, ...]
    """The positions of the operands that are copied to float32 first."""
    dtype_arguments: tuple[str, ...]
    """The parameters that are set to `torch.float32`."""
    function: Callable[..., Any] | None
    """The rule's `wide` function, if it is used. It makes the copies itself."""
    rounded: tuple[int, ...]
    """The positions of the results that are computed in float32 although they are not partial, and are then
    rounded."""
    in_float32: bool
    """Whether the arithmetic runs at the speed of float32."""

    @property
    def changes_the_call(self) -> bool:
        """Whether the op must be called differently. A view or a sum of float32 pieces is float32 as it
        is."""
        return bool(self.copied or self.dtype_arguments or self.rounded) or not self.in_float32


def widening(bound: Bound, operands: Sequence[Layout], results: Sequence[Layout]) -> Widening | None:
    """Returns how the op gives float32 results in these layouts, or None if it needs to give none."""
    call, rule = bound.call, bound.rule
    if rule is None:
        return None
    if all(piece_dtype(meta, layout) == meta.dtype for meta, layout in zip(call.results, results)):
        return None
    if any(layout.partial for i, layout in enumerate(operands) if i not in bound.addends):
        # A rule's quicker way is for float16 operands, but a partial operand is already float32.
        widened, function = None, None
    else:
        widened = rule.widened(call) if callable(rule.widened) else rule.widened
        function = rule.wide
    float16_operands = _held_in_float16(call.operands, operands)
    if widened is None:  # everything that is float16 becomes float32
        dtype_arguments = tuple(name for name, value in call.arguments.items() if value is torch.float16)
        rounded = () if function else _held_in_float16(call.results, results)
        return Widening(float16_operands, dtype_arguments, function, rounded, in_float32=not function)
    operand_names = [name for name, value in call.arguments.items() for _ in metas_in(value)]
    copied = tuple(i for i in float16_operands if operand_names[i] in widened)
    dtype_arguments = tuple(name for name in widened if name not in operand_names)
    return Widening(copied, dtype_arguments, function, rounded=(), in_float32=False)


def _held_in_float16(metas: Sequence[Meta], layouts: Sequence[Layout]) -> tuple[int, ...]:
    """Returns the positions of the tensors whose pieces are float16 in these layouts."""
    return tuple(i for i, dtype in enumerate(map(piece_dtype, metas, layouts)) if dtype == torch.float16)


def widened_op(
    widened: Widening, site: Site, run: Callable[..., Any], values: list[Any]
) -> Callable[..., Any]:
    """Wraps `run`, a rank's op, so that it takes only the operands and returns each result in its piece's
    dtype.

    `values` are the op's arguments in the schema's order, with `Meta`s for the operands.
    """
    call = site.call
    dtypes = [piece_dtype(meta, piece.layout) for meta, piece in zip(call.results, site.results)]
    names = [parameter.name for parameter in parameters_of(call.op)]
    wide_values = [torch.float32 if name in widened.dtype_arguments else x for name, x in zip(names, values)]
    copied = () if widened.function else widened.copied

    def run_on(operands: Sequence[Tensor], values: list[Any]) -> Any:
        items = iter(operands)
        args, kwargs = split_arguments(call.op, [replace_metas(value, items) for value in values])
        returned = run(*args, **kwargs)
        return _cast_results(
            returned, call.returns[0] if len(call.returns) == 1 else call.returns, list(dtypes)
        )

    def in_float32(*operands: Tensor) -> Any:
        return run_on([x.float() if i in copied else x for i, x in enumerate(operands)], wide_values)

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


def _cast_results(returned: Any, expected: Any, dtypes: list[torch.dtype]) -> Any:
    """Casts each tensor that an op returned to the next of `dtypes`. `expected` has `Meta`s where tensors
    are."""
    if isinstance(expected, Meta):
        return returned.to(dtypes.pop(0))
    if isinstance(expected, tuple):
        return tuple(_cast_results(*pair, dtypes) for pair in zip(returned, expected))
    return returned
