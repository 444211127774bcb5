"""Pure optimizers with `torch.optim`'s numbers and defaults.

    state = optimizer.init(params)
    params, state = optimizer.update(params, grads, state)

`params` is any pytree of tensors. Nothing is changed in place, and a gradient of None leaves its parameter
alone. `lr` may be a function of the step count: a 0-dim tensor, which is 0 in the first update.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.adamw import fused_adamw
from funcpar._torch.pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten
from funcpar._torch.tracing import in_transform, records_gradient
from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError, ArgumentTypeError

__all__ = ["adamw", "clip_by_global_norm", "sgd"]

Rate = float | Tensor | Callable[[Tensor], float | Tensor]
State = dict[str, Any]


@dataclass(frozen=True)
class _SGD:
    lr: Rate
    momentum: float

    def init(self, params: Any) -> State:
        return {"step": _first_step(params), **({"momentum": _zeros(params)} if self.momentum else {})}

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        _check_state(state, ["step", "momentum"] if self.momentum else ["step"])
        lr = _rate(self.lr, state["step"])

        def accelerate(p: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
            return p, torch.add(g, v, alpha=self.momentum).to(v.dtype)

        def step(p: Tensor, g: Tensor, *velocity: Tensor) -> tuple[Tensor, ...]:
            return _subtract(p, velocity[0] if velocity else g, lr), *velocity

        # In two passes, so that the parameters' updates follow each other and can share a kernel.
        kept = {"momentum": state["momentum"]} if self.momentum else {}
        if kept:
            kept["momentum"] = _update_each(accelerate, params, grads, kept)[1]
        return _update_each(step, params, grads, kept)[0], {"step": state["step"] + 1, **kept}


@dataclass(frozen=True)
class _AdamW:
    lr: Rate
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay_mask: Any
    state_dtype: torch.dtype | None

    def init(self, params: Any) -> State:
        moments = {name: _zeros(params, self.state_dtype) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": _first_step(params), **moments}

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        _check_state(state, ["step", "exp_avg", "exp_avg_sq"])
        (beta1, beta2), count = self.betas, state["step"] + 1
        lr = _rate(self.lr, state["step"])
        rate = lr.double() if isinstance(lr, Tensor) else count.new_full((), lr, dtype=torch.float64)
        # sqrt(v / c2) + eps is (sqrt(v) + eps * root) / root, which saves a pass over each tensor.
        root = (1 - beta2 ** count.double()).sqrt()
        size, eps = -lr * root / (1 - beta1 ** count.double()), self.eps * root
        shrink = 1 - lr * self.weight_decay

        def step(p: Tensor, g: Tensor, m: Tensor, v: Tensor, decays: bool) -> tuple[Tensor, ...]:
            if p.is_complex():
                raise ArgumentTypeError("adamw takes real parameters. Pass torch.view_as_real(parameter).")
            if isinstance(decays, bool) and _can_fuse(rate, p, g, m, v):
                return fused_adamw(
                    p, g, m, v, count, rate, beta1, beta2, self.eps, self.weight_decay * decays
                )
            wide = torch.promote_types(torch.promote_types(p.dtype, m.dtype), torch.float32)
            g = g.to(wide)
            mean = m.to(wide).lerp(g, 1 - beta1)
            square = torch.addcmul(v.to(wide) * beta2, g, g, value=1 - beta2)
            decayed = p.to(wide) * shrink if decays and self.weight_decay else p.to(wide)
            new = torch.addcmul(decayed, mean / (square.sqrt() + eps), size)
            return new.to(p.dtype), mean.to(m.dtype), square.to(v.dtype)

        mask = self.decay_mask(params) if callable(self.decay_mask) else self.decay_mask
        mask = tree_map_only(Tensor, lambda _: True, params) if mask is None else mask
        kept = {name: state[name] for name in ("exp_avg", "exp_avg_sq")}
        params, *new = _update_each(step, params, grads, kept, {"decay_mask": mask})
        return params, {"step": count, **dict(zip(kept, new))}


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


def _can_fuse(rate: Tensor, *tensors: Tensor) -> bool:
    """Under `shard` the update is one op for each parameter, unless someone may differentiate it."""
    if not is_capturing() or in_transform() or len({(x.dtype, x.device) for x in tensors}) > 1:
        return False
    return tensors[0].is_floating_point() and rate.ndim == 0 and not records_gradient(rate, *tensors)


def _first_step(params: Any) -> Tensor:
    device = next((p.device for p in tree_leaves(params) if isinstance(p, Tensor)), None)
    return torch.zeros((), dtype=torch.int64, device=device)


def _zeros(params: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(Tensor, lambda p: torch.zeros_like(p, dtype=dtype), params)


def _rate(lr: Rate, step: Tensor) -> float | Tensor:
    return lr(step) if callable(lr) else lr


def _subtract(p: Tensor, change: Tensor, lr: float | Tensor) -> Tensor:
    return (p - lr * change if isinstance(lr, Tensor) else torch.add(p, change, alpha=-lr)).to(p.dtype)


def _update_each(
    step: Callable[..., tuple[Tensor, ...]],
    params: Any,
    grads: Any,
    kept: State,
    options: State | None = None,
) -> list[Any]:
    """The new parameters, then each new tree of `kept`. Leaves are matched by their path, not their order."""
    named, structure = tree_flatten_with_path(params)
    paths = [keystr(path) for path, _ in named]
    trees = {"grads": grads, **{f"state[{name!r}]": tree for name, tree in kept.items()}, **(options or {})}
    columns = [_by_path(tree, paths, name) for name, tree in trees.items()]
    rows = []
    for path, (_, p), g, *others in zip(paths, named, *columns):
        if g is not None and g.shape != p.shape:
            raise ArgumentError(
                f"grads{path} has shape {list(g.shape)}, but its parameter has {list(p.shape)}."
            )
        # Without this, a loop over `nn.Parameter`s would chain every step's graph to the last.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(p, torch.nn.Parameter)):
            rows.append((p, *others[: len(kept)]) if g is None else step(p, g, *others))
    return [tree_unflatten([row[i] for row in rows], structure) for i in range(1 + len(kept))]


def _by_path(tree: Any, paths: list[str], name: str) -> list[Any]:
    found = {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}
    if odd := sorted(found.keys() ^ set(paths)):
        where = (
            f"{name} has {odd[0] or 'one leaf'}, which params lacks"
            if odd[0] in found
            else f"{name} lacks {odd[0]}"
        )
        raise ArgumentError(f"{name} must have the structure of params, but {where}.")
    return [found[path] for path in paths]


def _check_state(state: Any, names: list[str]) -> None:
    if not isinstance(state, dict) or set(state) != set(names):
        raise ArgumentError(
            "state is not this optimizer's. Make it with init(params), then update(params, grads, state)."
        )


def _check_range(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) or (name == "lr" and callable(value)):
            continue
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= math.inf:
            raise ArgumentError(f"{name} must be a number that is not negative, but it is {value!r}.")
