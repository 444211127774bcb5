"""Follows a function as it is traced, to learn what Python state it uses.

Python's profiling hook shows each function as it starts, and its bytecode names the globals and the closure's
variables that it uses. Objects report their own attributes.
"""

import contextlib
import importlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from funcpar._torch.modules import MODULE_FILE
from funcpar._torch.tracing import unobserved
from funcpar.capture.state.bytecode import Uses, uses_of
from funcpar.capture.state.changes import changes_of
from funcpar.capture.state.effects import (
    EFFECTS_OF_CODE,
    NOTABLE_BUILTINS,
    effect_of_builtin,
    on_users_behalf,
)
from funcpar.capture.state.frameworks import has_users_globals, is_framework_file
from funcpar.capture.state.intercept import Interceptor
from funcpar.capture.state.nodes import Node
from funcpar.capture.state.reached import Reached, advances

A = ParamSpec("A")
T = TypeVar("T")

_IMPORTS = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_HASHES = Tensor.__hash__.__code__
_LOCKING = {"acquire", "release", "locked", "__enter__", "__exit__"}


class Listener:
    def __init__(self) -> None:
        self.interceptor = Interceptor(self._on_get, self._on_set)
        self.reached = Reached(self.interceptor.intercept)
        self.unrepeatable: str | None = None
        """What the function does that no guard or write can stand for."""
        self._thread: int | None = None
        """The thread whose accesses count, while they do."""
        self._uses: dict[int, tuple[CodeType, Uses]] = {}
        """By `id`, which is much quicker than a code object's hash."""
        self._seen_loads: set[tuple[int, str, int, int]] = set()
        self._import: tuple[FrameType, set[Node]] | None = None
        """The import that is under way, and the objects that had changed before it."""
        self.hashed: set[int] = set()
        """The `id`s of the tensors that the user's code has used as keys."""

    def start_again(self) -> None:
        self._seen_loads.clear()
        self.reached.start_again()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        previous, hook = sys.getprofile(), self._on_event
        self._thread = threading.get_ident()
        sys.setprofile(hook)
        try:
            yield
        finally:
            if sys.getprofile() is not hook:
                self.unrepeatable = self.unrepeatable or "starts a profiler"
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # before Python 3.12, cProfile uses this hook too
                previous.enable()  # type: ignore[union-attr]
            self._thread = None

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """Our own looks at objects are not the function's."""
        thread, self._thread = self._thread, None
        try:
            with unobserved():
                yield
        finally:
            self._thread = thread

    def _on_event(self, frame: FrameType, event: str, builtin: Any) -> None:
        if self._import:
            if event == "return" and frame is self._import[0]:
                self._after_import(self._import[1])
        elif not self._thread:
            return
        elif event == "call":
            if id(frame.f_code) not in self.reached.entered:
                with self._unseen():
                    self._enter(frame)
        elif event == "c_call":
            if id(builtin.__self__) in self.reached.opaque:
                self._on_opaque_method(frame, builtin)
            elif builtin.__name__ in NOTABLE_BUILTINS:
                self.unrepeatable = self.unrepeatable or effect_of_builtin(frame, builtin)
            elif builtin is next and self.reached.iterators and _is_users(frame):
                raise advances(self.reached.iterators[0])

    def _enter(self, frame: FrameType) -> None:
        code, reached = frame.f_code, self.reached
        if code is _IMPORTS:
            self._import = frame, {change.node for change in changes_of(reached)}
            return
        if id(code) in EFFECTS_OF_CODE:
            self.unrepeatable = self.unrepeatable or on_users_behalf(EFFECTS_OF_CODE[id(code)], frame)
            return
        if code in (_HASHES, os.getenv.__code__) and not (frame.f_back and _is_users(frame.f_back)):
            return  # PyTorch does both for itself
        if code is _HASHES:
            self.hashed.add(id(frame.f_locals["self"]))
            return
        reached.is_users_turn = _is_users(frame)
        reached.enter(code)
        if has_users_globals(code):
            uses = uses_of(code)
            reached.add_names(uses.names)
            reached.use_globals(frame.f_globals, uses.globals)
            for name in sorted(uses.imports & sys.modules.keys()):
                reached.use(reached.root(sys.modules[name], name))

    def _after_import(self, changed_before: set[Node]) -> None:
        """An import happens once, so what it has registered anywhere must stay."""
        with self._unseen():
            for node, _, _ in changes_of(self.reached):
                if node not in changed_before:
                    self.reached.renew(node)
        self._import = None

    def _on_opaque_method(self, frame: FrameType, method: Any) -> None:
        node = self.reached.opaque[id(method.__self__)]
        is_stateless = method.__name__ in _LOCKING or type(node.value).__module__ == "numpy"
        if is_stateless or not _is_users(frame):
            return
        takes_a_value = method.__name__.startswith(("get", "send"))
        if takes_a_value and isinstance(node.value, Iterator | queue.SimpleQueue):
            raise advances(node)
        effect = f"calls {node.name}.{method.__name__}, whose state capture cannot see"
        self.unrepeatable = self.unrepeatable or effect

    def _on_get(self, instance: Any, name: str, frame: FrameType) -> None:
        if self._thread != threading.get_ident() or self._import:
            return
        code = frame.f_code
        load = id(instance), name, id(code), frame.f_lasti
        if load in self._seen_loads or (node := self.reached.by_id.get(id(instance))) is None:
            return
        self._seen_loads.add(load)
        if name == "__class__" or (name == "__dict__" and code.co_filename == MODULE_FILE):
            return
        with self._unseen():
            if id(code) not in self._uses:
                self._uses[id(code)] = code, uses_of(code)
            loaded, path = self._uses[id(code)][1].attributes.get(frame.f_lasti, (None, ()))
            self.reached.is_users_turn = _is_users(frame)
            self.reached.use_attribute(node, name, path if loaded == name else ())

    def _on_set(self, instance: Any, name: str) -> None:
        if self._thread == threading.get_ident() and not self._import:
            node = self.reached.by_id.get(id(instance))
            if node and node.attributes:
                node.attributes.assigned.add(name)


def without_listening(function: Callable[A, T], /, *args: A.args, **kwargs: A.kwargs) -> T:
    """Calls a function that runs none of the user's code. The hook would double the time to trace an op."""
    hook = sys.getprofile()
    if not isinstance(getattr(hook, "__self__", None), Listener):
        return function(*args, **kwargs)
    sys.setprofile(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(hook)


def _is_users(frame: FrameType) -> bool:
    return not is_framework_file(frame.f_code.co_filename)
