"""Finds how objects differ from their snapshots, and makes or undoes such a change."""

import enum
from collections.abc import Container
from typing import Any, NamedTuple

from funcpar.capture.state import kinds
from funcpar.capture.state.kinds import ABSENT, Contents, Kind, is_constant, same_constant
from funcpar.capture.state.nodes import Node
from funcpar.capture.state.reached import Reached
from funcpar.errors import CaptureError


class Edit(enum.Enum):
    FILL = enum.auto()
    """The contents replace all that the object holds."""
    UPDATE = enum.auto()
    """They replace what it holds under their keys. `ABSENT` deletes."""
    EXTEND = enum.auto()


class Change(NamedTuple):
    node: Node
    edit: Edit
    contents: Contents


def changes_of(reached: Reached) -> list[Change]:
    found = (change_of(node, reached.names) for node in reached.nodes)
    return [change for change in found if change]


def change_of(node: Node, names: Container[str]) -> Change | None:
    """What the trace has done to one object. Of one that it has used in part, only those parts count, since
    other threads may be changing the rest."""
    kind, before = node.kind, node.before
    if node.is_frameworks or (kind.fill is None and kind is not kinds.CLASS):
        return None
    if node.is_whole or kind in (kinds.GENERATOR, kinds.CELL):
        after = kind.contents(node.value)
        return None if _same_contents(before, after) else Change(node, Edit.FILL, after)
    if node.is_appended_to:
        appended = node.value[len(before) :]
        return Change(node, Edit.EXTEND, dict(enumerate(appended))) if appended else None
    if kind not in (kinds.DICT, kinds.CLASS):
        return None
    after = kind.contents(node.value)
    updates = {}
    for key in before | after:
        if kind is kinds.CLASS and key.startswith("__"):  # capture's own patches, and Python's caches
            continue
        is_used = key in node.read or (node.prefix is not None and key in names)
        if key in node.assigned or (is_used and not is_same(before.get(key, ABSENT), after.get(key, ABSENT))):
            updates[key] = after.get(key, ABSENT)
    return Change(node, Edit.UPDATE, updates) if updates else None


def itemised(change: Change) -> list[Change]:
    """The change as one for each item that it sets or appends."""
    node, edit, contents = change
    if edit is Edit.FILL and node.kind is kinds.DICT:
        keys = [
            key
            for key in node.before | contents
            if not is_same(node.before.get(key, ABSENT), contents.get(key, ABSENT))
        ]
        edit, contents = Edit.UPDATE, {key: contents.get(key, ABSENT) for key in keys}
    elif edit is Edit.FILL and node.kind is kinds.LIST:
        kept = {at: value for at, value in contents.items() if at < len(node.before)}
        if not _same_contents(node.before, kept):
            raise CaptureError(
                f"A hook or a custom backward changes {node.name}, but can only append to a list."
            )
        edit, contents = Edit.EXTEND, {at: value for at, value in contents.items() if at not in kept}
    elif edit is Edit.FILL:
        contents = {
            key: value for key, value in contents.items() if not is_same(node.before.get(key, ABSENT), value)
        }
    return [Change(node, edit, {key: value}) for key, value in contents.items()]


def _same_contents(first: Contents, second: Contents) -> bool:
    return (
        len(first) == len(second)
        and all(map(is_same, first, second))
        and all(map(is_same, first.values(), second.values()))
    )


def is_same(first: Any, second: Any) -> bool:
    return first is second or (is_constant(first) and same_constant(first, second))


def make(target: Any, kind: Kind, edit: Edit, contents: Contents) -> None:
    if edit is Edit.FILL:
        assert kind.fill
        kind.fill(target, contents)
    elif edit is Edit.EXTEND:
        target.extend(contents.values())
    else:
        for key, value in contents.items():
            _update(target, key, value)


def _update(target: Any, key: Any, value: Any) -> None:
    if not isinstance(target, type):
        if value is ABSENT:
            target.pop(key, None)
        else:
            target[key] = value
    elif value is not ABSENT:
        type.__setattr__(target, key, value)
    elif key in vars(target):
        type.__delattr__(target, key)


def undo(change: Change) -> None:
    node, before = change.node, change.node.before
    if change.edit is Edit.EXTEND:
        del node.value[len(before) :]
    elif change.edit is Edit.FILL:
        make(node.value, node.kind, Edit.FILL, before)
    else:
        make(node.value, node.kind, Edit.UPDATE, {key: before.get(key, ABSENT) for key in change.contents})
