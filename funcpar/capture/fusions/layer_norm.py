"""Puts funcpar's layer norm in under CUDA's autocast, so that `ir/merges/` can drop the casts around it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.cuda_autocast import cuda_autocast_dtype
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.ops.layer_norm import layer_norm
from funcpar.ops.operands import DTYPES


def _layer_norm(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
) -> Any:
    if cuda_autocast_dtype() is None or weight is None or weight.ndim != 1 or type(eps) is not float:
        return NotImplemented
    y = run()  # It checks the arguments.
    if y.dtype != torch.float32 or any(
        x is not None and x.dtype not in DTYPES for x in (input, weight, bias)
    ):
        return y
    return layer_norm(input, weight, bias, eps, y.dtype)


STEPS: Steps = [(_layer_norm, [F.layer_norm])]
