"""Operator schemas. `OpOverload` and its `_schema` have no public names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from funcpar.errors import ArgumentTypeError

Op = torch._ops.OpOverload


def as_op(op: Any) -> Op:
    """An overload, from itself, from what `custom_op` returns, or from a packet that has just one."""
    if isinstance(op, Op):
        return op
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if not isinstance(op, torch._ops.OpOverloadPacket):
        raise ArgumentTypeError(
            f"The op must be one of torch.ops, such as torch.ops.aten.mm.default, but is {op!r}."
        )
    overloads = [name for name in op.overloads() if not is_mutable(getattr(op, name))] or op.overloads()
    if overloads != ["default"]:
        raise ArgumentTypeError(
            f"{op} has the overloads {', '.join(overloads)}. Name one, as in {op}.{overloads[0]}."
        )
    return op.default


def overload_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Op:
    """Like `as_op`, but a packet gives the overload that these arguments would call."""
    if not isinstance(op, torch._ops.OpOverloadPacket):
        return as_op(op)
    return getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))


class Parameter(NamedTuple):
    name: str
    takes_tensors: bool
    keyword_only: bool
    required: bool
    default: Any


@functools.cache
def parameters_of(op: Op) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, "Tensor" in str(a.type), a.kwarg_only, not a.has_default_value(), a.default_value)
        for a in op._schema.arguments
    )


def result_count(op: Op) -> int:
    return len(op._schema.returns)


def is_mutable(op: Op) -> bool:
    return op._schema.is_mutable


@functools.cache
def written_parameters(op: Op) -> tuple[tuple[int, str], ...]:
    """The position and name of each parameter that the op changes. Batch norm's schema hides its two."""
    hidden = ("running_mean", "running_var") if "backward" not in op.name() else ()
    return tuple(
        (at, a.name)
        for at, a in enumerate(op._schema.arguments)
        if (a.alias_info and a.alias_info.is_write) or a.name in hidden
    )


@functools.cache
def may_alias(op: Op) -> bool:
    """Whether a result may show an operand's memory. ATen's unsafe views leave that out of their schema."""
    hidden = op.name().startswith(("aten::unsafe_", "aten::_unsafe_view"))
    return hidden or any(result.alias_info for result in op._schema.returns)


def foreach_form(name: str) -> Callable[..., Any]:
    """The in-place op on lists of tensors, as `torch.optim` uses it."""
    return getattr(torch, f"_foreach_{name}_")


foreach_norm = torch._foreach_norm
"""The norm of each tensor of a list, as `clip_grad_norm_` takes it."""


def is_composite(op: Op) -> bool:
    """Whether autograd takes the op apart before a dispatch mode can see it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def argument_values(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument in the schema's order, defaults included."""
    return [*args, *(kwargs.get(p.name, p.default) for p in parameters_of(op)[len(args) :])]


def split_arguments(op: Op, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `argument_values`. Keywords at their defaults are left out."""
    pairs = list(zip(parameters_of(op), values))
    keywords = {p.name: v for p, v in pairs if p.keyword_only and (p.required or not _is_default(p, v))}
    return tuple(value for p, value in pairs if not p.keyword_only), keywords


def _is_default(parameter: Parameter, value: Any) -> bool:
    return type(value) is type(parameter.default) and value == parameter.default


def draws(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call uses PyTorch's generator. Attention carries the tag even without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    pairs = zip(parameters_of(op), argument_values(op, args, kwargs))
    return all(value for parameter, value in pairs if parameter.name == "dropout_p")
