"""The first steps of the patterns for `bias_gelu` and `bias_dropout_add`: a linear layer, and any reshapes.

They note that a tensor is a matmul plus a bias, so that a fused op can take over the adding of the bias.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten
_MATMULS = (aten.addmm.default, aten.mm.default, aten.bmm.default)


class BiasedMatmul(NamedTuple):
    """The fact that a tensor equals `matmul() + bias`."""

    matmul: Run
    bias: Tensor


def _run_and_note(fusion: Fusion, run: Run, matmul: Run, bias: Any, *operands: Tensor) -> Tensor:
    with fusion.recorder.watch() as records:
        y = run()
    if not isinstance(bias, Tensor) or y.ndim == 0 or bias.shape != y.shape[-1:] or y.dtype not in DTYPES:
        return y
    match = fusion.start([record for record in records if record.op in _MATMULS]).relying_on(bias, *operands)
    # `deferred` keeps the matmul attributed to this layer, although it runs during a later call.
    return fusion.note(y, match, BiasedMatmul(fusion.recorder.origins.deferred(matmul), bias))


def _linear(fusion: Fusion, run: Run, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    return _run_and_note(fusion, run, lambda: F.linear(input, weight), bias, input, weight)


def _addmm(fusion: Fusion, run: Run, *args: Tensor, **kwargs: Any) -> Any:
    is_unscaled = all(name in ("alpha", "beta") and value == 1 for name, value in kwargs.items())
    if len(args) != 3 or not is_unscaled:
        return NotImplemented
    bias, left, right = args
    return _run_and_note(fusion, run, lambda: torch.mm(left, right), bias, left, right)


def _reshape(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Carries the fact through a reshape that keeps the last dimension, along which the bias lies."""
    note = fusion.recall(input, BiasedMatmul)
    if note is None:
        return NotImplemented
    y = run()
    if y is input or y.dtype != input.dtype or not always_equal(y.shape[-1:], input.shape[-1:]):
        return y
    matmul, bias = note.fact
    return fusion.note(y, note.match, BiasedMatmul(lambda: matmul().reshape(y.shape), bias))


STEPS: Steps = [
    (_linear, [F.linear]),
    (_addmm, [torch.addmm, Tensor.addmm]),
    (_reshape, [Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, Tensor.unflatten]),
]
