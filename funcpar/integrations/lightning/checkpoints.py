"""Moves between split tensors and Lightning's usual checkpoint, which is one file of whole tensors."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from funcpar.api.values import gather
from funcpar.checkpoint.pieces import tie_key
from funcpar.runtime.parameters.optimizers import lay_out_state
from funcpar.runtime.split.tensor import SplitTensor


@torch.no_grad()
def gathered_on_cpu(checkpoint: dict[str, Any], is_kept: bool) -> dict[str, Any]:
    """Returns the checkpoint with whole tensors, or with None for those unless `is_kept`.

    Every rank must call this. A device holds one whole tensor at a time, and tied tensors stay one.
    """
    wholes: dict[Hashable, Tensor | None] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, SplitTensor):
            key = tie_key(value)
            if key not in wholes:
                whole = gather(value.detach())
                wholes[key] = whole.to("cpu", copy=True) if is_kept else None
            return wholes[key]
        if isinstance(value, dict):
            converted = copy.copy(value)  # A state dict keeps its modules' versions in an attribute.
            for key, item in value.items():
                converted[key] = convert(item)
            return converted
        return type(value)(map(convert, value)) if type(value) in (list, tuple) else value

    return convert(checkpoint)


def load_leaving_on_cpu(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loads an optimizer's state dict, but leaves the tensors that have their parameter's shape on the CPU.

    The parameters may be split only in the first step, and a device may have no room for the whole state.
    """
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    state = {number: dict(entries) for number, entries in saved["state"].items()}
    large = []
    for number, parameter in zip(numbers, _parameters_of(optimizer)):
        for key, value in list(state.get(number, {}).items()):
            if _is_like(value, parameter):
                large.append((parameter, key, state[number].pop(key)))
    optimizer.load_state_dict(saved | {"state": state})
    for parameter, key, value in large:
        optimizer.state[parameter][key] = value.to(parameter.dtype)


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """Gives the tensors that a load has left on the CPU their parameters' layouts and devices."""
    lay_out_state(optimizer)
    for parameter in _parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if _is_like(value, parameter):
                state[key] = value.to(parameter.device)


def _is_like(value: Any, parameter: Tensor) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.ndim > 0 and value.shape == parameter.shape


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
