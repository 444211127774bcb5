"""Flattens and rebuilds pytrees in every call. PyTorch's own functions would take most of a call's time."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import TreeSpec, tree_flatten, tree_unflatten

TreeBuilder = Callable[[Iterator[Any]], Any]
"""Makes a tree of one structure, with as many leaves as it needs from an iterator."""


def flatten(tree: Any, leaves: list[Any], structure: list[Any]) -> None:
    """Appends the tree's leaves to `leaves`, in `tree_flatten`'s order, and a description of its containers
    to `structure`. Two trees get equal descriptions if, and only if, they have the same structure."""
    container = type(tree)
    if container is dict or container is OrderedDict:
        structure += container, len(leaves), list(tree)
        children = tree.values()
    elif container is tuple or container is list:
        structure += container, len(leaves), len(tree)
        children = tree
    else:
        its_leaves, its_spec = tree_flatten(tree)
        structure += len(leaves), its_spec
        leaves += its_leaves
        return

    if all(issubclass(each, Tensor) for each in set(map(type, children))):
        leaves += children
    else:
        for child in children:
            if isinstance(child, Tensor):
                leaves.append(child)
            else:
                flatten(child, leaves, structure)
    structure.append(len(leaves))


def tree_builder(spec: TreeSpec) -> TreeBuilder:
    """A function that does what `tree_unflatten` does for this one structure."""
    if spec.is_leaf():
        return next
    container = spec.type
    if container not in (dict, tuple, list):
        return lambda leaves: tree_unflatten(list(itertools.islice(leaves, spec.num_leaves)), spec)

    builders = [tree_builder(spec.child(index)) for index in range(spec.num_children)]
    if container is not dict:
        return lambda leaves: container([build(leaves) for build in builders])
    keys = spec.context
    if all(build is next for build in builders):
        return lambda leaves: dict(zip(keys, leaves))
    return lambda leaves: {key: build(leaves) for key, build in zip(keys, builders)}
