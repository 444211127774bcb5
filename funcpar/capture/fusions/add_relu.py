"""The pattern `add -> ReLU`, for two floating-point tensors of one shape. Either call may be in place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import always_equal
from funcpar.capture.fusions import spellings
from funcpar.capture.fusions.fusion import Fusion, Match, Run, Steps
from funcpar.ops import relu
from funcpar.ops.operands import DTYPES


class Sum(NamedTuple):
    """The fact that a tensor is a sum, whose ReLU a fused op can compute."""

    fused_relu: Callable[[], Tensor | None]
    """Returns the fused op's result, or None if it can give no more."""

    @staticmethod
    def with_relu_computed(fused: Tensor) -> "Sum":
        """Makes the fact for a fused op that has run already.

        Only the first ReLU of the sum gets that result, because its caller may go on to change it.
        """
        unused = [fused]
        return Sum(lambda: unused.pop() if unused else None)


def _can_fuse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not spellings.is_sum_of_two_tensors(args, kwargs):
        return False
    x, z = args
    are_floating = x.dtype in DTYPES and z.dtype in DTYPES
    return are_floating and x.ndim > 0 and always_equal(x.shape, z.shape) and x.device == z.device


def _run_and_start(fusion: Fusion, run: Run) -> tuple[Tensor, Match]:
    """Adds as written, and starts a match that replaces the sum itself, but not the views around it."""
    with fusion.recorder.watch() as records:
        y = run()
    return y, fusion.start([record for record in records if record.op is torch.ops.aten.add.Tensor])


def _add(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    if not _can_fuse(args, kwargs):
        return NotImplemented
    x, z = args
    y, match = _run_and_start(fusion, run)
    return fusion.note(y, match.relying_on(x, z), Sum(lambda: relu.apply(x, z, y)))


def _add_in_place(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    if not _can_fuse(args, kwargs):
        return NotImplemented
    x, z = args
    if x.retains_grad or torch.promote_types(x.dtype, z.dtype) != x.dtype:
        return NotImplemented
    # The call destroys `x`, so the fused op must read it first. If no ReLU follows, that op is dead code.
    fused = relu.apply(x, z, x)
    y, match = _run_and_start(fusion, run)
    return fusion.note(y, match, Sum.with_relu_computed(fused))


def _relu(fusion: Fusion, run: Run, input: Tensor, inplace: bool = False) -> Any:
    note = fusion.recall(input, Sum)
    if note is None:
        return NotImplemented
    fused = note.fact.fused_relu()
    if fused is None:
        return NotImplemented
    return fusion.finish(note.match, fused, written=run() if inplace else None)


STEPS: Steps = [
    (_add, spellings.ADD),
    (_add_in_place, spellings.ADD_IN_PLACE),
    (_relu, spellings.RELU),
    (functools.partial(_relu, inplace=True), spellings.RELU_IN_PLACE),
]
