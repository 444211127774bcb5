"""Lists and hides a tensor's gradient hooks. Public code can only add one."""

import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, _engine_run_backward

Hook = Callable[[Any], Tensor | None]

hooks_of = operator.attrgetter("_backward_hooks")
"""Returns a tensor's dict of gradient hooks, or None."""
accumulation_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")
"""Returns the dict of hooks that run after a leaf's `.grad` is updated, or None."""


def add_hidden_hook(x: Any, hook: Hook) -> None:
    """Registers a gradient hook on a tensor that is no leaf, without listing it among the tensor's hooks."""
    visible_hooks = x._backward_hooks
    open_hooks(x, OrderedDict({0: hook}))
    x._backward_hooks = visible_hooks


def open_hooks(x: Any, hooks: "OrderedDict[int, Hook]") -> None:
    """Has `x.register_hook` fill this dict, which autograd goes on reading once `x` itself is gone."""
    x._backward_hooks = hooks
    x.grad_fn._register_hook_dict(x)


def listed_inputs() -> list[tuple[Any, int]]:
    """Returns the autograd node and output number of each of the `inputs=` of the running backward passes.

    The engine keeps them to itself, so they are read from its caller's frame, which may be in another thread.
    """
    listed: list[Any] = []
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is _engine_run_backward.__code__:
                arguments, keywords = frame.f_locals["args"], frame.f_locals["kwargs"]
                listed += arguments[3] if len(arguments) > 3 else keywords.get("inputs", ())
            frame = frame.f_back
    edges = []
    for target in listed:
        node = target.node if isinstance(target, GradientEdge) else target.grad_fn
        edges.append((node, target.output_nr))
    return edges
