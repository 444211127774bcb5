"""Names the entries that a program's fx nodes have in their `meta`, for the passes that follow."""

from typing import Any

from torch import fx

from funcpar.lower.wrappers import Function, named

EAGER = "eager"
"""The key in an fx node's `meta` that says whether the node must not be compiled."""
VIEW = "view"
"""The key that says whether the node is too cheap to be worth compiling."""
SECOND_RUN = "second run"
"""The key that says whether the node recomputes a part of a checkpointed block."""
CALL = "call"
"""The key of the `Call` on whole tensors that the node carries out on this rank's pieces."""
KERNEL = "kernel"
"""The key of the function before any wrapping, on a fused op's node on a GPU that takes only its operands
and constants."""
VALUE = "value"
"""The key of the `Meta` of the whole tensor, on a node whose piece of it is an operand."""


def write_eager_call(program: fx.Graph, function: Function, name: str, *args: Any) -> fx.Node:
    return mark_eager(program.call_function(named(function, name), args))


def mark_eager(node: fx.Node) -> fx.Node:
    node.meta[EAGER] = True
    return node
