"""Pure optimizers with `torch.optim`'s numbers and defaults.

    state = optimizer.init(params)
    params, state = optimizer.update(params, grads, state)

`params` is any pytree of tensors. Nothing is changed in place, and a gradient of None leaves its parameter
alone. `lr` may be a function of the step count: a 0-dim tensor, which is 0 in the first update.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.adamw import fused_adamw
from funcpar._torch.autograd import records_gradient
from funcpar._torch.pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten
from funcpar._torch.tracing import in_transform, unobserved
from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError, ArgumentTypeError

__all__ = ["adamw", "clip_by_global_norm", "sgd"]

Rate = float | Tensor | Callable[[Tensor], float | Tensor]
OptimizerState = dict[str, Any]


@dataclass(frozen=True)
class _SGD:
    """The optimizer that `sgd` returns."""

    lr: Rate
    momentum: float

    def init(self, params: Any) -> OptimizerState:
        _check_not_iterator(params)
        state = {"step": _first_step(params)}
        if self.momentum:
            state["momentum"] = _zeros(params)
        return state

    def update(self, params: Any, grads: Any, state: OptimizerState) -> tuple[Any, OptimizerState]:
        _check_state(state, ["step", "momentum"] if self.momentum else ["step"])
        lr = _rate(self.lr, state["step"])

        def update_velocity(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
            return param, torch.add(grad, velocity, alpha=self.momentum).to(velocity.dtype)

        def follow_velocity(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
            return _descend(param, velocity, lr), velocity

        def follow_gradient(param: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
            return (_descend(param, grad, lr),)

        if not self.momentum:
            params, _ = _update_each(follow_gradient, params, grads, {})
            return params, {"step": state["step"] + 1}
        # This takes two passes, so that the parameters' updates follow each other and can share a kernel.
        _, buffers = _update_each(update_velocity, params, grads, {"momentum": state["momentum"]})
        params, _ = _update_each(follow_velocity, params, grads, buffers)
        return params, {"step": state["step"] + 1, **buffers}


@dataclass(frozen=True)
class _AdamW:
    """The optimizer that `adamw` returns."""

    lr: Rate
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay_mask: Any
    state_dtype: torch.dtype | None

    def init(self, params: Any) -> OptimizerState:
        _check_not_iterator(params)
        moments = {name: _zeros(params, self.state_dtype) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": _first_step(params), **moments}

    def update(self, params: Any, grads: Any, state: OptimizerState) -> tuple[Any, OptimizerState]:
        _check_state(state, ["step", "exp_avg", "exp_avg_sq"])
        beta1, beta2 = self.betas
        count = state["step"] + 1
        lr = _rate(self.lr, state["step"])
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
        params, moments = _update_each(update_one, params, grads, moments, {"decay_mask": decay_mask})
        return params, {"step": count, **moments}


def sgd(lr: Rate = 1e-3, momentum: float = 0) -> _SGD:
    """Stochastic gradient descent, as `torch.optim.SGD`."""
    _check_range(lr=lr, momentum=momentum)
    return _SGD(lr, momentum)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    decay_mask: Any = None,
    state_dtype: torch.dtype | None = None,
) -> _AdamW:
    """AdamW, as `torch.optim.AdamW`. 16-bit tensors are updated in float32.

    Args:
        decay_mask: Which parameters decay: booleans in the parameters' structure, or a function from the
            parameters to those. By default, all.
        state_dtype: The dtype of the two moments. By default, each parameter's own.
    """
    _check_range(lr=lr, eps=eps, weight_decay=weight_decay)
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"betas must be two numbers in [0, 1), but it is {betas!r}.")
    if state_dtype is not None and not getattr(state_dtype, "is_floating_point", False):
        raise ArgumentTypeError(f"state_dtype must be a floating-point dtype, but it is {state_dtype!r}.")
    return _AdamW(lr, (betas[0], betas[1]), eps, weight_decay, decay_mask, state_dtype)


def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """The gradients, scaled as `clip_grad_norm_` would, and their joint 2-norm before that."""
    _check_range(max_norm=max_norm)
    tensors = [g.abs() if g.is_complex() else g for g in tree_leaves(grads) if isinstance(g, Tensor)]
    if not tensors:
        return grads, torch.zeros(())
    squares = [g.to(torch.promote_types(g.dtype, torch.float32)).square().sum() for g in tensors]
    norm = torch.stack(squares).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return tree_map_only(Tensor, lambda g: (g * scale).to(g.dtype), grads), norm


def _can_fuse(lr: Tensor, *tensors: Tensor) -> bool:
    """Says whether a parameter's update can be one op: under `shard`, if nothing may differentiate it."""
    if not is_capturing() or in_transform() or len({(x.dtype, x.device) for x in tensors}) > 1:
        return False
    if not tensors[0].is_floating_point() or lr.ndim != 0:
        return False
    with unobserved():  # The answer changes no number, so the plan need not depend on the tensors' flags.
        return not records_gradient((lr, *tensors))


def _first_step(params: Any) -> Tensor:
    """Returns a step count of zero, on the parameters' device."""
    device = next((p.device for p in tree_leaves(params) if isinstance(p, Tensor)), None)
    return torch.zeros((), dtype=torch.int64, device=device)


def _zeros(params: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(Tensor, lambda p: torch.zeros_like(p, dtype=dtype), params)


def _rate(lr: Rate, step: Tensor) -> float | Tensor:
    return lr(step) if callable(lr) else lr


def _descend(param: Tensor, direction: Tensor, lr: float | Tensor) -> Tensor:
    """Returns `param - lr * direction`, in the parameter's dtype."""
    if isinstance(lr, Tensor):
        return (param - lr * direction).to(param.dtype)
    return torch.add(param, direction, alpha=-lr).to(param.dtype)


def _update_each(
    update_one: Callable[..., tuple[Tensor, ...]],
    params: Any,
    grads: Any,
    buffers: OptimizerState,
    options: OptimizerState | None = None,
) -> tuple[Any, OptimizerState]:
    """Updates each parameter that has a gradient, and returns the new parameters and the new buffers.

    `buffers` and `options` hold, by name, trees with the structure of `params`. Their leaves are matched by
    path, not by order. `update_one(param, grad, *buffers, *options)` returns `(param, *buffers)`.
    """
    paths_and_params, structure = tree_flatten_with_path(params)
    paths = [keystr(path) for path, _ in paths_and_params]
    grad_at = _leaves_by_path(grads, paths, "grads")
    buffers_at = [_leaves_by_path(tree, paths, f"state[{name!r}]") for name, tree in buffers.items()]
    options_at = [_leaves_by_path(tree, paths, name) for name, tree in (options or {}).items()]

    new_params = []
    new_buffers: dict[str, list[Tensor]] = {name: [] for name in buffers}
    for path, (_, param) in zip(paths, paths_and_params):
        grad, its_buffers = grad_at[path], [leaves[path] for leaves in buffers_at]
        if grad is not None:
            if grad.shape != param.shape:
                raise ArgumentError(
                    f"grads{path} has shape {list(grad.shape)}, but its parameter has {list(param.shape)}."
                )
            its_options = [leaves[path] for leaves in options_at]
            # Without this, a loop over `nn.Parameter`s would chain every step's graph to the last.
            keeps_graph = torch.is_grad_enabled() and not isinstance(param, torch.nn.Parameter)
            with torch.set_grad_enabled(keeps_graph):
                param, *its_buffers = update_one(param, grad, *its_buffers, *its_options)
        new_params.append(param)
        for name, buffer in zip(buffers, its_buffers):
            new_buffers[name].append(buffer)
    new_state = {name: tree_unflatten(leaves, structure) for name, leaves in new_buffers.items()}
    return tree_unflatten(new_params, structure), new_state


def _leaves_by_path(tree: Any, paths: list[str], name: str) -> dict[str, Any]:
    """Returns a tree's leaves by their paths, and raises unless those are exactly the given ones."""
    paths_and_leaves, _ = tree_flatten_with_path(tree)
    leaves = {keystr(path): leaf for path, leaf in paths_and_leaves}
    if mismatches := leaves.keys() ^ set(paths):
        path = min(mismatches)
        if path in leaves:
            problem = f"{name} has {path or 'one leaf'}, which params lacks"
        else:
            problem = f"{name} lacks {path}"
        raise ArgumentError(f"{name} must have the structure of params, but {problem}.")
    return leaves


def _check_not_iterator(params: Any) -> None:
    if isinstance(params, Iterator):
        raise ArgumentTypeError(
            "init takes a dict or a list of parameters, but got an iterator. Pass "
            "dict(model.named_parameters())."
        )


def _check_state(state: Any, names: list[str]) -> None:
    if not isinstance(state, dict) or set(state) != set(names):
        raise ArgumentError(
            "state is not this optimizer's. Make it with init(params), then update(params, grads, state)."
        )


def _check_range(**values: Any) -> None:
    """Raises unless each value is a tensor, a schedule for `lr`, or a number that is not negative."""
    for name, value in values.items():
        if isinstance(value, Tensor) or (name == "lr" and callable(value)):
            continue
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= math.inf:
            raise ArgumentError(f"{name} must be a number that is not negative, but it is {value!r}.")
