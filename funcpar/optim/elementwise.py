"""SGD and AdamW, which update each element of a parameter by itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.adamw import fused_adamw
from funcpar._torch.autograd import records_gradient
from funcpar._torch.pytree import tree_map_only
from funcpar._torch.tracing import in_transform, unobserved
from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.optim.updates import (
    OptimizerState,
    Rate,
    check_not_iterator,
    check_range,
    check_state,
    descend,
    first_step,
    rate_at,
    update_each,
    zeros_like_each,
)


@dataclass(frozen=True)
class SGD:
    """The optimizer that `sgd` returns."""

    lr: Rate
    momentum: float

    def init(self, params: Any) -> OptimizerState:
        check_not_iterator(params)
        state = {"step": first_step(params)}
        if self.momentum:
            state["momentum"] = zeros_like_each(params)
        return state

    def update(self, params: Any, grads: Any, state: OptimizerState) -> tuple[Any, OptimizerState]:
        check_state(state, ["step", "momentum"] if self.momentum else ["step"])
        lr = rate_at(self.lr, state["step"])

        def update_velocity(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
            return param, torch.add(grad, velocity, alpha=self.momentum).to(velocity.dtype)

        def follow_velocity(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
            return descend(param, velocity, lr), velocity

        def follow_gradient(param: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
            return (descend(param, grad, lr),)

        if not self.momentum:
            params, _ = update_each(follow_gradient, params, grads, {})
            return params, {"step": state["step"] + 1}
        # This takes two passes, so that the parameters' updates follow each other and can share a kernel.
        _, buffers = update_each(update_velocity, params, grads, {"momentum": state["momentum"]})
        params, _ = update_each(follow_velocity, params, grads, buffers)
        return params, {"step": state["step"] + 1, **buffers}


@dataclass(frozen=True)
class AdamW:
    """The optimizer that `adamw` returns."""

    lr: Rate
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay_mask: Any
    state_dtype: torch.dtype | None

    def init(self, params: Any) -> OptimizerState:
        check_not_iterator(params)
        moments = {name: zeros_like_each(params, self.state_dtype) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": first_step(params), **moments}

    def update(self, params: Any, grads: Any, state: OptimizerState) -> tuple[Any, OptimizerState]:
        check_state(state, ["step", "exp_avg", "exp_avg_sq"])
        beta1, beta2 = self.betas
        count = state["step"] + 1
        lr = rate_at(self.lr, state["step"])
        lr_tensor = lr.double() if isinstance(lr, Tensor) else count.new_full((), lr, dtype=torch.float64)
        # The second moment's bias correction goes into two scalars, which saves a pass over each tensor:
        # sqrt(v) / correction + eps equals (sqrt(v) + eps * correction) / correction.
        correction = (1 - beta2 ** count.double()).sqrt()
        step_size = -lr * correction / (1 - beta1 ** count.double())
        corrected_eps = self.eps * correction
        decay_factor = 1 - lr * self.weight_decay

        def update_one(
            param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, decays: bool
        ) -> tuple[Tensor, ...]:
            if param.is_complex():
                raise ArgumentTypeError("adamw takes real parameters. Pass torch.view_as_real(parameter).")
            tensors = param, grad, exp_avg, exp_avg_sq
            if isinstance(decays, bool) and _can_fuse(lr_tensor, *tensors):
                weight_decay = self.weight_decay if decays else 0.0
                return fused_adamw(*tensors, count, lr_tensor, beta1, beta2, self.eps, weight_decay)
            dtype = torch.promote_types(torch.promote_types(param.dtype, exp_avg.dtype), torch.float32)
            grad = grad.to(dtype)
            new_avg = exp_avg.to(dtype).lerp(grad, 1 - beta1)
            new_avg_sq = torch.addcmul(exp_avg_sq.to(dtype) * beta2, grad, grad, value=1 - beta2)
            new_param = param.to(dtype)
            if decays and self.weight_decay:
                new_param = new_param * decay_factor
            new_param = torch.addcmul(new_param, new_avg / (new_avg_sq.sqrt() + corrected_eps), step_size)
            return new_param.to(param.dtype), new_avg.to(exp_avg.dtype), new_avg_sq.to(exp_avg_sq.dtype)

        decay_mask = self.decay_mask(params) if callable(self.decay_mask) else self.decay_mask
        if decay_mask is None:
            decay_mask = tree_map_only(Tensor, lambda _: True, params)
        moments = {name: state[name] for name in ("exp_avg", "exp_avg_sq")}
        params, moments = update_each(update_one, params, grads, moments, {"decay_mask": decay_mask})
        return params, {"step": count, **moments}


def sgd(lr: Rate = 1e-3, momentum: float = 0) -> SGD:
    """Stochastic gradient descent, as `torch.optim.SGD`."""
    check_range(lr=lr, momentum=momentum)
    return SGD(lr, momentum)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    decay_mask: Any = None,
    state_dtype: torch.dtype | None = None,
) -> AdamW:
    """AdamW, as `torch.optim.AdamW`. 16-bit tensors are updated in float32.

    Args:
        decay_mask: Which parameters decay: booleans in the parameters' structure, or a function from the
            parameters to those. By default, all.
        state_dtype: The dtype of the two moments. By default, each parameter's own.
    """
    check_range(lr=lr, eps=eps, weight_decay=weight_decay)
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"betas must be two numbers in [0, 1), but it is {betas!r}.")
    if state_dtype is not None and not getattr(state_dtype, "is_floating_point", False):
        raise ArgumentTypeError(f"state_dtype must be a floating-point dtype, but it is {state_dtype!r}.")
    return AdamW(lr, (betas[0], betas[1]), eps, weight_decay, decay_mask, state_dtype)


def _can_fuse(lr: Tensor, *tensors: Tensor) -> bool:
    """Says whether a parameter's update can be one op: under `shard`, if nothing may differentiate it."""
    if not is_capturing() or in_transform() or len({(x.dtype, x.device) for x in tensors}) > 1:
        return False
    if not tensors[0].is_floating_point() or lr.ndim != 0:
        return False
    with unobserved():  # The answer changes no number, so the plan need not depend on the tensors' flags.
        return not records_gradient((lr, *tensors))
