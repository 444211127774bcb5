"""Swaps methods on single modules, such as a sharded `forward` for the plain one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Method = tuple[nn.Module, str, Callable[..., Any]]
"""A module, the name of a method, and a function to have under that name."""

_SHARDED_METHODS = ("forward", "generate")


def methods_of(module: nn.Module) -> list[Method]:
    """The methods that `shard_module` may replace, on the module and within it."""
    owners_and_names = [(each, name) for each in module.modules() for name in _SHARDED_METHODS]
    return [(owner, name, getattr(owner, name)) for owner, name in owners_and_names if hasattr(owner, name)]


@contextlib.contextmanager
def with_methods(methods: list[Method]) -> Iterator[None]:
    """A block in which the modules have these methods."""
    before = [(owner, name, vars(owner).get(name)) for owner, name, _ in methods]
    for owner, name, method in methods:
        set_own(owner, name, method)
    try:
        yield
    finally:
        for owner, name, own in before:
            set_own(owner, name, own)


def set_own(module: nn.Module, name: str, method: Callable[..., Any] | None) -> None:
    """Sets a method on the module itself. With None, the module goes back to that of its class."""
    if method is None:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = method
