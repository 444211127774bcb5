"""Who looks at a tensor's gradient. Public code can add a hook, but can neither list nor hide one."""

import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, _engine_run_backward

Hook = Callable[[Any], Tensor | None]

hooks_of = operator.attrgetter("_backward_hooks")
"""A tensor's dict of gradient hooks, or None."""
accumulation_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")


def add_hidden_hook(x: Any, hook: Hook) -> None:
    """`register_hook` on a tensor that is no leaf, in a dict that the tensor does not show."""
    shown, x._backward_hooks = x._backward_hooks, OrderedDict({0: hook})
    x.grad_fn._register_hook_dict(x)
    x._backward_hooks = shown


def open_hooks(x: Any, hooks: "OrderedDict[int, Hook]") -> None:
    """Has `x.register_hook` fill this dict, which autograd goes on reading once `x` itself is gone."""
    x._backward_hooks = hooks
    x.grad_fn._register_hook_dict(x)


def listed_inputs() -> list[tuple[Any, int]]:
    """The node and the output number of each of the `inputs` of the backward passes that are running.

    The engine keeps them to itself, so they are read from its caller, who may be in another thread.
    """
    listed: list[Any] = []
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is _engine_run_backward.__code__:
                arguments, keywords = frame.f_locals["args"], frame.f_locals["kwargs"]
                listed += arguments[3] if len(arguments) > 3 else keywords.get("inputs", ())
            frame = frame.f_back
    return [(x.node if isinstance(x, GradientEdge) else x.grad_fn, x.output_nr) for x in listed]
