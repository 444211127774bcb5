"""Refuses a loss that applies the model's parameters to this rank's data outside the model's call.

Outside a sharded call a plain tensor counts as the same on all ranks, but in a trainer's step each has its
own. The ranks' gradients from such a use would not be averaged. A penalty on the parameters alone is fine.
"""

import enum
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from funcpar.errors import ArgumentError
from funcpar.integrations.own_results import is_own_part
from funcpar.runtime import is_dtensor

_FIX = "Move that into the forward of the model that the trainer gets."
_SUMS = ("AddBackward0", "SubBackward0")


class _Source(enum.Flag):
    """What a tensor of the loss was computed from."""

    NEITHER = 0
    PARAMETERS = enum.auto()
    OWN_RESULTS = enum.auto()


def refuse_calls_of_submodules(model: nn.Module) -> RemovableHandle:
    """Makes it an error to call a submodule that has parameters, until the returned hook is removed."""

    def refuse(module: nn.Module, args: Any) -> None:
        if module is model or next(module.parameters(recurse=False), None) is None:
            return
        for name, submodule in model.named_modules():
            if submodule is module:
                raise ArgumentError(f"The trainer's step calls the submodule '{name}' by itself. {_FIX}")

    return register_module_forward_pre_hook(refuse)


def check_loss(loss: Tensor) -> None:
    """Raises if any op but a sum combines the model's results with its parameters."""
    sources: dict[Any, _Source] = {None: _Source.NEITHER}
    pending: list[Any] = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node in sources:
            continue
        operands = [operand for operand, _ in node.next_functions]
        if is_own_part(node):
            sources[node] = _Source.OWN_RESULTS
        elif is_dtensor(getattr(node, "variable", None)):
            sources[node] = _Source.PARAMETERS
        elif unseen := [operand for operand in operands if operand not in sources]:
            pending += [node, *unseen]
        else:
            sources[node] = _combined(node, [sources[operand] for operand in operands])


def _combined(node: Any, operands: list[_Source]) -> _Source:
    combined = _Source.NEITHER
    for source in operands:
        combined |= source
    is_mixed = combined == _Source.PARAMETERS | _Source.OWN_RESULTS
    if is_mixed and len(list(filter(None, operands))) > 1 and node.name() not in _SUMS:
        raise ArgumentError(
            f"The trainer's loss combines the model's results with its parameters, in {node.name()}. {_FIX}"
        )
    return combined
