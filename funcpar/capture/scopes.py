"""Follows which modules and checkpointed blocks are running during a trace, and gives each a name."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class Scopes:
    """A traced module's submodules are named by their paths. Any other module is named after its class."""

    def __init__(self) -> None:
        self.running: tuple[str, ...] = ()
        """The names of the modules that are running, outermost first."""
        self.checkpoints: tuple[int, ...] = ()
        """The numbers of the blocks under `torch.utils.checkpoint` that are running, outermost first."""
        self.checkpoint_contexts = contextlib.ExitStack()
        """Closing it leaves the contexts of all those blocks. PyTorch 2.11 does not if a block raises."""
        self._checkpoint_numbers = itertools.count()
        self.class_names: dict[str, str] = {}
        """The name of each module's class, by the module's name."""
        self._names: dict[tuple[int, str | None], str] = {}
        """Each module's name, by its `id` and, if each caller names it anew, by the caller's name."""
        self._keep_alive: list[nn.Module] = []
        """The named modules, whose `id`s must not be reused."""

    @contextlib.contextmanager
    def rooted_at(self, fn: Callable[..., Any]) -> Iterator[None]:
        """Goes around the traced call. If `fn` is a module or a module's method, paths start from there."""
        root = getattr(fn, "__self__", fn)
        if isinstance(root, nn.Module):
            self._name_tree(root, "", caller=None)
        try:
            yield
        finally:
            # A plan's fake tensors lead here, and a sharded module leads to its plans. The collector cannot
            # follow that cycle through a view's base, so the module's parameters would never be freed.
            self._names.clear()
            self._keep_alive.clear()

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        """Goes around one call of a module."""
        outer = self.running
        self.running = (*outer, self._name_of(module))
        try:
            yield
        finally:
            self.running = outer

    @contextlib.contextmanager
    def inside_checkpoint(self) -> Iterator[contextlib.ExitStack]:
        """Goes around one call of a checkpointed block, which gets a number of its own. It yields a stack for
        the contexts that the block runs in."""
        outer = self.checkpoints
        self.checkpoints = (*outer, next(self._checkpoint_numbers))
        try:
            with self.checkpoint_contexts.enter_context(contextlib.ExitStack()) as contexts:
                yield contexts
        finally:
            self.checkpoints = outer

    def _name_of(self, module: nn.Module) -> str:
        if (id(module), None) in self._names:
            return self._names[id(module), None]
        parent = self.running[-1] if self.running else ""
        # A module that belongs to none and holds nothing acts as a function, so each caller names it anew.
        holds_nothing = not list(module.children()) and not list(module.parameters())
        caller = parent if holds_nothing else None
        if (id(module), caller) not in self._names:
            self._name_tree(module, self._unused_name(parent, type(module).__name__), caller)
        return self._names[id(module), caller]

    def _unused_name(self, parent: str, class_name: str) -> str:
        stem = f"{parent}.{class_name}" if parent else class_name
        name, count = stem, 0
        while name in self.class_names:
            count += 1
            name = f"{stem}_{count}"
        return name

    def _name_tree(self, root: nn.Module, root_name: str, caller: str | None) -> None:
        for name, module in root.named_modules(prefix=root_name):
            if (id(module), caller) not in self._names:
                self._names[id(module), caller] = name
                self.class_names[name] = type(module).__name__
                self._keep_alive.append(module)
