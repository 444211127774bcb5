"""Reads a DTensor's metadata in funcpar's terms, as a `DTensorInfo`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import make_spec, spec_of
from funcpar.core.layout import Layout, Piece, Shape, replicated
from funcpar.runtime.dtensors import covers_world, placements_of, read_layout

_CACHE_SIZE = 1 << 14


@dataclass(frozen=True, eq=False)
class DTensorInfo:
    """Everything about a DTensor but its data. It is compared by identity: `make_info` reuses equal ones."""

    piece: Piece
    """The whole tensor's shape and layout, and which piece of it this rank holds."""
    strides: tuple[int, ...]
    """The whole tensor's strides. A piece has its dimensions in the same order in memory."""
    dtype: torch.dtype
    mesh: DeviceMesh
    spec: Any
    """PyTorch's `DTensorSpec`, which says the same."""
    is_split: bool
    """Whether any dimension is split. If none is, every rank holds the whole tensor."""


class UnsupportedDTensorError(Exception):
    """A user's DTensor is partial or lies on a sub-mesh, so only DTensor's own rules can run ops on it."""


def make_info(
    shape: Shape, strides: Sequence[int], dtype: torch.dtype, layout: Layout, mesh: DeviceMesh
) -> DTensorInfo:
    return _cached_info(tuple(shape), tuple(strides), dtype, layout, mesh, id(mesh))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _cached_info(
    shape: Shape, strides: tuple[int, ...], dtype: torch.dtype, layout: Layout, mesh: DeviceMesh, mesh_id: int
) -> DTensorInfo:
    """Makes a `DTensorInfo`. `mesh_id` is in the cache's key, as equal meshes may have different groups."""
    spec = make_spec(mesh, placements_of(shape, layout, tuple(mesh.shape)), shape, strides, dtype)
    return DTensorInfo(piece_on(mesh, shape, layout), strides, dtype, mesh, spec, not layout.is_replicated)


def replicated_info(whole: Tensor, mesh: DeviceMesh) -> DTensorInfo:
    """Describes the DTensor for which every rank holds the plain tensor `whole`."""
    return make_info(whole.shape, whole.stride(), whole.dtype, replicated(whole.ndim), mesh)


def piece_on(mesh: DeviceMesh, shape: Shape, layout: Layout) -> Piece:
    """Returns this rank's piece of a tensor with this shape and layout."""
    return Piece(shape, layout, tuple(mesh.shape), tuple(mesh.get_coordinate() or ()))


_info_by_spec_id: dict[int, tuple[DTensorInfo, Any]] = {}
"""The results of `info_of`, by the `id` of the `DTensorSpec`, since hashing a spec is slow. Each entry also
holds its spec, to keep that id taken."""


def info_of(x: Tensor) -> DTensorInfo:
    """Describes a DTensor. Raises `UnsupportedDTensorError` if no layout does."""
    spec = spec_of(x)
    entry = _info_by_spec_id.get(id(spec))
    if entry is None:
        if len(_info_by_spec_id) > _CACHE_SIZE:
            _info_by_spec_id.clear()
        entry = _read_spec(spec), spec
        _info_by_spec_id[id(spec)] = entry
    info, _ = entry
    return info


def _read_spec(spec: Any) -> DTensorInfo:
    grid, shape = tuple(spec.mesh.shape), tuple(spec.shape)
    layout = read_layout(shape, tuple(spec.placements), grid)
    if layout is None or not covers_world(spec.mesh, grid):
        raise UnsupportedDTensorError
    return make_info(shape, spec.stride, spec.tensor_meta.dtype, layout, spec.mesh)


def is_split(x: Tensor) -> bool:
    """Returns whether `x` is a DTensor of which a rank holds only a part."""
    return isinstance(x, DTensor) and info_of(x).is_split


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Returns whether `shape` has the dimensions of `whole`, each with the same size or the size 1."""
    return len(shape) == len(whole) and all(size in (1, full_size) for size, full_size in zip(shape, whole))
