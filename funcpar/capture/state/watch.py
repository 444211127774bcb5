"""Follows a function as it is traced, to learn what Python state it uses, and undoes its changes afterwards.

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
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from funcpar._torch.modules import MODULE_FILE
from funcpar._torch.pytree import tree_leaves
from funcpar._torch.tracing import unobserved
from funcpar.capture.state import kinds
from funcpar.capture.state.arguments import ArgumentCopies
from funcpar.capture.state.bytecode import Uses, uses_of
from funcpar.capture.state.changes import Change, change_of, same_contents, undo
from funcpar.capture.state.generators import GLOBAL_GENERATORS
from funcpar.capture.state.guard import Guard
from funcpar.capture.state.intercept import Interceptor
from funcpar.capture.state.reached import CachedFunction, Reached, cached_results
from funcpar.capture.state.writes import Describer, Stored, Writes
from funcpar.errors import CaptureError

_lock = threading.RLock()
"""Classes are patched for one trace at a time."""

_IMPORTS = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_CLOCKS = {
    name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")
}
_NOTABLE_BUILTINS = _CLOCKS | {"now", "today", "urandom", "random", "getrandbits", "print", "write", "next"}


@contextlib.contextmanager
def watching(
    fn: Callable[..., Any], arguments: Any, copy: Any, names: Sequence[str] | None = None
) -> Iterator["Watch"]:
    """However the block ends, Python state is afterwards as it was before.

    Args:
        copy: The arguments as `fn` gets them, with stand-ins for their tensors.
        names: One for each leaf of the arguments.
    """
    leaves = tree_leaves(arguments)
    named = zip(names or ["an argument"] * len(leaves), leaves)
    objects = [(name, leaf) for name, leaf in named if is_object(leaf)]
    with _lock:
        watch = Watch(ArgumentCopies(arguments, copy))
        try:
            with unobserved():
                watch._start([("", fn), *objects])
            yield watch
        finally:
            with unobserved():
                watch._finish()


def is_object(leaf: Any) -> bool:
    """Whether an argument is Python state to be guarded. A tensor or a constant is in the cache's key."""
    return not (isinstance(leaf, Tensor) or kinds.is_constant(leaf))


class Watch:
    def __init__(self, copies: ArgumentCopies) -> None:
        self._copies = copies
        self._interceptor = Interceptor(self._on_get, self._on_set)
        self._reached = Reached(self._interceptor.intercept)
        self._thread: int | None = None
        """The thread whose accesses count, while they do."""
        self._entered: dict[int, CodeType] = {}
        self._uses: dict[int, tuple[CodeType, Uses]] = {}
        self._seen: set[tuple[int, str, int, int]] = set()
        self._import: tuple[FrameType, list[Change]] | None = None
        """The import that is under way, and the changes before it."""
        self._described: list[Change] = []
        self.unrepeatable: str | None = None
        """What the function does that no guard or write can stand for, so that the trace serves one call."""

    def _start(self, roots: Sequence[tuple[str, Any]]) -> None:
        self._reached.start(roots)
        for generator, name in zip(GLOBAL_GENERATORS, ("random", "numpy.random")):
            self._reached.root(generator, name)

    def _finish(self) -> None:
        self._interceptor.restore()
        for change in self._changes():
            undo(change)
        for node in self._reached.nodes:
            if isinstance(node.value, CachedFunction):
                new = [each for each in cached_results(node.value) if id(each) not in self._reached.by_id]
                if any(map(_may_hold_tensor, new)):
                    node.value.cache_clear()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For where the function's code runs."""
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
                self._after_import()
        elif event == "call":
            if id(frame.f_code) not in self._entered and self._thread:
                with self._unseen():
                    self._enter(frame)
        elif event == "c_call" and builtin.__name__ in _NOTABLE_BUILTINS and self._thread:
            self._on_builtin(frame, builtin)

    def _enter(self, frame: FrameType) -> None:
        code, reached = frame.f_code, self._reached
        if code is _IMPORTS:
            self._import = frame, self._changes()
            return
        self._entered[id(code)] = code
        reached.enter(code)
        if code.co_filename == MODULE_FILE or not kinds.is_framework_file(code.co_filename):
            uses = uses_of(code)
            reached.add_names(uses.names)
            reached.use_globals(frame.f_globals, uses.globals)
            for name in uses.imports & sys.modules.keys():
                reached.use(reached.root(sys.modules[name], name))

    def _after_import(self) -> None:
        """An import happens once, so what it has registered anywhere must stay."""
        assert self._import
        with self._unseen():
            changed_before = {change.node for change in self._import[1]}
            for node, _, _ in self._changes():
                if node not in changed_before:
                    node.before = node.kind.contents(node.value)
        self._import = None

    def _on_builtin(self, frame: FrameType, builtin: Any) -> None:
        name, owner, filename = builtin.__name__, builtin.__self__, frame.f_code.co_filename
        if builtin is os.urandom or isinstance(owner, random.Random):
            is_known = id(owner) in self._reached.by_id and builtin is not os.urandom
            does = None if is_known else "draws from a random generator of its own"
        elif kinds.is_framework_file(filename):
            return
        elif builtin is next:
            self._refuse_iterators()
            return
        elif (owner is time and name in _CLOCKS) or owner in (datetime.datetime, datetime.date):
            does = f"reads the clock, in line {frame.f_lineno} of {filename}"
        elif builtin is print or isinstance(owner, io.IOBase):
            does = f"prints or writes, in line {frame.f_lineno} of {filename}"
        else:
            return
        self.unrepeatable = self.unrepeatable or does

    def _refuse_iterators(self) -> None:
        if self._reached.iterators:
            raise CaptureError(
                f"The function advances the iterator {self._reached.iterators[0].name}, which capture could "
                "neither undo nor repeat. Call next() outside, and pass the value as an argument."
            )

    def _on_get(self, instance: Any, name: str, frame: FrameType) -> None:
        if self._thread != threading.get_ident() or self._import:
            return
        code = frame.f_code
        site = id(instance), name, id(code), frame.f_lasti
        if site in self._seen or (node := self._reached.by_id.get(id(instance))) is None:
            return
        self._seen.add(site)
        if name == "__class__" or (name == "__dict__" and code.co_filename == MODULE_FILE):
            return
        with self._unseen():
            if id(code) not in self._uses:
                self._uses[id(code)] = code, uses_of(code)
            loaded, path = self._uses[id(code)][1].attributes.get(frame.f_lasti, (None, ()))
            found = self._reached.use_attribute(node, name, path if loaded == name else ())
        if found in self._reached.iterators:
            self._refuse_iterators()

    def _on_set(self, instance: Any, name: str) -> None:
        if self._thread == threading.get_ident() and not self._import:
            node = self._reached.by_id.get(id(instance))
            if node and node.attributes:
                node.attributes.assigned.add(name)

    def _changes(self) -> list[Change]:
        found = (change_of(node, self._reached.names) for node in self._reached.nodes)
        return [change for change in found if change]

    def writes(self, original: Callable[[Tensor], Tensor | None]) -> tuple[Writes, list[Stored]]:
        """What the function has written so far, and the tensors among that which the program must compute."""
        self._described = self._changes()
        changed = {change.node for change in self._described}
        for node in self._reached.nodes:
            node.is_hooks &= node not in changed
            node.is_pinned |= isinstance(node.value, Tensor) and node.attributes in changed
        describer = Describer(self._reached.by_id, self._copies.subtrees, original)
        writes = describer.describe(self._described, self._copies.changes(self._reached.by_id))
        if drawn := next((node for node in changed if node.kind is kinds.GENERATOR), None):
            self.unrepeatable = f"draws from {drawn.name}"
        elif describer.unrepeatable:
            self.unrepeatable = self.unrepeatable or f"stores a new object in {describer.unrepeatable}"
        return writes, describer.stored

    def changed_since_writes(self) -> str | None:
        """The name of an object that has changed after `writes` was called, if one has."""
        earlier = {change.node: change.contents for change in self._described}
        for node, _, contents in self._changes():
            if node not in earlier or not same_contents(earlier[node], contents):
                return node.name
        return None

    def drawn_from(self) -> list[Any]:
        """If the function has drawn from a generator, all those that it could have."""
        if all(change.node.kind is not kinds.GENERATOR for change in self._described):
            return []
        return [node.value for node in self._reached.nodes if node.kind is kinds.GENERATOR]

    def guard(self) -> Guard:
        """For after the block."""
        return Guard(self._reached.nodes)

    def number_of(self, x: Tensor) -> int | None:
        """Where a `State` has the tensor that takes this one's place. None if capture did not see where the
        function found it."""
        node = self._reached.by_id.get(id(x))
        return node and node.number


def _may_hold_tensor(value: Any) -> bool:
    """Of what a function under `functools.lru_cache` has remembered."""
    if type(value) in (tuple, list):
        return any(map(_may_hold_tensor, value))
    return isinstance(value, Tensor | dict) or bool(kinds.attributes_of(value))
