"""Moves one value on real ranks between a whole tensor and a DTensor in any layout.

This module imports DTensor, so it is itself imported late.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar._torch.dynamo import never_compiled
from funcpar._torch.memory import share_memory, without_base
from funcpar._torch.tracing import is_transformed, untransformed
from funcpar._torch.transforms import batch_dims
from funcpar.core.layout import Layout, Piece, replicated
from funcpar.core.mesh import as_mesh
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.runtime.communicator import Communicator, communicator_of, communicator_on
from funcpar.runtime.dtensors import covers_world, is_replicated, layout_of
from funcpar.runtime.matching_pieces import require_same_tensors
from funcpar.runtime.ranks import Pieces, as_dense
from funcpar.runtime.split.makers import dtensor_maker, to_dtensor
from funcpar.runtime.world import world_agreement


def splitter(x: Tensor, communicator: Communicator, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
    """Returns a function that takes this rank's piece in `layout` of any tensor that is placed like `x`."""
    take_piece = Piece(meta.shape, layout, communicator.grid, communicator.coordinate).take
    if not isinstance(x, DTensor):
        return lambda x: [to_device(take_piece(x), meta.device)]
    incoming_layout = layout_of(x, communicator.grid)
    if incoming_layout is None:
        return lambda x: [take_piece(_gather_with_pytorch(cast(DTensor, x))).to(meta.device)]
    if incoming_layout == layout and local_of(x).device == meta.device:
        return lambda x: [local_of(x)]
    reshard = communicator.reshard(meta, incoming_layout, layout)
    return lambda x: [reshard(to_device(local_of(x), meta.device))]


def distributed_as(x: Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    """Returns a whole tensor or a DTensor as a DTensor in this layout, as a call would take an argument.

    The result never keeps a whole tensor's memory alive.
    """
    meta = Meta(tuple(x.shape), x.dtype, torch.device("meta" if x.is_meta else mesh.device_type))
    with torch.no_grad():
        split = splitter(x, communicator_of(as_mesh(mesh)), meta, layout)
        (piece,) = split(x)
        if share_memory(piece, x):
            piece = piece.clone()
        return to_dtensor(piece, meta.shape, layout, mesh)


def joiner_like(
    x: Tensor, communicator: Communicator, meta: Meta, layout: Layout
) -> Callable[[Pieces], Tensor]:
    """Returns a function that makes, of pieces in `layout`, a value with the type and the layout of `x`."""
    if not isinstance(x, DTensor):
        gather = communicator.reshard(meta, layout, replicated(meta.ndim))
        device = x.device
        return lambda pieces: without_base(gather(pieces[0]).to(device))
    wanted_layout = layout_of(x, communicator.grid) or replicated(meta.ndim)
    make = dtensor_maker(meta.shape, meta.dtype, wanted_layout, x.device_mesh)
    if wanted_layout == layout:
        return make
    reshard = communicator.reshard(meta, layout, wanted_layout)
    return lambda pieces: make([reshard(pieces[0])])


def whole(x: DTensor) -> Tensor:
    """Gathers a DTensor. Unless it is replicated, every rank must call this, or it raises on all.

    `DTensor.full_tensor` lacks some dtypes and, in PyTorch 2.11, strided splits. So it is used only for what
    funcpar's reshards cannot do: other meshes, partial values, and values that may be differentiated.
    """
    needs_autograd = x.requires_grad and torch.is_grad_enabled()
    if is_replicated(x) and not needs_autograd:
        return local_of(x).detach()
    with gathering([("a tensor", x)]):
        grid = tuple(x.device_mesh.shape)
        layout = layout_of(x, grid) if _spans_world(x) and covers_world(x.device_mesh, grid) else None
        if layout is None or needs_autograd:
            return _gather_with_pytorch(x)
        reshard = communicator_on(x.device_mesh).reshard(Meta.of(x), layout, replicated(x.ndim))
        return reshard(local_of(x).detach())


@contextlib.contextmanager
def gathering(tensors: Sequence[tuple[str, DTensor]]) -> Iterator[None]:
    """Encloses the gathering of these named tensors. It first checks that all ranks have the same ones."""
    tensors = [(name, x) for name, x in tensors if _needs_all_ranks(x)]
    if not tensors:
        yield
        return
    agreement = world_agreement()
    is_checked_by_outer_call = agreement.is_in_call
    with agreement.together(last_activity=None):
        if not is_checked_by_outer_call:
            require_same_tensors(agreement, "gathering or reading a split tensor", "gathers", tensors)
        yield


def _spans_world(x: DTensor) -> bool:
    return x.device_mesh.size() == dist.get_world_size()


def _needs_all_ranks(x: DTensor) -> bool:
    """Returns whether gathering `x` involves every rank. One on a sub-mesh involves only those ranks."""
    return _spans_world(x) and not is_replicated(x)


def _gather_with_pytorch(x: DTensor) -> Tensor:
    if not _needs_all_ranks(x):
        return x.full_tensor()
    agreement = world_agreement()
    agreement.check_in(f"gathering a tensor of shape {list(x.shape)}")
    with agreement.connections.noticing_lost_ranks():
        return x.full_tensor()


def gathered(x: Tensor) -> Tensor:
    """Returns a DTensor as a whole tensor, in a way that autograd and `torch.func` can follow."""
    dtensor: Any = untransformed(x)
    needs_autograd = x.requires_grad and torch.is_grad_enabled()
    if not is_transformed(x) and not needs_autograd:
        return whole(dtensor)
    mesh, grid = dtensor.device_mesh, tuple(dtensor.device_mesh.shape)
    if not _spans_world(dtensor) or not covers_world(mesh, grid):
        return x.full_tensor() if isinstance(x, DTensor) else x
    # Under `vmap`, `x` has fewer dimensions than the DTensor within it.
    splits_by_dim = list((layout_of(dtensor, grid) or replicated(dtensor.ndim)).dims)
    for dim in reversed(batch_dims(x).values()):
        del splits_by_dim[dim]
    return _Redistribute.apply(x, mesh, Layout(tuple(splits_by_dim)), None)


class _Redistribute(torch.autograd.Function):
    """Moves a value from the layout `source` to `target`. None stands for a plain, whole tensor."""

    @staticmethod
    def forward(x: Tensor, mesh: DeviceMesh, source: Layout | None, target: Layout | None) -> Tensor:
        if target is not None:
            return distributed_as(x, target, mesh)
        return (whole(x) if isinstance(x, DTensor) else x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.mesh, ctx.source, ctx.target = inputs

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Redistribute.apply(as_dense(cotangent), ctx.mesh, ctx.target, ctx.source), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Redistribute.apply(tangent, ctx.mesh, ctx.source, ctx.target)

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, x: Tensor, mesh: DeviceMesh, source: Layout | None, target: Layout | None
    ) -> tuple[Tensor, int]:
        batch_dim = in_dims[0]
        source, target = _with_unsplit_dim(source, batch_dim), _with_unsplit_dim(target, batch_dim)
        return _Redistribute.apply(x, mesh, source, target), batch_dim


def _with_unsplit_dim(layout: Layout | None, dim: int) -> Layout | None:
    return None if layout is None else Layout((*layout.dims[:dim], (), *layout.dims[dim:]))
