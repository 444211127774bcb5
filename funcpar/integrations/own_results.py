"""Hands each rank its own part of results that all ranks computed together.

In backward each rank has gradients for its own part. They are joined, and divided by the number of ranks, so
that the parameters get the mean of the ranks' gradients, as under DDP.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from funcpar.api.values import from_local, gather
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.errors import RankError
from funcpar.runtime.handshake import USE_SAME_RESULTS
from funcpar.runtime.world import world_agreement


def own_rows(x: Tensor, mesh: Mesh) -> Tensor:
    """This rank's equal share of the rows of a result, as a plain tensor."""
    return _OwnRows.apply(x, mesh)


def own_loss(losses: Tensor, total: Tensor, mesh: Mesh) -> Tensor:
    """This rank's element of `losses`, whose gradient goes to their `total`. Ranks must scale it alike."""
    return _OwnLoss.apply(own_rows(losses, mesh).squeeze(0), total, mesh)


def own_result(results: Sequence[Tensor], mesh: Mesh) -> Tensor:
    """This rank's element of a list with one result for each rank, as a plain tensor."""
    return _OwnResult.apply(mesh, *results)


def is_own_part(node: Any) -> bool:
    """Whether a node of the autograd graph is that of one of the functions above."""
    return node.name() in ("_OwnRowsBackward", "_OwnLossBackward", "_OwnResultBackward")


def _prepare_backward(ctx: Any, mesh: Mesh) -> None:
    ctx.set_materialize_grads(False)
    ctx.mesh = mesh
    ctx.result_number = world_agreement().exchanges  # It is the same on all ranks.


def _require_same_result(ctx: Any, gradient: Tensor | None) -> None:
    """Raises unless all ranks have come to the gradient of the same result."""
    agreement = world_agreement()
    result = ctx.result_number, None if gradient is None else gradient.ndim
    if len(agreement.pool("taking the gradient of a module's result", [("result", result)])["result"]) > 1:
        agreement.end(RankError(f"The ranks take gradients of different results. {USE_SAME_RESULTS}"))


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Mesh) -> Tensor:
        _prepare_backward(ctx, mesh)
        ctx.is_split = isinstance(x, DTensor)
        if isinstance(x, DTensor):
            return x.redistribute(placements=[Shard(0)] * len(mesh.grid)).to_local().detach()
        return x.chunk(mesh.size)[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        _require_same_result(ctx, gradient)
        if gradient is None:
            return None, None
        joined = from_local(gradient / ctx.mesh.size, ctx.mesh, P(ctx.mesh.axis_names))
        return joined if ctx.is_split else gather(joined), None


class _OwnLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, total: Tensor, mesh: Mesh) -> Tensor:
        ctx.rank_count = mesh.size
        return loss.clone()  # the trainer scales it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient / ctx.rank_count, None


class _OwnResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: Mesh, *results: Tensor) -> Tensor:
        _prepare_backward(ctx, mesh)
        ctx.shapes = [x.shape for x in results]
        for rank, result in enumerate(results):
            whole = gather(result.detach())  # all ranks take part, and one keeps it
            if rank == dist.get_rank():
                own = whole.clone()
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        _require_same_result(ctx, gradient)
        if gradient is None:
            return None, *(None for _ in ctx.shapes)
        joined = gather(from_local(gradient.flatten() / ctx.mesh.size, ctx.mesh, P(ctx.mesh.axis_names)))
        pieces = joined.split([shape.numel() for shape in ctx.shapes])
        return None, *(piece.view(shape) for piece, shape in zip(pieces, ctx.shapes))
