"""The memory limit of a call that was given none: the device's memory, less what its plan cannot count."""

import dataclasses
import math
from collections.abc import Collection

import torch

from funcpar.api.planning.boundary import Boundary
from funcpar.core.hardware import Hardware, is_gpu
from funcpar.core.layout import Grid
from funcpar.planner import Request

_CONTEXT_BYTES, _CONTEXT_MAX_SHARE = 768 << 20, 0.15
"""The CUDA context, with the code and the workspaces of its libraries. A small card's is smaller."""
_FIRST_COMMUNICATOR_SHARE, _NEXT_COMMUNICATOR_SHARE = 0.04, 0.01
"""NCCL's buffers grow with a card's links, and so roughly with its memory. Among eight H100s, an all-to-all
takes about 3 GiB, and a communicator without one under 1 GiB."""
_MIN_GAPS_SHARE, _MAX_GAPS_SHARE, _SMALL_GAPS_SHARE = 0.1, 0.25, 0.05
"""The part of the caching allocator's memory that is lost in gaps between live tensors. It is about the size
of the largest buffer, whose block smaller tensors take over and keep from being freed, and a little more."""

_MOMENTS, _PASSING_COPIES = 2, 1
"""The tensors like a trained parameter that a loop holds beside the plan's. The passing one is the last
call's gradient, if gradients accumulate or are zeroed after forward. In the optimizer's step it is the
temporary of `torch.optim`'s ops on lists."""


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
    """The bytes of a card that the CUDA context and NCCL leave to PyTorch's allocator."""
    context = min(_CONTEXT_BYTES, _CONTEXT_MAX_SHARE * card)
    # Each set of axes that a collective may span has a communicator of its own.
    communicators = 2 ** sum(size > 1 for size in grid) - 1
    nccl_share = 0.0
    if communicators:
        nccl_share = _FIRST_COMMUNICATOR_SHARE + _NEXT_COMMUNICATOR_SHARE * (communicators - 1)
    return int(card - context - nccl_share * card)


def with_default_room(boundary: Boundary, device: torch.device, trained: Collection[int] | None) -> Boundary:
    """The boundary of a call without a limit, asking for all the room that it may need beside its plan.

    The request as it came, with room for the moments alone, becomes the last resort. `trained` are the inputs
    that an optimizer outside the plan updates, or None if the function is no module.
    """
    request, captured = boundary.request, boundary.captured
    limit = default_limit(request.hardware, request.grid, device, _largest_buffer(request))
    roomy = dataclasses.replace(request, memory_limit=limit)
    if trained is not None:
        request = dataclasses.replace(request, copies_of_inputs=dict.fromkeys(trained, _MOMENTS))
        # The loop's variable keeps the last call's results until this call returns. A cotangent cannot exist
        # before then, but the search counts it from the start, so its result needs no more room.
        results = range(len(request.outputs))[captured.results]
        roomy = dataclasses.replace(
            roomy,
            copies_of_inputs=dict.fromkeys(trained, _MOMENTS + _PASSING_COPIES),
            copies_of_outputs={at: 1 for at in results if at not in captured.pullback.seeds},
        )
    return dataclasses.replace(boundary, request=roomy, last_resort=request)


def _largest_buffer(request: Request) -> float:
    """The bytes on one device of the largest tensor that the call makes, if the plan splits it fully."""
    graph = request.graph
    made = (value for node in graph.nodes if not node.is_view for value in node.results)
    return max((graph.values[value].nbytes for value in made), default=0) / math.prod(request.grid)
