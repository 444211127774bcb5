"""Muon, which moves a matrix along a nearly orthogonal version of its momentum."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.operands import compute_dtype
from funcpar.optim.elementwise import AdamW, adamw
from funcpar.optim.updates import (
    OptimizerState,
    Rate,
    check_not_iterator,
    check_range,
    check_state,
    descend,
    first_step,
    leaves_by_path,
    rate_at,
    update_each,
    zeros_like_each,
)

_DEFAULT_WEIGHT_DECAY = 0.1
_RATE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
"""What a matrix's shape multiplies its learning rate by, for each `adjust_lr_fn`."""


@dataclass(frozen=True)
class Muon:
    """The optimizer that `muon` returns.

    Its state is that of `rest` and one more tree, "momentum". Each tree has the parameters' structure, with
    None for the parameters that the other optimizer updates.
    """

    lr: Rate
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: float
    ns_steps: int
    adjust_lr_fn: str
    mask: Any
    rest: AdamW

    def init(self, params: Any) -> OptimizerState:
        check_not_iterator(params)
        matrices, others = _partition(params, tree_leaves(params), self._picks(params))
        return self.rest.init(others) | {"step": first_step(params), "momentum": zeros_like_each(matrices)}

    def update(self, params: Any, grads: Any, state: OptimizerState) -> tuple[Any, OptimizerState]:
        check_state(state, ["step", "exp_avg", "exp_avg_sq", "momentum"])
        picks = self._picks(params)
        _check_same_picks(state["momentum"], picks)
        grad_at = leaves_by_path(grads, list(picks), "grads")
        matrix_grads, other_grads = _partition(params, [grad_at[path] for path in picks], picks)
        lr = rate_at(self.lr, state["step"])

        def update_one(param: Tensor, grad: Tensor, average: Tensor) -> tuple[Tensor, ...]:
            grad = grad.to(average.dtype)
            average = average.lerp(grad, 1 - self.momentum)
            direction = self._orthogonalize(grad.lerp(average, self.momentum) if self.nesterov else average)
            dtype = compute_dtype(param)
            decayed = param.to(dtype) * (1 - lr * self.weight_decay)
            adjusted_lr = lr * _RATE_FACTORS[self.adjust_lr_fn](*param.shape)
            return descend(decayed, direction.to(dtype), adjusted_lr).to(param.dtype), average

        rest_state = {name: value for name, value in state.items() if name != "momentum"}
        params, buffers = update_each(update_one, params, matrix_grads, {"momentum": state["momentum"]})
        params, rest_state = self.rest.update(params, other_grads, rest_state)
        return params, rest_state | buffers

    def _picks(self, params: Any) -> dict[str, bool]:
        """Says, by each parameter's path, whether Muon updates it."""
        paths_and_params, _ = tree_flatten_with_path(params)
        param_at = {keystr(path): param for path, param in paths_and_params}
        mask = self.mask(params) if callable(self.mask) else self.mask
        if mask is None:
            mask = tree_map(lambda param: isinstance(param, Tensor) and param.ndim == 2, params)
        mask_at = leaves_by_path(mask, list(param_at), "mask")
        picks = {path: isinstance(param, Tensor) and bool(mask_at[path]) for path, param in param_at.items()}
        for path, param in param_at.items():
            if picks[path] and (param.ndim != 2 or param.is_complex()):
                raise ArgumentError(
                    f"Muon updates only real matrices, but params{path} has shape {list(param.shape)} and "
                    f"dtype {param.dtype}. Pass a mask that is False for it."
                )
        return picks

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        """Brings a matrix's singular values near 1, by Newton-Schulz iteration.

        The iteration magnifies rounding errors. So it runs in bfloat16 and rounds just where PyTorch's does.
        """
        linear, cubic, quintic = self.ns_coefficients
        is_tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.bfloat16()
        if is_tall:  # the transpose has the smaller Gram matrix
            x = x.T
        x = x / torch.linalg.vector_norm(x).clamp(min=self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            higher_terms = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            x = torch.addmm(x, higher_terms, x, beta=linear)
        return x.T if is_tall else x


def muon(
    lr: Rate = 1e-3,
    weight_decay: float | None = None,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: Any = None,
    rest: AdamW | None = None,
) -> Muon:
    """Muon, as `torch.optim.Muon`, for the matrices that `mask` picks, and AdamW for the other parameters.

    The direction is computed in bfloat16, as there. A 16-bit parameter decays and moves in float32, and is
    rounded once.

    Args:
        weight_decay: By default each optimizer has its own: 0.1 for Muon, and 0.01 for AdamW.
        adjust_lr_fn: How a matrix's shape scales `lr`: "original", the default, "spectral_unclamped", or
            "match_rms_adamw", which lets Muon use a rate that was tuned for AdamW.
        mask: Which parameters Muon updates: booleans in the parameters' structure, or a function from the
            parameters to those. By default, all that have two dimensions. Embeddings and the output layer are
            usually left to AdamW.
        rest: The `adamw(...)` that updates the other parameters. By default it has this `lr` and
            `weight_decay`.
    """
    if rest is None:
        rest = adamw(lr) if weight_decay is None else adamw(lr, weight_decay=weight_decay)
    if weight_decay is None:
        weight_decay = _DEFAULT_WEIGHT_DECAY
    if adjust_lr_fn is None:
        adjust_lr_fn = "original"
    check_range(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    if not isinstance(rest, AdamW):
        raise ArgumentTypeError(
            f"rest must come from funcpar.optim.adamw, but it is a {type(rest).__name__}."
        )
    if not isinstance(ns_coefficients, tuple | list) or len(ns_coefficients) != 3:
        raise ArgumentError(f"ns_coefficients must be three numbers, but it is {ns_coefficients!r}.")
    if not isinstance(ns_steps, numbers.Integral) or not 0 <= ns_steps < 100:
        raise ArgumentError(f"ns_steps must be an integer from 0 to 99, but it is {ns_steps!r}.")
    if adjust_lr_fn not in list(_RATE_FACTORS):
        raise ArgumentError(f"adjust_lr_fn must be one of {list(_RATE_FACTORS)}, but it is {adjust_lr_fn!r}.")
    coefficients = tuple(ns_coefficients)
    return Muon(lr, weight_decay, momentum, nesterov, coefficients, eps, ns_steps, adjust_lr_fn, mask, rest)


def _partition(params: Any, leaves: list[Any], picks: dict[str, bool]) -> tuple[Any, Any]:
    """Takes a leaf for each parameter, and returns a tree of the picked ones and a tree of the others.

    Both have the structure of `params`, with None in the gaps.
    """
    _, structure = tree_flatten(params)
    picked = [leaf if is_picked else None for leaf, is_picked in zip(leaves, picks.values())]
    others = [None if is_picked else leaf for leaf, is_picked in zip(leaves, picks.values())]
    return tree_unflatten(picked, structure), tree_unflatten(others, structure)


def _check_same_picks(momentum: Any, picks: dict[str, bool]) -> None:
    """Raises unless the state has momentum for exactly the parameters that are picked."""
    for path, average in leaves_by_path(momentum, list(picks), "state['momentum']").items():
        if isinstance(average, Tensor) != picks[path]:
            raise ArgumentError(
                f"state was made with a mask that differs from this optimizer's at params{path}. Use the "
                "same mask, or make new state with init(params)."
            )
