"""Lets every rank draw the numbers that rank 0 would draw on one device, whatever the ranks' seeds."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.ops import Op
from funcpar.runtime.distributed import ranks_on
from funcpar.runtime.split.calls import Args, Kwargs, operands_of


@contextlib.contextmanager
def drawing_as_rank_0(
    op: Op, args: Args, kwargs: Kwargs, mesh: DeviceMesh, device: torch.device
) -> Iterator[None]:
    """Generators that were equal to rank 0's stay so. Any other is left as it was, so it stays apart."""
    given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
    generator = next(given, None) or _default_generator(torch.device(kwargs.get("device") or device))
    own, agreement = generator.get_state(), ranks_on(mesh).agreement
    facts = [("state", bytes(own.tolist()))] if agreement.connections.rank == 0 else []
    shape = list(operands_of(args, kwargs)[0].shape)
    (state,) = agreement.pool(f"drawing {op} for a tensor of shape {shape}, which takes all ranks", facts)[
        "state"
    ]
    shared = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    generator.set_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            generator.set_state(own)


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]
