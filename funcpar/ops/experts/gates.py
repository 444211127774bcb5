"""Defines `Gate`, the function between an expert's two matmuls, and its formulas."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

HALVES, INTERLEAVED, ALONE = "halves", "interleaved", "alone"


class Gate(NamedTuple):
    """The function `min(activation(min(gate, gate_max)), activated_max) * (clamp(up) + up_offset)`."""

    activation: str = "silu"
    """A key of `ACTIVATIONS`."""
    arrangement: str = HALVES
    """Where `gate` and `up` lie in the first matmul's result. `ALONE` means that there is no `up`."""
    steepness: float = 1.0
    """SiLU is `gate * sigmoid(steepness * gate)`."""
    gate_max: float = math.inf
    activated_max: float = math.inf
    up_min: float = -math.inf
    up_max: float = math.inf
    up_offset: float = 0.0

    @property
    def parts(self) -> int:
        """The number of columns of the first matmul's result for each column of the gate's."""
        return 1 if self.arrangement == ALONE else 2


SCHEMA = ", ".join(f"{kind.__name__} {name}" for name, kind in Gate.__annotations__.items())
"""A gate's fields, as parameters of an op."""


class _Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """Multiplies a gradient by the function's slope at the second argument."""


ACTIVATIONS = {
    "silu": _Activation(F.silu, aten.silu_backward),
    "gelu": _Activation(F.gelu, aten.gelu_backward),
    "gelu_tanh": _Activation(
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(aten.gelu_backward, approximate="tanh"),
    ),
    "relu": _Activation(F.relu, lambda grad, h: aten.threshold_backward(grad, h, 0)),
    "relu_squared": _Activation(lambda h: F.relu(h).square(), lambda grad, h: 2 * grad * F.relu(h)),
}


def apply_gate(gate: Gate, projected: Tensor) -> Tensor:
    """Computes the gate of `projected [..., parts * width]`, in differentiable ops."""
    h, up = _parts_of(gate, projected)
    activated = _clamp(_activate(gate, _clamp(h, -math.inf, gate.gate_max)), -math.inf, gate.activated_max)
    return activated if up is None else activated * _up_factor(gate, up)


def gate_and_gradient(gate: Gate, projected: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gate's result, and the gradient of `projected` given the gradient of that result."""
    h, up = _parts_of(gate, projected)
    limited = _clamp(h, -math.inf, gate.gate_max)
    unlimited = _activate(gate, limited)
    activated = _clamp(unlimited, -math.inf, gate.activated_max)
    factor = None if up is None else _up_factor(gate, up)

    dh = _clamp_backward(grad if factor is None else grad * factor, unlimited, -math.inf, gate.activated_max)
    dh = ACTIVATIONS[gate.activation].backward(
        dh, limited if gate.steepness == 1 else limited * gate.steepness
    )
    dh = _clamp_backward(dh, h, -math.inf, gate.gate_max)
    if up is None or factor is None:
        return activated, dh
    dup = _clamp_backward(grad * activated, up, gate.up_min, gate.up_max)
    both = torch.stack([dh, dup], -2 if gate.arrangement == HALVES else -1)
    return activated * factor, both.flatten(-2)


def _parts_of(gate: Gate, projected: Tensor) -> tuple[Tensor, Tensor | None]:
    if gate.arrangement == ALONE:
        return projected, None
    if gate.arrangement == INTERLEAVED:  # PyTorch's kernels are slow on every other element.
        return projected[..., ::2].contiguous(), projected[..., 1::2].contiguous()
    width = projected.shape[-1] // 2
    return projected[..., :width], projected[..., width:]


def _activate(gate: Gate, h: Tensor) -> Tensor:
    if gate.steepness != 1:
        return h * torch.sigmoid(h * gate.steepness)
    return ACTIVATIONS[gate.activation].function(h)


def _up_factor(gate: Gate, up: Tensor) -> Tensor:
    limited = _clamp(up, gate.up_min, gate.up_max)
    return limited + gate.up_offset if gate.up_offset else limited


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    return x if (low, high) == (-math.inf, math.inf) else x.clamp(low, high)


def _clamp_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return grad if (low, high) == (-math.inf, math.inf) else grad.masked_fill((x < low) | (x > high), 0)
