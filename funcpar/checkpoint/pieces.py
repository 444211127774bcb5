"""Finds which part of a tensor this rank holds, and allocates the tensors that a load fills."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.tensor import DTensor, Replicate, Shard

from funcpar._torch.dtensor import local_of, maker_like
from funcpar.checkpoint.chunks import make_chunk, view_of
from funcpar.core.layout import Layout, Piece, Split, replicated
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.runtime.donation import ADVICE, was_donated
from funcpar.runtime.dtensors import covers_world, layout_of
from funcpar.runtime.split.tensor import SplitTensor


class PieceBlock(NamedTuple):
    """A rectangular part of a rank's piece. A piece has several if its split is strided, none if it is empty.

    PyTorch's planners take every DTensor's piece to be one block, so they refuse or misread strided ones.
    """

    place: ChunkStorageMetadata
    """Where the block lies in the whole tensor."""
    data: Tensor
    """The block, as a view of the local tensor."""


class LocalPiece(NamedTuple):
    """This rank's part of a DTensor, or all of a plain tensor."""

    data: Tensor
    piece: Piece

    def blocks(self) -> list[PieceBlock]:
        blocks = []
        runs_by_dim = [_runs_along(self.piece, dim) for dim in range(self.data.ndim)]
        for runs in itertools.product(*runs_by_dim):
            sizes = [run.length for run in runs]
            place = make_chunk([run.start_in_whole for run in runs], sizes)
            data = view_of(self.data, [run.start_in_piece for run in runs], sizes)
            blocks.append(PieceBlock(place, data))
        return blocks

    def replica(self) -> tuple[int, int]:
        """Returns this rank's index among the ranks that hold the same piece, and how many those are."""
        index, count = 0, 1
        for axis, size in enumerate(self.piece.grid):
            if axis not in self.piece.layout.split_axes:
                index = index * size + self.piece.coordinate[axis]
                count *= size
        return index, count


class _IndexRun(NamedTuple):
    """Consecutive indices of one dimension of a tensor, all of which one piece holds."""

    start_in_whole: int
    start_in_piece: int
    length: int


def _runs_along(piece: Piece, dim: int) -> list[_IndexRun]:
    length = piece.shape[dim]
    if length == 0:
        return []
    if not piece.layout.dims[dim]:
        return [_IndexRun(0, 0, length)]
    indices = piece.indices(dim, torch.device("cpu"))
    after_gaps = (indices.diff() != 1).nonzero().flatten() + 1
    bounds = [0, *after_gaps.tolist(), length]
    return [_IndexRun(int(indices[start]), start, end - start) for start, end in itertools.pairwise(bounds)]


def local_piece(tensor: Tensor, name: str) -> LocalPiece:
    """Returns this rank's part of a tensor. Raises, with its name, if a checkpoint cannot hold the tensor."""
    if was_donated(tensor):
        raise ArgumentError(f"{name} {ADVICE}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentTypeError(f"{name} is sparse, nested or quantised. A checkpoint holds dense tensors.")
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor):
        return LocalPiece(tensor.detach(), Piece(shape, replicated(tensor.ndim), (), ()))

    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or (layout := _layout(tensor)) is None:
        raise ArgumentError(
            f"{name} has the placements {tensor.placements} on {mesh}, which give this rank no piece of "
            "its value. Redistribute it to Shard or Replicate on a mesh that holds this rank."
        )
    piece = Piece(shape, layout, tuple(mesh.shape), tuple(coordinate))
    data = local_of(tensor).detach()
    if data.shape != piece.shape:
        raise ArgumentError(
            f"{name} has a local piece of shape {list(data.shape)}, but its placements {tensor.placements} "
            f"give this rank {list(piece.shape)}. Join pieces of any lengths with funcpar.from_local."
        )
    return LocalPiece(data, piece)


def piece_to_save(tensor: Tensor, name: str) -> LocalPiece:
    """Does as `local_piece`, and also raises if the piece has no data."""
    piece = local_piece(tensor, name)
    storage = piece.data.untyped_storage()
    if storage.device.type == "meta" or (piece.data.numel() and not storage.nbytes()):
        raise ArgumentError(
            f"{name} has no data: it is a meta tensor, or its memory was freed. Initialise or load it first."
        )
    return piece


def _layout(tensor: DTensor) -> Layout | None:
    """Returns the DTensor's layout, or None if it is partial, or is strided on a part of the world."""
    grid, placements = tuple(tensor.device_mesh.shape), tensor.placements
    if all(type(placement) in (Shard, Replicate) for placement in placements):
        dims = []
        for dim in range(tensor.ndim):
            dims.append(tuple(Split(axis) for axis, each in enumerate(placements) if each.is_shard(dim)))
        return Layout(tuple(dims))
    return layout_of(tensor, grid) if covers_world(tensor.device_mesh, grid) else None


def tie_key(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors. A state dict gives those as two views of one storage."""
    placement = None
    if isinstance(tensor, DTensor):
        placement = tensor.device_mesh, tensor.placements, tensor.shape
        tensor = local_of(tensor)
    view = tensor.storage_offset(), tensor.shape, tensor.stride()
    reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage(), view, reading, placement


def allocate_like(like: Tensor) -> Tensor:
    """Allocates a tensor with the type, the layout, the device and the order of dimensions of `like`.

    In place of the meta device it takes the CPU, or a DTensor's mesh's device.
    """
    local = local_of(like) if isinstance(like, DTensor) else like
    device = local.device
    if local.is_meta:
        device = torch.device(like.device_mesh.device_type if isinstance(like, DTensor) else "cpu")
    pattern = torch.empty_strided(local.shape, local.stride(), device="meta")
    piece = torch.empty_like(pattern, dtype=like.dtype, device=device)
    if not isinstance(like, DTensor):
        return piece
    # `DTensor.from_local` would give a view, which cannot be donated.
    return maker_like(like, SplitTensor if isinstance(like, SplitTensor) else DTensor)([piece])
