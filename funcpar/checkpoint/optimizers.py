"""The layouts of a `torch.optim` optimizer's state, which follow from its parameters before it has any."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import LBFGS, Optimizer

from funcpar._torch.dtensor import local_of, maker_like
from funcpar.checkpoint.manifest import Pickled
from funcpar.checkpoint.stored import Stored, read_value
from funcpar.runtime.split.tensor import SplitTensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_fresh_state_dict(node: Any) -> bool:
    return isinstance(node, Mapping) and "param_groups" in node and node.get("state") == {}


def state_like(optimizer: Optimizer, saved: Any, mismatch: Callable[[str], Exception]) -> Any:
    """The `like` for the saved state dict. It holds no data."""
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        raise mismatch("is an optimizer, but is something else")
    groups = [group["params"] for group in saved["param_groups"]]
    groups = [read_value(x.extent, x.name) if isinstance(x, Pickled) else x for x in groups]
    sizes, saved_sizes = [len(group["params"]) for group in optimizer.param_groups], list(map(len, groups))
    if sizes != saved_sizes:
        raise mismatch(f"has groups of {sizes} parameters, but of {saved_sizes}")
    if isinstance(optimizer, LBFGS):  # its state is flat, and belongs to no one parameter
        return None

    state = saved.get("state", {})
    pairs = zip((key for group in groups for key in group), parameters_of(optimizer))
    found = ((key if key in state else str(key), key, parameter) for key, parameter in pairs)
    owned = {key: (state[its_key], parameter) for its_key, key, parameter in found if its_key in state}
    # A counter is 0-dim whatever its parameter's shape, and stays a plain tensor.
    counters = {"step"} | {
        name
        for entry, parameter in owned.values()
        for name, x in entry.items()
        if isinstance(x, Stored) and parameter.ndim and not x.shape
    }
    like = {}
    for key, (entry, parameter) in owned.items():
        moments = {name: x for name, x in entry.items() if isinstance(x, Stored) and name not in counters}
        if moments and not any(_fits(x, parameter) for x in moments.values()):
            first = next(iter(moments.values()))
            raise mismatch(
                f"has the shape {list(parameter.shape)} for parameter {key}, but {first.name!r} has "
                f"{list(first.shape)}"
            )
        like[key] = dict.fromkeys(entry) | {name: _beside(parameter, x) for name, x in moments.items()}
    return dict.fromkeys(saved) | {"state": like}


def _fits(x: Stored, parameter: Tensor) -> bool:
    """A factored moment has a 1 in place of a dimension."""
    return len(x.shape) == parameter.ndim and all(n in (1, size) for n, size in zip(x.shape, parameter.shape))


def _beside(parameter: Tensor, x: Stored) -> Tensor:
    """A tensor of the parameter's shape takes its layout, and any other is replicated."""
    piece = torch.empty(x.shape, dtype=x.dtype, device="meta")
    if alike := x.shape == parameter.shape:
        local = local_of(parameter) if isinstance(parameter, DTensor) else parameter
        piece = torch.empty_like(local, dtype=x.dtype, device="meta")
    if not isinstance(parameter, DTensor):
        return piece
    mesh = parameter.device_mesh
    if alike:
        like = DTensor.from_local(
            piece, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
        )
    else:
        like = DTensor.from_local(piece, mesh, [Replicate()] * mesh.ndim)
    return maker_like(like, SplitTensor)([piece]) if isinstance(parameter, SplitTensor) else like
