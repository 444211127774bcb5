"""Reads the sequence numbers of autograd's nodes, which match a backward op with its forward op. They have no
public name."""

from torch import _C, Tensor, autograd

from funcpar._torch.autograd import earlier_nodes
from funcpar._torch.tracing import in_backward

ACCUMULATES = 2**64 - 1
"""The sequence number that all nodes share which store a leaf's `.grad`."""


def newest_node() -> int:
    """Returns the number of the autograd node that was made last. An op's node is made just before the op
    runs."""
    return autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]


def running_node() -> int | None:
    """Returns the number of the autograd node whose backward is running, or None."""
    node = _C._current_autograd_node()
    return None if node is None or not in_backward() else node._sequence_nr()


def runs_write_to_view() -> bool:
    """Returns whether the running autograd node is the backward of an in-place op on a view."""
    return type(_C._current_autograd_node()).__name__ == "CopySlices"


def nodes_behind(outputs: list[Tensor]) -> set[int]:
    """Returns the numbers of the autograd nodes that a backward pass from the outputs runs."""
    grad_fns = {output.grad_fn for output in outputs if output.grad_fn}
    return {node._sequence_nr() for node in (*grad_fns, *earlier_nodes(grad_fns))}  # type: ignore[attr-defined]
