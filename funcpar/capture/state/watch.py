"""Watches the Python state around one trace, gives the trace's guard and writes, and undoes its changes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from funcpar._torch.patches import one_trace_at_a_time
from funcpar._torch.pytree import tree_leaves
from funcpar._torch.tracing import unobserved
from funcpar.capture.state import kinds
from funcpar.capture.state.arguments import ArgumentCopies, is_object
from funcpar.capture.state.changes import changes_of, undo
from funcpar.capture.state.generators import GLOBAL_GENERATORS
from funcpar.capture.state.guard import Guard
from funcpar.capture.state.listener import Listener
from funcpar.capture.state.reads import CachedFunction, cached_results
from funcpar.capture.state.snapshot import Snapshot
from funcpar.capture.state.tensor_attributes import copy_user_attributes, user_attributes
from funcpar.capture.state.write_recorder import StoredTensor, WriteRecorder
from funcpar.capture.state.writes import Writes
from funcpar.core.collector import without_garbage_collection
from funcpar.errors import CaptureError


@contextlib.contextmanager
def watching(
    fn: Callable[..., Any], arguments: Any, copy: Any, names: Sequence[str] | None = None
) -> Iterator["Watch"]:
    """Watches the state that a call of `fn` can get to. However the block ends, that state is then restored.

    Args:
        copy: The arguments as `fn` gets them, with stand-ins for their tensors.
        names: A name for each leaf of the arguments.
    """
    leaves = tree_leaves(arguments)
    named_leaves = list(zip(names or ["an argument"] * len(leaves), leaves))
    objects = [(name, leaf) for name, leaf in named_leaves if is_object(leaf)]
    tensors = [(name, leaf) for name, leaf in named_leaves if isinstance(leaf, Tensor)]
    # The collector runs finalizers and callbacks at any point, which would pass for the function's own code:
    # what they write would be repeated in each call.
    with one_trace_at_a_time, without_garbage_collection():
        watch = Watch(ArgumentCopies(arguments, copy))
        try:
            with unobserved():
                watch._start([("", fn), *objects], tensors)
            yield watch
        finally:
            with unobserved():
                watch._restore()


class Watch:
    """Follows the Python state of one trace.

    Within `watching`, run the function under `running()` and call `record_forward_writes`; then do likewise
    for any backward pass. After the block, ask for the `guard` and the `writes`.
    """

    def __init__(self, copies: ArgumentCopies) -> None:
        self._copies = copies
        self._listener = Listener()
        self._reads = self._listener.reads
        self._recorder: WriteRecorder | None = None
        self._changed_by_forward: set[Snapshot] = set()
        self._drawn_from: str | None = None
        """The name of a random generator from which the function has drawn."""

    def _start(self, objects: Sequence[tuple[str, Any]], tensors: Sequence[tuple[str, Tensor]]) -> None:
        self._reads.start(objects, tensors)
        for name, generator in GLOBAL_GENERATORS.items():
            self._reads.reach_by_identity(generator, name)

    def _restore(self) -> None:
        self._listener.interceptor.restore()
        for change in changes_of(self._reads):
            undo(change)
        for snapshot in self._reads.snapshots:
            if isinstance(snapshot.value, CachedFunction):
                self._forget_traced_results(snapshot.value)

    def _forget_traced_results(self, cached_function: Any) -> None:
        """Clears a `functools.lru_cache` if the trace may have left a tensor without data in it."""
        for result in cached_results(cached_function):
            if id(result) not in self._reads.by_id and _may_hold_tensor(result):
                cached_function.cache_clear()
                return

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the function's code must run."""
        return self._listener.listening()

    def record_forward_writes(
        self, source_of: Callable[[Tensor], Tensor | None], returned: Sequence[Tensor]
    ) -> list[StoredTensor]:
        """Records what the function has written to Python state. Returns the tensors there that it computed.

        Args:
            source_of: Returns the input that a tensor is or stands for, and None for one that was computed.
            returned: The tensors that the function has returned, on which it may have set attributes.
        """
        self._check_no_stand_in_as_key()
        self._reads.treat_unchanged_assignments_as_reads()
        for tensor, stand_in in self._copies.tensors:
            # A change to an attribute is noticed only if its name is among these.
            self._reads.names.update(user_attributes(stand_in).keys() - vars(tensor).keys())
            copy_user_attributes(stand_in, tensor)

        changes = changes_of(self._reads)
        self._changed_by_forward = {change.snapshot for change in changes}
        for change in changes:
            change.snapshot.is_hook_table = False  # The write holds the table's keys, so they now matter.
            if change.snapshot.kind is kinds.GENERATOR and self._drawn_from is None:
                self._drawn_from = change.snapshot.name
        for snapshot in self._reads.snapshots:
            if isinstance(snapshot.value, Tensor) and snapshot.attributes in self._changed_by_forward:
                snapshot.by_identity = True

        self._recorder = WriteRecorder(self._reads, self._copies, source_of)
        stored = self._recorder.record_forward(changes, returned)
        self._listener.start_backward()
        return stored

    def _check_no_stand_in_as_key(self) -> None:
        """Refuses a look-up of an argument in a dict or set of real tensors, where its stand-in is no key."""
        for tensor, stand_in in self._copies.tensors:
            snapshot = self._reads.by_id.get(id(tensor))
            if id(stand_in) in self._listener.hashed_tensors and snapshot and snapshot.key_in:
                raise CaptureError(
                    f"The function looks a parameter or an argument up in {snapshot.key_in}, but capture "
                    "gives it a stand-in, which is no key there. Use names as keys, or set an attribute on "
                    "the tensor."
                )

    def record_backward_writes(self) -> list[StoredTensor]:
        """Records what hooks and custom functions have written in the backward pass. Returns its tensors."""
        assert self._recorder
        return self._recorder.record_backward()

    def writes(self, with_backward: bool) -> Writes:
        assert self._recorder
        return self._recorder.writes(with_backward)

    def guard(self) -> Guard:
        # Nearly no argument has attributes that the function uses, and the others need no check.
        attribute_dicts = self._reads.argument_attributes.reads
        for position, attributes in list(attribute_dicts.items()):
            if not attributes.reads and attributes not in self._changed_by_forward:
                del attribute_dicts[position]
        return Guard(self._reads, [tensor for tensor, _ in self._copies.tensors])

    @property
    def unrepeatable(self) -> str | None:
        """Says what the function does that makes the trace serve one call only, as in "draws from random"."""
        if self._drawn_from:
            return f"draws from {self._drawn_from}"
        if self._recorder and self._recorder.unrepeatable:
            return f"stores a new object in {self._recorder.unrepeatable}"
        if self._reads.mapped_file:
            return f"reads the mapped file {self._reads.mapped_file.name}"
        return self._listener.unrepeatable

    def generators(self) -> list[Any]:
        """Returns all the random generators that the function can get to, if it has drawn from any."""
        if not self._drawn_from:
            return []
        return [snapshot.value for snapshot in self._reads.snapshots if snapshot.kind is kinds.GENERATOR]

    def number_of(self, tensor: Tensor) -> int | None:
        """Returns the number under which a call's `State` has the tensor that takes this one's place, or None
        if capture did not see where the function found it."""
        snapshot = self._reads.by_id.get(id(tensor))
        return snapshot.number if snapshot else None

    def name_of(self, tensor: Tensor) -> str:
        """Returns an expression for the place where the function found the tensor, if capture saw that."""
        snapshot = self._reads.by_id.get(id(tensor))
        return snapshot.name if snapshot else "a tensor"


def _may_hold_tensor(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_may_hold_tensor, value))
    return isinstance(value, Tensor | dict) or bool(kinds.attributes_of(value))
