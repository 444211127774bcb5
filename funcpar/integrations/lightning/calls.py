"""Sends each rank's call of a module to all ranks, for `turns.py`. Gradients go back to their own rank."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.api.values import from_local, gather
from funcpar.capture.trace import is_static_result
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.integrations.turns import Call, tensors_of, with_tensors
from funcpar.runtime.world import world_agreement


class RankCalls(NamedTuple):
    """The calls that the ranks make of one module."""

    own: Call
    outlines: list[Call]
    """Each rank's call, with meta tensors."""


def share_calls(call: Call, is_willing: bool = True) -> RankCalls | None:
    """Tells the ranks of each other's calls. It gives None if any is unwilling, or they cannot take turns."""
    can_be_sent = all(isinstance(x, Tensor) or is_static_result(x) for x in tree_leaves(call))
    outline = None
    if is_willing and can_be_sent:
        with contextlib.suppress(Exception):  # A container such as `PackedSequence` checks its tensors.
            outline = tree_map_only(Tensor, _outline_of, call)
    outlines: list[Any] = world_agreement().share(outline)
    if any(each is None for each in outlines):
        return None
    kinds = {tuple((x.dtype, x.requires_grad) for x in tensors_of(each)) for each in outlines}
    return RankCalls(call, outlines) if len(kinds) == 1 else None


def calls_with_data(calls: RankCalls, mesh: Mesh) -> list[Call]:
    """Returns every rank's call, with its tensors."""
    flat = [_ScaleGradient.apply(x.flatten(), mesh.size) for x in tensors_of(calls.own)]
    joined = gather(from_local(flat, mesh, P(mesh.axis_names)))
    tensors_by_rank: list[list[Tensor]] = [[] for _ in calls.outlines]
    for whole, likes in zip(joined, zip(*map(tensors_of, calls.outlines)), strict=True):
        pieces = whole.split([like.numel() for like in likes])
        for tensors, piece, like in zip(tensors_by_rank, pieces, likes):
            tensors.append(piece.view(like.shape))
    return [with_tensors(outline, tensors) for outline, tensors in zip(calls.outlines, tensors_by_rank)]


class _ScaleGradient(torch.autograd.Function):
    """Undoes, for a module's arguments, the division by which its parameters get the ranks' mean."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.factor, None


def _outline_of(x: Tensor) -> Tensor:
    requires_grad = x.requires_grad and torch.is_grad_enabled()
    return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=requires_grad)
