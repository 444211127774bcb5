"""Gives CUDA's memory-efficient attention its bias as it was before PyTorch padded and expanded it."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values
from funcpar.capture.rewriter import Rewrite, Rewriter
from funcpar.ops import efficient_attention

aten = torch.ops.aten


def _plain_bias(r: Rewriter, bias: Tensor) -> Tensor:
    while maker := r.maker(bias):
        if maker.op is aten.expand.default:
            bias = maker.args[0]
        elif maker.op is aten.slice.Tensor and (padded := r.maker(maker.args[0])):
            _, _, start, _, step = argument_values(maker.op, maker.args, maker.kwargs)
            if padded.op is not aten.constant_pad_nd.default or start or step != 1:
                break
            unpadded, widths = padded.args[:2]
            if unpadded.shape != bias.shape or len(widths) != 2 or widths[0]:
                break
            bias = unpadded
        else:
            break
    return bias


def _with_plain_bias(original: Op, ours: Op, position: int) -> Rewrite:
    def rewrite(r: Rewriter, *args: Any, **kwargs: Any) -> Any:
        values = argument_values(original, args, kwargs)
        if values[position] is None:
            return NotImplemented
        values[position] = _plain_bias(r, values[position])
        return ours(*values)

    return rewrite


_FORWARD = aten._scaled_dot_product_efficient_attention.default
_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
TABLE: dict[Op, Rewrite] = {
    _FORWARD: _with_plain_bias(_FORWARD, efficient_attention.forward_op, 3),
    _BACKWARD: _with_plain_bias(_BACKWARD, efficient_attention.backward_op, 4),
}
