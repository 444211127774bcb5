"""The list of all fused ops."""

from typing import Any

from funcpar.ops.attention import DROPOUT_ATTENTION
from funcpar.ops.batchnorm.function import BATCH_NORM
from funcpar.ops.dropout import BIAS_DROPOUT_ADD
from funcpar.ops.gelu import BIAS_GELU
from funcpar.ops.relu import ADD_RELU
from funcpar.ops.uniform import UNIFORM

FUSED_OPS = (BIAS_GELU, BIAS_DROPOUT_ADD, ADD_RELU, BATCH_NORM, DROPOUT_ATTENTION, UNIFORM)

_BY_FORWARD_OP = {fused.forward.op: fused for fused in FUSED_OPS}


def counted_name(call: Any) -> str | None:
    """Returns the name under which `plan.kernels` counts a `funcpar.rules.notation.Call`, if it does."""
    fused = _BY_FORWARD_OP.get(call.op)
    if fused is None or not fused.is_counted(call):
        return None
    return fused.name
