"""Lends every rank the state of rank 0's random generators."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from funcpar.runtime.agreement import Agreement


def default_generator(device: torch.device) -> torch.Generator:
    """Returns the generator from which ops on this device draw, unless they are given another."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@contextlib.contextmanager
def using_rank_0s_states(
    generators: Sequence[torch.Generator], agreement: Agreement, activity: str
) -> Iterator[None]:
    """Gives the generators the states of rank 0's for the block. Every rank must enter it.

    A generator that was equal to rank 0's advances with it. Any other is put back as it was, so that a rank
    that was seeded apart stays so.
    """
    own_states = [generator.get_state() for generator in generators]
    own_bytes = tuple(bytes(state.tolist()) for state in own_states)
    facts = [("states", own_bytes)] if agreement.connections.rank == 0 else []
    (rank_0s_bytes,) = agreement.pool(activity, facts)["states"]
    with contextlib.ExitStack() as restoring:
        for generator, own_state, own, rank_0s in zip(generators, own_states, own_bytes, rank_0s_bytes):
            if own != rank_0s:
                restoring.callback(generator.set_state, own_state)
                generator.set_state(torch.frombuffer(bytearray(rank_0s), dtype=torch.uint8))
        yield
