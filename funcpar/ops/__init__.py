"""Fused ops. All are pure, and compose with autograd, `torch.func`, `torch.compile` and `torch.export`."""

# `fused_op.py` says what a fused op consists of, and `table.py` lists them all.
from funcpar.ops.backends import backend
from funcpar.ops.batchnorm.function import batch_norm
from funcpar.ops.dropout import bias_dropout_add
from funcpar.ops.gated import swiglu
from funcpar.ops.gelu import bias_gelu
from funcpar.ops.loss import cross_entropy
from funcpar.ops.norm import rms_norm
from funcpar.ops.relu import add_relu
from funcpar.ops.rotary import rope

__all__ = [
    "add_relu",
    "backend",
    "batch_norm",
    "bias_dropout_add",
    "bias_gelu",
    "cross_entropy",
    "rms_norm",
    "rope",
    "swiglu",
]
