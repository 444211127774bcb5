"""`profile`: what a function or a module costs on one device, from the rows, without running it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from funcpar.errors import ArgumentTypeError
from funcpar.report.profiling.ledger import steps_of
from funcpar.report.profiling.sums import Profile
from funcpar.report.profiling.trace import trace

__all__ = ["profile"]


def profile(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """The FLOPs and the memory of `fn_or_module(*args, **kwargs)` and of its backward. `print` the result.

    Nothing runs and nothing changes, so meta tensors serve. Backward reaches the tensors that require
    gradients, or every floating argument if none does. There is none under `torch.no_grad()`, and a function
    that takes gradients itself is given no second one.
    """
    if not callable(fn_or_module):
        raise ArgumentTypeError(f"profile takes a function or a module first, but got {fn_or_module!r}.")
    traced = trace(fn_or_module, args, kwargs)
    flagged = any(x.real.requires_grad for x in (*traced.given, *traced.hidden))
    if torch.is_grad_enabled() and not flagged and traced.reached is not None:
        with contextlib.suppress(RuntimeError):  # no gradient was asked for, so an op may well lack one
            traced = trace(fn_or_module, args, kwargs, every_argument=True)
    own = getattr(fn_or_module, "__name__", None) if not isinstance(fn_or_module, nn.Module) else None
    return Profile("", own or type(fn_or_module).__name__, steps_of(traced), traced.scopes.types)
