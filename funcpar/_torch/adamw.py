"""Defines `funcpar::adamw`, PyTorch's fused AdamW kernel as a pure op.

The kernel's only public entry is an optimizer that keeps state, so this calls the private one.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _ParameterUpdate(NamedTuple):
    """The tensors of one parameter's update."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step_count: Tensor
    lr: Tensor


def adamw_in_place(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    step_counts: list[Tensor],
    lrs: list[Tensor],
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    """Updates the parameters and both moments, with one kernel for all that share a step count and a rate."""

    def run_kernel(updates: list[_ParameterUpdate]) -> None:
        step_count, lr = updates[0].step_count, updates[0].lr
        torch._fused_adamw_(  # type: ignore[call-overload]
            [update.param for update in updates],
            [update.grad for update in updates],
            [update.exp_avg for update in updates],
            [update.exp_avg_sq for update in updates],
            [],
            [step_count.float()] * len(updates),
            lr=lr.item() if lr.is_cpu else lr.float(),
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )

    groups = defaultdict(list)
    for update in map(_ParameterUpdate, params, grads, exp_avgs, exp_avg_sqs, step_counts, lrs):
        param, grad, exp_avg, exp_avg_sq, step_count, lr = update
        if param.stride() == grad.stride() == exp_avg.stride() == exp_avg_sq.stride():
            groups[id(step_count), id(lr)].append(update)
            continue
        # The kernel walks all four tensors in memory order, so they must share one.
        restrided = update._replace(
            grad=_with_strides_of(param, grad),
            exp_avg=_with_strides_of(param, exp_avg),
            exp_avg_sq=_with_strides_of(param, exp_avg_sq),
        )
        run_kernel([restrided])
        exp_avg.copy_(restrided.exp_avg)
        exp_avg_sq.copy_(restrided.exp_avg_sq)
    for updates in groups.values():
        run_kernel(updates)


def _with_strides_of(param: Tensor, x: Tensor) -> Tensor:
    return x if x.stride() == param.stride() else torch.empty_like(param).copy_(x)


def _run(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    count: Tensor,
    lr: Tensor,
    *constants: float,
) -> Any:
    """Returns the new parameter and the two new moments, by updating copies."""
    param = param.clone()
    exp_avg, exp_avg_sq = torch.empty_like(param).copy_(exp_avg), torch.empty_like(param).copy_(exp_avg_sq)
    adamw_in_place([param], [grad], [exp_avg], [exp_avg_sq], [count], [lr], *constants)
    return param, exp_avg, exp_avg_sq


torch.library.define(
    "funcpar::adamw",
    "(Tensor p, Tensor g, Tensor m, Tensor v, Tensor count, Tensor lr, float beta1, float beta2, float "
    "eps, float decay) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("funcpar::adamw", "default", _run)
torch.library.register_fake("funcpar::adamw", lambda p, *others: tuple(torch.empty_like(p) for _ in range(3)))
fused_adamw = torch.ops.funcpar.adamw.default
