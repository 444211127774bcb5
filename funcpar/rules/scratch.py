"""Lists the memory that kernels take while they run, beside their operands and results."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from funcpar._torch.ops import Op
from funcpar.core.hardware import Hardware, is_gpu
from funcpar.core.meta import Meta
from funcpar.ops import efficient_attention
from funcpar.ops.softmax import GPU_BLOCK, cross_entropy_backward, sum_exp
from funcpar.rules.expert_scratch import LAYER_OPS, layer_scratch
from funcpar.rules.notation import Call

aten = torch.ops.aten
_FLOAT32_BYTES = 4
_ROWS_PER_PARTIAL_SUM = 10
"""The embedding's backward kernel adds at most this many rows into each of its partial sums."""

Scratch = Callable[[Sequence[Meta], Sequence[Meta]], int]
"""A function that gives a kernel's scratch bytes, from one rank's pieces of its operands and results."""


def _attention_backward(operands: Sequence[Meta], results: Sequence[Meta]) -> int:
    """The queries' gradient is summed in float32. Grouped keys and values first get a gradient for each
    query head."""
    query, key, value = results[:3]
    group = query.shape[-3] // max(key.shape[-3], 1)
    expanded = group * (key.nbytes + value.nbytes) if group > 1 else 0
    return math.prod(query.shape) * _FLOAT32_BYTES + expanded


def _embedding_backward(operands: Sequence[Meta], results: Sequence[Meta]) -> int:
    """Its partial sums are float32: one for each row that may be picked, and more for frequent rows."""
    _, indices = operands
    rows, width = results[0].shape
    picks = math.prod(indices.shape)
    return (min(picks, rows) + picks // _ROWS_PER_PARTIAL_SUM) * width * _FLOAT32_BYTES


def _block_of_logits(operands: Sequence[Meta], results: Sequence[Meta]) -> int:
    """The exponentials are taken block by block, in the dtype of the rows' maxima."""
    logits, maxima = operands[:2]
    return min(math.prod(logits.shape), GPU_BLOCK) * maxima.dtype.itemsize


def _cross_entropy_backward(operands: Sequence[Meta], results: Sequence[Meta]) -> int:
    """Narrow logits are widened block by block, and a block is still held while the next one is made."""
    logits, maxima = operands[:2]
    if logits.dtype == maxima.dtype:
        return 0
    return min(math.prod(logits.shape), 2 * GPU_BLOCK) * maxima.dtype.itemsize


CUDA_SCRATCH: Mapping[Op, Scratch] = {
    aten._scaled_dot_product_flash_attention_backward.default: _attention_backward,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward,
    efficient_attention.backward_op: _attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward.default: _attention_backward,  # assumed to be alike
    aten._softmax_backward_data.default: lambda operands, results: results[0].nbytes,
    aten.embedding_dense_backward.default: _embedding_backward,
    sum_exp: _block_of_logits,
    cross_entropy_backward: _cross_entropy_backward,
}


def has_scratch(op: Op) -> bool:
    return op in CUDA_SCRATCH or op in LAYER_OPS


def kernel_scratch(call: Call, operands: Sequence[Meta], results: Sequence[Meta], hardware: Hardware) -> int:
    """Returns the bytes for an op that `has_scratch`, from one rank's pieces of its operands and results."""
    is_cuda = operands[0].device.type == "cuda"
    if call.op in LAYER_OPS:
        return layer_scratch(call, operands, results, on_gpu=is_cuda or is_gpu(hardware))
    return CUDA_SCRATCH[call.op](operands, results) if is_cuda else 0
