"""Notices what a function does to the containers among its arguments, of which capture gives it copies."""

from collections.abc import Container, Iterator, MutableMapping
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_flatten
from funcpar.capture.state import kinds
from funcpar.capture.state.changes import Change, change_of, make
from funcpar.capture.state.nodes import Node
from funcpar.errors import CaptureError


def is_object(leaf: Any) -> bool:
    """Whether an argument is Python state to be guarded. A tensor or a constant is in the cache's key."""
    return not (isinstance(leaf, Tensor) or kinds.is_constant(leaf))


def subtrees_of(tree: Any) -> list[Any]:
    """The tree, and all its containers and leaves. Trees of one structure give them in one order."""
    found: list[Any] = []

    def note(subtree: Any) -> bool:
        found.append(subtree)
        return False

    tree_flatten(tree, note)
    return found


class _EveryName:
    def __contains__(self, name: object) -> bool:
        return True


class ArgumentCopies:
    def __init__(self, originals: Any, copies: Any) -> None:
        """Two trees of one structure."""
        self._originals, self.subtrees = subtrees_of(originals), subtrees_of(copies)
        self._nodes = [
            (position, node)
            for position, (original, copy) in enumerate(zip(self._originals, self.subtrees, strict=True))
            if copy is not original and not isinstance(copy, Tensor)
            for node in _snapshots(copy)
        ]

        pairs = zip(self._originals, self.subtrees)
        self.tensors = [(original, copy) for original, copy in pairs if isinstance(copy, Tensor)]
        """Each tensor, with its stand-in."""

    def changes(self, reached: Container[int] = ()) -> list[tuple[int, Change]]:
        """Each change, with the position of its container. `reached` has the `id`s of the objects that the
        function could also find in another way."""
        changes = [(at, change) for at, node in self._nodes if (change := change_of(node, _EveryName()))]
        for at, _ in changes:
            original = self._originals[at]
            if id(original) in reached or sum(each is original for each in self._originals) > 1:
                raise CaptureError(
                    f"The function changes a {type(original).__name__} that it is passed, and gets the "
                    "same one in a second way, where it would not see the change. Pass it once, and do not "
                    "close over it."
                )
        return changes

    def copy_back(self) -> None:
        """Makes the changes in the originals too, for a caller that is itself being traced."""
        originals = {id(copy): original for original, copy in zip(self._originals, self.subtrees)}
        for at, (node, edit, contents) in self.changes():
            target = self._originals[at] if node.prefix is None else vars(self._originals[at])
            make(target, node.kind, edit, {key: originals.get(id(x), x) for key, x in contents.items()})


def _snapshots(container: Any) -> Iterator[Node]:
    name, kind = f"the {type(container).__name__} argument", kinds.kind_of(container)
    if isinstance(container, MutableMapping) and kind is not kinds.DICT:
        yield Node(container, name, kinds.MAPPING, dict(container), is_whole=True)
        return
    yield Node(container, name, kind, kind.contents(container), is_whole=True)
    if (attributes := kinds.attributes_of(container)) is not None:
        yield Node(attributes, name, kinds.DICT, dict(attributes), prefix=f"{name}'s ")
