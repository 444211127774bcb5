"""Takes the containers of users' trees apart one level at a time, and puts them together again."""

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

Keys = tuple[Any, ...]
"""The keys, positions and attribute names that lead from a tree's root to one of its nodes."""


def state_of(node: Any) -> Any:
    """Returns the state dict of a module, an optimizer or a scheduler, and any other node as it is."""
    has_state = not isinstance(node, type | Mapping) and callable(getattr(node, "state_dict", None))
    return node.state_dict() if has_state else node


def is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple | deque)


def items_of(node: Any) -> dict[Any, Any] | None:
    """Returns a container's items by key, position or attribute name. For a leaf it returns None."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, torch.Size):
        return None
    if is_sequence(node):
        return dict(enumerate(node))
    if tree_is_leaf(node):
        return None
    children, _ = tree_flatten_with_path(node, lambda child: child is not node)
    return {_plain_key(key): child for (key,), child in children}


def _plain_key(pytree_key: Any) -> Any:
    for attribute in ("key", "name", "idx"):
        if hasattr(pytree_key, attribute):
            return getattr(pytree_key, attribute)
    return str(pytree_key)


def with_items(node: Any, items: dict[Any, Any]) -> Any:
    """Returns a container of the same type as `node`, with these items. Only a mapping may get new keys."""
    if isinstance(node, dict):
        new = copy.copy(node)  # keeps a default factory, and the versions that a module's state dict carries
        for key, item in items.items():
            new[key] = item
        return new
    if is_registered(node) or not (isinstance(node, Mapping) or is_sequence(node)):
        _, structure = tree_flatten(node, lambda child: child is not node)
        return tree_unflatten(list(items.values()), structure)
    return items if isinstance(node, Mapping) else type(node)(items.values())


def leaves_of(node: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yields each leaf with the keys that lead to it."""
    items = items_of(node)
    if items is None:
        yield path, node
        return
    for key, item in items.items():
        yield from leaves_of(item, (*path, key))


def has_leaf(node: Any, leaf_type: Any) -> bool:
    """Returns whether the tree has a leaf of this type, or is one."""
    return any(isinstance(leaf, leaf_type) for _, leaf in leaves_of(node))


def show_path(root: str, path: Keys) -> str:
    """Writes a path as the user would index it, such as `like["model"][0]`."""
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)
