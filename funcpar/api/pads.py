"""Reads the `pad` of `from_local`: a tree of numbers, in which one may stand for a whole subtree."""

import cmath
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import is_registered, tree_is_leaf, tree_leaves
from funcpar.api.spec_trees import children_by_accessor, entries_by_accessor
from funcpar.core.containers import is_plain_container
from funcpar.errors import ArgumentError, ArgumentTypeError


def spread_pads(pad: Any, tree: Any, root: str) -> Iterator[Any]:
    """Yields the pad of each leaf of `tree`, or None if it has none. `root` names the tree in errors.

    A mapping of pads may leave keys out, and may have keys that the tree's mapping lacks. So one serves for
    batches with and without labels.
    """
    if not (is_registered(pad) or is_plain_container(pad)):
        yield from (pad for _ in tree_leaves(tree))
        return
    if tree_is_leaf(tree):
        yield pad  # `pad_value` refuses it if the leaf is a tensor
        return
    children = children_by_accessor(tree)
    child_pads = entries_by_accessor(pad, tree, children)
    are_mappings = isinstance(pad, Mapping) and isinstance(tree, Mapping)
    extra = [key for key in child_pads if key not in children]
    if extra and not are_mappings:
        raise ArgumentError(
            f"from_local's pad has a value for {root}{extra[0]}, which does not exist. Give pad the "
            f"structure of '{root}', or one number for the whole."
        )
    for key, child in children.items():
        # A mapping that only wraps another has that as an attribute, and no items of its own.
        holds_the_items = are_mappings and isinstance(child, Mapping) and key.startswith(".")
        child_pad = pad if holds_the_items and child.keys() == tree.keys() else child_pads.get(key)
        yield from spread_pads(child_pad, child, root + key)


def pad_value(pad: Any, dtype: torch.dtype, path: str) -> complex:
    """Returns the Python number that `pad` becomes in this dtype. Only a floating dtype may round it."""
    if getattr(pad, "ndim", None) == 0:  # a tensor, or a number of NumPy's
        pad = pad.item()
    if not isinstance(pad, int | float | complex):
        kind = "tensor" if isinstance(pad, Tensor) else type(pad).__name__
        raise ArgumentTypeError(f"from_local's pad for '{path}' is a {kind}, but must be a number or None.")
    try:
        value = torch.tensor(pad, dtype=dtype, device="cpu").item()
    except (OverflowError, RuntimeError, TypeError, ValueError):
        fits = False
    else:
        may_round = dtype.is_floating_point or dtype.is_complex
        fits = cmath.isfinite(value) == cmath.isfinite(pad) if may_round else value == pad
    if not fits:
        raise ArgumentError(
            f"from_local's pad for '{path}' is {pad}, which {dtype} cannot hold. Give each tensor its own "
            'value, as in pad={"attention_mask": 0, "labels": -100}.'
        )
    return value
