"""The all-reduce that suits both gloo and NCCL, and the types and helpers that their collectives share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.rules.reshard import Transfer

WaitForResult = Callable[[], Tensor]
"""Waits for a collective that has started, and returns its result.

Until then it keeps the buffers alive, and nobody may write to them. With NCCL the host never blocks: the
collective's stream waits for the work that is queued on the current one, and this makes the current stream
wait in turn.
"""
StartCollective = Callable[[Transfer, Tensor, dist.ProcessGroup], WaitForResult]
"""Starts a collective, given this rank's counts of elements to send and to receive, and its flat buffer."""

_SUMMED_AS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


def as_bytes(buffer: Tensor) -> Tensor:
    """Views a flat buffer as bytes, which every backend can move whatever their dtype."""
    # An empty or one-element tensor may have any stride, which `view` would refuse.
    return buffer.as_strided(buffer.shape, (1,)).view(torch.uint8)


def after(works: list[Any], finish: Callable[[], Tensor]) -> WaitForResult:
    """Returns a function that waits for these `Work` handles, and then returns `finish()`."""

    def wait() -> Tensor:
        while works:
            works.pop().wait()
        return finish()

    return wait


def summing_any_dtype(start: StartCollective) -> StartCollective:
    """Extends a collective that sums to the dtypes that NCCL or gloo cannot add."""

    def start_any_dtype(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
        dtype = buffer.dtype
        if dtype.is_complex:
            in_reals = transfer._replace(send=tuple(2 * count for count in transfer.send))
            wait = start(in_reals, as_bytes(buffer).view(dtype.to_real()), group)
            return lambda: as_bytes(wait()).view(dtype)
        if dtype in _SUMMED_AS:
            wait = start(transfer, buffer.to(_SUMMED_AS[dtype]), group)
            return lambda: wait().to(dtype)
        return start(transfer, buffer, group)

    return start_any_dtype


@summing_any_dtype
def all_reduce(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    work = dist.all_reduce(buffer, group=group, async_op=True)
    return after([work], lambda: buffer)
