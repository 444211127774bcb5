"""Makes and reads DTensors through their private parts.

The public functions cost tens of microseconds each, and a step has hundreds of tensors.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

# This is the only placement for a strided split, or for axes that split a dimension against the mesh's order.
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from funcpar._torch.memory import without_base
from funcpar._torch.wrappers import local_of, spec_of

__all__ = ["StridedShard", "local_of", "spec_of"]

new_dtensor: Any = DTensor.__new__
"""Makes a DTensor from a class, a piece and a spec. It skips `__init__`, which only costs time."""
stored_local: Any = vars(DTensor)["_local_tensor"]
"""The descriptor of the slot that holds the piece, for a subclass that puts a property in its place."""


def read_local_through(cls: type[DTensor], read: Callable[[Tensor], Tensor]) -> None:
    """Has every read of the piece of a `cls`, even PyTorch's own, call `read`. No public hook sees those."""
    cls._local_tensor = property(read, stored_local.__set__)  # type: ignore[assignment]


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Sequence[int],
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> Any:
    """Returns the record in which a DTensor keeps its mesh, its placements and the whole's metadata."""
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, dtype))


def maker_like(like: DTensor, cls: type[DTensor] = DTensor) -> Callable[[Sequence[Tensor]], DTensor]:
    """Returns a fast `from_local` for tensors of class `cls`, with the metadata and placements of `like`.

    The function takes a list that holds this rank's piece. Its result is no view, so it can be donated.
    """
    spec, is_contiguous = like._spec, like.is_contiguous()
    order = list(range(like.ndim))
    if not is_contiguous:
        order.sort(key=lambda dim: -like.stride()[dim])

    def make(pieces: Sequence[Tensor]) -> DTensor:
        piece = pieces[0]
        is_dense = (piece if is_contiguous else piece.permute(order)).is_contiguous()
        if is_dense and piece._base is None and not piece.requires_grad:
            return new_dtensor(cls, piece, spec, requires_grad=False)
        # A slice of a larger buffer would keep all of it alive.
        if not is_dense or piece.untyped_storage().nbytes() > piece.nbytes:
            copy = torch.empty_permuted(piece.shape, order, dtype=piece.dtype, device=piece.device)
            piece = copy.copy_(piece)
        return new_dtensor(cls, without_base(piece), spec, requires_grad=False)

    return make


def world_timeout() -> timedelta | None:
    """Returns the default process group's timeout, which has no public reader. New groups lack it."""
    world: Any = dist.group.WORLD
    backend = world._get_backend(torch.device("cpu" if "cpu:" in dist.get_backend_config() else "cuda"))
    return getattr(getattr(backend, "options", None), "_timeout", None)
