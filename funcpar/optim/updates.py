"""What all the optimizers share: making state, checking arguments, and updating a tree leaf by leaf."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import (
    children_with_keys,
    contents,
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from funcpar.core.containers import is_plain_container
from funcpar.errors import ArgumentError, ArgumentTypeError

Rate = float | Tensor | Callable[[Tensor], float | Tensor]
OptimizerState = dict[str, Any]


def first_step(params: Any) -> Tensor:
    """Returns a step count of zero, on the parameters' device."""
    device = next((p.device for p in tree_leaves(params) if isinstance(p, Tensor)), None)
    return torch.zeros((), dtype=torch.int64, device=device)


def zeros_like_each(params: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(Tensor, lambda p: torch.zeros_like(p, dtype=dtype), params)


def rate_at(lr: Rate, step: Tensor) -> float | Tensor:
    return lr(step) if callable(lr) else lr


def descend(param: Tensor, direction: Tensor, lr: float | Tensor) -> Tensor:
    """Returns `param - lr * direction`, in the parameter's dtype."""
    if isinstance(lr, Tensor):
        return (param - lr * direction).to(param.dtype)
    return torch.add(param, direction, alpha=-lr).to(param.dtype)


def update_each(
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
    grad_at = leaves_by_path(grads, paths, "grads")
    buffers_at = [leaves_by_path(tree, paths, f"state[{name!r}]") for name, tree in buffers.items()]
    options_at = [leaves_by_path(tree, paths, name) for name, tree in (options or {}).items()]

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


def leaves_by_path(tree: Any, paths: list[str], name: str) -> dict[str, Any]:
    """Returns a tree's leaves by their paths, and raises unless those are exactly the given ones."""
    leaves = dict(_leaves_down_to(set(paths), tree))
    if mismatches := leaves.keys() ^ set(paths):
        path = min(mismatches)
        if path in leaves:
            problem = f"{name} has {path or 'one leaf'}, which params lacks"
        else:
            problem = f"{name} lacks {path}"
        raise ArgumentError(f"{name} must have the structure of params, but {problem}.")
    return leaves


def _leaves_down_to(paths: set[str], tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path, and also opens the containers that hold no tensor, unless at `paths`.

    Flattening leaves those whole, but a dataclass of booleans or of Nones can stand for one of parameters.
    """
    paths_and_leaves, _ = tree_flatten_with_path(tree)
    for keys, leaf in paths_and_leaves:
        path = prefix + keystr(keys)
        if path not in paths and is_plain_container(leaf) and contents(leaf):
            for key, child in children_with_keys(leaf):
                yield from _leaves_down_to(paths, child, path + keystr((key,)))
        else:
            yield path, leaf


def check_not_iterator(params: Any) -> None:
    if isinstance(params, Iterator):
        raise ArgumentTypeError(
            "init takes a dict or a list of parameters, but got an iterator. Pass "
            "dict(model.named_parameters())."
        )


def check_state(state: Any, names: list[str]) -> None:
    if not isinstance(state, dict) or set(state) != set(names):
        raise ArgumentError(
            "state is not this optimizer's. Make it with init(params), then update(params, grads, state)."
        )


def check_range(**values: Any) -> None:
    """Raises unless each value is a tensor, a schedule for `lr`, or a number that is not negative."""
    for name, value in values.items():
        if isinstance(value, Tensor) or (name == "lr" and callable(value)):
            continue
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= math.inf:
            raise ArgumentError(f"{name} must be a number that is not negative, but it is {value!r}.")
