"""The fused op `cross_entropy`, which reads the logits once in forward, and makes no wider copy of them.

Its forward pass gives a *summary* of each row, as four numbers along a new first dimension: the largest
logit, the sum of `exp(logit - largest)`, the sum of the logits, and the target's logit. The loss is
arithmetic on those. Summaries of parts of a row merge into that of the row, so the classes can be split.
"""

import numbers
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.classes import checked_classes
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import as_matrix, check_activation, compute_dtype, empty_contiguous, row_blocks

REDUCTIONS = ("mean", "sum", "none")
_PARTS = 4
_NO_CLASS = -1


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes `F.cross_entropy(logits.float(), target)` without that copy. Float64 logits stay so.

    The classes are the last dimension of `logits`, and `target` has an int64 class for each row.
    """
    check_activation("cross_entropy", logits, "logits")
    if not isinstance(target, Tensor) or target.dtype != torch.int64:
        found = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise ArgumentTypeError(
            f"cross_entropy: target must be a tensor of int64 classes, but it is {found}."
        )
    if target.shape != logits.shape[:-1] or logits.shape[-1] == 0:
        raise ArgumentError(
            f"cross_entropy: logits has shape {tuple(logits.shape)}, with one or more classes last, so "
            f"target must have shape {tuple(logits.shape[:-1])}, but it has {tuple(target.shape)}."
        )
    if target.device != logits.device:
        raise ArgumentError(
            f"cross_entropy: logits is on {logits.device}, but target is on {target.device}. Move one."
        )
    if reduction not in REDUCTIONS:
        raise ArgumentError(
            f"cross_entropy: reduction must be 'mean', 'sum' or 'none', but it is {reduction!r}."
        )
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= label_smoothing <= 1:
        raise ArgumentError(
            f"cross_entropy: label_smoothing must be from 0 to 1, but it is {label_smoothing!r}."
        )
    if not isinstance(ignore_index, numbers.Integral):
        raise ArgumentTypeError(
            f"cross_entropy: ignore_index must be an integer, but it is {ignore_index!r}."
        )
    return loss_of(logits, target, int(ignore_index), reduction, float(label_smoothing), None)


@opaque
def loss_of(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, cap: float | None
) -> Tensor:
    """`cross_entropy` without checks. With a `cap`, the logits count as `cap * tanh(logits / cap)`."""
    n_classes = logits.shape[-1]
    is_ignored = target == ignore_index
    classes = checked_classes(target, n_classes, ignore_index)
    peak, exponentials, total, picked = FORWARD(logits, classes, cap).unbind()
    if smoothing:
        picked = (1 - smoothing) * picked + total * (smoothing / n_classes)
    losses = (peak.detach() - picked + exponentials.log()).masked_fill(is_ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (~is_ignored).sum(dtype=losses.dtype) if reduction == "mean" else losses.sum()


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    x = logits.to(compute_dtype(logits))
    return x if cap is None else torch.tanh(x / cap) * cap


def _is_target(x: Tensor, target: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device) == target.unsqueeze(-1)


def _own_classes(site: Any, target: Tensor) -> Tensor:
    """Returns each target's position among a rank's own classes, or `_NO_CLASS` if another rank has it."""
    piece = site.operands[0]
    own, is_own = piece.locate(len(piece.whole) - 1, target)
    return own.masked_fill(~is_own, _NO_CLASS)


# The forward pass. The largest logit only keeps the exponentials in range, so it counts as a constant.


def _forward_formula(logits: Tensor, target: Tensor, cap: float | None) -> Tensor:
    x = _capped(logits, cap)
    peak = x.detach().amax(-1)
    shift = peak.masked_fill(peak == -torch.inf, 0).unsqueeze(-1)
    picked = x.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1).masked_fill(target == _NO_CLASS, 0)
    return torch.stack([peak, (x - shift).exp().sum(-1), x.sum(-1), picked])


def _forward_kernel(runner: Any, summary: Tensor, logits: Tensor, target: Tensor, cap: float | None) -> None:
    from funcpar.triton_kernels import cross_entropy as kernels

    kernels.forward(runner, as_matrix(logits), target.reshape(-1), summary, cap, summary.dtype)


def _forward_blockwise(summary: Tensor, logits: Tensor, target: Tensor, cap: float | None) -> None:
    by_row = summary.view(_PARTS, -1).T
    for logits_block, target_block, out in row_blocks(logits, target.reshape(-1, 1), by_row):
        out.copy_(_forward_formula(logits_block, target_block[:, 0], cap).T)


def _forward_on_piece(site: Any, logits: Tensor, target: Tensor, cap: float | None) -> Tensor:
    return FORWARD.op(logits, _own_classes(site, target), cap)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float | None], output: Tensor) -> None:
    logits, target, ctx.cap = inputs
    ctx.save_for_backward(logits, target, output)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    logits, target, summary = ctx.saved_tensors
    return BACKWARD(logits, target, summary, grad, ctx.cap), None, None


FORWARD = FusedPass(
    "logit_summary(Tensor logits, Tensor target, float? cap) -> Tensor",
    fake=lambda logits, target, cap: logits.new_empty((_PARTS, *target.shape), dtype=compute_dtype(logits)),
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=dict(
        signature="... v, ... -> 4 ...",
        reduce={"v": "logit_summary"},
        flops=5,
        local=_forward_on_piece,
        local_for="v",
    ),
    setup_context=_setup_context,
    backward=_vjp,
)


# The backward pass, which gives the gradient of the logits from that of the summary.


def _backward_formula(
    logits: Tensor, target: Tensor, summary: Tensor, grad: Tensor, cap: float | None
) -> Tensor:
    x, peak = _capped(logits, cap), summary.detach()[0].unsqueeze(-1)
    _, of_exponentials, of_total, of_picked = grad.unsqueeze(-1).unbind()
    dx = (x - peak).exp() * of_exponentials + of_total + torch.where(_is_target(x, target), of_picked, 0)
    return (dx if cap is None else dx * (1 - (x / cap).square())).to(logits.dtype)


def _backward_kernel(
    runner: Any, out: Tensor, logits: Tensor, target: Tensor, summary: Tensor, grad: Tensor, cap: float | None
) -> None:
    from funcpar.triton_kernels import cross_entropy as kernels

    kernels.backward(
        runner, grad, summary, as_matrix(logits), target.reshape(-1), as_matrix(out), cap, summary.dtype
    )


def _backward_blockwise(
    out: Tensor, logits: Tensor, target: Tensor, summary: Tensor, grad: Tensor, cap: float | None
) -> None:
    """Does what the formula does, in fewer passes over a block, and with no mask for the targets."""
    by_row = target.reshape(-1, 1), summary[0].reshape(-1, 1), grad.reshape(_PARTS, -1).T
    for logits_block, out_block, target_block, peak, grad_block in row_blocks(logits, out, *by_row):
        _, of_exponentials, of_total, of_picked = grad_block.split(1, 1)
        x = _capped(logits_block, cap)
        dx = (x - peak).exp_().mul_(of_exponentials).add_(of_total)
        dx.scatter_add_(1, target_block.clamp(min=0), of_picked.masked_fill(target_block == _NO_CLASS, 0))
        out_block.copy_(dx if cap is None else dx.mul_(1 - (x / cap).square_()))


def _backward_on_piece(site: Any, logits: Tensor, target: Tensor, *others: Any) -> Tensor:
    return BACKWARD.op(logits, _own_classes(site, target), *others)


BACKWARD = FusedPass(
    "logit_summary_backward(Tensor logits, Tensor target, Tensor summary, Tensor grad, float? cap) -> Tensor",
    fake=lambda logits, *others: empty_contiguous(logits),
    formula=_backward_formula,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=dict(
        signature="... v, ..., 4 ..., 4 ... -> ... v", flops=5, local=_backward_on_piece, local_for="v"
    ),
)
backward_into = BACKWARD.writing_into_operand()


# The record.


def _reference(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    rows = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, logits.shape[-1])
    loss = F.cross_entropy(rows, target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def _of_first_class(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    """Yields a few rows with and without a multiple of 16 classes. No other size changes the kernels."""
    for n_classes in (8192, 8193):
        yield WarmupCall(_of_first_class, [TensorType((16, n_classes), dtype)])


CROSS_ENTROPY = FusedOp(
    name="cross_entropy",
    function=cross_entropy,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD,),
    warmup_calls=_warmup_calls,
)
