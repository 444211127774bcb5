"""Refuses a program in which a sparse tensor would have to be split, sent or held by a DTensor."""

import torch

from funcpar.capture.sparse import ADVICE, MAKES_DENSE, MAKES_SPARSE
from funcpar.errors import CaptureError
from funcpar.ir.timeline.tasks import Tasks
from funcpar.rules.notation import Call


def check_sparse_values(tasks: Tasks, is_simulated: bool) -> None:
    """Raises if a timeline splits a sparse value, or returns one on real ranks."""
    sparse: set[int] = set()
    for node in tasks.graph.nodes:
        passes_on = node.call.op is not MAKES_DENSE and not sparse.isdisjoint(node.operands)
        if passes_on or _makes_sparse(node.call):
            sparse.update(node.results)
    if not sparse:
        return
    is_split = any(value in sparse and not layout.is_replicated for value, layout in tasks.slots)
    is_returned = any(tasks.slots[output].value in sparse for output in tasks.outputs)
    if is_split or (is_returned and not is_simulated):
        raise CaptureError(f"A result or a gradient is a sparse tensor, which cannot be sharded. {ADVICE}")


def _makes_sparse(call: Call) -> bool:
    return call.op is MAKES_SPARSE or (
        call.op is torch.ops.aten._embedding_bag_backward.default and call.sparse
    )
