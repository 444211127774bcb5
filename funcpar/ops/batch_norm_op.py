"""`batch_norm` as users call it: the checks, and the order in which its parts run."""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError, ArgumentTypeError, CaptureError
from funcpar.ops import batch_norm_eager as eager
from funcpar.ops import batch_norm_parts as parts
from funcpar.ops.autograd import opaque
from funcpar.ops.batch_norm_group import group_moments
from funcpar.ops.operands import check_activation, check_operand


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    relu: bool = False,
    residual: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Normalises each channel of `x [..., C]`, adds `residual`, and applies a ReLU if asked.

    Returns `(y, running_mean, running_var)` and mutates nothing: in training the last two are new tensors,
    which have no gradient, and in evaluation they are the ones given. `weight` and `bias` may be None, and in
    training so may both running statistics. 16-bit inputs are computed in float32, and `y` has the dtype of
    `x + residual` however wide the vectors are.

    The ranks of `group` share their statistics in training, with one small collective in each direction. They
    may hold different numbers of rows, or none. `weight` and `bias` get this rank's gradient, as in
    `torch.nn.SyncBatchNorm`.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ArgumentTypeError(
            f"batch_norm: group must be a process group that this rank belongs to, but it is {group!r}."
        )
    check_arguments(x, residual, weight, bias, running_mean, running_var, training, eps, group is None)
    _check_number("momentum", momentum)
    name = None if group is None else group.group_name
    tensors = x, residual, weight, bias, running_mean, running_var
    y, *found = normalize(*tensors, bool(training), momentum, eps, bool(relu), name, *parts.FULL_OCCUPANCY)
    return (y, found[3], found[4]) if len(found) == 5 else (y, running_mean, running_var)


def check_arguments(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    eps: float,
    alone: bool,
) -> None:
    """Raises unless `normalize` can use these. `alone` says that `x` is the whole batch."""
    check_activation("batch_norm", x)
    if residual is not None:
        check_operand("batch_norm", "residual", residual, x.shape, x)
    vectors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    for name, vector in vectors.items():
        if vector is not None:
            check_operand("batch_norm", name, vector, x.shape[-1:], x)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ArgumentError(
            "batch_norm: give both running_mean and running_var. Only in training may both be None."
        )
    _check_number("eps", eps)
    if not eps >= 0:
        raise ArgumentError(f"batch_norm: eps must not be negative, but it is {eps}.")
    if training and alone and math.prod(x.shape[:-1]) == 1:
        raise ArgumentError(
            f"batch_norm: training needs more than one value for each channel, but x has shape "
            f"{tuple(x.shape)}. Use a larger batch, or evaluation."
        )


def _check_number(name: str, value: object) -> None:
    if not isinstance(value, int | float):
        raise ArgumentTypeError(f"batch_norm: {name} must be a number, but it is {value!r}.")


@opaque
def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    relu: bool,
    group: str | None,
    *occupancy: int,
) -> tuple[Any, ...]:
    """`y`, then in training the batch's `mean`, `squares` and `count`, and any new running statistics."""
    if group is not None and is_capturing():
        raise CaptureError(
            "Under shard, batch norm takes its statistics from the whole batch, however the plan splits it. "
            "Leave out group=, or set bn_group=1."
        )
    if not training:
        norm = running_mean, running_var, None, weight, bias, eps, relu, None
        return (parts.forward(x, residual, *norm, *occupancy)[0],)
    tensors = x, residual, weight, bias, running_mean, running_var
    if group is None and not isinstance(momentum, Tensor) and eager.covers(*tensors):
        y, mean, variance, *running = eager.train(*tensors, momentum, eps, relu)
        return y, mean, variance, None, *running
    moments = group_moments(parts.statistics(x.detach(), *occupancy), group)
    count, mean, squares = moments.unbind()
    y, _ = parts.forward(x, residual, mean, squares, count, weight, bias, eps, relu, group, *occupancy)
    if running_mean is None or running_var is None:
        return y, mean, squares, count
    return y, mean, squares, count, *updated(moments, running_mean, running_var, momentum)


def updated(moments: Tensor, mean: Tensor, var: Tensor, momentum: float | Tensor) -> tuple[Tensor, Tensor]:
    """The running statistics after a batch. A cumulative average's momentum is a 0-dim tensor."""
    mean, var = mean.detach(), var.detach()
    if not isinstance(momentum, Tensor):
        return parts.update(moments, mean, var, momentum)
    center, unbiased = parts.update(moments, mean, var, 1.0)
    return mean.lerp(center, momentum.to(mean.dtype)), var.lerp(unbiased, momentum.to(var.dtype))
