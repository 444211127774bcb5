"""The patterns `batch norm`, `batch norm -> ReLU` and `batch norm -> add -> ReLU`. Any call may be in place.

PyTorch's batch norm never runs: beside ours it would update the running statistics a second time. Each call
becomes three of our ops at once: the statistics, their update, and the forward op with nothing fused in. If a
ReLU follows, only the forward op runs again, and the first one becomes dead code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.autograd import untracked_view
from funcpar._torch.batch_norm import write_statistic
from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions import spellings
from funcpar.capture.fusions.add_relu import Sum
from funcpar.capture.fusions.channels_last import to_first, to_last
from funcpar.capture.fusions.fusion import Fusion, Match, Run, Steps
from funcpar.capture.rewriter import same_order
from funcpar.errors import Error
from funcpar.ops.batchnorm import passes
from funcpar.ops.batchnorm.function import check_arguments, new_running_statistics
from funcpar.ops.batchnorm.passes import MAX_CTA_PER_SM, NormArguments


class Normalized(NamedTuple):
    """The fact that a tensor is a batch norm's result."""

    with_relu: Callable[[Tensor | None], Tensor]
    """Runs the batch norm's forward op again, with a ReLU and this residual fused in."""


def _is_channels_last(x: Tensor) -> bool:
    """Says whether eager batch norm's result would have its channels innermost in memory."""
    return x.ndim == 2 or (x.ndim in (4, 5) and x.stride(1) == 1 and not x.is_contiguous())


def _move_channels_last(x: Tensor) -> Tensor:
    """Turns `[N, C, ...]` into the `[N, ..., C]` of the fused op, with a copy only if memory requires one."""
    if x.ndim == 2:
        return x
    return x.movedim(1, -1) if _is_channels_last(x) else to_last(x)


def _move_channels_back(y: Tensor, is_channels_last: bool) -> Tensor:
    """Turns `[N, ..., C]` into `[N, C, ...]`, which lies in memory as eager batch norm's result would."""
    if y.ndim == 2:
        return y
    if not is_channels_last:
        return to_first(y)
    # An in-place op on an ordinary view would cost its backward pass a copy.
    y = y.movedim(-1, 1)
    return untracked_view(y, y.shape)


def _batch_norm(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Any:
    running = [vector for vector in (running_mean, running_var) if vector is not None]
    # A call that is wrong is left to PyTorch, so that the user gets its usual error.
    if input.ndim < 2 or momentum is None or any(vector.requires_grad for vector in running):
        return NotImplemented
    try:
        view = input.movedim(1, -1)
        check_arguments(
            view, None, weight, bias, running_mean, running_var, training, eps, is_whole_batch=True
        )
    except Error:
        return NotImplemented

    x, is_channels_last = _move_channels_last(input), _is_channels_last(input)
    if training:
        moments = passes.STATISTICS(x.detach(), MAX_CTA_PER_SM, 0)  # No blocks are kept free.
        count, mean, squares = moments.unbind()
        if running_mean is not None and running_var is not None:
            new_mean, new_var = new_running_statistics(moments, running_mean, running_var, momentum)
            write_statistic(running_mean, new_mean)
            write_statistic(running_var, new_var)
    else:
        mean, squares = running
        count = None

    def normalize(residual: Tensor | None, relu: bool) -> Tensor:
        if residual is not None:
            residual = _move_channels_last(residual)
        norm = NormArguments(mean, squares, count, weight, bias, eps, relu, group=None)
        y, _ = passes.FORWARD(x, residual, *norm)
        return _move_channels_back(y, is_channels_last)

    with fusion.recorder.watch() as records:
        y = normalize(None, relu=False)
    replaced = [record for record in records if record.op is passes.FORWARD.op]
    if not replaced:  # Under vmap and jvp the result is a formula of plain ops, and there is nothing to fuse.
        return y
    match = fusion.start(replaced).relying_on(input, mean, squares, weight, bias)
    # `deferred` keeps the fused op attributed to this layer, although it runs during a later call.
    with_relu = fusion.recorder.origins.deferred(lambda residual: normalize(residual, relu=True))
    return fusion.note(y, match, Normalized(with_relu))


def _torch_batch_norm(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return _batch_norm(fusion, run, input, running_mean, running_var, weight, bias, training, momentum, eps)


def _relu(fusion: Fusion, run: Run, input: Tensor, inplace: bool = False) -> Any:
    note = fusion.recall(input, Normalized)
    if note is None:
        return NotImplemented
    fused = note.fact.with_relu(None)
    return fusion.finish(note.match, fused, written=run() if inplace else None)


def _add(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    """Notes the sum for the last step of `add_relu`'s pattern. Of two batch norms, the first is fused."""
    if not spellings.is_sum_of_two_tensors(args, kwargs):
        return NotImplemented
    left, right = args
    for y, residual in (left, right), (right, left):
        note = fusion.recall(y, Normalized)
        if note is None or residual is y or residual.retains_grad:
            continue
        if (residual.dtype, residual.device) != (y.dtype, y.device) or not always_equal(
            residual.shape, y.shape
        ):
            continue
        # A sum has the strides of its left operand, and the fused result those of `y`.
        if not same_order(y, left):
            continue
        # The call may destroy the residual, so the fused op reads it first. With no ReLU, that is dead code.
        fused = note.fact.with_relu(residual)
        return fusion.note(run(), Match(note.match.site), Sum.with_relu_computed(fused))
    return NotImplemented


STEPS: Steps = [
    (_batch_norm, [F.batch_norm]),
    (_torch_batch_norm, [torch.batch_norm]),
    (_add, [*spellings.ADD, *spellings.ADD_IN_PLACE]),
    (_relu, spellings.RELU),
    (functools.partial(_relu, inplace=True), spellings.RELU_IN_PLACE),
]
