"""Pickles one rank's piece of a split tensor with its place in the whole, so that no other rank can take it.

Files name `rebuild_piece` by this module's path, so neither may move. `import funcpar` imports this module,
since `torch.load` must know the function beforehand. So it must not import DTensor, which is slow.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.layout import Layout, Piece, Split
from funcpar.core.mesh import Mesh, axes_of
from funcpar.errors import FileError

_VERSION = 1
_ADVICE = "Write checkpoints with funcpar.save on every rank, or save funcpar.gather of the tensors."

WrapLoadedPiece = Callable[[Tensor, Layout, dict[str, Any]], Tensor]
"""Makes a split tensor of a piece, its layout, and the record that `describe_place` made."""

_wrap_loaded_piece: WrapLoadedPiece


def enable_loading(wrap_loaded_piece: WrapLoadedPiece) -> None:
    """Lets `torch.load` rebuild split tensors, even with `weights_only=True`. `funcpar.runtime` calls this.

    The function that makes them is handed in, since their class imports this module to pickle itself.
    """
    global _wrap_loaded_piece
    _wrap_loaded_piece = wrap_loaded_piece
    torch.serialization.add_safe_globals([rebuild_piece])


def describe_place(piece: Piece, strides: tuple[int, ...], mesh: DeviceMesh) -> dict[str, Any]:
    """Returns a piece's place in the whole, in types that `weights_only=True` reads. Warns if it is split."""
    if not piece.layout.is_replicated:
        warnings.warn(
            f"This saves only one rank's piece of a split tensor, which no other rank can load. {_ADVICE}",
            stacklevel=1,  # always this line, so that a whole state dict warns only once
        )
    return {
        "version": _VERSION,
        "shape": piece.whole,
        "strides": strides,
        "splits": [[tuple(split) for split in splits] for splits in piece.layout.dims],
        "axes": axes_of(mesh),
        "coordinate": piece.coordinate,
        "device": mesh.device_type,
    }


def rebuild_piece(
    local: Tensor, place: dict[str, Any], requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    """Unpickles a split tensor. A replicated one also loads without its ranks, as a plain tensor."""
    if place["version"] > _VERSION:
        raise FileError("This tensor was pickled by a newer funcpar. Upgrade funcpar to load it.")
    layout = Layout(tuple(tuple(Split(*split) for split in splits) for splits in place["splits"]))
    axes = place["axes"]
    rank_count = math.prod(axes.values())
    subject = f"The file holds only one rank's piece of a tensor of shape {list(place['shape'])}"
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() == rank_count:
        coordinate = Mesh(**axes).position()
        if any(coordinate[axis] != place["coordinate"][axis] for axis in layout.split_axes):
            raise FileError(f"{subject}, and it is not that of rank {dist.get_rank()}. {_ADVICE}")
        tensor = _wrap_loaded_piece(local, layout, place)
    elif layout.is_replicated:
        tensor = local
    else:
        raise FileError(f"{subject}, which was split over {rank_count} ranks. {_ADVICE}")
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)
