"""The patterns `batch norm`, `batch norm -> ReLU` and `batch norm -> add -> ReLU`. Any call may be in place.

PyTorch's batch norm never runs: beside ours it would update the running statistics a second time. Each call
becomes the statistics, their update and a plain result at once. A longer pattern makes only the result again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.autograd import untracked_view
from funcpar._torch.batch_norm import BatchNormBase, write_statistic
from funcpar.capture.fusions.add_relu import Sum
from funcpar.capture.fusions.channels_last import same_order, to_first, to_last
from funcpar.capture.fusions.fusion import Chain, Fusion, Pattern
from funcpar.core.capturing import is_capturing
from funcpar.errors import Error
from funcpar.ops.batchnorm import passes
from funcpar.ops.batchnorm.function import check_arguments, new_running_statistics

Run = Callable[[], Tensor]


class Normalized(NamedTuple):
    """The tensor is a batch norm's result, and `again(residual, relu)` is that with more fused in."""

    again: Callable[[Tensor | None, bool], Tensor]


def _is_channels_last(x: Tensor) -> bool:
    """Whether eager batch norm's result would have its channels innermost."""
    return x.ndim == 2 or (x.ndim in (4, 5) and x.stride(1) == 1 and not x.is_contiguous())


def _to_last(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.movedim(1, -1) if _is_channels_last(x) else to_last(x)


def _to_first(y: Tensor, stays_last: bool) -> Tensor:
    if y.ndim == 2 or not stays_last:
        return y if y.ndim == 2 else to_first(y)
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
    running = [r for r in (running_mean, running_var) if r is not None]
    # PyTorch has its own words for each call that is wrong.
    if input.ndim < 2 or momentum is None or any(r.requires_grad for r in running):
        return NotImplemented
    try:
        check_arguments(
            input.movedim(1, -1), None, weight, bias, running_mean, running_var, training, eps, True
        )
    except Error:
        return NotImplemented

    x, stays_last = _to_last(input), _is_channels_last(input)
    mean, squares, count = running_mean, running_var, None
    if training:
        moments = passes.STATISTICS(x.detach(), *passes.FULL_OCCUPANCY)
        count, mean, squares = moments.unbind()
        if running:
            for buffer, new in zip(
                running, new_running_statistics(moments, running[0], running[1], momentum)
            ):
                write_statistic(buffer, new)

    def result(residual: Tensor | None, relu: bool) -> Tensor:
        residual = None if residual is None else _to_last(residual)
        y, _ = passes.FORWARD(
            x, residual, mean, squares, count, weight, bias, eps, relu, None, *passes.FULL_OCCUPANCY
        )
        return _to_first(y, stays_last)

    with fusion.recorder.watch() as records:
        y = result(None, False)
    # Under vmap and jvp the result is a formula of plain ops, and there is nothing to fuse.
    if not (replaced := [record for record in records if record.op is torch.ops.funcpar.batch_norm.default]):
        return y
    chain = fusion.start(replaced).through(input, mean, squares, weight, bias)
    return fusion.note(y, chain, Normalized(fusion.recorder.origins.deferred(result)))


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
    if not (found := fusion.recall(input, Normalized)):
        return NotImplemented
    return fusion.finish(found[0], found[1].again(None, True), run() if inplace else None)


def _add(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    """Notes the sum for `add_relu`'s pattern to finish. Of two batch norms, the second stays plain."""
    if len(args) != 2 or kwargs not in ({}, {"alpha": 1}) or not all(isinstance(x, Tensor) for x in args):
        return NotImplemented
    for y, residual in (args, args[::-1]):
        found = fusion.recall(y, Normalized)
        if not found or residual is y or residual.retains_grad:
            continue
        if (residual.shape, residual.dtype, residual.device) != (y.shape, y.dtype, y.device):
            continue
        # A sum has the strides of its first operand, and the fused result those of `y`.
        if not same_order(y, args[0]):
            continue
        # The call may destroy the residual, so the fused op reads it first. With no ReLU, that is dead code.
        return _note_sum(fusion, run, found[0], [found[1].again(residual, True)])
    return NotImplemented


def _note_sum(fusion: Fusion, run: Run, chain: Chain, unused: list[Tensor]) -> Tensor:
    """Only one ReLU gets the fused tensor, since its caller may go on to change it."""
    return fusion.note(run(), Chain(chain.site), Sum(lambda: unused.pop() if unused else NotImplemented))


ROWS: list[tuple[Pattern, list[Any]]] = [
    (_batch_norm, [F.batch_norm]),
    (_torch_batch_norm, [torch.batch_norm]),
    (_add, [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, Tensor.add_, Tensor.__iadd__]),
    (_relu, [F.relu, torch.relu, Tensor.relu]),
    (functools.partial(_relu, inplace=True), [torch.relu_, Tensor.relu_]),
]


@contextlib.contextmanager
def traceable_momenta() -> Iterator[None]:
    """While the block traces, a module's `momentum` of None reads as the tensor `1 / num_batches_tracked`.

    That is the cumulative average's momentum, which the module would otherwise work out as a Python number,
    from data that a trace does not have. It reads the attribute again after it has counted the batch.
    """

    def read(module: BatchNormBase) -> float | Tensor | None:
        momentum = vars(module).get("momentum")
        if momentum is None and is_capturing() and (batches := module.num_batches_tracked) is not None:
            return 1 / batches.double()
        return momentum

    def write(module: BatchNormBase, value: float | None) -> None:
        vars(module)["momentum"] = value

    BatchNormBase.momentum = property(read, write)  # type: ignore[assignment]
    try:
        yield
    finally:
        del BatchNormBase.momentum
