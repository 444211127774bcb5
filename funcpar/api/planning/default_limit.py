"""The memory limit of a call that was given none: the device's memory, less what its plan cannot count."""

import dataclasses
import math
from collections.abc import Collection

import torch

from funcpar.api.planning.query import PlanQuery
from funcpar.core.hardware import Hardware, is_gpu
from funcpar.core.layout import Grid
from funcpar.ir.graph import Graph

# The CUDA context, with the code and the workspaces of its libraries. A small card's is smaller.
_CONTEXT_BYTES = 768 << 20
_CONTEXT_MAX_SHARE = 0.15

# NCCL's buffers grow with a card's links, and so roughly with its memory. Among eight H100s, a communicator
# takes about 3 GiB if it runs an all-to-all, and otherwise under 1 GiB.
_FIRST_COMMUNICATOR_SHARE = 0.04
_NEXT_COMMUNICATOR_SHARE = 0.01

# The caching allocator loses memory in gaps between live tensors. That is about the size of the largest
# buffer, whose block smaller tensors take over and keep from being freed, and a small share more.
_SMALL_GAPS_SHARE = 0.05
_MIN_GAPS_SHARE = 0.1
_MAX_GAPS_SHARE = 0.25

# Beside the plan's tensors, a loop holds some with the size of each trained parameter: Adam's moments, and
# one that comes and goes. During the call that is the last gradient, if gradients accumulate or are zeroed
# after forward. During the optimizer's step it is the temporary of `torch.optim`'s ops on lists.
ADAMS_MOMENTS = 2
_PASSING_COPIES = 1


def default_limit(hardware: Hardware, grid: Grid, device: torch.device, largest_buffer: float = 0) -> int:
    """The bytes that tensors can take on one device without running out of memory."""
    if device.type != "cuda" and not is_gpu(hardware):
        return hardware.memory
    available = allocator_memory(hardware.memory, grid)
    if device.type == "cuda" and torch.cuda.is_available():
        card = torch.cuda.get_device_properties(device).total_memory
        if (fraction := torch.cuda.get_per_process_memory_fraction(device.index)) < 1:
            available = min(available, int(fraction * card))
    gaps = _SMALL_GAPS_SHARE * available + largest_buffer
    gaps = min(max(gaps, _MIN_GAPS_SHARE * available), _MAX_GAPS_SHARE * available)
    return max(int(available - gaps), 1)


def allocator_memory(card: int, grid: Grid) -> int:
    """The bytes that the CUDA context and NCCL leave to PyTorch's allocator, on a card of `card` bytes."""
    context = min(_CONTEXT_BYTES, _CONTEXT_MAX_SHARE * card)
    # Each set of axes that a collective may span has a communicator of its own.
    split_axes = [size for size in grid if size > 1]
    communicators = 2 ** len(split_axes) - 1
    nccl_share = 0.0
    if communicators:
        nccl_share = _FIRST_COMMUNICATOR_SHARE + _NEXT_COMMUNICATOR_SHARE * (communicators - 1)
    return int(card - context - nccl_share * card)


def with_default_room(
    query: PlanQuery, trained: Collection[int] | None, copies: int | None = None
) -> PlanQuery:
    """The query of a call without a memory limit, made to leave all the room that it may need beside its
    plan. Its request as it came, with room for Adam's moments alone, becomes the last resort.

    Args:
        trained: If the function is a module's, the positions of the inputs that an optimizer trains.
        copies: How many copies of those the loop holds, if it is known to differ from Adam's moments.
    """
    copies = ADAMS_MOMENTS if copies is None else copies
    tight = query.request
    hardware, grid, device = tight.hardware, tight.grid, query.traced.target.planned_for

    def limit_for(graph: Graph) -> int:
        return default_limit(hardware, grid, device, _largest_buffer(graph) / math.prod(grid))

    roomy = dataclasses.replace(tight, memory_limit=limit_for(tight.graph), limit_with_loops=limit_for)
    if trained is not None:
        tight = dataclasses.replace(tight, copies_of_inputs=dict.fromkeys(trained, copies))
        # The loop's variable keeps the last call's results until this call returns. A cotangent cannot exist
        # before then, but the search counts it from the start, so its result needs no more room.
        with_cotangent = {each.cotangent_of for each in query.signature.cotangents}
        results = [each.position for each in query.signature.results if each.position not in with_cotangent]
        # A result that takes a donated argument's place is that argument in the next call.
        results = [position for position in results if tight.outputs[position].like not in tight.donated]
        roomy = dataclasses.replace(
            roomy,
            copies_of_inputs=dict.fromkeys(trained, copies + _PASSING_COPIES),
            copies_of_outputs=dict.fromkeys(results, 1),
        )
    return dataclasses.replace(query, request=roomy, last_resort=tight)


def _largest_buffer(graph: Graph) -> int:
    """The bytes, on all devices together, of the largest tensor or slice that the call makes."""
    made = (value for node in graph.nodes if not node.is_view for value in node.results)
    return max(map(graph.bytes_in_turn, made), default=0)
