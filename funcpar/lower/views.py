"""Removes needless views from a rank's program. Each costs the host a third of what a matmul's launch does.

The graph keeps them apart, since each may take a layout of its own. What is done here holds for any strides.
"""

from typing import Any

import torch
from torch import fx

from funcpar.lower.marks import CALL

aten = torch.ops.aten

_RESHAPE, _PERMUTE = aten.reshape.default, aten.permute.default
_PERMUTATIONS = (_PERMUTE, aten.transpose.int, aten.t.default)
WHOLE_VIEWS = (_RESHAPE, *_PERMUTATIONS, aten.unsqueeze.default, aten.squeeze.dim)
"""The views that show each element of their operand once."""


def with_fewer_views(program: fx.Graph) -> fx.Graph:
    """Shortens chains of views and merges equal ones. It changes the program in place, and returns it."""
    views = [node for node in program.nodes if node.target in WHOLE_VIEWS]
    first_of_kind: dict[Any, fx.Node] = {}
    for view in views:
        equal = _shortened(view)
        if equal is view:
            equal = first_of_kind.setdefault((view.target, view.args[0], repr(view.args[1:])), view)
        # An output stays an object of its own, so that the caller never gets an input or one tensor twice.
        view.replace_all_uses_with(equal, delete_user_cb=lambda user: user.op != "output")
    return without_unused_views(program)


def without_unused_views(program: fx.Graph) -> fx.Graph:
    for node in reversed(program.nodes):
        if node.target in WHOLE_VIEWS and not node.users:
            program.erase_node(node)
    return program


def _shortened(view: fx.Node) -> fx.Node:
    """Lets a view skip the one before it. Returns it, or the tensor that the two leave as it was."""
    inner = view.all_input_nodes[0]
    if view.target is _RESHAPE and inner.target is _RESHAPE:
        view.update_arg(0, inner.args[0])
    elif view.target in _PERMUTATIONS and inner.target in _PERMUTATIONS:
        source, inner_order = inner.all_input_nodes[0], _order(inner)
        order = [inner_order[dim] for dim in _order(view)]
        view.target, view.args = _PERMUTE, (source, order)
        if order == sorted(order):
            return source
    return view


def _order(permutation: fx.Node) -> list[int]:
    """Returns the dimensions of the operand, in the order that they have in the result."""
    order = list(range(permutation.meta[CALL].out.ndim))
    if permutation.target is aten.t.default:
        return order[::-1]
    args: Any = permutation.args
    if permutation.target is _PERMUTE:
        return [order[dim] for dim in args[1]]
    if order:  # A 0-dim tensor may be transposed too.
        _, first, second = args
        order[first], order[second] = order[second], order[first]
    return order
