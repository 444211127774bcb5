"""Notices what a function does to the containers among its arguments, of which capture gives it copies."""

from collections.abc import Container, Iterator, MutableMapping
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_flatten
from funcpar.capture.state import kinds
from funcpar.capture.state.changes import Change, apply_edit, change_of
from funcpar.capture.state.constants import is_constant
from funcpar.capture.state.snapshot import Snapshot
from funcpar.errors import CaptureError


def is_object(leaf: Any) -> bool:
    """Returns whether an argument needs a guard. Tensors and constants are in the plan cache's key."""
    return not (isinstance(leaf, Tensor) or is_constant(leaf))


def subtrees_of(tree: Any) -> list[Any]:
    """Returns the tree with all its containers and leaves. Trees of one structure give them in one order."""
    found: list[Any] = []

    def collect_and_go_on(subtree: Any) -> bool:
        found.append(subtree)
        return False

    tree_flatten(tree, is_leaf=collect_and_go_on)
    return found


class _EveryName:
    """A container that holds every name."""

    def __contains__(self, name: object) -> bool:
        return True


class ArgumentCopies:
    """Pairs a call's arguments with the copies that the function gets. A subtree's position is its index in
    `subtrees_of`."""

    def __init__(self, originals: Any, copies: Any) -> None:
        """Takes a snapshot of each container among the copies. The two trees have one structure."""
        self._originals = subtrees_of(originals)
        self.subtrees = subtrees_of(copies)
        self.tensors: list[tuple[Tensor, Tensor]] = []
        """Each tensor among the originals, with its stand-in."""
        self._snapshots: list[tuple[int, Snapshot]] = []
        for position, (original, copy) in enumerate(zip(self._originals, self.subtrees, strict=True)):
            if isinstance(copy, Tensor):
                self.tensors.append((original, copy))
            elif copy is not original:
                self._snapshots += [(position, snapshot) for snapshot in _snapshots_of(copy)]

    def changes(self, reached_ids: Container[int] = ()) -> list[tuple[int, Change]]:
        """Returns each change to a copy, with the copy's position.

        Args:
            reached_ids: The `id`s of the objects that the function can also get to in another way.
        """
        changes = []
        for position, snapshot in self._snapshots:
            change = change_of(snapshot, _EveryName())
            if change is None:
                continue
            original = self._originals[position]
            occurrences = [other for other in self._originals if other is original]
            if id(original) in reached_ids or len(occurrences) > 1:
                raise CaptureError(
                    f"The function changes a {type(original).__name__} that it is passed, and gets the "
                    "same one in a second way, where it would not see the change. Pass it once, and do not "
                    "close over it."
                )
            changes.append((position, change))
        return changes

    def copy_back(self) -> None:
        """Makes the changes in the originals too, for a caller that is itself being traced."""
        originals_by_copy = {id(copy): original for original, copy in zip(self._originals, self.subtrees)}
        for position, change in self.changes():
            target = self._originals[position]
            if change.snapshot.is_namespace:
                target = vars(target)
            contents = {
                key: originals_by_copy.get(id(value), value) for key, value in change.contents.items()
            }
            apply_edit(target, change.snapshot.kind, change.edit, contents)


def _snapshots_of(container: Any) -> Iterator[Snapshot]:
    """Yields a snapshot of the container's items, and one of its attributes if it has any."""
    name = f"the {type(container).__name__} argument"
    kind = kinds.kind_of(container)
    if isinstance(container, MutableMapping) and kind is not kinds.DICT:
        yield Snapshot(container, name, kinds.MAPPING, dict(container), is_fully_read=True)
        return
    yield Snapshot(container, name, kind, kind.contents(container), is_fully_read=True)
    if (attributes := kinds.attributes_of(container)) is not None:
        yield Snapshot(attributes, name, kinds.DICT, dict(attributes), name_prefix=f"{name}'s ")
