"""The function `batch_norm`, which checks its arguments and runs the passes in order, and the op's record."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError, ArgumentTypeError, CaptureError
from funcpar.ops.autograd import opaque
from funcpar.ops.batchnorm import passes
from funcpar.ops.batchnorm.group import group_moments
from funcpar.ops.batchnorm.passes import MAX_CTA_PER_SM, NormArguments
from funcpar.ops.fused_op import FusedOp
from funcpar.ops.operands import check_activation, check_operand


class NormResults(NamedTuple):
    """The results of a batch norm. `normalize` returns these fields as a plain tuple, which Dynamo needs."""

    y: Tensor
    moments: Tensor | None = None
    """In training, each channel's count, mean and sum of squared deviations."""
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    """In training, the new running statistics, if old ones were given."""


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
    check_arguments(
        x, residual, weight, bias, running_mean, running_var, training, eps, is_whole_batch=group is None
    )
    _check_number("momentum", momentum)
    fields = normalize(
        x,
        residual=residual,
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
        training=bool(training),
        momentum=momentum,
        eps=eps,
        relu=bool(relu),
        group=None if group is None else group.group_name,
    )
    results = NormResults(*fields)
    if training:
        return results.y, results.running_mean, results.running_var
    return results.y, running_mean, running_var


def check_arguments(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    eps: float,
    is_whole_batch: bool,
) -> None:
    """Raises unless a batch norm can run on these. `is_whole_batch` is false if other ranks share it."""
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
    if training and is_whole_batch and math.prod(x.shape[:-1]) == 1:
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
    *,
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
    max_cta_per_sm: int = MAX_CTA_PER_SM,
    cta_launch_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Runs a batch norm without checking its arguments. Returns those fields of `NormResults` that it has."""
    if group is not None and is_capturing():
        raise CaptureError(
            "Under shard, batch norm takes its statistics from the whole batch, however the plan splits it. "
            "Leave out group=, or set bn_group=1."
        )
    moments = row_count = None
    if training:
        moments = group_moments(passes.STATISTICS(x.detach(), max_cta_per_sm, cta_launch_margin), group)
        row_count, mean, squares = moments.unbind()
    else:
        assert running_mean is not None and running_var is not None
        mean, squares = running_mean, running_var
        group = None  # In evaluation the ranks have nothing to share.
    norm = NormArguments(
        mean, squares, row_count, weight, bias, eps, relu, group, max_cta_per_sm, cta_launch_margin
    )
    y, _ = passes.FORWARD(x, residual, *norm)
    if moments is None:
        return (y,)
    if running_mean is None or running_var is None:
        return y, moments
    return y, moments, *new_running_statistics(moments, running_mean, running_var, momentum)


def new_running_statistics(
    moments: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the running statistics after a batch. A cumulative average's momentum is a 0-dim tensor."""
    running_mean, running_var = running_mean.detach(), running_var.detach()
    if not isinstance(momentum, Tensor):
        return passes.UPDATE(moments, running_mean, running_var, momentum)
    # The op takes only a number. With a momentum of 1 it gives the batch's own statistics.
    batch_mean, batch_var = passes.UPDATE(moments, running_mean, running_var, 1.0)
    return (
        running_mean.lerp(batch_mean, momentum.to(running_mean.dtype)),
        running_var.lerp(batch_var, momentum.to(running_var.dtype)),
    )


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    relu: bool = False,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs PyTorch's own batch norm, in the dtype of the statistics and on copies of them."""
    running_mean, running_var = running_mean.clone(), running_var.clone()
    rows = x.to(running_mean.dtype).flatten(0, -2)
    y, _, _ = torch.native_batch_norm(rows, weight, bias, running_mean, running_var, training, momentum, eps)
    y = y.to(x.dtype).reshape(x.shape)
    if residual is not None:
        y = y + residual
    return torch.relu(y) if relu else y, running_mean, running_var


BATCH_NORM = FusedOp(
    name="batch_norm",
    function=batch_norm,
    reference=_reference,
    forward=passes.FORWARD,
    other_passes=(passes.STATISTICS, passes.UPDATE, passes.BACKWARD_SUMS, passes.BACKWARD),
)
