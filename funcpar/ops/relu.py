"""`relu(x + z)` in one pass, keeping one bit per element for backward.

The op's mask goes by rows, so that it means the same however the operands are strided or split. The wrapper
chooses the rows: it puts the dimensions in memory's order, and merges them where a row would waste bits.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcpar._torch.autograd import untracked_view
from funcpar.core.capturing import is_capturing
from funcpar.errors import ArgumentError
from funcpar.ops import bitmask
from funcpar.ops.autograd import Rule, define, differentiable, opaque
from funcpar.ops.backends import triton_runner
from funcpar.ops.operands import as_matrix, check_floating, check_operand, compute_dtype, empty_like

_BLOCK = 2**16
_MINUS_INFINITY = {torch.float16: 0xFC00, torch.bfloat16: 0xFF80}


def add_relu(x: Tensor, z: Tensor) -> Tensor:
    """`relu(x + z)` for two tensors of one shape, with the dtype of `x + z` and the memory format of `x`.

    Operands that share a dense layout, such as `channels_last`, are not copied.
    """
    check_floating("add_relu", "x", x)
    check_operand("add_relu", "z", z, x.shape, x)
    return apply(x, z, x)


@opaque
def apply(x: Tensor, z: Tensor, like: Tensor) -> Tensor:
    """The differentiable op, unchecked. The result's dimensions lie in memory as those of `like` do."""
    order = _memory_order(like)
    if order:
        x, z = x.permute(order), z.permute(order)
    # Asking whether a symbolic size divides would tie the graph to the answer.
    fills_bytes = x.ndim > 0 and isinstance(x.shape[-1], int) and x.shape[-1] % 8 == 0
    # A plan could not split merged dimensions, so under `shard` each row is padded to whole bytes instead.
    if fills_bytes or (x.ndim > 0 and is_capturing()):
        y = _forward(x, z)[0]
    else:
        y = untracked_view(_forward(x.reshape(-1), z.reshape(-1))[0], x.shape)
    if order:
        y = y.permute([order.index(dim) for dim in range(y.ndim)])
        return y if y.requires_grad else untracked_view(y, y.shape)
    return y


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None for the usual order."""
    if x.is_contiguous():
        return None
    # A broadcast dimension has no place in memory, so it keeps its own.
    strides = x.stride()
    placed = [dim for dim in range(x.ndim) if strides[dim] != 0]
    outermost = iter(sorted(placed, key=lambda dim: -strides[dim]))
    order = [next(outermost) if dim in placed else dim for dim in range(x.ndim)]
    return None if order == sorted(order) else order


def _is_one_row(*tensors: Tensor) -> bool:
    """Whether the rows of each follow one another in memory, and those of the first fill whole bytes."""
    first = tensors[0]
    return (first.ndim == 1 or first.shape[-1] % 8 == 0) and all(x.is_contiguous() for x in tensors)


def _matrices(*tensors: Tensor) -> list[Tensor]:
    """The operands and then the mask as matrices: of a single row if they can be, which suits any tile."""
    if _is_one_row(*tensors):
        return [x.view(1, -1) for x in tensors]
    return [as_matrix(x) for x in tensors]


def _rectify(y: Tensor) -> Tensor:
    """Applies the ReLU in place. Returns `y`, or a view of it that is zero in the same places."""
    if y.is_cpu and y.dtype in _MINUS_INFINITY:
        # A CPU converts 16-bit floats in order to compare them. Read as integers they have the same signs,
        # which leaves only NaN with its sign bit set to the slow way.
        bits = y.view(torch.int16)
        if bits.numpy().view(np.uint16).max() <= _MINUS_INFINITY[y.dtype]:
            return bits.clamp_min_(0)
    return y.relu_()


def _suits_numpy(x: Tensor, z: Tensor) -> bool:
    """NumPy has one thread, and no fast 16-bit floats."""
    same = x.dtype == z.dtype and x.itemsize > 2
    return same and x.is_cpu and torch.get_num_threads() == 1 and _is_one_row(x, z)


def _forward_numpy(x: np.ndarray, z: np.ndarray, y: np.ndarray, mask: np.ndarray) -> None:
    """Fills `y` and `mask`. NumPy's calls are cheap enough for blocks that stay in the L2 cache."""
    # `np.maximum` is vectorised against an array, but not against a scalar.
    zeros, nonzero = np.zeros(min(len(y), _BLOCK), y.dtype), np.empty(len(y), np.bool_)
    with np.errstate(all="ignore"):
        for start in range(0, len(y), _BLOCK):
            block = slice(start, start + _BLOCK)
            out = np.add(x[block], z[block], out=y[block])
            np.maximum(out, zeros[: len(out)], out=out)
            np.not_equal(out, 0, out=nonzero[block])
    mask[:] = np.packbits(nonzero, bitorder="little")


def _empty_forward(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 0 or x.shape != z.shape:
        raise ArgumentError(f"add_relu's op needs two of one shape [..., C], not {x.shape} and {z.shape}.")
    y = empty_like(x, None if x.dtype == z.dtype else torch.promote_types(x.dtype, z.dtype))
    return y, x.new_empty(bitmask.mask_shape(x.shape), dtype=torch.uint8)


def _run_forward(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    result = y, mask = _empty_forward(x, z)
    if x.numel() == 0:
        return result
    if run := triton_runner(x.device):
        from funcpar.triton_kernels import relu

        x, z, y, mask = _matrices(x, z, y, mask)
        relu.forward(run, x, z, y, mask, compute_dtype(y))
    elif _suits_numpy(x, z):
        _forward_numpy(*(tensor.numpy().reshape(-1) for tensor in (x, z, y, mask)))
    else:
        bitmask.pack_nonzero(_rectify(torch.add(x, z, out=y)), mask)
    return result


def _empty_backward(grad: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.uint8 or mask.shape != bitmask.mask_shape(grad.shape):
        raise ArgumentError(f"A {mask.dtype} tensor of {mask.shape} is not the mask of one of {grad.shape}.")
    return empty_like(grad)


def _run_backward(grad: Tensor, mask: Tensor) -> Tensor:
    result = _empty_backward(grad, mask)
    if grad.numel() == 0:
        return result
    if run := triton_runner(grad.device):
        from funcpar.triton_kernels import relu

        grad, dx, mask = _matrices(grad, result, mask)
        relu.backward(run, grad, mask, dx, compute_dtype(grad))
    else:
        bitmask.select(grad, mask, result)
    return result


def _forward_formula(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    y = torch.relu(x + z)
    return y, bitmask.pack(y != 0)


def _backward_formula(grad: Tensor, mask: Tensor) -> Tensor:
    return torch.where(bitmask.unpack(mask, grad.shape[-1]), grad, 0)


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    y, mask = output
    ctx.dtype = y.dtype
    ctx.mark_non_differentiable(mask)
    ctx.set_materialize_grads(False)  # Or backward would begin by filling a gradient for the mask.
    ctx.save_for_backward(mask)
    ctx.save_for_forward(mask)


def _vjp(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, Tensor | None]:
    dx = None if grad is None else _backward(grad, *ctx.saved_tensors)
    return dx, dx


def _jvp(ctx: Any, dx: Tensor | None, dz: Tensor | None) -> tuple[Tensor, None]:
    first, *other = (tangent.to(ctx.dtype) for tangent in (dx, dz) if tangent is not None)
    return _backward(sum(other, first), *ctx.saved_tensors), None


def _batch_first(info: Any, in_dims: Any, *args: Tensor) -> list[Tensor]:
    return [
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(args, in_dims)
    ]


def _keep_mask(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.save_for_forward(inputs[1])


_forward: Rule = differentiable(
    define("add_relu(Tensor x, Tensor z) -> (Tensor, Tensor)", _run_forward, _empty_forward),
    _forward_formula,
    setup_context=_keep,
    backward=_vjp,
    jvp=_jvp,
    vmap=lambda *args: (_forward(*_batch_first(*args)), (0, 0)),
)
# Masking is linear and its own transpose, so every derivative of it is the same op again.
_backward: Rule = differentiable(
    define("add_relu_backward(Tensor grad, Tensor mask) -> Tensor", _run_backward, _empty_backward),
    _backward_formula,
    setup_context=_keep_mask,
    backward=lambda ctx, grad: (_backward(grad, *ctx.saved_tensors), None),
    jvp=lambda ctx, tangent, _: _backward(tangent, *ctx.saved_tensors),
    vmap=lambda *args: (_backward(*_batch_first(*args)), 0),
)
