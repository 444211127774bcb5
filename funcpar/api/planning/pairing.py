"""Pairs a function's results with the arguments that they look like, such as new parameters with old ones.

A result without a spec takes its partner's layout, so that a loop can pass it back in without moving it.
"""

from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_is_leaf
from funcpar.api.arguments import Arguments
from funcpar.api.spec_trees import children_by_accessor
from funcpar.capture.names import named_leaves
from funcpar.core.meta import Meta


def paired_arguments(result: Any, arguments: Arguments) -> dict[str, str]:
    """The name of each paired tensor of the result, with the name of its partner among the arguments.

    The whole result is paired with a whole argument that has the same structure, shapes and dtypes. Failing
    that, each of its children is. No argument is used twice.
    """
    unpaired = {name: _shapes(argument) for name, argument in arguments.by_name.items()}
    pairs = _take_partner("result", result, unpaired)
    if not pairs and not tree_is_leaf(result):
        for accessor, child in children_by_accessor(result).items():
            pairs |= _take_partner(f"result{accessor}", child, unpaired)
    return pairs


def _take_partner(name: str, tree: Any, unpaired: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Removes the first argument that looks like `tree` from `unpaired`, and pairs their tensors."""
    shapes = _shapes(tree)
    for argument_name, argument_shapes in unpaired.items():
        if argument_shapes == shapes:
            del unpaired[argument_name]
            return {name + path: argument_name + path for path in shapes}
    return {}


def _shapes(tree: Any) -> dict[str, Any]:
    """The shape and the dtype of each tensor, by its path within the tree."""
    return {
        path: (tuple(leaf.shape), leaf.dtype)
        for path, leaf in named_leaves(tree, "")
        if isinstance(leaf, Tensor | Meta)
    }
