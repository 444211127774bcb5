"""Moves one value between its forms on real ranks: a whole tensor, or a DTensor in some layout.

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
from funcpar.runtime import Pieces
from funcpar.runtime.distributed import RealRanks, real_ranks, whole
from funcpar.runtime.dtensors import covers_world, dtensor_maker, layout_of, to_dtensor
from funcpar.runtime.ranks import as_dense


def laid_out(x: Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    """A whole tensor or a DTensor in this layout. The result never keeps a whole tensor's memory alive."""
    meta = Meta(tuple(x.shape), x.dtype, torch.device("meta" if x.is_meta else mesh.device_type))
    with torch.no_grad():
        (piece,) = real_ranks(as_mesh(mesh)).splitter(x, meta, layout)(x)
        return to_dtensor(piece.clone() if share_memory(piece, x) else piece, meta.shape, layout, mesh)


def joiner_like(x: Tensor, ranks: RealRanks, meta: Meta, layout: Layout) -> Callable[[Pieces], Tensor]:
    """Makes a value from pieces in `layout`, with the type, the layout and the device of `x`."""
    if not isinstance(x, DTensor):
        gather, device = ranks.reshard(meta, layout, replicated(meta.ndim)), x.device
        return lambda pieces: without_base(gather(pieces[0]).to(device))
    held = layout_of(x, ranks.grid) or replicated(meta.ndim)
    make = dtensor_maker(meta.shape, meta.dtype, held, x.device_mesh)
    if held == layout:
        return make
    reshard = ranks.reshard(meta, layout, held)
    return lambda pieces: make([reshard(pieces[0])])


def gathered(x: Tensor) -> Tensor:
    """A DTensor as a whole tensor, in a way that autograd and `torch.func` can follow."""
    raw: Any = untransformed(x)
    if not (is_transformed(x) or (x.requires_grad and torch.is_grad_enabled())):
        return whole(raw)
    mesh, grid = raw.device_mesh, tuple(raw.device_mesh.shape)
    if mesh.size() != dist.get_world_size() or not covers_world(mesh, grid):
        return x.full_tensor() if isinstance(x, DTensor) else x
    dims = list((layout_of(raw, grid) or replicated(raw.ndim)).dims)
    for dim in reversed(batch_dims(x).values()):
        del dims[dim]
    return _Recast.apply(x, mesh, Layout(tuple(dims)), None)


class _Recast(torch.autograd.Function):
    """From `source` to `target`, of which None is the whole tensor."""

    @staticmethod
    def forward(x: Tensor, mesh: DeviceMesh, source: Layout | None, target: Layout | None) -> Tensor:
        if target is not None:
            return laid_out(x, target, mesh)
        return (whole(x) if isinstance(x, DTensor) else x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.mesh, ctx.source, ctx.target = inputs

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Recast.apply(as_dense(cotangent), ctx.mesh, ctx.target, ctx.source), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Recast.apply(tangent, ctx.mesh, ctx.source, ctx.target)

    @staticmethod
    def vmap(
        info: Any, dims: Any, x: Tensor, mesh: DeviceMesh, *layouts: Layout | None
    ) -> tuple[Tensor, int]:
        at = dims[0]
        batched = (each and Layout((*each.dims[:at], (), *each.dims[at:])) for each in layouts)
        return _Recast.apply(x, mesh, *batched), at
