"""Gives each leaf of a pytree its spec, from a tree of specs in which one may stand for a whole subtree."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import children_with_keys, is_registered, tree_is_leaf, tree_leaves
from funcpar.capture.names import accessor, subscript
from funcpar.core.containers import is_plain_container
from funcpar.core.meta import Meta
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError


def spread(specs: Any, tree: Any, root: str, option: str) -> Iterator[P | None]:
    """Yields the spec of each leaf of `tree`. In errors, `root` names the tree and `option` the specs."""
    if specs is None or isinstance(specs, P):
        yield from (specs for _ in tree_leaves(tree))
        return
    if not (is_registered(specs) or is_plain_container(specs)):
        raise ArgumentTypeError(
            f"{option} for '{root}' is {specs!r}, which is no spec. Write P(...), or None."
        )
    if tree_is_leaf(tree):
        if not is_plain_container(tree):
            raise ArgumentError(
                f"{option} does not match the structure of '{root}': it has a {type(specs).__name__} of "
                f"specs where the value is one {type(tree).__name__}. Give one P(...) there."
            )
        yield None  # a container is a leaf only if it holds no tensor, so its specs do not matter
        return

    children = children_by_accessor(tree)
    child_specs = entries_by_accessor(specs, tree, children)
    extra = [key for key in child_specs if key not in children]
    missing = [key for key in children if key not in child_specs]
    if extra or missing:
        if extra:
            fault = f"has a spec for {root}{extra[0]}, which does not exist"
        else:
            fault = f"has none for {root}{missing[0]}"
        raise ArgumentError(
            f"{option} does not match the structure of '{root}': it {fault}. Give one entry for each item "
            "(None leaves it to the planner), or one spec for the whole."
        )
    for key, child in children.items():
        yield from spread(child_specs[key], child, root + key, option)


def children_by_accessor(container: Any) -> dict[str, Any]:
    """A container's children, each under the text that selects it, such as `["wte"]` or `.loss`."""
    return {accessor(key): child for key, child in children_with_keys(container)}


def entries_by_accessor(specs: Any, tree: Any, children: dict[str, Any]) -> dict[str, Any]:
    """The children of `specs`, each under the accessor of the child of `tree` that it is meant for."""
    given = children_by_accessor(specs)
    attributes = [key for key in children if key.startswith(".")]

    # A sequence of specs may stand for a named tuple.
    if isinstance(specs, tuple | list) and isinstance(tree, tuple | list) and len(given) == len(children):
        return dict(zip(children, given.values()))
    # A dict of specs may stand for an object, with its keys for the attributes.
    if isinstance(specs, Mapping):
        as_attribute = {subscript(key.removeprefix(".")): key for key in attributes}
        given = {key if key in children else as_attribute.get(key, key): spec for key, spec in given.items()}
    if is_registered(tree):
        return given

    # An attribute needs no spec if it holds no tensor, or if it belongs to a mapping, beside the items.
    for key in attributes:
        if not _holds_tensor(children[key]):
            given[key] = None
        elif isinstance(tree, Mapping):
            given.setdefault(key, None)
    return given


def _holds_tensor(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor | Meta) for leaf in tree_leaves(tree))
