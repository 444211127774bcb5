"""Between layouts and DTensors, the type of a split value at the boundary."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from funcpar._torch.dtensor import StridedShard, maker_like
from funcpar.core.layout import (
    Grid,
    Layout,
    Shape,
    Split,
    fits,
    make_layout,
    memory_order,
    storable,
    stride_factors,
)
from funcpar.errors import ArgumentError


@functools.lru_cache(maxsize=1 << 14)
def placements_of(shape: Shape, layout: Layout, grid: Grid) -> tuple[Placement, ...]:
    """The layout must be `storable`."""
    placements: list[Placement] = [Replicate()] * len(grid)
    for dim, (size, splits) in enumerate(zip(shape, layout.dims)):
        factors = stride_factors(size, splits, grid)
        assert factors is not None
        for axis, factor in factors.items():
            placements[axis] = Shard(dim) if factor == 1 else StridedShard(dim, split_factor=factor)
    return tuple(placements)


@functools.lru_cache(maxsize=1 << 14)
def read_layout(shape: Shape, placements: tuple[Placement, ...], grid: Grid) -> Layout | None:
    dims: list[tuple[Split, ...]] = [()] * len(shape)
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard | StridedShard):
            dims[placement.dim] += (Split(axis, getattr(placement, "split_factor", 1)),)
        elif not placement.is_replicate():
            return None
    if not all(fits(size, splits, grid) for size, splits in zip(shape, dims)):
        return None
    layout = make_layout(shape, dims, grid)
    return layout if storable(shape, layout, grid) == layout else None


def layout_of(x: DTensor, grid: Grid, name: Callable[[], str] = lambda: "A tensor") -> Layout | None:
    """None for placements that only DTensor can resolve, such as `Partial`."""
    if not covers_world(x.device_mesh, grid):
        raise ArgumentError(
            f"{name()} is a DTensor on {x.device_mesh}, but this mesh has the shape {grid}. Pass "
            "funcpar.gather of it, or use one mesh for both."
        )
    return read_layout(tuple(x.shape), tuple(x.placements), grid)


@functools.lru_cache(maxsize=64)
def covers_world(mesh: DeviceMesh, grid: Grid) -> bool:
    return tuple(mesh.shape) == grid and mesh.mesh.flatten().tolist() == list(range(mesh.size()))


@functools.lru_cache(maxsize=1 << 14)
def _maker(
    shape: Shape, dtype: torch.dtype, order: tuple[int, ...], layout: Layout, mesh: DeviceMesh, _: int
) -> Callable[[Sequence[Tensor]], DTensor]:
    from funcpar.runtime.split.tensor import SplitTensor  # its ops need this module

    whole = torch.empty_permuted(shape, order, dtype=dtype, device="meta")
    placements = placements_of(shape, layout, mesh.shape)
    return maker_like(
        DTensor.from_local(
            whole, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        ),
        SplitTensor,
    )


def dtensor_maker(
    shape: Shape, dtype: torch.dtype, layout: Layout, mesh: DeviceMesh, strides: Sequence[int] = ()
) -> Callable[[Sequence[Tensor]], DTensor]:
    """Wraps this rank's pieces, which keep the order in memory of `strides`, such as `channels_last`."""
    order = tuple(memory_order(strides) or range(len(shape)))
    return _maker(shape, dtype, order, layout, mesh, id(mesh))  # equal meshes may have different groups


def to_dtensor(piece: Tensor, shape: Shape, layout: Layout, mesh: DeviceMesh) -> DTensor:
    return dtensor_maker(shape, piece.dtype, layout, mesh)([piece])
