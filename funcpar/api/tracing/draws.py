"""Has every rank trace with rank 0's draws from `random` and NumPy, since a draw may decide the graph."""

import dataclasses
from collections.abc import Callable

from funcpar.capture import Captured
from funcpar.capture.state.generators import set_state, state_of
from funcpar.core.mesh import Mesh


def with_rank_0s_draws(captured: Captured, mesh: Mesh, capture_again: Callable[[], Captured]) -> Captured:
    """The capture that rank 0 has made. Every rank must call this.

    A rank whose generators were seeded otherwise captures again with rank 0's states. Its own are then put
    back and never advanced, since its data may come from them.
    """
    if mesh.is_simulated:
        return captured
    from funcpar.runtime.communicator import communicator_of  # imports DTensor

    agreement = communicator_of(mesh).agreement
    generators = captured.state.generators
    own_states = tuple(map(state_of, generators))
    facts = [("states", own_states)] if agreement.connections.rank == 0 else []
    (rank_0s_states,) = agreement.pool("drawing from random or NumPy in a sharded function", facts)["states"]
    if rank_0s_states == own_states:
        return captured

    try:
        for generator, state in zip(generators, rank_0s_states):
            set_state(generator, state)
        captured = capture_again()
    finally:
        for generator, state in zip(generators, own_states):
            set_state(generator, state)
    writes = captured.state.writes.without_draws()
    return dataclasses.replace(captured, state=captured.state._replace(writes=writes))
