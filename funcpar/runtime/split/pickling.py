"""Pickles one rank's piece with its place in the whole, so that no other rank takes it for its own.

Files name `rebuild_piece` by this module's path, so neither may move. `import funcpar` imports this, since
`torch.load` must know the function beforehand.
"""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.layout import Layout, Piece, Split
from funcpar.core.mesh import Mesh
from funcpar.errors import FileError

_VERSION = 1
_ADVICE = "Write checkpoints with funcpar.save on every rank, or save funcpar.gather of the tensors."


def axis_names(mesh: DeviceMesh) -> tuple[str, ...]:
    return mesh.mesh_dim_names or tuple(f"axis{i}" for i in range(mesh.ndim))


def describe(piece: Piece, strides: tuple[int, ...], axes: dict[str, int], device: str) -> dict[str, Any]:
    """The piece's place, in types that `weights_only=True` reads. Warns if it is not the whole."""
    if not piece.layout.is_replicated:
        warnings.warn(
            f"This saves only one rank's piece of a split tensor, which no other rank can load. {_ADVICE}",
            stacklevel=1,  # one place, so that a state dict warns once
        )
    return {
        "version": _VERSION,
        "shape": piece.whole,
        "strides": strides,
        "splits": [[tuple(split) for split in splits] for splits in piece.layout.dims],
        "axes": axes,
        "coordinate": piece.coordinate,
        "device": device,
    }


def rebuild_piece(
    local: Tensor, place: dict[str, Any], requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    """A DTensor again. A replicated one also loads without its ranks, as a plain tensor."""
    if place["version"] > _VERSION:
        raise FileError("This tensor was pickled by a newer funcpar. Upgrade funcpar to load it.")
    layout = Layout(tuple(tuple(Split(*split) for split in splits) for splits in place["splits"]))
    axes, size = place["axes"], math.prod(place["axes"].values())
    subject = f"The file holds only one rank's piece of a tensor of shape {list(place['shape'])}"
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() == size:
        coordinate = Mesh(**axes).position()
        if any(coordinate[axis] != place["coordinate"][axis] for axis in layout.split_axes):
            raise FileError(f"{subject}, and it is not that of rank {dist.get_rank()}. {_ADVICE}")
        x = _wrapped(local, place, layout)
    elif layout.is_replicated:
        x = local
    else:
        raise FileError(f"{subject}, which was split over {size} ranks. {_ADVICE}")
    vars(x).update(attributes)
    return x.requires_grad_(requires_grad)


def _wrapped(local: Tensor, place: dict[str, Any], layout: Layout) -> Tensor:
    from funcpar.runtime.distributed import ranks_with_axes  # these import DTensor
    from funcpar.runtime.split.forms import make_form
    from funcpar.runtime.split.tensor import wrap

    mesh = ranks_with_axes(place["axes"], place["device"]).device_mesh
    return wrap(local, make_form(place["shape"], place["strides"], local.dtype, layout, mesh))


torch.serialization.add_safe_globals([rebuild_piece])
