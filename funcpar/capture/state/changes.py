"""Finds how objects differ from their snapshots, and applies or undoes such a change."""

import enum
from collections.abc import Container
from typing import Any, NamedTuple

from funcpar.capture.state import kinds
from funcpar.capture.state.constants import is_same
from funcpar.capture.state.kinds import ABSENT, Contents, ObjectKind
from funcpar.capture.state.reads import ReadSet
from funcpar.capture.state.snapshot import Snapshot
from funcpar.errors import CaptureError


class Edit(enum.Enum):
    """Says how a change's contents go into its object."""

    FILL = enum.auto()
    """They replace all that the object holds."""
    UPDATE = enum.auto()
    """They replace what it holds under their keys. A value of `ABSENT` deletes its key."""
    EXTEND = enum.auto()
    """They are appended to a list."""


class Change(NamedTuple):
    """The difference that a trace has made to one object."""

    snapshot: Snapshot
    edit: Edit
    contents: Contents

    def name_of_item(self, key: Any) -> str:
        if self.edit is Edit.EXTEND:
            return f"{self.snapshot.name}[...]"
        return self.snapshot.name_of_item(key)


def changes_of(reads: ReadSet) -> list[Change]:
    """Returns what the trace has done to each object that it has changed."""
    changes = (change_of(snapshot, reads.names) for snapshot in reads.snapshots)
    return [change for change in changes if change]


def change_of(snapshot: Snapshot, names: Container[str]) -> Change | None:
    """Returns what the trace has done to one object, given the `names` in its code.

    If it has used only parts of the object, only those count, since other threads may be changing the rest.
    """
    kind = snapshot.kind
    can_change = kind.fill is not None or kind is kinds.CLASS
    if snapshot.belongs_to_framework or not can_change:
        return None
    if snapshot.is_fully_read or kind in (kinds.GENERATOR, kinds.CELL):
        after = kind.contents(snapshot.value)
        return None if _same_contents(snapshot.before, after) else Change(snapshot, Edit.FILL, after)
    if snapshot.is_appended_to:
        appended = snapshot.value[len(snapshot.before) :]
        return Change(snapshot, Edit.EXTEND, dict(enumerate(appended))) if appended else None
    if kind in (kinds.DICT, kinds.CLASS) and (updates := _updates(snapshot, names)):
        return Change(snapshot, Edit.UPDATE, updates)
    return None


def _updates(snapshot: Snapshot, names: Container[str]) -> Contents:
    after = snapshot.kind.contents(snapshot.value)
    updates = {}
    for key in snapshot.before | after:
        if snapshot.kind is kinds.CLASS and key.startswith("__"):
            continue  # These are the tracer's patches, and Python's caches.
        new = after.get(key, ABSENT)
        is_used = key in snapshot.reads or (snapshot.is_namespace and key in names)
        if key in snapshot.assigned or (is_used and not is_same(snapshot.value_before(key), new)):
            updates[key] = new
    return updates


def _same_contents(first: Contents, second: Contents) -> bool:
    """Returns whether both have the same keys and values, in the same order."""
    return (
        len(first) == len(second)
        and all(map(is_same, first.keys(), second.keys()))
        and all(map(is_same, first.values(), second.values()))
    )


def split_by_item(change: Change) -> list[Change]:
    """Splits a change that a backward pass made into one for each item that it sets or appends."""
    if change.edit is Edit.FILL:
        change = _only_what_differs(change)
    return [change._replace(contents={key: value}) for key, value in change.contents.items()]


def _only_what_differs(fill: Change) -> Change:
    snapshot, after = fill.snapshot, fill.contents
    if snapshot.kind is kinds.LIST:
        kept = {index: value for index, value in after.items() if index < len(snapshot.before)}
        if not _same_contents(snapshot.before, kept):
            raise CaptureError(
                f"A hook or a custom backward changes {snapshot.name}, but can only append to a list."
            )
        appended = {index: value for index, value in after.items() if index not in kept}
        return Change(snapshot, Edit.EXTEND, appended)
    edit = Edit.FILL
    if snapshot.kind is kinds.DICT:
        edit = Edit.UPDATE
        after = dict.fromkeys(snapshot.before, ABSENT) | after
    differing = {key: new for key, new in after.items() if not is_same(snapshot.value_before(key), new)}
    return Change(snapshot, edit, differing)


def apply_edit(target: Any, kind: ObjectKind, edit: Edit, contents: Contents) -> None:
    """Puts the contents into the target, in the way that `edit` says."""
    if edit is Edit.FILL:
        assert kind.fill
        kind.fill(target, contents)
    elif edit is Edit.EXTEND:
        target.extend(contents.values())
    elif isinstance(target, type):
        _update_class(target, contents)
    else:
        _update_dict(target, contents)


def _update_dict(target: dict[Any, Any], updates: Contents) -> None:
    for key, value in updates.items():
        if value is ABSENT:
            target.pop(key, None)
        else:
            target[key] = value


def _update_class(cls: type, updates: Contents) -> None:
    for name, value in updates.items():
        if value is not ABSENT:
            type.__setattr__(cls, name, value)
        elif name in vars(cls):
            type.__delattr__(cls, name)


def undo(change: Change) -> None:
    """Gives the object back what its snapshot shows, in the places that the change has touched."""
    snapshot = change.snapshot
    if change.edit is Edit.EXTEND:
        del snapshot.value[len(snapshot.before) :]
    elif change.edit is Edit.FILL:
        apply_edit(snapshot.value, snapshot.kind, Edit.FILL, snapshot.before)
    else:
        old_values = {key: snapshot.value_before(key) for key in change.contents}
        apply_edit(snapshot.value, snapshot.kind, Edit.UPDATE, old_values)
