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


def _with_plain_bias(op: Op, position: int) -> Rewrite:
    def rewrite(r: Rewriter, *args: Any, **kwargs: Any) -> Any:
        if args[position] is None:
            return NotImplemented
        return op(*args[:position], _plain_bias(r, args[position]), *args[position + 1 :], **kwargs)

    return rewrite


TABLE: dict[Op, Rewrite] = {
    aten._scaled_dot_product_efficient_attention.default: _with_plain_bias(efficient_attention.forward_op, 3),
    aten._scaled_dot_product_efficient_attention_backward.default: _with_plain_bias(
        efficient_attention.backward_op, 4
    ),
}
