"""Lets every rank draw the random numbers that rank 0 would draw on one device, whatever the ranks' seeds."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar.runtime.communicator import communicator_on
from funcpar.runtime.split.calls import SplitCall


@contextlib.contextmanager
def drawing_as_rank_0(call: SplitCall, mesh: DeviceMesh, device: torch.device) -> Iterator[None]:
    """Gives the op's generator rank 0's state for the block. Every rank must enter it.

    A generator that was equal to rank 0's advances with it. Any other is put back as it was, so that a rank
    that was seeded apart stays so.
    """
    generator = _generator_of(call, device)
    local_state = generator.get_state()
    agreement = communicator_on(mesh).agreement
    facts = [("state", bytes(local_state.tolist()))] if agreement.connections.rank == 0 else []
    shape = list(call.operands()[0].shape)
    activity = f"drawing {call.op} for a tensor of shape {shape}, which takes all ranks"
    (state_bytes,) = agreement.pool(activity, facts)["state"]
    rank_0s_state = torch.frombuffer(bytearray(state_bytes), dtype=torch.uint8)
    generator.set_state(rank_0s_state)
    try:
        yield
    finally:
        if not torch.equal(local_state, rank_0s_state):
            generator.set_state(local_state)


def _generator_of(call: SplitCall, operands_device: torch.device) -> torch.Generator:
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    device = torch.device(call.kwargs.get("device") or operands_device)
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
