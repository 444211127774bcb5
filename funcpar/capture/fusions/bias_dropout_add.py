"""The pattern `linear -> dropout -> add`, where the addition may be in place.

Every other dropout becomes the counter-based one too, so that no mask is stored and all layouts agree.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar._torch.tracing import vmap_refuses_randomness
from funcpar.capture.fusions import spellings
from funcpar.capture.fusions.fusion import Fusion, Run, Steps
from funcpar.capture.fusions.linear import BiasedMatmul
from funcpar.ops import dropout
from funcpar.ops.operands import DTYPES


class DropoutOfLinear(NamedTuple):
    """The fact that a tensor is the dropout of a linear layer's result, with this `p` and random stream."""

    linear: BiasedMatmul
    p: float
    stream: int


def can_replace_dropout(x: Tensor, p: Any) -> bool:
    """Says whether funcpar's dropout serves. If not, PyTorch does nothing, raises, or calls `bernoulli`."""
    is_random = isinstance(p, float) and 0 < p < 1
    return is_random and x.ndim > 0 and x.dtype in DTYPES and not vmap_refuses_randomness()


def _dropout(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **kwargs: Any,
) -> Any:
    training = kwargs.get("train", training)  # That is `torch.dropout`'s name for it.
    if not training or not can_replace_dropout(input, p):
        return NotImplemented
    note = fusion.recall(input, BiasedMatmul)
    stream = next(fusion.streams)
    y = dropout.apply(input, None, None, fusion.key.to(input.device), p, stream)
    if inplace:
        return input.copy_(y)
    if note is None:
        return y
    return fusion.note(y, note.match, DropoutOfLinear(note.fact, p, stream))


def _add_residual(fusion: Fusion, run: Run, *args: Any, in_place: bool = False, **kwargs: Any) -> Any:
    if not spellings.is_sum_of_two_tensors(args, kwargs):
        return NotImplemented
    left, right = args
    for dropped, residual in (left, right), (right, left):
        note = fusion.recall(dropped, DropoutOfLinear)
        if note is None or residual is dropped or residual.dtype not in DTYPES:
            continue
        if not always_equal(residual.shape, dropped.shape) or residual.device != dropped.device:
            continue
        if in_place and residual.dtype != dropped.dtype:
            continue
        linear, p, stream = note.fact
        fused = dropout.apply(
            linear.matmul(), linear.bias, residual, fusion.key.to(dropped.device), p, stream
        )
        return fusion.finish(note.match, fused, written=run() if in_place else None)
    return NotImplemented


STEPS: Steps = [
    (_dropout, [F.dropout, torch.dropout]),
    (_add_residual, spellings.ADD),
    (functools.partial(_add_residual, in_place=True), spellings.ADD_IN_PLACE),
]
