"""Makes `torch.optim` as safe on DTensors as on plain tensors. This module imports DTensor."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_pre_hook,
)

from funcpar.runtime.parameters.state_dicts import check_same_on_all_ranks, has_form_of, laid_out_like
from funcpar.runtime.split.tensor import SplitTensor


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_lay_out_state)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (x for group in optimizer.param_groups for x in group["params"])


def _lay_out_state(optimizer: Optimizer, *_: Any) -> None:
    """Gives each parameter's layout to state that lacks it: what was loaded, or is older than the layout."""
    unlike = {
        f"{key} of parameter {number}": (parameter, key, x)
        for number, parameter in enumerate(_parameters(optimizer))
        if isinstance(parameter, SplitTensor)  # a user's own DTensors are left alone
        for key, x in optimizer.state.get(parameter, {}).items()
        if isinstance(x, Tensor) and not has_form_of(x, parameter) and x.ndim and x.shape == parameter.shape
    }
    if not unlike:
        return
    check_same_on_all_ranks({name: x for name, (_, _, x) in unlike.items()}, "an optimizer's state")
    for parameter, key, x in unlike.values():
        optimizer.state[parameter][key] = laid_out_like(x, parameter)
