"""Follows a function as it is traced, to learn what Python state it uses.

Python's profiling hook shows each function as it starts, and the function's bytecode names the globals and
closure variables that it uses. Objects report their own attributes, through `intercept.py`.
"""

import contextlib
import importlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from funcpar._torch.modules import MODULE_FILE
from funcpar._torch.tracing import unobserved
from funcpar.capture.state.bytecode import Path, Uses, uses_of
from funcpar.capture.state.changes import changes_of
from funcpar.capture.state.effects import (
    EFFECTS_OF_CODE,
    NOTABLE_BUILTINS,
    effect_of_builtin,
    with_users_line,
)
from funcpar.capture.state.frameworks import has_users_globals, is_framework_file
from funcpar.capture.state.intercept import Interceptor
from funcpar.capture.state.reads import ReadSet, iterator_error
from funcpar.capture.state.snapshot import Snapshot

A = ParamSpec("A")
T = TypeVar("T")

_IMPORT_CODE = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_TENSOR_HASH_CODE = Tensor.__hash__.__code__
_LOCK_METHODS = {"acquire", "release", "locked", "__enter__", "__exit__"}


class _RunningImport(NamedTuple):
    """An import that the traced function has started, and that has not yet returned."""

    frame: FrameType
    changed_before: set[Snapshot]
    """The objects that the function had changed before the import began."""


class Listener:
    """Tells a `ReadSet` what the running code uses."""

    def __init__(self) -> None:
        self.interceptor = Interceptor(self._on_get, self._on_set)
        self.reads = ReadSet(self.interceptor.intercept)
        self.unrepeatable: str | None = None
        """The first thing that the function does which no guard or write can stand for, such as "logs"."""
        self.hashed_tensors: set[int] = set()
        """The `id`s of the tensors that the user's code has used as keys."""
        self._thread: int | None = None
        """The thread that is being listened to, or None during a pause."""
        self._import: _RunningImport | None = None
        self._uses: dict[int, tuple[CodeType, Uses]] = {}
        """Caches `uses_of` by `id`, which is much quicker than a code object's hash."""
        self._seen_loads: set[tuple[int, str, int, int]] = set()

    def start_backward(self) -> None:
        """Forgets what has been heard already, so that all that a backward pass reads is noted anew."""
        self._seen_loads.clear()
        self.reads.start_backward()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Follows the code that this thread runs in the block."""
        previous: Any = sys.getprofile()
        hook = self._on_event
        self._thread = threading.get_ident()
        sys.setprofile(hook)
        try:
            yield
        finally:
            if sys.getprofile() is not hook:
                self._note_unrepeatable("starts a profiler")
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # Before Python 3.12, cProfile uses this hook too.
                previous.enable()
            self._thread = None

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Keeps the listener's own looks at objects from counting as the function's."""
        thread = self._thread
        self._thread = None
        try:
            with unobserved():
                yield
        finally:
            self._thread = thread

    def _note_unrepeatable(self, effect: str | None) -> None:
        if self.unrepeatable is None:
            self.unrepeatable = effect

    def _on_event(self, frame: FrameType, event: str, builtin: Any) -> None:
        """Handles an event of Python's profiling hook. Every call comes here, so it must be quick."""
        if self._import:
            if event == "return" and frame is self._import.frame:
                self._after_import(self._import.changed_before)
        elif not self._thread:
            return
        elif event == "call":
            if id(frame.f_code) not in self.reads.entered_code:
                with self._paused():
                    self._on_first_call(frame)
        elif event == "c_call":
            if id(builtin.__self__) in self.reads.opaque:
                self._on_opaque_method(frame, builtin)
            elif builtin.__name__ in NOTABLE_BUILTINS:
                self._note_unrepeatable(effect_of_builtin(frame, builtin))
            elif builtin is next and self.reads.iterators and _is_users(frame):
                raise iterator_error(self.reads.iterators[0])

    def _on_first_call(self, frame: FrameType) -> None:
        """Notes all that a Python function may use, as it starts."""
        code, reads = frame.f_code, self.reads
        if code is _IMPORT_CODE:
            self._import = _RunningImport(frame, {change.snapshot for change in changes_of(reads)})
            return
        if id(code) in EFFECTS_OF_CODE:
            self._note_unrepeatable(with_users_line(EFFECTS_OF_CODE[id(code)], frame))
            return
        if code in (_TENSOR_HASH_CODE, os.getenv.__code__) and not (frame.f_back and _is_users(frame.f_back)):
            return  # PyTorch calls both for its own purposes.
        if code is _TENSOR_HASH_CODE:
            self.hashed_tensors.add(id(frame.f_locals["self"]))
            return
        reads.reader_is_user = _is_users(frame)
        reads.enter(code)
        if has_users_globals(code):
            uses = uses_of(code)
            reads.add_names(uses.names)
            reads.use_globals(frame.f_globals, uses.globals)
            for name in sorted(uses.imports & sys.modules.keys()):
                reads.use(reads.reach_by_identity(sys.modules[name], name))

    def _after_import(self, changed_before: set[Snapshot]) -> None:
        """Accepts what an import has changed as the state to start from. An import happens only once, so what
        it has registered anywhere must not be undone."""
        with self._paused():
            for change in changes_of(self.reads):
                if change.snapshot not in changed_before:
                    self.reads.retake(change.snapshot)
        self._import = None

    def _on_opaque_method(self, frame: FrameType, method: Any) -> None:
        """Handles a call of a method of an object that keeps its state in C."""
        owner = self.reads.opaque[id(method.__self__)]
        is_stateless = method.__name__ in _LOCK_METHODS or type(owner.value).__module__ == "numpy"
        if is_stateless or not _is_users(frame):
            return
        takes_a_value = method.__name__.startswith(("get", "send"))
        if takes_a_value and isinstance(owner.value, Iterator | queue.SimpleQueue):
            raise iterator_error(owner)
        self._note_unrepeatable(f"calls {owner.name}.{method.__name__}, whose state capture cannot see")

    def _on_get(self, instance: Any, name: str, frame: FrameType) -> None:
        if self._thread != threading.get_ident() or self._import:
            return
        code = frame.f_code
        load = id(instance), name, id(code), frame.f_lasti
        if load in self._seen_loads or id(instance) not in self.reads.by_id:
            return
        self._seen_loads.add(load)
        if name == "__class__" or (name == "__dict__" and code.co_filename == MODULE_FILE):
            return
        with self._paused():
            self.reads.reader_is_user = _is_users(frame)
            self.reads.use_attribute(self.reads.by_id[id(instance)], name, self._path_after(name, frame))

    def _path_after(self, name: str, frame: FrameType) -> Path:
        """Returns the accesses that follow the frame's load of an attribute. `getattr` has none,
        so that all of the attribute counts as used."""
        code = frame.f_code
        if id(code) not in self._uses:
            self._uses[id(code)] = code, uses_of(code)
        _, uses = self._uses[id(code)]
        load = uses.attribute_loads.get(frame.f_lasti)
        return load.path if load is not None and load.name == name else ()

    def _on_set(self, instance: Any, name: str) -> None:
        if self._thread == threading.get_ident() and not self._import:
            snapshot = self.reads.by_id.get(id(instance))
            if snapshot and snapshot.attributes:
                snapshot.attributes.assigned.add(name)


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
