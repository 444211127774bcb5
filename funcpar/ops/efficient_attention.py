"""CUDA's memory-efficient attention as ops that take a bias in any shape that broadcasts, with any strides.

PyTorch's ops need a bias of the scores' full shape, whose rows are padded to aligned addresses. A reshard
would write such a view out, and drop its padding. So a graph holds the plain bias, and each rank pads and
expands its own piece.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.ops.autograd import Function, define

_torch_forward = torch.ops.aten._scaled_dot_product_efficient_attention.default
_torch_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
_ALIGNMENT = 8
"""The kernel needs every stride of the bias but the last to be a multiple of this many elements."""


def _padded_and_expanded(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    n_keys = key.shape[2]
    # Tensors without data need no padding, and a branch on a symbolic size would tie the trace to one side.
    if type(n_keys) is int and (n_keys % _ALIGNMENT or bias.shape[-1] != n_keys):
        padded = F.pad(bias.expand(*bias.shape[:-1], n_keys), (0, -n_keys % _ALIGNMENT))
        bias = padded.contiguous()[..., :n_keys]
    else:
        bias = bias.contiguous()
    return bias.expand(*query.shape[:3], n_keys)


def _forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *rest: Any) -> Any:
    *options, scale = rest
    bias = _padded_and_expanded(bias, query, key)
    return _torch_forward(query, key, value, bias, *options, scale=scale)


def _backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *rest: Any) -> Any:
    """Returns the gradients of query, key, value and bias. The last has the scores' full shape."""
    *others, scale = rest
    operands = grad, query, key, value, _padded_and_expanded(bias, query, key)
    return _torch_backward(*operands, *others, scale=scale)


# Each implementation is its own fake one, since PyTorch's ops inside it accept tensors without data.
forward_op = define(
    "efficient_attention(Tensor query, Tensor key, Tensor value, Tensor attn_bias, bool compute_log_sumexp,"
    " float dropout_p, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward,
)
backward_op = define(
    "efficient_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor attn_bias,"
    " Tensor out, Tensor logsumexp, Tensor seed, Tensor offset, float dropout_p, bool[4] wanted,"
    " bool is_causal, float? scale) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    _backward,
)

IMPLEMENTATIONS: dict[object, Function] = {forward_op: _forward, backward_op: _backward}
"""What a rank's program calls in each op's place, which spares it a round trip through the dispatcher."""
