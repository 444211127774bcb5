"""Follows which modules are running, and names them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class Scopes:
    """A traced module names its submodules. Any other module that runs is named after its class."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str | None], tuple[str, nn.Module]] = {}
        """By `id` and caller. It holds each module, lest the `id` be reused."""
        self.types: dict[str, str] = {}
        """Each module's class, by the module's name."""
        self.now: tuple[str, ...] = ()
        """The modules that are running, outermost first."""

    @contextlib.contextmanager
    def watching(self, fn: Callable[..., Any]) -> Iterator[None]:
        """For use inside `state.watching`, which has the lock on classes. Global hooks would miss a module
        that raises while tracing, and make a compiled one warn."""
        if isinstance(root := getattr(fn, "__self__", fn), nn.Module):
            self._adopt(root, "")
        thread, call = threading.get_ident(), nn.Module.__call__

        def call_in_scope(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return call(module, *args, **kwargs)
            result = None
            self._enter(module)
            try:
                return (result := call(module, *args, **kwargs))
            finally:
                self._leave(result)

        nn.Module.__call__ = call_in_scope  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__call__ = call  # type: ignore[method-assign]
            # A plan's fake tensors lead here, and a sharded module leads to its plans. The collector cannot
            # follow that cycle through a view's base, so the module's parameters would never be freed.
            self._names.clear()

    def _adopt(self, root: nn.Module, prefix: str, caller: str | None = None) -> None:
        for name, module in root.named_modules(prefix=prefix):
            if (id(module), caller) not in self._names:
                self._names[id(module), caller], self.types[name] = (name, module), type(module).__name__

    def _enter(self, module: nn.Module) -> None:
        # A module that belongs to none and holds nothing is a function, and is named anew by each caller.
        known = (id(module), None) in self._names
        is_function = not (known or [*module.children(), *module.parameters()])
        key = id(module), "".join(self.now[-1:]) if is_function else None
        if key not in self._names:
            base = ".".join(filter(None, (*self.now[-1:], type(module).__name__)))
            names = itertools.chain([base], (f"{base}_{i}" for i in itertools.count(1)))
            self._adopt(module, next(name for name in names if name not in self.types), key[1])
        self.now = (*self.now, self._names[key][0])

    def _leave(self, result: Any) -> None:
        self.now = self.now[:-1]
