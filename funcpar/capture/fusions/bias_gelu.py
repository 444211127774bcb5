"""The pattern `linear -> GELU`, where GELU is either called or written out as arithmetic."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.capture.fusions import polynomial, spellings
from funcpar.capture.fusions.fusion import Fusion, Match, Note, PatternStep, Run, Steps
from funcpar.capture.fusions.linear import BiasedMatmul
from funcpar.capture.fusions.polynomial import Polynomial
from funcpar.ops import bias_gelu

Operation = Callable[..., Polynomial | None]
"""Does to polynomials what a torch function does to tensors. It gives None if GELU cannot come of that."""


class FunctionOfLinear(NamedTuple):
    """The fact that a tensor is `expression`, applied to each element of a linear layer's result."""

    linear: BiasedMatmul
    expression: Polynomial


def _gelu(fusion: Fusion, run: Run, input: Tensor, approximate: str = "none") -> Any:
    note = fusion.recall(input, BiasedMatmul)
    if note is None or approximate not in ("none", "tanh"):
        return NotImplemented
    matmul, bias = note.fact
    return fusion.finish(note.match, bias_gelu(matmul(), bias, approximate), saved=[bias])


def _recall_function(fusion: Fusion, x: Any) -> Note[FunctionOfLinear] | None:
    """Recalls `x` as a function of a linear layer's result, which that result itself is too."""
    if note := fusion.recall(x, BiasedMatmul):
        return Note(note.match, FunctionOfLinear(note.fact, polynomial.X))
    return fusion.recall(x, FunctionOfLinear)


def _arithmetic(operation: Operation, fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    """Follows one operation of a formula whose operands are Python numbers and one linear layer's result."""
    if kwargs:
        return NotImplemented
    notes, operands = [], []
    for arg in args:
        if note := _recall_function(fusion, arg):
            notes.append(note)
            operands.append(note.fact.expression)
        elif type(arg) in (int, float):
            operands.append(polynomial.constant(arg))
        else:
            return NotImplemented
    if not notes:
        return NotImplemented
    linear, site = notes[0].fact.linear, notes[0].match.site
    if any(note.fact.linear.matmul is not linear.matmul for note in notes):
        return NotImplemented
    expression = operation(*operands)
    if expression is None:
        return NotImplemented

    match = Match(site, tuple(snapshot for note in notes for snapshot in note.match.snapshots))
    y = run()
    if approximate := polynomial.gelu_form(expression, y.dtype):
        fused = bias_gelu(linear.matmul(), linear.bias, approximate).to(y.dtype)
        return fusion.finish(match, fused, saved=[linear.bias])
    if expression == polynomial.X:  # as after `* 1.0`, from which any pattern on a linear layer may go on
        return fusion.note(y, match, linear)
    return fusion.note(y, match, FunctionOfLinear(linear, expression))


def _step_of(operation: Operation) -> PatternStep:
    return functools.partial(_arithmetic, operation)


STEPS: Steps = [
    (_gelu, [F.gelu]),
    (_step_of(polynomial.multiply), [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]),
    (_step_of(polynomial.divide), [torch.div, Tensor.div, Tensor.__truediv__]),
    (_step_of(polynomial.power), [torch.pow, Tensor.pow, Tensor.__pow__]),
    (_step_of(polynomial.tanh), [torch.tanh, Tensor.tanh]),
    (_step_of(polynomial.erf), [torch.erf, Tensor.erf]),
    (_step_of(polynomial.add), spellings.ADD),
]
