"""Rewrites the `_foreach` ops as one op for each tensor, so that each tensor can have its own layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, parameters_of
from funcpar.capture.rewriter import Rewrite, Rewriter

aten = torch.ops.aten


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_NAMESAKES = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma log
    log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
"""The `_foreach` ops that do to each tensor what the function of the same name in `torch` does."""
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMESAKES.split()},
    "addcdiv": lambda x, top, bottom, value=1: torch.addcdiv(x, top, bottom, value=value),
    "addcmul": lambda x, left, right, value=1: torch.addcmul(x, left, right, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Tensor]) -> Rewrite:
    def rewrite(rewriter: Rewriter, *args: Any, **kwargs: Any) -> list[Tensor]:
        # An argument is a list with an item for each tensor, or one value for all of them.
        lists = [arg if isinstance(arg, list | tuple) else [arg] * len(rewriter.out) for arg in args]
        return [function(*items, **kwargs) for items in zip(*lists, strict=True)]

    return rewrite


def _overloads(name: str) -> list[Op]:
    """Returns a `_foreach` op's overloads, except those with `out=` or with their numbers in a tensor."""
    packet = getattr(aten, f"_foreach_{name}")
    ops = [getattr(packet, overload) for overload in packet.overloads() if not overload.endswith("out")]
    return [op for op in ops if not _takes_numbers_in_tensor(op)]


def _takes_numbers_in_tensor(op: Op) -> bool:
    return any(parameter.name == "scalars" and parameter.takes_tensors for parameter in parameters_of(op))


TABLE: dict[Op, Rewrite] = {
    op: _for_each(function) for name, function in _FUNCTIONS.items() for op in _overloads(name)
}
