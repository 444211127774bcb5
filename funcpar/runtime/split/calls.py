"""Finds the tensors that one call of an op reads and writes."""

from typing import Any

from torch import Tensor

from funcpar._torch.ops import Op, written_parameters

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def operands_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def written_by(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_parameters(op)]
    return operands_of(tuple(values), {})
