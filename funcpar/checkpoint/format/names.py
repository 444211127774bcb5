"""Converts between a tree and the flat entries, with names such as `params.w`, that `.metadata` lists.

The names are those that `torch.distributed.checkpoint` (DCP) would give. Its flattening is not used, since it
opens neither tuples nor registered pytrees, and refuses a tree in which two entries would get one name.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from funcpar.checkpoint.trees import Keys, has_leaf, is_sequence, items_of


def flatten(tree: Any) -> tuple[dict[str, Any], dict[str, Keys]]:
    """Returns the tree's entries by name, and each name's path. A name that is taken gets a suffix.

    A path has a string for each dict and an integer for each list on the way to the entry.
    """
    entries: dict[str, Any] = {}
    paths: dict[str, Keys] = {}
    for path, value in _entries(tree, ()):
        parents, last = path[:-1], path[-1]
        prefix = "".join(f"{key}." for key in parents)
        name = _unused_name(f"{prefix}{last}", entries)
        if name != f"{prefix}{last}":
            last = name.removeprefix(prefix)
        entries[name] = value
        paths[name] = (*parents, last)
    return entries, paths


def unflatten(entries: dict[str, Any], paths: dict[str, Keys]) -> Any:
    """Returns the dicts and lists that the paths describe. An entry without a path goes at the top."""
    root: dict[Any, Any] = {}
    for name, value in entries.items():
        *parents, last = paths.get(name, (name,))
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = value
    return _with_lists(root)


def _entries(node: Any, path: Keys) -> Iterator[tuple[Keys, Any]]:
    items = items_of(node)
    is_list = is_sequence(node) and path != ()  # the root has to be a dict
    if items is None or (is_list and not _has_own_entries(node)):
        yield path or ("value",), node
        return
    taken: set[str] = set()
    for key, item in items.items():
        key_as_text = _unused_name(str(key), taken)
        taken.add(key_as_text)
        yield from _entries(item, (*path, key if is_list else key_as_text))


def _has_own_entries(node: Any) -> bool:
    """Returns whether a container's items get names of their own, as they would from DCP.

    A sequence is one entry, unless it holds a tensor, or is a list with a dict that has entries.
    """
    if isinstance(node, Mapping):
        return any(not isinstance(item, Mapping) or _has_own_entries(item) for item in node.values())
    if isinstance(node, list):
        return any(_has_own_entries(item) for item in node)
    return has_leaf(node, Tensor)


def _unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "~"
    return name


def _with_lists(node: Any) -> Any:
    """Turns each dict whose keys are integers into a list. A gap in it was an empty dict, which DCP drops."""
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node.get(position, {})) for position in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}
