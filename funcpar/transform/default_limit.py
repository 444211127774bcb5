"""The memory limit of a call that was given none: the device's memory, less what its plan cannot count."""

import dataclasses
from collections.abc import Collection

import torch

from funcpar.capture import Captured
from funcpar.hardware import Hardware, is_gpu
from funcpar.layout import Grid
from funcpar.planner import Request

_CONTEXT_BYTES, _CONTEXT_MAX_SHARE = 768 << 20, 0.15
"""The CUDA context, with the code and the workspaces of its libraries. A small card's is smaller."""
_FIRST_COMMUNICATOR_SHARE, _NEXT_COMMUNICATOR_SHARE = 0.04, 0.01
"""NCCL's buffers grow with a card's links, and so roughly with its memory. Among eight H100s, an all-to-all
takes about 3 GiB, and a communicator without one under 1 GiB."""
_FRAGMENTATION_SHARE = 0.1
"""The part of the caching allocator's memory that may be lost in gaps between live tensors."""

_COPIES_OF_A_TRAINED_PARAMETER = 3
"""Adam's two moments, and one more. During a call that is the last call's gradient, if gradients accumulate
or are zeroed after forward. During the optimizer's step it is the temporary of `torch.optim`'s list ops."""


def default_limit(hardware: Hardware, grid: Grid, device: torch.device) -> int:
    """The bytes that tensors can take on one device without running out of memory."""
    if device.type != "cuda" and not is_gpu(hardware):
        return hardware.memory
    available = allocator_memory(hardware.memory, grid)
    if device.type == "cuda" and torch.cuda.is_available():
        card = torch.cuda.get_device_properties(device).total_memory
        if (fraction := torch.cuda.get_per_process_memory_fraction(device.index)) < 1:
            available = min(available, int(fraction * card))
    return max(int(available * (1 - _FRAGMENTATION_SHARE)), 1)


def allocator_memory(card: int, grid: Grid) -> int:
    """The bytes of a card that the CUDA context and NCCL leave to PyTorch's allocator."""
    context = min(_CONTEXT_BYTES, _CONTEXT_MAX_SHARE * card)
    # Each set of axes that a collective may span has a communicator of its own.
    communicators = 2 ** sum(size > 1 for size in grid) - 1
    nccl_share = 0.0
    if communicators:
        nccl_share = _FIRST_COMMUNICATOR_SHARE + _NEXT_COMMUNICATOR_SHARE * (communicators - 1)
    return int(card - context - nccl_share * card)


def with_room_for_loop(request: Request, captured: Captured, trained: Collection[int]) -> Request:
    """The request, with room for what an ordinary loop holds beside the call of its module.

    That is the optimizer's tensors for the `trained` inputs, and the last call's results, which the loop's
    variable keeps until this call returns. A result with a cotangent needs no more room: the plan counts the
    cotangent from the start, and it cannot exist before forward has returned.
    """
    results = range(len(request.outputs))[captured.results]
    return dataclasses.replace(
        request,
        copies_of_inputs=dict.fromkeys(trained, _COPIES_OF_A_TRAINED_PARAMETER),
        copies_of_outputs={at: 1 for at in results if at not in captured.pullback.seeds},
    )
