"""Lists the choices of `--dtype`: which dtypes a training step holds its tensors in, and computes in."""

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    """The dtypes of one way to train."""

    weights: torch.dtype
    """The dtype of the trained weights and of their gradients."""
    compute: torch.dtype
    """The dtype of matmuls and of frozen weights. The step runs under autocast if `weights` differs."""
    state: torch.dtype
    """The dtype of the optimizer's moments."""
    help: str
    note_on_experts: str = ""
    """Why a mixture of experts is slow in this precision, if it is."""


_UNDER_AUTOCAST = "Autocast does not reach the experts, which compute in float32: try --dtype float32-state."
_IN_FLOAT16 = "Experts whose sums are split work on float32 copies of float16: try --dtype bfloat16."

PRECISIONS = {
    "bfloat16": Precision(torch.bfloat16, torch.bfloat16, torch.bfloat16, "throughout"),
    "float16": Precision(torch.float16, torch.float16, torch.float16, "throughout", _IN_FLOAT16),
    "float32": Precision(torch.float32, torch.float32, torch.float32, "throughout"),
    "mixed": Precision(
        torch.float32, torch.bfloat16, torch.float32, "float32 under bfloat16 autocast", _UNDER_AUTOCAST
    ),
    "float32-state": Precision(
        torch.bfloat16, torch.bfloat16, torch.float32, "bfloat16 with float32 optimizer state"
    ),
}
