"""Turns the changes that a trace has made to Python state into `Writes`, which any call can repeat."""

import dataclasses
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from funcpar._torch.sizes import SYMBOLIC_NUMBERS, template_of
from funcpar.capture.state import kinds
from funcpar.capture.state.arguments import ArgumentCopies
from funcpar.capture.state.changes import Change, Edit, change_of, split_by_item
from funcpar.capture.state.constants import is_constant
from funcpar.capture.state.frameworks import is_framework_module
from funcpar.capture.state.kinds import ABSENT, ObjectKind
from funcpar.capture.state.late_reads import LateRead
from funcpar.capture.state.reads import ReadSet
from funcpar.capture.state.snapshot import Snapshot
from funcpar.capture.state.tensor_attributes import user_attributes
from funcpar.capture.state.writes import (
    AttributesOf,
    BackwardWrite,
    FixedValue,
    FromArguments,
    FromProgram,
    FromSizes,
    FromState,
    NewObject,
    Template,
    Write,
    Writes,
)
from funcpar.errors import CaptureError


class StoredTensor(NamedTuple):
    """A tensor that the function has computed and left in Python state."""

    tensor: Tensor
    name: str
    replaces: Any
    """What was in that place before, or `ABSENT`."""


class WriteRecorder:
    """Records the writes of one trace: first forward's, and then those of a backward pass if it has one."""

    def __init__(
        self, reads: ReadSet, copies: ArgumentCopies, source_of: Callable[[Tensor], Tensor | None]
    ) -> None:
        """Starts with no writes. `source_of` gives the input behind a tensor, or None for a computed one."""
        self._reads = reads
        self._copies = copies
        self._source_of = source_of
        self._argument_positions = {
            id(subtree): position
            for position, subtree in enumerate(copies.subtrees)
            if not is_constant(subtree)
        }
        self._writes = Writes()
        self._stored: list[StoredTensor] = []
        self._templates: dict[int, Template] = {}
        """The template of each computed tensor and each new object, by `id`."""
        self._keep_alive: list[Any] = []
        """The objects that have templates, whose `id`s must not be reused."""
        self._tensors_seen = 0
        self._after_forward: dict[Snapshot, Snapshot] = {}
        """Second snapshots of the objects that forward has changed."""
        self._new_objects: list[tuple[Template, Snapshot]] = []
        self._stored_hooks: list[LateRead] = []
        """For each hook whose handle the function has stored, the place that shows it is still registered."""
        self.unrepeatable: str | None = None
        """The name of a new object that cannot be made again, so that the writes serve one call only."""

    def writes(self, with_backward: bool) -> Writes:
        return self._writes if with_backward else self._writes._replace(backward=(), late_reads=())

    def record_forward(self, changes: Sequence[Change], returned: Sequence[Tensor]) -> list[StoredTensor]:
        """Records these changes, those to the arguments, and the attributes that were set on computed
        tensors. Returns the computed tensors that they store."""
        writes = [self._write(FromState(change.snapshot.number), change) for change in changes]
        for position, change in self._copies.changes(self._reads.by_id):
            container = FromArguments(position)
            writes.append(
                self._write(AttributesOf(container) if change.snapshot.is_namespace else container, change)
            )
            self._writes = self._writes._replace(uses_arguments=True, changes_arguments=True)
        for tensor in [*returned, *(store.tensor for store in self._stored)]:
            if self._source_of(tensor) is None and user_attributes(tensor):
                writes.append(self._write_of_attributes(tensor))
        self._writes = self._writes._replace(forward=tuple(writes))

        for change in changes:
            snapshot = change.snapshot
            contents = snapshot.kind.contents(snapshot.value)
            self._after_forward[snapshot] = dataclasses.replace(snapshot, before=contents, assigned=set())
        return list(self._stored)

    def record_backward(self) -> list[StoredTensor]:
        """Records what has changed since forward, and what the user's code has read meanwhile. Returns the
        computed tensors that those changes store."""
        stored_by_forward = len(self._stored)
        changes = self._changes_since_forward()
        late_reads = self._late_reads([change for _, change in changes])
        writes = tuple(self._backward_write(target, change) for target, change in changes)
        self._writes = self._writes._replace(backward=writes, late_reads=(*late_reads, *self._stored_hooks))
        return self._stored[stored_by_forward:]

    def _changes_since_forward(self) -> list[tuple[Template, Change]]:
        """Returns one change for each item, with its target. The rest of the item's container may change
        between a call's forward and its backward."""
        targets: list[tuple[Template, Snapshot]] = []
        for snapshot in self._reads.snapshots:
            latest = self._after_forward.get(snapshot, snapshot)
            latest.is_fully_read = snapshot.is_fully_read
            latest.is_appended_to = snapshot.is_appended_to
            targets.append((FromState(snapshot.number), latest))
        changes = []
        for target, snapshot in targets + self._new_objects:
            if change := change_of(snapshot, self._reads.names):
                changes += [(target, part) for part in split_by_item(change)]
        return changes

    def _late_reads(self, changes: list[Change]) -> list[LateRead]:
        """Returns the places that the backward pass has read, apart from those that it has also changed."""
        changed_items = {(change.snapshot.number, key) for change in changes for key in change.contents}
        changed_containers = {
            change.snapshot.number for change in changes if not change.snapshot.is_namespace
        }
        late_reads = []
        for holder, key in self._reads.recent_user_reads:
            is_changed = (holder.number, key) in changed_items or holder.number in changed_containers
            if not is_changed and not holder.is_hook_table:
                late_reads.append(LateRead(holder.kind.get, holder.number, key, holder.name_of_item(key)))
        return late_reads

    def _backward_write(self, target: Template, change: Change) -> BackwardWrite:
        [key] = change.contents
        name = change.name_of_item(key)
        first_tensor = len(self._stored)
        self._templates.clear()  # Each write gets tensors of its own, which show whether its hook has run.
        write = self._write(target, change)
        if len(self._stored) == first_tensor:
            raise CaptureError(
                f"A hook or a custom backward changes {name}, but a backward pass can store only "
                "tensors that it computes. Do that after backward()."
            )
        may_have_read = change.snapshot.is_fully_read or key in change.snapshot.reads
        return BackwardWrite(write, name, range(first_tensor, len(self._stored)), may_have_read)

    def _write_of_attributes(self, computed: Tensor) -> Write:
        attributes = Snapshot(vars(computed), "a result", kinds.DICT, name_prefix="a result's ")
        target = AttributesOf(self._template_of_computed(computed, attributes.name, ABSENT))
        return self._write(target, Change(attributes, Edit.UPDATE, user_attributes(computed)))

    def _write(self, target: Template, change: Change) -> Write:
        items = []
        for key, value in change.contents.items():
            name = change.name_of_item(key)
            replaces = ABSENT if change.edit is Edit.EXTEND else change.snapshot.value_before(key)
            items.append((self._template(key, name), self._template(value, name, replaces)))
        return Write(target, change.snapshot.kind, change.edit, items)

    def _template(self, value: Any, name: str, replaces: Any = ABSENT) -> Template:
        """Returns the template that gives each call its own form of a value that the trace has stored."""
        if type(value) in (*SYMBOLIC_NUMBERS, torch.Size):
            return FromSizes(template_of(value))
        if is_constant(value):
            return FixedValue(value)
        if isinstance(value, Tensor):
            self._tensors_seen += 1
            source = self._source_of(value)
            if source is None:
                return self._template_of_computed(value, name, replaces)
            value = source
        if id(value) in self._reads.by_id:
            return FromState(self._reads.by_id[id(value)].number)
        if id(value) in self._argument_positions:
            self._writes = self._writes._replace(uses_arguments=True)
            return FromArguments(self._argument_positions[id(value)])
        if isinstance(value, Tensor | type | types.ModuleType):
            return FixedValue(value)
        if id(value) in self._templates:
            return self._templates[id(value)]
        return self._template_of_new_object(value, name)

    def _remember(self, value: Any, template: Template) -> None:
        self._templates[id(value)] = template
        self._keep_alive.append(value)

    def _template_of_computed(self, tensor: Tensor, name: str, replaces: Any) -> Any:
        if id(tensor) not in self._templates:
            self._remember(tensor, FromProgram(len(self._stored)))
            self._stored.append(StoredTensor(tensor, name, replaces))
        return self._templates[id(tensor)]

    def _template_of_new_object(self, value: Any, name: str) -> Template:
        kind, attributes = kinds.kind_of(value), kinds.attributes_of(value)
        snapshot = Snapshot(value, name, kind, kind.contents(value), is_fully_read=True)
        create = _creator(value, kind)
        template = NewObject(create or object, kind)
        self._remember(value, template)  # This comes first, since an object may hold itself.

        tensors_seen_before = self._tensors_seen
        for key, item in snapshot.before.items():
            template.items.append(
                (self._template(key, name), self._template(item, snapshot.name_of_item(key)))
            )
        for key, item in (attributes or {}).items():
            template.attributes[key] = self._template(item, f"{name}.{key}")
        holds_tensors = self._tensors_seen > tensors_seen_before
        if create is None or not (holds_tensors or _is_surely_new(value)):
            return self._template_for_one_call(value, name, holds_tensors)

        # A backward pass may go on to change the new object.
        self._new_objects.append((template, snapshot))
        if attributes is not None:
            namespace = Snapshot(attributes, name, kinds.DICT, dict(attributes), is_fully_read=True)
            namespace.name_prefix = f"{name}."
            self._new_objects.append((AttributesOf(template), namespace))
        return template

    def _template_for_one_call(self, value: Any, name: str, holds_tensors: bool) -> Template:
        """Handles a new object that no call can make again. Only the traced call may store this very one."""
        if type(value) is RemovableHandle and (hooks := value.hooks_dict_ref()) is not None:
            table = self._reads.reach_by_identity(hooks, name)
            self._stored_hooks.append(LateRead(kinds.DICT.get, table.number, value.id, f"the hook of {name}"))
        elif holds_tensors:
            raise CaptureError(
                f"The function stores a {type(value).__name__} in {name}, and that holds a tensor which "
                "no call could replace with its own. Store the tensor itself, or make the object outside."
            )
        self.unrepeatable = name
        self._remember(value, FixedValue(value))
        return FixedValue(value)


def _creator(value: Any, kind: ObjectKind) -> Callable[..., Any] | None:
    """Returns a function for `NewObject.create` that runs no user code, or None if there is none."""
    cls: Any = type(value)
    if kind is kinds.TUPLE:
        is_struct_sequence = hasattr(cls, "n_fields")  # Such as what `torch.max` returns.
        return cls if is_struct_sequence else functools.partial(tuple.__new__, cls)
    if cls is weakref.ref:
        return _create_weak_reference
    if cls is types.MethodType:
        return lambda values: types.MethodType(*values)
    if cls is deque:
        return functools.partial(deque, maxlen=value.maxlen)
    if cls is defaultdict:
        return functools.partial(defaultdict, value.default_factory)
    if cls is types.SimpleNamespace:
        return cls
    if kinds.has_hidden_state(cls) or (kind.fill is None and kind is not kinds.NOTHING):
        return None
    base: Any = next(base for base in (OrderedDict, dict, list, set, object) if issubclass(cls, base))
    return functools.partial(base.__new__, cls)


def _create_weak_reference(values: list[Any]) -> weakref.ref[Any]:
    [referent] = values
    if referent is None:
        return weakref.ref(set())  # The set dies at once, which leaves a dead reference.
    return weakref.ref(referent)


def _is_surely_new(value: Any) -> bool:
    """Returns whether the function itself must have made an object that has no snapshot. Otherwise a
    framework may have handed it out."""
    cls = type(value)
    is_container = kinds.kind_of(value).structure is not None
    is_plain = cls in (types.SimpleNamespace, weakref.ref, types.MethodType)
    return is_container or is_plain or not is_framework_module(cls.__module__)
