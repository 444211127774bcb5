"""Runs the ranks' lowered programs: one on each real rank, or all of them in this process.

`ranks.py` has the interface, `Ranks`. `simulated.py` implements it in one process, and `distributed.py` on
`torch.distributed`. The latter builds on these, each of which imports only from those below it:

- `parameters/`: a module's parameters as DTensors.
- `redistribute.py`: one value's way between a whole tensor and a DTensor.
- `split/`: the DTensors that calls return, and the ops on them outside a call.
- `communicator.py` and `link.py`: a mesh's process groups, and a program's use of them.
- `collectives/`: each collective's code, for gloo, for NCCL and for simulated ranks.
- `handshake.py`: what the ranks compare at the start of a sharded call.
- `agreement.py` and `connections.py`: the hosts' messages, which turn one rank's error into an error on all.
- `value_checks.py`: the outcomes of a program's checks of values.

Importing DTensor takes a second, so the modules that need it are imported on first use.
"""

import contextlib
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funcpar.core.layout import Layout
from funcpar.core.mesh import Mesh
from funcpar.runtime.ranks import CallHeader, Pieces, Program, Ranks, is_dtensor
from funcpar.runtime.simulated import SimulatedRanks
from funcpar.runtime.split import pickling
from funcpar.runtime.value_checks import SIMULATED_CHECKS
from funcpar.runtime.world import world_agreement

__all__ = [
    "CallHeader",
    "Pieces",
    "Program",
    "Ranks",
    "is_dtensor",
    "ranks_of",
    "together",
    "wait_for_checks",
]


def together(mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Returns the block for a call on this mesh. An error in it, on any rank, is raised on all of them."""
    if mesh.is_simulated or not dist.is_initialized():
        return contextlib.nullcontext()
    return world_agreement().together()


def ranks_of(mesh: Mesh) -> Ranks:
    """Returns the mesh's ranks, real or simulated. Raises if the mesh does not match the process group.

    Every rank must take part in the first call for a real mesh, which makes its process groups.
    """
    mesh.check_world()
    if mesh.is_simulated:
        return SimulatedRanks(mesh.grid)
    from funcpar.runtime.distributed import real_ranks  # imports DTensor

    return real_ranks(mesh)


def wait_for_checks() -> None:
    """Waits until the GPU has made all checks of values so far.

    If one has failed, a process that is alone raises here, and several ranks in their next exchange.
    """
    SIMULATED_CHECKS.wait()
    SIMULATED_CHECKS.raise_failure()
    if dist.is_initialized():
        checks = world_agreement().checks
        checks.wait()
        if dist.get_world_size() == 1:
            checks.raise_failure()


def _wrap_loaded_piece(piece: Tensor, layout: Layout, place: dict[str, Any]) -> Tensor:
    from funcpar.runtime.split.makers import wrap_loaded_piece  # imports DTensor

    return wrap_loaded_piece(piece, layout, place)


pickling.enable_loading(_wrap_loaded_piece)
