"""The language models' fused ops, their unfused forms, Liger Kernel's, and the fewest bytes of each.

Unlike the ops of `kernel_cases.py`, these have operands and results of several shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar import ops
from funcpar.cli.check.speed import llama_norm
from funcpar.ops.gated import of_halves
from funcpar.ops.layer_norm import layer_norm
from funcpar.ops.rotary import ROPE

EPS = 1e-6
Shape = tuple[int, ...]
Function = Callable[..., Any]


class Operands(NamedTuple):
    """The arguments of one call. Those that need a gradient say so themselves."""

    args: list[Tensor]
    activation_bytes: int
    """N, the unit in which traffic is given."""


class LanguageCase(NamedTuple):
    """One op in its three forms. `forward` and `backward` are the fewest bytes that a pass can move, in N."""

    fused: Function
    eager: Function
    liger: Function
    make: Callable[[Shape, torch.dtype], Operands]
    shapes: Sequence[Shape]
    """Real models' widths. There are few rows, because the interpreter is slow."""
    forward: int
    backward: int
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16)


def _learned(shape: Shape, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _norm_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    x = _learned(shape, dtype)
    return Operands([x, _learned(shape[-1:], dtype)], x.nbytes)


def _add_norm_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    x = _learned(shape, dtype)
    return Operands([x, _learned(shape, dtype), _learned(shape[-1:], dtype)], x.nbytes)


def _autocast_norm_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    """Under autocast the operands are float32, and the next matmul wants `dtype`. N is the result's size."""
    x, weight, bias = (_learned(each, torch.float32) for each in (shape, shape[-1:], shape[-1:]))
    return Operands([x, weight, bias], x.numel() * dtype.itemsize)


def _gate_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    gate = _learned(shape, dtype)
    return Operands([gate, _learned(shape, dtype)], gate.nbytes)


def _halves_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    halves = _learned((*shape[:-1], 2 * shape[-1]), dtype)
    return Operands([halves], halves.nbytes // 2)


def _rope_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    """Makes transposed views, as a model does. Four query heads share a key head. N covers both."""
    batch, heads, length, depth = shape
    q, k = (_learned((batch, length, count, depth), dtype).transpose(1, 2) for count in (heads, heads // 4))
    angles = torch.randn(1, length, depth // 2, dtype=dtype).repeat(1, 1, 2)
    return Operands([q, k, angles.cos(), angles.sin()], q.nbytes + k.nbytes)


def _loss_operands(shape: Shape, dtype: torch.dtype) -> Operands:
    logits = _learned(shape, dtype)
    return Operands([logits, torch.randint(shape[-1], shape[:-1])], logits.nbytes)


def _eager_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return llama_norm(total, weight), total


def _eager_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _liger(function: str, *settings: Any) -> Function:
    """Returns a call of one of Liger's autograd functions, which imports Liger only when it is made."""

    def call(*args: Tensor) -> Any:
        import liger_kernel.ops

        module, name = function.split(".")
        return getattr(getattr(liger_kernel.ops, module), name).apply(*args, *settings)

    return call


_NORM_SHAPES = [(128, 2048), (128, 1152), (128, 4096), (128, 8192)]
_GATE_SHAPES = [(32, 8192), (32, 6912)]
LANGUAGE_CASES = {
    "rms_norm": LanguageCase(
        lambda x, weight: ops.rms_norm(x, weight, EPS),
        llama_norm,
        _liger("rms_norm.LigerRMSNormFunction", EPS),
        _norm_operands,
        [*_NORM_SHAPES, (1024, 128)],  # The last is a norm on each head.
        forward=2,
        backward=3,
    ),
    "rms_norm_residual": LanguageCase(
        lambda x, residual, weight: ops.rms_norm(x, weight, EPS, residual=residual),
        _eager_add_norm,
        _liger("fused_add_rms_norm.LigerFusedAddRMSNormFunction", EPS),
        _add_norm_operands,
        _NORM_SHAPES,
        forward=4,
        backward=4,
    ),
    "layer_norm": LanguageCase(
        lambda *args: layer_norm(*args, EPS, torch.bfloat16),
        lambda x, *vectors: F.layer_norm(x, x.shape[-1:], *vectors, EPS).bfloat16(),
        lambda *args: _liger("layer_norm.LigerLayerNormFunction", EPS)(*args).bfloat16(),
        _autocast_norm_operands,
        [(128, 768), (128, 4096)],
        forward=3,
        backward=5,
        dtypes=[torch.bfloat16],
    ),
    "swiglu": LanguageCase(
        ops.swiglu,
        _eager_swiglu,
        _liger("swiglu.LigerSiLUMulFunction"),
        _gate_operands,
        _GATE_SHAPES,
        forward=3,
        backward=5,
    ),
    "swiglu_halves": LanguageCase(
        lambda halves: of_halves(halves, "silu", gate_first=True),
        lambda halves: _eager_swiglu(*halves.chunk(2, -1)),
        _liger("swiglu.LigerFusedGateUpSiLUMulFunction"),
        _halves_operands,
        _GATE_SHAPES,
        forward=3,
        backward=5,
    ),
    "rope": LanguageCase(
        ops.rope,
        ROPE.reference,
        _liger("rope.LigerRopeFunction"),
        _rope_operands,
        [(2, 32, 32, 64), (2, 32, 32, 128)],
        forward=2,
        backward=2,
    ),
    "cross_entropy": LanguageCase(
        ops.cross_entropy,
        lambda logits, target: F.cross_entropy(logits.float(), target),
        _liger("cross_entropy.LigerCrossEntropyFunction", None),
        _loss_operands,
        [(8, 128256), (8, 32000)],
        forward=1,
        backward=2,
    ),
}
