"""Says how ops' costs are customarily counted, which `profile` needs to know and the planner does not."""

from collections.abc import Callable

import torch

from funcpar._torch.ops import Op
from funcpar.rules.notation import Call

aten = torch.ops.aten

STATISTICS: dict[Op, tuple[int, ...]] = {
    aten.native_batch_norm.default: (1, 2),
    aten._native_batch_norm_legit.default: (1, 2),
    aten._native_batch_norm_legit.no_stats: (1, 2),
    aten._native_batch_norm_legit_no_training.default: (1, 2),
    aten.native_layer_norm.default: (1, 2),
    aten.native_group_norm.default: (1, 2),
    aten._fused_rms_norm.default: (1,),
}
"""The positions of the results that are statistics, such as a mean. Forward keeps them for backward."""

PER_CHANNEL = frozenset(op for op in STATISTICS if "batch_norm" in op.name())
"""Ops that are counted as on a GPU, whatever the device. There they return statistics for each channel in
evaluation too, and cuDNN's backward writes the input's gradient even if nobody asks for it."""


def _batch_norm_flops(call: Call) -> int:
    """Counts the mean, variance, centring and scaling in training, and one scale and shift in evaluation."""
    training = call.arguments.get("training") or call.arguments.get("train")
    per_element = 4 if training else 1
    if call.weight is not None:
        per_element += 1
    return per_element * call.input.numel


_COPIES = (aten.clone.default, aten._to_copy.default, aten.copy.default)
_FILLS = (
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
    aten.zero.default,
    aten.fill.Scalar,
)

FLOPS: dict[Op, Callable[[Call], int]] = {
    **dict.fromkeys((*PER_CHANNEL, aten.native_batch_norm_backward.default), _batch_norm_flops),
    **dict.fromkeys(_COPIES + _FILLS, lambda call: 0),
}
"""Counts that replace the rules' own. Batch norm's rules cover only training, and a copy or a fill does no
arithmetic."""

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.convolution)
_BIAS_AND_SCALE = (aten.sum.dim_IntList, aten.sum.default, aten.add.Tensor, aten.mul.Scalar)


def is_counted(op: Op, forward: Op) -> bool:
    """Says whether an op in the backward pass of the op `forward` adds to its FLOPs.

    By custom a matrix product's count leaves out its bias and its scale, in both passes.
    """
    is_product = forward.overloadpacket in _PRODUCTS or "_scaled_dot_product" in forward.name()
    return not (is_product and op in _BIAS_AND_SCALE)
