"""What a sharded function needs to know of the `torch.func` transforms around it. Nothing public tells."""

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
    """From the innermost transform's, which has the highest level."""
    while _functorch.is_functorch_wrapped_tensor(x):
        yield _functorch.maybe_get_level(x), x
        x = _functorch.get_unwrapped(x)


def batch_dims(x: Tensor) -> dict[int, int]:
    """The dimension that each `vmap` hides, by its level, from the highest."""
    return {
        level: _functorch.maybe_get_bdim(y) for level, y in _wrappers(x) if _functorch.is_batchedtensor(y)
    }


def is_tracked_above(x: Tensor, floor: int) -> bool:
    """Whether a `grad` or `vjp` with a level above `floor` needs a gradient for `x`."""
    return any(level > floor and y.requires_grad for level, y in _wrappers(x))


def is_legacy_batch(x: Tensor) -> bool:
    """`is_grads_batched=True` uses an older vmap, which calls no `autograd.Function`'s rule."""
    return _functorch.is_legacy_batchedtensor(x)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, such as `checkpoint`'s, must not see traced tensors. Public code can only add
    more."""
    stack: Any = torch._C._autograd
    removed = []
    while hooks := stack._top_saved_tensors_default_hooks(True):
        removed.append(hooks)
        stack._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            stack._push_saved_tensors_default_hooks(*hooks)


def take_saved(ctx: Any) -> list[Tensor]:
    """`ctx.saved_tensors`. Unless the graph is retained the list then holds them alone, so that backward can
    free each after its last use."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def keeps_graph() -> bool:
    """Whether the running backward pass was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
