"""Reads the `torch.func` transforms and the autograd state around a call, which nothing public shows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

# Capture and the ranks' programs run on plain tensors, as if no transform were active.
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms

__all__ = ["outside_transforms"]


def _wrappers(x: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields the level and the wrapper of each transform around `x`, from the highest level, which is the
    innermost transform's."""
    while _functorch.is_functorch_wrapped_tensor(x):
        yield _functorch.maybe_get_level(x), x
        x = _functorch.get_unwrapped(x)


def batch_dims(x: Tensor) -> dict[int, int]:
    """Returns the dimension of `x` that each `vmap` hides, by the `vmap`'s level, from the highest."""
    dims = {}
    for level, wrapper in _wrappers(x):
        if _functorch.is_batchedtensor(wrapper):
            dims[level] = _functorch.maybe_get_bdim(wrapper)
    return dims


def is_tracked_above(x: Tensor, floor: int) -> bool:
    """Returns whether a `grad` or `vjp` with a level above `floor` needs a gradient for `x`."""
    return any(level > floor and wrapper.requires_grad for level, wrapper in _wrappers(x))


def refuses_requires_grad() -> bool:
    """Returns whether a transform would refuse `requires_grad_` here. It lets its own calls through."""
    return _functorch.maybe_current_level() is not None and not _functorch.get_inplace_requires_grad_allowed()


def is_legacy_batch(x: Tensor) -> bool:
    """Returns whether `x` is batched by the older vmap of `is_grads_batched=True`, which calls no
    `autograd.Function`'s rule."""
    return _functorch.is_legacy_batchedtensor(x)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[bool]:
    """Removes the caller's saved-tensor hooks for the block, so that they see no traced tensor, and yields
    whether there were any. Public code can only add hooks."""
    stack: Any = torch._C._autograd
    removed = []
    while hooks := stack._top_saved_tensors_default_hooks(True):
        removed.append(hooks)
        stack._pop_saved_tensors_default_hooks()
    try:
        yield bool(removed)
    finally:
        for hooks in reversed(removed):
            stack._push_saved_tensors_default_hooks(*hooks)


def take_saved(ctx: Any) -> list[Tensor]:
    """Takes `ctx.saved_tensors` out of the context, unless the graph is retained, so that backward can free
    each after its last use."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def keeps_graph() -> bool:
    """Returns whether the running backward pass was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
