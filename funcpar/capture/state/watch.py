"""Watches the Python state around one trace, gives its guard and its writes, and undoes its changes."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_leaves
from funcpar._torch.tracing import unobserved
from funcpar.capture.state import kinds
from funcpar.capture.state.arguments import ArgumentCopies, is_object
from funcpar.capture.state.changes import changes_of, undo
from funcpar.capture.state.describe import Describer, Stored
from funcpar.capture.state.generators import GLOBAL_GENERATORS
from funcpar.capture.state.guard import Guard
from funcpar.capture.state.listener import Listener
from funcpar.capture.state.marks import copy_marks, marks_of
from funcpar.capture.state.nodes import Node
from funcpar.capture.state.reached import CachedFunction, cached_results
from funcpar.capture.state.writes import Writes
from funcpar.errors import CaptureError

_lock = threading.RLock()
"""Classes are patched for one trace at a time."""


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
    named = list(zip(names or ["an argument"] * len(leaves), leaves))
    objects = [(name, leaf) for name, leaf in named if is_object(leaf)]
    with _lock, _without_collecting():
        watch = Watch(ArgumentCopies(arguments, copy))
        try:
            with unobserved():
                watch._start([("", fn), *objects], [(name, x) for name, x in named if isinstance(x, Tensor)])
            yield watch
        finally:
            with unobserved():
                watch._finish()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage collector runs finalizers and callbacks at any point, which would pass for the function's
    own code: what they write would be repeated in each call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Watch:
    def __init__(self, copies: ArgumentCopies) -> None:
        self._copies, self._listener = copies, Listener()
        self._reached = self._listener.reached
        self.running = self._listener.listening
        """The context for where the function's code runs."""
        self._describer: Describer | None = None
        self._drawn_from: str | None = None
        self._changed_by_forward: set[Node] = set()

    def _start(self, roots: Sequence[tuple[str, Any]], tensors: Sequence[tuple[str, Tensor]]) -> None:
        self._reached.start(roots, tensors)
        for name, generator in GLOBAL_GENERATORS.items():
            self._reached.root(generator, name)

    def _finish(self) -> None:
        self._listener.interceptor.restore()
        for change in changes_of(self._reached):
            undo(change)
        for node in self._reached.nodes:
            if isinstance(node.value, CachedFunction):
                new = [each for each in cached_results(node.value) if id(each) not in self._reached.by_id]
                if any(map(_may_hold_tensor, new)):
                    node.value.cache_clear()

    def describe_forward(
        self, original: Callable[[Tensor], Tensor | None], returned: Sequence[Tensor]
    ) -> list[Stored]:
        """Notes what the function has written, and returns the tensors among that which it has computed.

        `original` gives the input that a tensor is or stands for, and None for one that was computed.
        """
        self._check_keys()
        self._reached.guard_idle_assignments()
        for x, stand_in in self._copies.tensors:
            new_names = marks_of(stand_in).keys() - vars(x).keys()
            self._reached.names.update(new_names)  # only attributes with such names are compared
            copy_marks(stand_in, x)
        changes = changes_of(self._reached)
        changed = {change.node for change in changes}
        for node in self._reached.nodes:
            if node in changed:
                node.is_hooks = False  # the write has its keys
            if isinstance(node.value, Tensor) and node.attributes in changed:
                node.is_pinned = True
        self._drawn_from = next((node.name for node, _, _ in changes if node.kind is kinds.GENERATOR), None)
        self._describer = Describer(self._reached, self._copies, original)
        stored = self._describer.forward(changes, returned)
        self._changed_by_forward = changed
        self._listener.start_again()
        return stored

    def _check_keys(self) -> None:
        """The function gets a stand-in for an argument, which a table of the real tensors does not know."""
        for x, stand_in in self._copies.tensors:
            node = self._reached.by_id.get(id(x))
            if id(stand_in) in self._listener.hashed and node and node.key_of:
                raise CaptureError(
                    f"The function looks a parameter or an argument up in {node.key_of}, but capture gives "
                    "it a stand-in, which is no key there. Use names as keys, or set an attribute on the "
                    "tensor."
                )

    def describe_backward(self) -> list[Stored]:
        """The same for what hooks and custom functions have written since, in the backward pass."""
        assert self._describer
        return self._describer.backward()

    def writes(self, with_backward: bool) -> Writes:
        assert self._describer
        return self._describer.writes(with_backward)

    @property
    def unrepeatable(self) -> str | None:
        """What the function does that makes the trace serve one call only."""
        if self._drawn_from:
            return f"draws from {self._drawn_from}"
        if self._describer and self._describer.unrepeatable:
            return f"stores a new object in {self._describer.unrepeatable}"
        if self._reached.unwatchable:
            return f"reads the mapped file {self._reached.unwatchable.name}"
        return self._listener.unrepeatable

    def generators(self) -> list[Any]:
        """If the function has drawn from a generator, all those that it could have."""
        return [
            node.value for node in self._reached.nodes if self._drawn_from and node.kind is kinds.GENERATOR
        ]

    def guard(self) -> Guard:
        """For after the block."""
        marks = self._reached.nodes[1]
        marks.read = {at: x for at, x in marks.read.items() if x.read or x in self._changed_by_forward}
        given = [x for x, _ in self._copies.tensors]
        return Guard(self._reached.nodes, frozenset(self._reached.names), given)

    def number_of(self, x: Tensor) -> int | None:
        """Where a `State` has the tensor that takes this one's place. None if capture did not see where the
        function found it."""
        node = self._reached.by_id.get(id(x))
        return node.number if node else None


def _may_hold_tensor(value: Any) -> bool:
    """Of what a function under `functools.lru_cache` has remembered."""
    if type(value) in (tuple, list):
        return any(map(_may_hold_tensor, value))
    return isinstance(value, Tensor | dict) or bool(kinds.attributes_of(value))
