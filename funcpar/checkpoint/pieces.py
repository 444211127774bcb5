"""What this rank holds of a tensor that is saved, or that shows the layout to load into."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from funcpar._torch.dtensor import local_of, maker_like
from funcpar.checkpoint.boxes import Runs, runs_of
from funcpar.core.layout import Layout, Piece, Split, replicated
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.runtime.donation import ADVICE, was_donated
from funcpar.runtime.dtensors import covers_world, layout_of
from funcpar.runtime.split.tensor import SplitTensor


class Held(NamedTuple):
    local: Tensor
    runs: Runs
    replica: int = 0
    replicas: int = 1
    """This rank is one of so many that hold the same piece."""


def held(x: Tensor, name: str) -> Held:
    if was_donated(x):
        raise ArgumentError(f"{name} {ADVICE}")
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise ArgumentTypeError(f"{name} is sparse, nested or quantised. A checkpoint holds dense tensors.")
    if not isinstance(x, DTensor):
        return Held(x.detach(), runs_of(Piece(tuple(x.shape), replicated(x.ndim), (), ())))
    grid, coordinate = tuple(x.device_mesh.shape), x.device_mesh.get_coordinate()
    if coordinate is None or (layout := _layout(x)) is None:
        raise ArgumentError(
            f"{name} has the placements {x.placements} on {x.device_mesh}, which give this rank no piece of "
            "its value. Redistribute it to Shard or Replicate on a mesh that holds this rank."
        )
    piece, local = Piece(tuple(x.shape), layout, grid, tuple(coordinate)), local_of(x).detach()
    if local.shape != piece.shape:
        raise ArgumentError(
            f"{name} has a local piece of shape {list(local.shape)}, but its placements {x.placements} give "
            f"this rank {list(piece.shape)}. Join pieces of any lengths with funcpar.from_local."
        )
    replica, replicas = 0, 1
    for axis, size in enumerate(grid):
        if axis not in layout.split_axes:
            replica, replicas = replica * size + coordinate[axis], replicas * size
    return Held(local, runs_of(piece), replica, replicas)


def _layout(x: DTensor) -> Layout | None:
    grid, placements = tuple(x.device_mesh.shape), x.placements
    if all(type(placement) in (Shard, Replicate) for placement in placements):  # a sub-mesh will do for these
        axes = [[axis for axis, p in enumerate(placements) if p.is_shard(dim)] for dim in range(x.ndim)]
        return Layout(tuple(tuple(map(Split, each)) for each in axes))
    return layout_of(x, grid) if covers_world(x.device_mesh, grid) else None


def identity(x: Tensor) -> Hashable:
    """Equal for tied tensors, which a state dict gives as separate views of one storage."""
    placed = (x.device_mesh, x.placements, x.shape) if isinstance(x, DTensor) else None
    x = local_of(x) if isinstance(x, DTensor) else x
    view = x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()
    return x.untyped_storage(), view, placed


def empty_piece(like: Tensor) -> Tensor:
    """Memory for this rank's piece, on `like`'s device and in its order of dimensions."""
    local = local_of(like) if isinstance(like, DTensor) else like
    device = local.device
    if local.is_meta:
        device = torch.device(like.device_mesh.device_type if isinstance(like, DTensor) else "cpu")
    pattern = torch.empty_strided(local.shape, local.stride(), device="meta")
    return torch.empty_like(pattern, dtype=like.dtype, device=device)


def placed_like(piece: Tensor, like: Tensor) -> Tensor:
    """Not by `from_local`, whose result is a view, and could not be donated."""
    if not isinstance(like, DTensor):
        return piece
    return maker_like(like, SplitTensor if isinstance(like, SplitTensor) else DTensor)([piece])
