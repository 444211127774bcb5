"""Gives CUDA's memory-efficient attention its bias as it was before PyTorch padded and expanded it."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values, parameters_of
from funcpar.capture.rewriter import Rewrite, Rewriter
from funcpar.capture.tape import Record
from funcpar.ops import efficient_attention

aten = torch.ops.aten


def _plain_bias(rewriter: Rewriter, bias: Tensor) -> Tensor:
    """Follows the bias back through the ops with which PyTorch has expanded and aligned it."""
    while maker := rewriter.maker(bias):
        if maker.op is aten.expand.default:
            bias = maker.args[0]
        elif (unpadded := _before_padding(rewriter, maker)) is not None:
            bias = unpadded
        else:
            break
    return bias


def _before_padding(rewriter: Rewriter, record: Record) -> Tensor | None:
    """If the record slices off just what was padded onto a tensor's last dimension, returns that tensor."""
    if record.op is not aten.slice.Tensor:
        return None
    padded, _, start, _, step = argument_values(record.op, record.args, record.kwargs)
    padding = rewriter.maker(padded)
    if padding is None or padding.op is not aten.constant_pad_nd.default or start or step != 1:
        return None
    unpadded, widths = padding.args[:2]
    pads_only_the_end = len(widths) == 2 and widths[0] == 0
    return unpadded if pads_only_the_end and unpadded.shape == record.out.shape else None


def _with_plain_bias(original: Op, replacement: Op) -> Rewrite:
    """Returns a rewrite that calls `replacement`, which has the same parameters, if there is a bias."""
    bias_position = [parameter.name for parameter in parameters_of(original)].index("attn_bias")

    def rewrite(rewriter: Rewriter, *args: Any, **kwargs: Any) -> Any:
        values = argument_values(original, args, kwargs)
        if values[bias_position] is None:
            return NotImplemented
        values[bias_position] = _plain_bias(rewriter, values[bias_position])
        return replacement(*values)

    return rewrite


_FORWARD = aten._scaled_dot_product_efficient_attention.default
_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
TABLE: dict[Op, Rewrite] = {
    _FORWARD: _with_plain_bias(_FORWARD, efficient_attention.forward_op),
    _BACKWARD: _with_plain_bias(_BACKWARD, efficient_attention.backward_op),
}
