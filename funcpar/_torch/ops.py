"""Reads operators' schemas. `OpOverload` and its `_schema` have no public names."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from funcpar.errors import ArgumentTypeError

Op = torch._ops.OpOverload


def as_op(op: Any) -> Op:
    """Returns the overload that `op` names: itself, that of a `custom_op`, or the only one of a packet."""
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
    """Returns the overload that a call of `op` with these arguments would run."""
    if not isinstance(op, torch._ops.OpOverloadPacket):
        return as_op(op)
    return getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))


def ops_named(full_names: Iterable[str]) -> Iterator[Op]:
    """Yields the op for each of the dispatcher's names, such as "aten::add.Tensor", if `torch.ops` has it."""
    for full_name in full_names:
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        if (op := getattr(packet, overload or "default", None)) is not None:
            yield op


class Parameter(NamedTuple):
    """One parameter in an op's schema."""

    name: str
    takes_tensors: bool
    keyword_only: bool
    required: bool
    default: Any


@functools.cache
def parameters_of(op: Op) -> tuple[Parameter, ...]:
    """Returns the parameters in an op's schema, in order."""
    return tuple(
        Parameter(
            name=argument.name,
            takes_tensors="Tensor" in str(argument.type),
            keyword_only=argument.kwarg_only,
            required=not argument.has_default_value(),
            default=argument.default_value,
        )
        for argument in op._schema.arguments
    )


def result_count(op: Op) -> int:
    """Returns how many results an op's schema declares. A list of tensors counts as one."""
    return len(op._schema.returns)


def is_mutable(op: Op) -> bool:
    """Returns whether an op's schema says that it changes an argument."""
    return op._schema.is_mutable


@functools.cache
def written_parameters(op: Op) -> tuple[tuple[int, str], ...]:
    """Returns the position and name of each parameter that the op changes. That includes batch norm's running
    statistics, which its schema does not mark."""
    undeclared = () if "backward" in op.name() else ("running_mean", "running_var")
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared:
            written.append((position, argument.name))
    return tuple(written)


@functools.cache
def may_alias(op: Op) -> bool:
    """Returns whether a result may share an operand's memory, which unsafe views' schemas leave out."""
    is_unsafe_view = op.name().startswith(("aten::unsafe_", "aten::_unsafe_view"))
    return is_unsafe_view or any(result.alias_info for result in op._schema.returns)


def foreach_form(name: str) -> Callable[..., Any]:
    """Returns the in-place op of this name on lists of tensors, as `torch.optim` uses it."""
    return getattr(torch, f"_foreach_{name}_")


foreach_norm = torch._foreach_norm
"""Returns the norm of each tensor of a list, as `clip_grad_norm_` takes it."""


def is_composite(op: Op) -> bool:
    """Returns whether autograd takes the op apart before a dispatch mode can see it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def argument_values(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns every argument of a call in the schema's order, defaults included."""
    return [*args, *(kwargs.get(p.name, p.default) for p in parameters_of(op)[len(args) :])]


def split_arguments(op: Op, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turns a list of all arguments in the schema's order into `args` and `kwargs`. Keywords at their
    defaults are left out."""
    args, kwargs = [], {}
    for parameter, value in zip(parameters_of(op), values):
        if not parameter.keyword_only:
            args.append(value)
        elif parameter.required or not _is_default(parameter, value):
            kwargs[parameter.name] = value
    return tuple(args), kwargs


def _is_default(parameter: Parameter, value: Any) -> bool:
    return type(value) is type(parameter.default) and value == parameter.default


def draws(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether this call uses PyTorch's generator. Attention does so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    for parameter, value in zip(parameters_of(op), argument_values(op, args, kwargs)):
        if parameter.name == "dropout_p":
            return bool(value)
    return True


cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
"""The passes of the CPU's fused attention. The public function neither gives nor takes a log-sum-exp."""
