"""Names the leaves of pytrees, and spreads spec prefixes over them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import (
    children_with_keys,
    is_registered,
    tree_flatten_with_path,
    tree_is_leaf,
    tree_leaves,
)
from funcpar.core.containers import is_plain_container
from funcpar.core.meta import Meta
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError


def _step(key: Any) -> str:
    name = getattr(key, "key", None)
    return _subscript(name) if isinstance(name, str) else str(key)


def _subscript(name: str) -> str:
    return f"[{json.dumps(name, ensure_ascii=False)}]"


def named_leaves(tree: Any, root: str) -> list[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `params["wte"]`."""
    return [(root + "".join(map(_step, path)), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


def children(tree: Any) -> dict[str, Any] | None:
    """A container's items by the step to each; None for a leaf."""
    return None if tree_is_leaf(tree) else _by_step(tree)


def _by_step(container: Any) -> dict[str, Any]:
    return {_step(key): child for key, child in children_with_keys(container)}


def _holds_tensor(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor | Meta) for leaf in tree_leaves(tree))


def _entries(specs: Any, tree: Any, wanted: dict[str, Any]) -> dict[str, Any]:
    """The children of `specs`, by the steps to the children of `tree` that they are for."""
    given = _by_step(specs)
    # A sequence of specs may stand for a named tuple, and a dict for any container with those keys or fields.
    if isinstance(specs, tuple | list) and isinstance(tree, tuple | list) and len(given) == len(wanted):
        return dict(zip(wanted, given.values()))
    if isinstance(specs, Mapping):
        fields = {_subscript(step[1:]): step for step in wanted if step.startswith(".")}
        given = {step if step in wanted else fields.get(step, step): spec for step, spec in given.items()}
    if is_registered(tree):
        return given
    # Attributes that hold no tensor need no entry. Nor do a mapping's, which a dict of specs leaves out.
    attributes = [step for step in wanted if step.startswith(".")]
    optional = [step for step in attributes if isinstance(tree, Mapping) or not _holds_tensor(wanted[step])]
    return given | {step: None for step in optional if step not in given or not _holds_tensor(wanted[step])}


def spread(specs: Any, tree: Any, root: str, option: str) -> Iterator[P | None]:
    """The spec of each leaf of `tree`, from a prefix of it. `option` names the specs in errors."""
    if specs is None or isinstance(specs, P):
        yield from (specs for _ in named_leaves(tree, root))
        return
    if not (is_registered(specs) or is_plain_container(specs)):
        raise ArgumentTypeError(
            f"{option} for '{root}' is {specs!r}, which is no spec. Write P(...), or None."
        )
    if (wanted := children(tree)) is None:
        if is_plain_container(tree):  # it holds no tensor, so no spec matters
            yield None
            return
        raise ArgumentError(
            f"{option} does not match the structure of '{root}': it has a {type(specs).__name__} of specs "
            f"where the value is one {type(tree).__name__}. Give one P(...) there."
        )
    given = _entries(specs, tree, wanted)
    if given.keys() != wanted.keys():
        extra, missing = (
            [key for key in given if key not in wanted],
            [key for key in wanted if key not in given],
        )
        fault = (
            f"has a spec for {root}{extra[0]}, which does not exist"
            if extra
            else f"has none for {root}{missing[0]}"
        )
        raise ArgumentError(
            f"{option} does not match the structure of '{root}': it {fault}. Give one entry for each item "
            "(None leaves it to the planner), or one spec for the whole."
        )
    for key, child in wanted.items():
        yield from spread(given[key], child, root + key, option)
