"""What tracing a backward pass needs. Autograd numbers its nodes, but has no public name for that."""

from torch import _C, Tensor, autograd
from torch.autograd.graph import Node

from funcpar._torch.tracing import in_backward

ACCUMULATES = 2**64 - 1
"""The number of every node that stores a leaf's `.grad`."""


def newest_node() -> int:
    """The number of the node made last. An op's node is made just before the op runs."""
    return autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]


def running_node() -> int | None:
    """The number of the node whose backward is running, if any."""
    node = _C._current_autograd_node()
    return None if node is None or not in_backward() else node._sequence_nr()


def runs_write_to_view() -> bool:
    """Whether the running node is the backward of an in-place op on a view."""
    return type(_C._current_autograd_node()).__name__ == "CopySlices"


def nodes_behind(outputs: list[Tensor]) -> set[int]:
    """The numbers of the nodes that a backward pass from the outputs runs."""
    nodes: list[Node] = list({x.grad_fn for x in outputs if x.grad_fn})
    seen = set(nodes)
    for node in nodes:
        fresh = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= fresh
        nodes += fresh
    return {node._sequence_nr() for node in nodes}  # type: ignore[attr-defined]
