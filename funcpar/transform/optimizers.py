"""Makes `torch.optim` as safe on DTensors as on plain tensors. This module imports DTensor."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from funcpar._torch.dtensor_ops import run_on_pieces
from funcpar.runtime.split.tensor import SplitTensor
from funcpar.transform.state_dicts import check_same_on_all_ranks, has_form_of, laid_out_like


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_lay_out_state)
    register_optimizer_step_post_hook(_count_changes)
    for name in ("_fused_sgd_", "_fused_adagrad_"):
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            run_on_pieces(getattr(packet, overload))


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


def _count_changes(optimizer: Optimizer, *_: Any) -> None:
    """Ops on lists leave a DTensor's version as it was, so a backward pass after the step would not
    notice."""
    changed = [x for x in _parameters(optimizer) if isinstance(x, DTensor) and x.grad is not None]
    torch.autograd.graph.increment_version(changed)
