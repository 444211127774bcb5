"""Defines `profile`, which gives the costs of a function or a module on one device, without running it.

`observe.py` lists the ops that the tracer sees, `pricing.py` turns those into a cost for each forward op, and
`sums.py` adds the costs up for a module or for the whole.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from funcpar.errors import ArgumentTypeError
from funcpar.report.profiling.observe import observe
from funcpar.report.profiling.pricing import price_ops
from funcpar.report.profiling.sums import Profile

__all__ = ["profile"]


def profile(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """The FLOPs and the memory of `fn_or_module(*args, **kwargs)` and of its backward. `print` the result.

    Nothing runs and nothing changes, so meta tensors serve. Backward reaches the tensors that require
    gradients, or every floating argument if none does. There is none under `torch.no_grad()`, and a function
    that takes gradients itself is given no second one.
    """
    if not callable(fn_or_module):
        raise ArgumentTypeError(f"profile takes a function or a module first, but got {fn_or_module!r}.")
    call = observe(fn_or_module, args, kwargs)
    asks_for_gradients = any(input.real.requires_grad for input in (*call.arguments, *call.closed_over))
    if torch.is_grad_enabled() and not asks_for_gradients and not call.ran_own_backward:
        with contextlib.suppress(RuntimeError):  # No gradient was asked for, so an op may well lack one.
            call = observe(fn_or_module, args, kwargs, differentiate_all=True)
    return Profile("", _title(fn_or_module), price_ops(call), call.class_names)


def _title(fn_or_module: Callable[..., Any]) -> str:
    if isinstance(fn_or_module, nn.Module):
        return type(fn_or_module).__name__
    return getattr(fn_or_module, "__name__", None) or type(fn_or_module).__name__
