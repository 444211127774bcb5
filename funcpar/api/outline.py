"""Flattens and rebuilds pytrees for a cached call. PyTorch's own functions would take most of its time."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import TreeSpec, tree_flatten, tree_unflatten
from funcpar.core.containers import is_plain_container


def flatten(tree: Any, leaves: list[Any], outline: list[Any]) -> None:
    """Appends the leaves in `tree_flatten`'s order. Equal outlines mean equal structures."""
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        outline += kind, len(leaves), list(tree)
        items = tree.values()
    elif kind is tuple or kind is list:
        outline += kind, len(leaves), len(tree)
        items = tree
    else:
        found, structure = tree_flatten(tree)
        outline += len(leaves), structure
        leaves += found
        return
    if all(issubclass(each, Tensor) for each in set(map(type, items))):
        leaves += items
    else:
        for item in items:
            leaves.append(item) if isinstance(item, Tensor) else flatten(item, leaves, outline)
    outline.append(len(leaves))


def builder(structure: TreeSpec) -> Callable[[Iterator[Any]], Any]:
    """The function that takes the tree's leaves from an iterator, as `tree_unflatten` would."""
    if structure.is_leaf():
        return next
    kind, children = structure.type, [structure.child(i) for i in range(structure.num_children)]
    if kind not in (dict, tuple, list):
        return lambda leaves: tree_unflatten(list(itertools.islice(leaves, structure.num_leaves)), structure)
    keys, builders = structure.context, list(map(builder, children))
    if kind is dict and all(build is next for build in builders):
        return lambda leaves: dict(zip(keys, leaves))
    if kind is dict:
        return lambda leaves: {key: build(leaves) for key, build in zip(keys, builders)}
    return lambda leaves: kind([build(leaves) for build in builders])


def fresh(leaf: Any) -> Any:
    """A static result for one call. A container that holds no tensor is copied, as the caller may edit it."""
    return copy.deepcopy(leaf) if is_plain_container(leaf) else leaf
