"""Runs the ranks' programs: on `torch.distributed`, or all of them in this process."""

import contextlib

import torch.distributed as dist

from funcpar.core.mesh import Mesh
from funcpar.runtime.ranks import CallHeader, Pieces, Program, Ranks, is_dtensor
from funcpar.runtime.simulated import SimulatedRanks
from funcpar.runtime.split import pickling  # noqa: F401  (tells torch.load of our DTensors)
from funcpar.runtime.world import world_agreement

__all__ = ["CallHeader", "Pieces", "Program", "Ranks", "is_dtensor", "ranks_of", "together"]


def together(mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Goes around a call on this mesh. An error in the block, on any rank, is raised on all of them."""
    if mesh.is_simulated or not dist.is_initialized():
        return contextlib.nullcontext()
    return world_agreement().together()


def ranks_of(mesh: Mesh) -> Ranks:
    """Raises if the mesh does not match the world. The first call for a real mesh is a collective."""
    mesh.check_world()
    if mesh.is_simulated:
        return SimulatedRanks(mesh.grid)
    from funcpar.runtime.distributed import real_ranks  # imports DTensor

    return real_ranks(mesh)
