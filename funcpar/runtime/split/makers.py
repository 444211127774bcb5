"""Wraps this rank's plain pieces, such as a program's outputs, as split tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import maker_like
from funcpar.core.layout import Layout, Shape, memory_order
from funcpar.runtime.communicator import communicator_with_axes
from funcpar.runtime.dtensors import placements_of
from funcpar.runtime.split.info import make_info
from funcpar.runtime.split.tensor import SplitTensor, wrap

DTensorMaker = Callable[[Sequence[Tensor]], DTensor]
"""Takes a list that holds this rank's piece, and returns the DTensor."""


def dtensor_maker(
    shape: Shape, dtype: torch.dtype, layout: Layout, mesh: DeviceMesh, strides: Sequence[int] = ()
) -> DTensorMaker:
    """Returns a fast function that wraps pieces of such a tensor.

    The tensors that it makes have their dimensions in the order of `strides`, such as `channels_last`.
    """
    order = tuple(memory_order(strides) or range(len(shape)))
    return _cached_maker(shape, dtype, order, layout, mesh, id(mesh))


@functools.lru_cache(maxsize=1 << 14)
def _cached_maker(
    shape: Shape, dtype: torch.dtype, order: tuple[int, ...], layout: Layout, mesh: DeviceMesh, mesh_id: int
) -> DTensorMaker:
    """Makes a `DTensorMaker`. `mesh_id` is in the cache's key, as equal meshes may have different groups."""
    whole = torch.empty_permuted(shape, order, dtype=dtype, device="meta")
    placements = placements_of(shape, layout, mesh.shape)
    pattern = DTensor.from_local(
        whole, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
    return maker_like(pattern, SplitTensor)


def to_dtensor(piece: Tensor, shape: Shape, layout: Layout, mesh: DeviceMesh) -> DTensor:
    """Wraps this rank's piece of a contiguous tensor with this shape and layout."""
    make = dtensor_maker(shape, piece.dtype, layout, mesh)
    return make([piece])


def wrap_loaded_piece(piece: Tensor, layout: Layout, place: dict[str, Any]) -> Tensor:
    """Wraps a piece that was unpickled. `place` is the record that `pickling.py` stores beside it."""
    mesh = communicator_with_axes(place["axes"], place["device"]).device_mesh
    return wrap(piece, make_info(place["shape"], place["strides"], piece.dtype, layout, mesh))
