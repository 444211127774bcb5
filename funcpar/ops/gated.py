"""The fused op `swiglu`: `activation(gate) * up` in one pass, which keeps only its arguments for backward."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import (
    as_matrix,
    check_activation,
    check_operand,
    compute_dtype,
    empty_contiguous,
    row_blocks,
)

aten = torch.ops.aten


class _Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """Multiplies a gradient by the function's slope at the second argument, in differentiable ops."""


def _silu_backward(grad: Tensor, h: Tensor) -> Tensor:
    """ATen's op is quicker, but has no derivative."""
    sigmoid = h.sigmoid()
    return grad * sigmoid * (1 + h * (1 - sigmoid))


_ACTIVATIONS = {
    "silu": _Activation(F.silu, _silu_backward),
    "gelu": _Activation(F.gelu, aten.gelu_backward),
    "gelu_tanh": _Activation(
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(aten.gelu_backward, approximate="tanh"),
    ),
}


def swiglu(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """Computes `activation(gate) * up` for two tensors of one shape and dtype, such as the halves of one.

    `activation` is `"silu"`, `"gelu"` or `"gelu_tanh"`. 16-bit inputs are computed in float32.
    """
    check_activation("swiglu", gate, "gate")
    check_operand("swiglu", "up", up, gate.shape, gate, "gate")
    if up.dtype != gate.dtype:
        raise ArgumentTypeError(f"swiglu: gate is {gate.dtype}, but up is {up.dtype}. Cast one of them.")
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ArgumentError(
            f"swiglu: activation must be 'silu', 'gelu' or 'gelu_tanh', but it is {activation!r}."
        )
    return _apply(gate, up, activation)


@opaque
def _apply(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return FORWARD(gate, up, activation)


def of_halves(x: Tensor, activation: str, gate_first: bool) -> Tensor:
    """`swiglu` of the two halves of the last dimension. Their gradients are written into one tensor."""
    return HALVES_FORWARD(x.unflatten(-1, (2, -1)), activation, gate_first)


# The forward pass.


def _forward_formula(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (_ACTIVATIONS[activation].function(gate.to(compute_dtype(gate))) * up).to(gate.dtype)


def _forward_kernel(runner: Any, out: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    from funcpar.triton_kernels import swiglu as kernels

    kernels.forward(runner, as_matrix(gate), as_matrix(up), as_matrix(out), activation, compute_dtype(gate))


def _forward_blockwise(out: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    function = _ACTIVATIONS[activation].function
    for out_block, gate_block, up_block in row_blocks(out, gate, up):
        torch.mul(function(gate_block.to(compute_dtype(gate))), up_block, out=out_block)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *BACKWARD(grad, *ctx.saved_tensors, ctx.activation), None


def _vmap(info: Any, in_dims: Any, gate: Tensor, up: Tensor, activation: str) -> Any:
    gate_dim, up_dim, _ = in_dims
    if gate_dim is None or up_dim is None:
        return NotImplemented
    return FORWARD(gate.movedim(gate_dim, 0), up.movedim(up_dim, 0), activation), 0


FORWARD = FusedPass(
    "swiglu(Tensor gate, Tensor up, str activation) -> Tensor",
    fake=lambda gate, up, activation: empty_contiguous(gate),
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature="... -> ...", flops=6),
    setup_context=_setup_context,
    backward=_vjp,
    vmap=_vmap,
)


# The backward pass, which gives the gradients of `gate` and of `up`.


def _backward_formula(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    function, backward = _ACTIVATIONS[activation]
    g, h = grad.to(compute_dtype(gate)), gate.to(compute_dtype(gate))
    return backward(g * up, h).to(gate.dtype), (function(h) * g).to(gate.dtype)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> None:
    from funcpar.triton_kernels import swiglu as kernels

    grad, gate, up, dgate, dup = map(as_matrix, (grad, gate, up, *results))
    kernels.backward(runner, grad, gate, up, dgate, dup, activation, compute_dtype(gate))


def _backward_blockwise(
    results: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> None:
    function, backward = _ACTIVATIONS[activation]
    backward = aten.silu_backward if activation == "silu" else backward
    for dgate, dup, grad_block, gate_block, up_block in row_blocks(*results, grad, gate, up):
        g, h = grad_block.to(compute_dtype(gate)), gate_block.to(compute_dtype(gate))
        dgate.copy_(backward(g * up_block, h))
        torch.mul(function(h), g, out=dup)


BACKWARD = FusedPass(
    "swiglu_backward(Tensor grad, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    fake=lambda grad, gate, up, activation: (empty_contiguous(gate), empty_contiguous(gate)),
    formula=_backward_formula,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature="... -> ...", flops=12),
)


# The same two passes for `halves [..., 2, C]`, which holds the gate and `up`. A split of C cuts both alike.


def _gate_and_up(halves: Tensor, gate_first: bool) -> tuple[Tensor, Tensor]:
    first, second = halves.unbind(-2)
    return (first, second) if gate_first else (second, first)


def _halves_kernel(runner: Any, out: Tensor, halves: Tensor, activation: str, gate_first: bool) -> None:
    _forward_kernel(runner, out, *_gate_and_up(halves, gate_first), activation)


def _halves_blockwise(out: Tensor, halves: Tensor, activation: str, gate_first: bool) -> None:
    _forward_blockwise(out, *_gate_and_up(halves, gate_first), activation)


def _halves_setup_context(ctx: Any, inputs: tuple[Tensor, str, bool], output: Tensor) -> None:
    halves, *ctx.settings = inputs
    ctx.save_for_backward(halves)


def _halves_vjp(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return HALVES_BACKWARD(grad, *ctx.saved_tensors, *ctx.settings), None, None


HALVES_FORWARD = FusedPass(
    "swiglu_of_halves(Tensor halves, str activation, bool gate_first) -> Tensor",
    fake=lambda halves, *settings: empty_contiguous(halves.select(-2, 0)),
    formula=lambda halves, activation, first: _forward_formula(*_gate_and_up(halves, first), activation),
    kernel=_halves_kernel,
    blockwise=_halves_blockwise,
    rule=dict(signature="... 2 c -> ... c", flops=3),
    setup_context=_halves_setup_context,
    backward=_halves_vjp,
)


def _halves_backward_formula(grad: Tensor, halves: Tensor, activation: str, gate_first: bool) -> Tensor:
    dgate, dup = _backward_formula(grad, *_gate_and_up(halves, gate_first), activation)
    return torch.stack([dgate, dup] if gate_first else [dup, dgate], -2)


def _halves_backward_kernel(
    runner: Any, out: Tensor, grad: Tensor, halves: Tensor, activation: str, gate_first: bool
) -> None:
    _backward_kernel(
        runner, _gate_and_up(out, gate_first), grad, *_gate_and_up(halves, gate_first), activation
    )


def _halves_backward_blockwise(
    out: Tensor, grad: Tensor, halves: Tensor, activation: str, gate_first: bool
) -> None:
    _backward_blockwise(_gate_and_up(out, gate_first), grad, *_gate_and_up(halves, gate_first), activation)


HALVES_BACKWARD = FusedPass(
    "swiglu_of_halves_backward(Tensor grad, Tensor halves, str activation, bool gate_first) -> Tensor",
    fake=lambda grad, halves, *settings: empty_contiguous(halves),
    formula=_halves_backward_formula,
    kernel=_halves_backward_kernel,
    blockwise=_halves_backward_blockwise,
    rule=dict(signature="... c, ... 2 c -> ... 2 c", flops=6),
)


# The record.


def _reference(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    x = TensorType((tokens, 4 * width), dtype)
    for activation in _ACTIVATIONS:
        yield WarmupCall(functools.partial(swiglu, activation=activation), [x, x])


SWIGLU = FusedOp(
    name="swiglu",
    function=swiglu,
    reference=_reference,
    forward=FORWARD,
    other_forwards=(HALVES_FORWARD,),
    other_passes=(BACKWARD, HALVES_BACKWARD),
    warmup_calls=_warmup_calls,
)
