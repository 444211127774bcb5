"""DTensor's private side. Its public functions cost tens of microseconds, and a step has many tensors."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

# The only placement for a strided split, or for axes that split a dimension against the mesh's order.
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from funcpar._torch.memory import without_base
from funcpar._torch.wrappers import local_of, spec_of

__all__ = ["StridedShard", "local_of", "spec_of"]

new_dtensor: Any = DTensor.__new__
"""Takes a class, a piece and a spec. `__init__` only costs time."""
stored_local: Any = vars(DTensor)["_local_tensor"]
"""The slot that holds the piece, for a subclass that puts a property in its place."""


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Sequence[int],
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> Any:
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, dtype))


def maker_like(x: DTensor, kind: type[DTensor] = DTensor) -> Callable[[Sequence[Tensor]], DTensor]:
    """`from_local` of a list's first piece, with the shape, dtype, strides and placements of `x`."""
    spec, new = x._spec, new_dtensor
    is_plain, order = x.is_contiguous(), list(range(x.ndim))
    order.sort(key=lambda dim: 0 if is_plain else -x.stride()[dim])

    def make(pieces: Sequence[Tensor]) -> DTensor:
        piece = pieces[0]
        dense = (piece if is_plain else piece.permute(order)).is_contiguous()
        if dense and piece._base is None and not piece.requires_grad:
            return new(kind, piece, spec, requires_grad=False)
        # A slice of a larger buffer would keep all of it alive.
        if not dense or piece.untyped_storage().nbytes() > piece.nbytes:
            piece = torch.empty_permuted(piece.shape, order, dtype=piece.dtype, device=piece.device).copy_(
                piece
            )
        return new(kind, without_base(piece), spec, requires_grad=False)

    return make


def world_timeout() -> timedelta | None:
    """New groups get PyTorch's default timeout, not the world's, which has no public reader."""
    world: Any = dist.group.WORLD
    backend = world._get_backend(torch.device("cpu" if "cpu:" in dist.get_backend_config() else "cuda"))
    return getattr(getattr(backend, "options", None), "_timeout", None)
