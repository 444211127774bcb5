"""Sums over a process group, for ranks that share batch norm's statistics. Every transform accepts them.

A group goes by its name, since an op's schema cannot hold the object.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar._torch.batch_norm import group_named
from funcpar.core.monoids import MONOIDS
from funcpar.errors import ArgumentError
from funcpar.ops.autograd import define, differentiable


def group_sum(x: Tensor, group: str | None) -> Tensor:
    """Returns the sum of every rank's `x`, or `x` itself if there is no group."""
    return x if group is None else _sum(x, group)


def group_moments(moments: Tensor, group: str | None) -> Tensor:
    """Merges every rank's count, mean and sum of squared deviations, with the same bits on each rank."""
    if group is None:
        return moments
    ranks = group_named(group)
    # Moments do not add, so each rank fills its own slot, and the sum hands every slot to every rank.
    slots_before, slots_after = ranks.rank(), ranks.size() - ranks.rank() - 1
    slots = torch.nn.functional.pad(moments[None], (0, 0, 0, 0, slots_before, slots_after))
    return MONOIDS["moments"].fold(_sum(slots, group))


def _all_reduce(x: Tensor, group: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group_named(group))
    return total


def _refuse_nested_jvp(x: Tensor, group: str) -> Tensor:
    """Stands in for the op's formula, which only nested forward mode would need and no collective has."""
    raise ArgumentError(
        "batch_norm: a group cannot be differentiated in forward mode twice. Make one of the two a reverse "
        "mode, as torch.func.hessian does."
    )


def _setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    _, ctx.group = inputs


# The sum is linear, and its own transpose.
_sum = differentiable(
    define("group_sum(Tensor x, str group) -> Tensor", _all_reduce, lambda x, group: x.new_empty(x.shape)),
    _refuse_nested_jvp,
    setup_context=_setup_context,
    backward=lambda ctx, grad: (group_sum(grad, ctx.group), None),
    jvp=lambda ctx, tangent, _: group_sum(tangent, ctx.group),
    vmap=lambda info, in_dims, x, group: (group_sum(x.movedim(in_dims[0], 0), group), 0),
)
