"""Pairs a function's results with the arguments that they look like, such as new parameters with old ones.

A result without a spec takes its partner's layout, so that a loop can pass it back in without moving it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_is_leaf
from funcpar.api.arguments import Arguments
from funcpar.api.spec_trees import children_by_accessor
from funcpar.capture.names import named_leaves
from funcpar.core.meta import Meta


def paired_arguments(result: Any, arguments: Arguments, metas: Mapping[str, Meta]) -> dict[str, str]:
    """The name of each paired tensor of the result, with the name of its partner among the arguments.

    The whole result is paired with a whole argument that has the same structure, shapes and dtypes. Failing
    that, each of its children is. No argument is used twice.

    Args:
        metas: The graph's input for each of the arguments' tensors, by name. A symbolic size is the same
            only as itself.
    """
    unpaired = {}
    for name, argument in arguments.by_name.items():
        paths = [path for path, leaf in named_leaves(argument, "") if isinstance(leaf, Tensor)]
        unpaired[name] = {path: _type_of(metas[name + path]) for path in paths}
    pairs = _take_partner("result", result, unpaired)
    if not pairs and not tree_is_leaf(result):
        for accessor, child in children_by_accessor(result).items():
            pairs |= _take_partner(f"result{accessor}", child, unpaired)
    return pairs


def _take_partner(name: str, tree: Any, unpaired: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Removes the first argument that looks like `tree` from `unpaired`, and pairs their tensors."""
    shapes = {path: _type_of(leaf) for path, leaf in named_leaves(tree, "") if isinstance(leaf, Meta)}
    for argument_name, argument_shapes in unpaired.items():
        if argument_shapes == shapes:
            del unpaired[argument_name]
            return {name + path: argument_name + path for path in shapes}
    return {}


def _type_of(meta: Meta) -> tuple[Any, ...]:
    return meta.template, meta.dtype
