"""Has every rank trace with rank 0's draws from `random` and NumPy, which may decide the graph."""

import dataclasses
from collections.abc import Callable

from funcpar.capture import Captured
from funcpar.capture.state.generators import set_state, state_of
from funcpar.core.mesh import Mesh


def with_rank_0s_draws(captured: Captured, mesh: Mesh, capture_again: Callable[[], Captured]) -> Captured:
    """A rank that was seeded apart leaves its own generators untouched, as its data may come from them."""
    if mesh.is_simulated:
        return captured
    from funcpar.runtime.distributed import real_ranks  # imports DTensor

    generators, agreement = captured.state.generators, real_ranks(mesh).agreement
    own = tuple(map(state_of, generators))
    facts = [("states", own)] if agreement.connections.rank == 0 else []
    (rank_0s,) = agreement.pool("drawing from random or NumPy in a sharded function", facts)["states"]
    if rank_0s == own:
        return captured
    try:
        for generator, state in zip(generators, rank_0s):
            set_state(generator, state)
        captured = capture_again()
    finally:
        for generator, state in zip(generators, own):
            set_state(generator, state)
    return dataclasses.replace(
        captured, state=captured.state._replace(writes=captured.state.writes.without_draws())
    )
