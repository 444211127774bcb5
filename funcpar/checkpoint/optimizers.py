"""Works out the layouts for an optimizer's saved state from its parameters, before it has any state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import LBFGS, Optimizer

from funcpar._torch.dtensor import local_of, maker_like
from funcpar.checkpoint.load_planner import read_pickle
from funcpar.checkpoint.reader import SavedPickle, SavedTensor, key_as_saved
from funcpar.runtime.split.info import broadcasts_to
from funcpar.runtime.split.tensor import SplitTensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Returns the optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_fresh_state_dict(node: Any) -> bool:
    """Returns whether this is the state dict of an optimizer that has yet to step."""
    return isinstance(node, Mapping) and "param_groups" in node and node.get("state") == {}


def like_for_state_dict(optimizer: Optimizer, saved: Any, mismatch: Callable[[str], Exception]) -> Any:
    """Returns the `like` with which to load the optimizer's saved state dict. Its tensors hold no data.

    `mismatch` makes the error for a description of how the optimizer and the checkpoint differ.
    """
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        raise mismatch("is an optimizer, but is something else")
    keys_by_group = [_parameter_keys(group) for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(keys) for keys in keys_by_group]
    if sizes != saved_sizes:
        raise mismatch(f"has groups of {sizes} parameters, but of {saved_sizes}")
    if isinstance(optimizer, LBFGS):  # its state is flat, and belongs to no one parameter
        return None

    all_keys = [key for keys in keys_by_group for key in keys]
    parameters = dict(zip(all_keys, parameters_of(optimizer)))
    saved_state, states = saved.get("state", {}), {}
    for key in parameters:
        saved_key = key_as_saved(key, saved_state)
        if saved_key in saved_state:
            states[key] = saved_state[saved_key]

    counters = _counter_names(states, parameters)
    like_states = {}
    for key, state in states.items():
        parameter = parameters[key]
        moments = {
            name: value
            for name, value in state.items()
            if isinstance(value, SavedTensor) and name not in counters
        }
        if moments and not any(_fits(moment, parameter) for moment in moments.values()):
            first = next(iter(moments.values()))
            raise mismatch(
                f"has the shape {list(parameter.shape)} for parameter {key}, but {first.name!r} has "
                f"{list(first.shape)}"
            )
        like_states[key] = dict.fromkeys(state)  # None loads a value as it was saved
        for name, moment in moments.items():
            like_states[key][name] = _like_for_moment(moment, parameter)
    return dict.fromkeys(saved) | {"state": like_states}


def _parameter_keys(saved_group: Mapping[str, Any]) -> list[Any]:
    keys = saved_group["params"]
    return read_pickle(keys) if isinstance(keys, SavedPickle) else keys


def _counter_names(states: dict[Any, Any], parameters: dict[Any, Tensor]) -> set[str]:
    """Returns the names of the state that is 0-dim whatever its parameter's shape. It stays plain."""
    names = {"step"}
    for key, state in states.items():
        if parameters[key].ndim == 0:
            continue
        for name, value in state.items():
            if isinstance(value, SavedTensor) and not value.shape:
                names.add(name)
    return names


def _fits(moment: SavedTensor, parameter: Tensor) -> bool:
    """Returns whether a moment may be this parameter's.

    A factored one has a 1 in place of a dimension, or lacks the last one, as in transformers' Adafactor.
    """
    is_one_for_each_row = parameter.ndim > 1 and moment.shape == parameter.shape[:-1]
    return is_one_for_each_row or broadcasts_to(moment.shape, parameter.shape)


def _like_for_moment(moment: SavedTensor, parameter: Tensor) -> Tensor:
    """Returns a meta tensor in the parameter's layout if the moment has its shape, or else replicated."""
    has_same_shape = moment.shape == parameter.shape
    if has_same_shape:
        local = local_of(parameter) if isinstance(parameter, DTensor) else parameter
        piece = torch.empty_like(local, dtype=moment.dtype, device="meta")
    else:
        piece = torch.empty(moment.shape, dtype=moment.dtype, device="meta")
    if not isinstance(parameter, DTensor):
        return piece
    mesh = parameter.device_mesh
    if has_same_shape:
        like = DTensor.from_local(
            piece, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
        )
    else:
        like = DTensor.from_local(piece, mesh, [Replicate()] * mesh.ndim)
    return maker_like(like, SplitTensor)([piece]) if isinstance(parameter, SplitTensor) else like
