"""Opens the containers of users' trees one level at a time, and closes them again."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from funcpar._torch.pytree import (
    is_registered,
    tree_flatten,
    tree_flatten_with_path,
    tree_is_leaf,
    tree_unflatten,
)


def state_of(node: Any) -> Any:
    """A module, an optimizer or a scheduler stands for its state dict."""
    stateful = not isinstance(node, type | Mapping) and callable(getattr(node, "state_dict", None))
    return node.state_dict() if stateful else node


def is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple | deque)


def items_of(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, position or attribute; None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, torch.Size):
        return None
    if is_sequence(node):
        return dict(enumerate(node))
    if tree_is_leaf(node):
        return None
    steps = tree_flatten_with_path(node, lambda x: x is not node)[0]
    return {_key(step): child for (step,), child in steps}


def _key(step: Any) -> Any:
    return next((getattr(step, name) for name in ("key", "name", "idx") if hasattr(step, name)), str(step))


def rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    """A container of `node`'s type with these items. Only a mapping may get other keys."""
    if isinstance(node, dict):
        new = copy.copy(node)  # keeps a default factory, and the versions that a module's state dict carries
        for key, item in items.items():
            new[key] = item
        return new
    if is_registered(node) or not (isinstance(node, Mapping) or is_sequence(node)):
        return tree_unflatten(list(items.values()), tree_flatten(node, lambda x: x is not node)[1])
    return items if isinstance(node, Mapping) else type(node)(items.values())


def leaves_of(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, with the keys that lead to it."""
    if (items := items_of(node)) is None:
        yield path, node
    else:
        for key, item in items.items():
            yield from leaves_of(item, (*path, key))


def holds(node: Any, kind: Any) -> bool:
    return any(isinstance(leaf, kind) for _, leaf in leaves_of(node))


def shown(root: str, path: tuple[Any, ...]) -> str:
    """As in `like["model"][0]`."""
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)
