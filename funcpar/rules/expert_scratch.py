"""Counts the memory that a layer of experts takes while it runs, whatever the routing.

It is too large to leave out where a GPU's step is planned without a GPU, so it goes by the plan's hardware.
"""

import math
from collections.abc import Sequence

import torch

from funcpar.core.meta import Meta
from funcpar.ops.experts import layer
from funcpar.ops.experts.gates import Gate
from funcpar.ops.experts.routing import CPU_BLOCK_ROWS
from funcpar.rules.notation import Call

LAYER_OPS = (layer.FORWARD.op, layer.BACKWARD.op, layer.INPUT_BACKWARD.op)
_ORDER_BYTES, _CPU_SORT_BYTES = 4, 32
"""The bytes of indices for each row."""


def layer_scratch(call: Call, operands: Sequence[Meta], results: Sequence[Meta], on_gpu: bool) -> int:
    """Returns the scratch bytes of one of `LAYER_OPS`, from one rank's pieces of its operands and results."""
    is_forward = call.op is layer.FORWARD.op
    projected = results[1] if is_forward else operands[1]
    x, _, _, _, down = operands[:5] if is_forward else operands[2:7]
    (tokens, choices, projected_width), depth = projected.shape, x.shape[1]
    rows, width = tokens * choices, math.prod(down.shape[1:]) // max(depth, 1)
    sum_bytes = max(x.dtype.itemsize, torch.float32.itemsize)
    if on_gpu:
        # Float16 runs in float32 wherever it gives a partial sum.
        itemsize = sum_bytes if x.dtype == torch.float16 else x.dtype.itemsize
        return rows * ((width + depth + (0 if is_forward else projected_width)) * itemsize + _ORDER_BYTES)
    # A CPU takes a block of rows at a time, and each step of the gate's formula makes a temporary.
    totals = tokens * depth * sum_bytes if x.dtype.itemsize < sum_bytes else 0
    is_plain_gate = call.values[-len(Gate._fields) :] in (Gate("silu"), Gate("gelu"), Gate("gelu_tanh"))
    block_cols = (1 if is_forward else 2) * (2 * depth + (7 if is_plain_gate else 11) * width)
    return rows * _CPU_SORT_BYTES + totals + min(rows, CPU_BLOCK_ROWS) * block_cols * sum_bytes
