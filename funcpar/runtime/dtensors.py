"""Translates between funcpar's layouts and DTensor's placements."""

import functools
from collections.abc import Callable

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from funcpar._torch.dtensor import StridedShard
from funcpar.core.layout import Grid, Layout, Shape, Split, fits, make_layout, storable, stride_factors
from funcpar.errors import ArgumentError


@functools.lru_cache(maxsize=1 << 14)
def placements_of(shape: Shape, layout: Layout, grid: Grid) -> tuple[Placement, ...]:
    """Returns the placements for a layout, which must be one that a DTensor can have (see `storable`)."""
    placements: list[Placement] = [Replicate()] * len(grid)
    for dim, (size, splits) in enumerate(zip(shape, layout.dims)):
        factors = stride_factors(size, splits, grid)
        assert factors is not None
        for axis, factor in factors.items():
            placements[axis] = Shard(dim) if factor == 1 else StridedShard(dim, split_factor=factor)
    return tuple(placements)


@functools.lru_cache(maxsize=1 << 14)
def read_layout(shape: Shape, placements: tuple[Placement, ...], grid: Grid) -> Layout | None:
    """Returns the layout that these placements give, or None if there is none, as for `Partial`."""
    splits_by_dim: list[tuple[Split, ...]] = [()] * len(shape)
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard | StridedShard):
            splits_by_dim[placement.dim] += (Split(axis, getattr(placement, "split_factor", 1)),)
        elif not placement.is_replicate():
            return None
    if not all(fits(size, splits, grid) for size, splits in zip(shape, splits_by_dim)):
        return None
    layout = make_layout(shape, splits_by_dim, grid)
    return layout if storable(shape, layout, grid) == layout else None


def layout_of(x: DTensor, grid: Grid, name: Callable[[], str] = lambda: "A tensor") -> Layout | None:
    """Returns a DTensor's layout, or None for placements that only DTensor can resolve, such as `Partial`.

    It raises, with `name()`, if the tensor is on a mesh of another shape than `grid`.
    """
    if not covers_world(x.device_mesh, grid):
        raise ArgumentError(
            f"{name()} is a DTensor on {x.device_mesh}, but this mesh has the shape {grid}. Pass "
            "funcpar.gather of it, or use one mesh for both."
        )
    return read_layout(tuple(x.shape), tuple(x.placements), grid)


@functools.lru_cache(maxsize=64)
def covers_world(mesh: DeviceMesh, grid: Grid) -> bool:
    """Returns whether the mesh has this shape, and holds the ranks from 0 on in row-major order."""
    return tuple(mesh.shape) == grid and mesh.mesh.flatten().tolist() == list(range(mesh.size()))


def is_replicated(x: DTensor) -> bool:
    return all(placement.is_replicate() for placement in x.placements)
