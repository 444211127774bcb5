"""The list of all fused ops."""

import copyreg
from typing import Any

from funcpar.ops.attention import ATTENTION
from funcpar.ops.batchnorm.function import BATCH_NORM
from funcpar.ops.dropout import BIAS_DROPOUT_ADD
from funcpar.ops.experts.layer import EXPERTS
from funcpar.ops.experts.matmul import ROUTED_MATMUL
from funcpar.ops.fused_op import FusedOp
from funcpar.ops.gated import SWIGLU
from funcpar.ops.gelu import BIAS_GELU
from funcpar.ops.layer_norm import LAYER_NORM
from funcpar.ops.loss import CROSS_ENTROPY
from funcpar.ops.norm import RMS_NORM
from funcpar.ops.relu import ADD_RELU
from funcpar.ops.rotary import ROPE
from funcpar.ops.uniform import UNIFORM

FUSED_OPS = (
    BIAS_GELU,
    BIAS_DROPOUT_ADD,
    ADD_RELU,
    BATCH_NORM,
    RMS_NORM,
    LAYER_NORM,
    SWIGLU,
    ROPE,
    CROSS_ENTROPY,
    ATTENTION,
    UNIFORM,
    EXPERTS,
    ROUTED_MATMUL,
)

_BY_FORWARD_OP = {each.op: fused for fused in FUSED_OPS for each in (fused.forward, *fused.other_forwards)}
_BY_NAME = {fused.name: fused for fused in FUSED_OPS}


def _fused_op_named(name: str) -> FusedOp:
    return _BY_NAME[name]


# `funcpar check` sends records to its worker processes. They hold registered ops, so they go by name.
copyreg.pickle(FusedOp, lambda fused: (_fused_op_named, (fused.name,)))


def counted_name(call: Any) -> str | None:
    """Returns the name under which `plan.kernels` counts a `funcpar.rules.notation.Call`, if it does."""
    fused = _BY_FORWARD_OP.get(call.op)
    if fused is None or not fused.is_counted(call):
        return None
    return fused.name
