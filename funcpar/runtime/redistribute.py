"""Moves one value on real ranks between a whole tensor and a DTensor in any layout.

This module imports DTensor, so it is itself imported late.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.memory import share_memory, without_base
from funcpar._torch.tracing import is_transformed, untransformed
from funcpar._torch.transforms import batch_dims
from funcpar.core.layout import Layout, replicated
from funcpar.core.mesh import as_mesh
from funcpar.core.meta import Meta
from funcpar.runtime.distributed import RealRanks, real_ranks, whole
from funcpar.runtime.dtensors import covers_world, layout_of
from funcpar.runtime.ranks import Pieces, as_dense
from funcpar.runtime.split.makers import dtensor_maker, to_dtensor


def distributed_as(x: Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    """Returns a whole tensor or a DTensor as a DTensor in this layout, as a call would take an argument.

    The result never keeps a whole tensor's memory alive.
    """
    meta = Meta(tuple(x.shape), x.dtype, torch.device("meta" if x.is_meta else mesh.device_type))
    with torch.no_grad():
        split = real_ranks(as_mesh(mesh)).splitter(x, meta, layout)
        (piece,) = split(x)
        if share_memory(piece, x):
            piece = piece.clone()
        return to_dtensor(piece, meta.shape, layout, mesh)


def joiner_like(x: Tensor, ranks: RealRanks, meta: Meta, layout: Layout) -> Callable[[Pieces], Tensor]:
    """Returns a function that makes, of pieces in `layout`, a value with the type and the layout of `x`."""
    if not isinstance(x, DTensor):
        gather = ranks.reshard(meta, layout, replicated(meta.ndim))
        device = x.device
        return lambda pieces: without_base(gather(pieces[0]).to(device))
    wanted_layout = layout_of(x, ranks.grid) or replicated(meta.ndim)
    make = dtensor_maker(meta.shape, meta.dtype, wanted_layout, x.device_mesh)
    if wanted_layout == layout:
        return make
    reshard = ranks.reshard(meta, layout, wanted_layout)
    return lambda pieces: make([reshard(pieces[0])])


def gathered(x: Tensor) -> Tensor:
    """Returns a DTensor as a whole tensor, in a way that autograd and `torch.func` can follow."""
    dtensor: Any = untransformed(x)
    needs_autograd = x.requires_grad and torch.is_grad_enabled()
    if not is_transformed(x) and not needs_autograd:
        return whole(dtensor)
    mesh, grid = dtensor.device_mesh, tuple(dtensor.device_mesh.shape)
    if mesh.size() != dist.get_world_size() or not covers_world(mesh, grid):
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
