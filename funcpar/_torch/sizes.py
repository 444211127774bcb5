"""Reads numbers that may be symbolic, without assuming anything of them. PyTorch keeps a symbolic number's
value and expression on a private node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar.core.meta import Meta
from funcpar.core.symbols import is_symbolic

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SEQUENCES = (tuple, list, torch.Size, torch.fx.immutable_collections.immutable_list)


def traced_value(value: Any) -> Any:
    """Returns a number, or nested sequences of them as tuples, with the values of the traced call."""
    if type(value) in SYMBOLIC_NUMBERS:
        return value.node.pytype(value.node.hint)
    if type(value) in _SEQUENCES:
        return tuple([traced_value(item) for item in value])
    return value


def template_of(value: Any) -> Any:
    """Returns a number, or nested sequences of them as tuples, with an `Expression` for each symbolic one."""
    if type(value) in SYMBOLIC_NUMBERS:
        if not value.node.expr.free_symbols:  # Code has fixed its symbols since it was made.
            return traced_value(value)
        return value.node.shape_env.expression_of(value)
    if type(value) in _SEQUENCES:
        return tuple([template_of(item) for item in value])
    return value


def identity_of(value: Any) -> Any:
    """Returns a hashable form of some sizes, which is equal only for those that are equal in every call."""
    return tuple([size if type(size) is int else size.node.expr for size in value])


def meta_of(x: Tensor) -> Meta:
    """Describes a tensor of a trace, with the expressions of any symbolic sizes."""
    shape = tuple(x.shape)
    if all(type(size) is int for size in shape):
        return Meta(shape, x.dtype, x.device)
    template = template_of(shape)
    symbolic_shape = template if is_symbolic(template) else None
    return Meta(traced_value(shape), x.dtype, x.device, symbolic_shape=symbolic_shape)


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Returns whether two shapes are equal in every call. `==` would tie the trace to this call's answer."""
    return identity_of(first) == identity_of(second)
