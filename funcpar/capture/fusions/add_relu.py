"""The pattern `add -> ReLU`, for two floating-point tensors of one shape. Either call may be in place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.capture.fusions.fusion import Fusion, Pattern
from funcpar.capture.tape import Record
from funcpar.ops import relu
from funcpar.ops.operands import DTYPES

Run = Callable[[], Tensor]


class Sum(NamedTuple):
    """The tensor is a sum, and `rectified()` is its ReLU."""

    rectified: Run


def _fits(x: Any, z: Any) -> bool:
    floating = all(isinstance(operand, Tensor) and operand.dtype in DTYPES for operand in (x, z))
    return floating and x.ndim > 0 and (x.shape, x.device) == (z.shape, z.device)


def _adds(records: list[Record]) -> list[Record]:
    """The sum itself, without the views that functionalisation replays around it."""
    return [record for record in records if record.op is torch.ops.aten.add.Tensor]


def _add(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs not in ({}, {"alpha": 1}) or not _fits(*args):
        return NotImplemented
    x, z = args
    with fusion.recorder.watch() as records:
        y = run()
    return fusion.note(y, fusion.start(_adds(records)).through(x, z), Sum(lambda: relu.apply(x, z, y)))


def _add_in_place(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs not in ({}, {"alpha": 1}) or not _fits(*args):
        return NotImplemented
    x, z = args
    if x.retains_grad or torch.promote_types(x.dtype, z.dtype) != x.dtype:
        return NotImplemented
    # The call destroys `x`, so the fused op must read it first. If no ReLU follows, that op is dead code.
    fused = relu.apply(x, z, x)
    with fusion.recorder.watch() as records:
        y = run()
    # Every ReLU of the sum needs a tensor of its own, which its caller may go on to change.
    unused = [fused]
    return fusion.note(
        y, fusion.start(_adds(records)), Sum(lambda: unused.pop() if unused else NotImplemented)
    )


def _relu(fusion: Fusion, run: Run, input: Tensor, inplace: bool = False) -> Any:
    if not (found := fusion.recall(input, Sum)) or (fused := found[1].rectified()) is NotImplemented:
        return NotImplemented
    return fusion.finish(found[0], fused, run() if inplace else None)


ROWS: list[tuple[Pattern, list[Any]]] = [
    (_add, [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]),
    (_add_in_place, [Tensor.add_, Tensor.__iadd__]),
    (_relu, [F.relu, torch.relu, Tensor.relu]),
    (functools.partial(_relu, inplace=True), [torch.relu_, Tensor.relu_]),
]
"""They take any sum, so they stand last in the table, after the patterns that fuse more."""
