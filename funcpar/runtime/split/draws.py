"""Lets every rank draw the random numbers that rank 0 would draw on one device, whatever the ranks' seeds."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar.runtime.communicator import communicator_on
from funcpar.runtime.generators import default_generator, using_rank_0s_states
from funcpar.runtime.split.calls import SplitCall


@contextlib.contextmanager
def drawing_as_rank_0(call: SplitCall, mesh: DeviceMesh, device: torch.device) -> Iterator[None]:
    """Gives the op's generator rank 0's state for the block. Every rank must enter it."""
    shape = list(call.operands()[0].shape)
    activity = f"drawing {call.op} for a tensor of shape {shape}, which takes all ranks"
    with using_rank_0s_states([_generator_of(call, device)], communicator_on(mesh).agreement, activity):
        yield


def _generator_of(call: SplitCall, operands_device: torch.device) -> torch.Generator:
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    return default_generator(torch.device(call.kwargs.get("device") or operands_device))
