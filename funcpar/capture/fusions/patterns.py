"""The table of fusion patterns, by the torch function that continues or ends each.

    linear or addmm -> reshapes -> GELU, called or written out      bias_gelu
    linear or addmm -> reshapes -> dropout -> add                   bias_dropout_add
    batch norm, then ReLU or add -> ReLU if they follow             batch_norm
    add -> ReLU                                                     add_relu
    attention: see attention.py

Every other dropout becomes the counter-based one too, so that no mask is stored and all layouts agree.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.capture.fusions import add_relu, attention, batch_norm, polynomial
from funcpar.capture.fusions.fusion import Chain, Fusion, Pattern, is_counter_based
from funcpar.capture.fusions.polynomial import Polynomial
from funcpar.ops import bias_gelu
from funcpar.ops.dropout import apply as counter_dropout
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten
Run = Callable[[], Tensor]
_MATMULS = (aten.addmm.default, aten.mm.default, aten.bmm.default)


class Affine(NamedTuple):
    """The tensor is `expression` of `product() + bias`."""

    product: Run
    bias: Tensor
    expression: Polynomial = polynomial.X


class Dropped(NamedTuple):
    """The tensor is the dropout of `product() + bias`."""

    product: Run
    bias: Tensor
    p: float
    stream: int


def _affine(fusion: Fusion, run: Run, product: Run, bias: Any, *operands: Tensor) -> Tensor:
    with fusion.recorder.watch() as records:
        y = run()
    if not isinstance(bias, Tensor) or y.ndim == 0 or bias.shape != y.shape[-1:] or y.dtype not in DTYPES:
        return y
    chain = fusion.start([record for record in records if record.op in _MATMULS])
    return fusion.note(
        y, chain.through(bias, *operands), Affine(fusion.recorder.origins.deferred(product), bias)
    )


def _linear(fusion: Fusion, run: Run, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _affine(
        fusion, run, lambda: F.linear(input, weight), bias if weight.ndim == 2 else None, input, weight
    )


def _addmm(fusion: Fusion, run: Run, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) != 3 or not kwargs.items() <= {"beta": 1, "alpha": 1}.items():
        return NotImplemented
    return _affine(fusion, run, lambda: torch.mm(*args[1:]), *args)


def _plain_affine(fusion: Fusion, x: Any) -> tuple[Chain, Affine] | None:
    found = fusion.recall(x, Affine)
    return found if found and found[1].expression == polynomial.X else None


def _reshape(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (found := _plain_affine(fusion, input)):
        return NotImplemented
    (chain, affine), y = found, run()
    if y is input or y.dtype != input.dtype or y.shape[-1:] != input.shape[-1:]:
        return y
    return fusion.note(y, chain, Affine(lambda: affine.product().reshape(y.shape), affine.bias))


def _gelu(fusion: Fusion, run: Run, input: Tensor, approximate: str = "none") -> Any:
    if not (found := _plain_affine(fusion, input)) or approximate not in ("none", "tanh"):
        return NotImplemented
    chain, affine = found
    return fusion.finish(chain, bias_gelu(affine.product(), affine.bias, approximate), saved=affine.bias)


def _arithmetic(
    operation: Callable[..., Polynomial | None], fusion: Fusion, run: Run, *args: Any, **kwargs: Any
) -> Any:
    """One step of a formula in one affine tensor and Python numbers."""
    known = [fusion.recall(arg, Affine) for arg in args]
    found = [pair for pair in known if pair]
    if kwargs or not found or any(pair[1].product is not found[0][1].product for pair in found):
        return NotImplemented
    if any(pair is None and type(arg) not in (int, float) for arg, pair in zip(args, known)):
        return NotImplemented
    expression = operation(
        *(pair[1].expression if pair else polynomial.constant(x) for x, pair in zip(args, known))
    )
    if expression is None:
        return NotImplemented
    chain = Chain(found[0][0].site, tuple(stamp for pair in found for stamp in pair[0].stamps))
    affine, y = found[0][1], run()
    if form := polynomial.gelu_form(
        expression, 4 * min(torch.finfo(y.dtype).eps, torch.finfo(torch.float32).eps)
    ):
        return fusion.finish(
            chain, bias_gelu(affine.product(), affine.bias, form).to(y.dtype), saved=affine.bias
        )
    return fusion.note(y, chain, affine._replace(expression=expression))


def _dropout(
    fusion: Fusion,
    run: Run,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **kwargs: Any,
) -> Any:
    if not kwargs.get("train", training) or not is_counter_based(input, p):
        return NotImplemented
    found, stream = _plain_affine(fusion, input), next(fusion.streams)
    y = counter_dropout(input, None, None, fusion.key.to(input.device), p, stream)
    if inplace:
        return input.copy_(y)
    return fusion.note(y, found[0], Dropped(found[1].product, found[1].bias, p, stream)) if found else y


def _residual(in_place: bool, fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs not in ({}, {"alpha": 1}):
        return NotImplemented
    for x, residual in (args, args[::-1]):
        found = fusion.recall(x, Dropped)
        if not found or residual is x or not isinstance(residual, Tensor) or residual.dtype not in DTYPES:
            continue
        if (residual.shape, residual.device) != (x.shape, x.device) or (
            in_place and residual.dtype != x.dtype
        ):
            continue
        chain, (product, bias, p, stream) = found
        fused = counter_dropout(product(), bias, residual, fusion.key.to(x.device), p, stream)
        return fusion.finish(chain, fused, run() if in_place else None)
    return NotImplemented


def first_of(*patterns: Pattern) -> Pattern:
    def pattern(*args: Any, **kwargs: Any) -> Any:
        results = (each(*args, **kwargs) for each in patterns)
        return next((result for result in results if result is not NotImplemented), NotImplemented)

    return pattern


def _formula(operation: Callable[..., Polynomial | None]) -> Pattern:
    return functools.partial(_arithmetic, operation)


_ROWS: list[tuple[Pattern, list[Any]]] = [
    (_linear, [F.linear]),
    (_addmm, [torch.addmm, Tensor.addmm]),
    (_reshape, [Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, Tensor.unflatten]),
    (_gelu, [F.gelu]),
    (_formula(polynomial.multiply), [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]),
    (_formula(polynomial.divide), [torch.div, Tensor.div, Tensor.__truediv__]),
    (_formula(polynomial.power), [torch.pow, Tensor.pow, Tensor.__pow__]),
    (_formula(functools.partial(polynomial.apply, "tanh")), [torch.tanh, Tensor.tanh]),
    (_formula(functools.partial(polynomial.apply, "erf")), [torch.erf, Tensor.erf]),
    (_formula(polynomial.add), [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]),
    (_dropout, [F.dropout, torch.dropout]),
    (functools.partial(_residual, False), [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]),
    (functools.partial(_residual, True), [Tensor.add_, Tensor.__iadd__]),
    *attention.ROWS,
    *batch_norm.ROWS,
    *add_relu.ROWS,
]

PATTERNS = {
    function: first_of(*(pattern for pattern, listed in _ROWS if function in listed))
    for _, functions in _ROWS
    for function in functions
}
