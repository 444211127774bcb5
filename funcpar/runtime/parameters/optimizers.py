"""Keeps a `torch.optim` optimizer's state in its parameters' layouts. This module imports DTensor."""

import functools
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from funcpar._torch.patches import Patch, patch_permanently
from funcpar.runtime.parameters.state_dicts import check_same_on_all_ranks, has_same_layout, laid_out_like
from funcpar.runtime.split.elementwise import piece_before_broadcast
from funcpar.runtime.split.info import broadcasts_to, info_of, is_split
from funcpar.runtime.split.tensor import SplitTensor


@functools.cache
def watch_optimizers() -> None:
    """Installs, once, a hook that runs before the step of every optimizer in the process."""
    patch_permanently(Patch.OPTIMIZER_STEP_HOOK, lay_out_state)


def lay_out_state(optimizer: Optimizer, *_: Any) -> None:
    """Gives each parameter's layout to state that lacks it, because it was loaded or predates the layout."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    values, places = {}, []
    for number, parameter in enumerate(parameters):
        if not isinstance(parameter, SplitTensor):  # a user's own DTensors are left alone
            continue
        for key, value in optimizer.state.get(parameter, {}).items():
            like = _like_for_state(value, parameter)
            if like is not None and not has_same_layout(value, like):
                values[f"{key} of parameter {number}"] = value
                places.append((parameter, key, value, like))
    if not values:
        return
    check_same_on_all_ranks(values, "an optimizer's state")
    for parameter, key, value, like in places:
        optimizer.state[parameter][key] = laid_out_like(value, like)


def _like_for_state(value: Any, parameter: SplitTensor) -> Tensor | None:
    """Returns a tensor in the layout that this entry of a parameter's state should have. None means that the
    entry can stay as it is."""
    if not isinstance(value, Tensor) or value.ndim == 0:
        return None
    if value.shape == parameter.shape:
        return parameter
    if not broadcasts_to(value.shape, parameter.shape):
        return None
    # Adafactor multiplies two such factors. Were they whole, so would be their product, on every rank.
    info = info_of(parameter)
    wanted = piece_before_broadcast(tuple(value.shape), info.piece)
    is_laid_out = is_split(value) and (info_of(value).piece, info_of(value).mesh) == (wanted, info.mesh)
    if is_laid_out or wanted.layout.is_replicated:
        return None
    return parameter.new_empty(value.shape)
