"""Flattens and maps pytrees, with the private registry that `torch.func` and `torch.export` use.

These functions also open the plain containers of `core/containers.py`, such as dataclasses, if they hold a
tensor. One that holds none is a leaf. Users' classes stay out of PyTorch's registry, since that would change
what `torch.func` does with them: a `TreeSpec` lists all of them as the one type `_Plain`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils._pytree import (
    SUPPORTED_NODES,
    GetAttrKey,
    MappingKey,
    SequenceKey,
    TreeSpec,
    _get_node_type,
    keystr,
    register_pytree_node,
    tree_unflatten,
)
from torch.utils._pytree import tree_flatten as _flatten_registered

from funcpar.core.containers import is_plain_container, is_tensor_like, put_together, take_apart

__all__ = [
    "TreeSpec",
    "children_with_keys",
    "contents",
    "is_registered",
    "keystr",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_is_leaf",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

IsLeaf = Callable[[Any], bool] | None
KeyPath = tuple[Any, ...]

_LEAF = _flatten_registered(None)[1]


class _Plain:
    """The type of a plain container's node. It has no instances."""


register_pytree_node(_Plain, take_apart, put_together, serialized_type_name="funcpar.Plain")


def is_registered(tree: Any) -> bool:
    """Returns whether PyTorch's own pytree functions open this container."""
    return _get_node_type(tree) in SUPPORTED_NODES


def contents(tree: Any) -> list[Any] | None:
    """Returns the leaves under all containers, with tensors or without, or None if the tree has a cycle."""
    found: list[Any] = []
    enclosing: set[int] = set()

    def visit(node: Any) -> bool:
        if handler := SUPPORTED_NODES.get(_get_node_type(node)):
            children = handler.flatten_fn(node)[0]
        elif is_plain_container(node):
            children = take_apart(node)[0]
        else:
            found.append(node)
            return True
        if id(node) in enclosing:
            return False
        enclosing.add(id(node))
        is_finite = all(map(visit, children))
        enclosing.remove(id(node))
        return is_finite

    return found if visit(tree) else None


def _node_type(tree: Any, is_leaf: IsLeaf) -> Any:
    """Returns the type under which the registry opens `tree`, or None for a leaf."""
    if is_leaf and is_leaf(tree):
        return None
    if (kind := _get_node_type(tree)) in SUPPORTED_NODES:
        return kind
    if not is_plain_container(tree):
        return None
    holds_tensor = any(is_tensor_like(type(leaf)) for leaf in contents(tree) or ())
    return _Plain if holds_tensor else None


def tree_is_leaf(tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Returns whether flattening would leave this value whole."""
    return _node_type(tree, is_leaf) is None


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """Returns a tree's leaves, and the structure that `tree_unflatten` puts them back into."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, is_leaf, leaves)


def _flatten(tree: Any, is_leaf: IsLeaf, leaves: list[Any]) -> TreeSpec:
    if (kind := _node_type(tree, is_leaf)) is None:
        leaves.append(tree)
        return _LEAF
    children, context = SUPPORTED_NODES[kind].flatten_fn(tree)
    return TreeSpec(kind, context, [_flatten(child, is_leaf, leaves) for child in children])


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Returns a tree's leaves, in the order of `tree_flatten`."""
    if (kind := _node_type(tree, is_leaf)) is None:
        return [tree]
    children, _ = SUPPORTED_NODES[kind].flatten_fn(tree)
    return [leaf for child in children for leaf in tree_leaves(child, is_leaf)]


def children_with_keys(container: Any) -> list[tuple[Any, Any]]:
    """Returns each child of a registered or a plain container, as a pair of its key and itself."""
    if handler := SUPPORTED_NODES.get(_get_node_type(container)):
        if handler.flatten_with_keys_fn:
            return handler.flatten_with_keys_fn(container)[0]
        return [(SequenceKey(index), child) for index, child in enumerate(handler.flatten_fn(container)[0])]
    children, structure = take_apart(container)
    item_key = MappingKey if isinstance(container, Mapping) else SequenceKey
    keys = [*map(item_key, structure.keys), *map(GetAttrKey, structure.attributes)]
    return list(zip(keys, children))


def tree_flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """Returns each leaf of a tree with the keys that lead to it, and the tree's structure."""
    return list(_with_paths(tree, is_leaf, ())), tree_flatten(tree, is_leaf)[1]


def _with_paths(tree: Any, is_leaf: IsLeaf, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if tree_is_leaf(tree, is_leaf):
        yield path, tree
        return
    for key, child in children_with_keys(tree):
        yield from _with_paths(child, is_leaf, (*path, key))


def tree_map(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a tree of the same structure, with `fn` applied to each leaf."""
    leaves, structure = tree_flatten(tree)
    return tree_unflatten(list(map(fn, leaves)), structure)


def tree_map_only(kind: Any, fn: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `fn` to the leaves that are instances of `kind`, and keeps the others."""
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, kind) else leaf, tree)
