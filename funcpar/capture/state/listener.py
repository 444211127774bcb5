"""Follows a function as it is traced, to learn what Python state it uses.

Python's profiling hook shows each function as it starts, and its bytecode names the globals and the closure's
variables that it uses. Objects report their own attributes.
"""

import contextlib
import datetime
import importlib
import io
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

from funcpar._torch.modules import MODULE_FILE
from funcpar._torch.tracing import unobserved
from funcpar.capture.state.bytecode import Uses, uses_of
from funcpar.capture.state.changes import changes_of
from funcpar.capture.state.frameworks import is_framework_file
from funcpar.capture.state.intercept import Interceptor
from funcpar.capture.state.reached import Node, Reached
from funcpar.errors import CaptureError

A = ParamSpec("A")
T = TypeVar("T")

_IMPORTS = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_CLOCKS = {
    name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")
}
_NOTABLE_BUILTINS = _CLOCKS | {"now", "today", "urandom", "random", "getrandbits", "print", "write", "next"}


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
        elif event == "call":
            if id(frame.f_code) not in self.reached.entered and self._thread:
                with self._unseen():
                    self._enter(frame)
        elif event == "c_call" and builtin.__name__ in _NOTABLE_BUILTINS and self._thread:
            self._on_builtin(frame, builtin)

    def _enter(self, frame: FrameType) -> None:
        code, reached = frame.f_code, self.reached
        if code is _IMPORTS:
            self._import = frame, {change.node for change in changes_of(reached)}
            return
        reached.enter(code)
        if code.co_filename == MODULE_FILE or not is_framework_file(code.co_filename):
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

    def _on_builtin(self, frame: FrameType, builtin: Any) -> None:
        owner, filename = builtin.__self__, frame.f_code.co_filename
        line = f"in line {frame.f_lineno} of {filename}"
        if isinstance(owner, random.Random) and id(owner) in self.reached.by_id:
            return  # its snapshot shows the draw
        if builtin is os.urandom or isinstance(owner, random.Random):
            what_it_does = "draws from a random generator that it makes"
        elif is_framework_file(filename):
            return
        elif builtin is next and self.reached.iterators:
            raise _advances(self.reached.iterators[0])
        elif owner is time or owner is datetime.datetime or owner is datetime.date:
            what_it_does = f"reads the clock, {line}"
        elif builtin is print or isinstance(owner, io.IOBase):
            what_it_does = f"prints or writes, {line}"
        else:
            return
        self.unrepeatable = self.unrepeatable or what_it_does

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
            found = self.reached.use_attribute(node, name, path if loaded == name else ())
        if found and found in self.reached.iterators:
            raise _advances(found)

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


def _advances(iterator: Node) -> CaptureError:
    return CaptureError(
        f"The function advances the iterator {iterator.name}, which capture could neither undo nor repeat. "
        "Call next() outside, and pass the value as an argument."
    )
