"""The fused op `routed_matmul`, which multiplies each row by the matrix of the expert that it has chosen.

Its other pass sums rows' outer products by expert. Each of the two gives the gradients of both.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.experts.routing import (
    busiest_rows,
    check_ids,
    expert_blocks,
    grouped_shape,
    kernels_accept,
    local_ids,
    mean_rows,
)
from funcpar.ops.fused_op import FusedOp, FusedPass
from funcpar.ops.operands import check_floating


def routed_matmul(x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool = False) -> Tensor:
    """Computes `F.linear(x[t, k], matrices[ids[t, k]])` for each token `t` and choice `k`.

    `x` is `[tokens, choices, A]`, or `[tokens, 1, A]` if a token's choices share a row. `matrices` is
    `[experts, B, A]`, or `[experts, A, B]` if `transposed`. A row whose id names no expert gives zeros.
    """
    check_floating("routed_matmul", "x", x)
    check_ids("routed_matmul", ids, x)
    if x.dtype != matrices.dtype:
        raise ArgumentTypeError(
            f"routed_matmul: x is {x.dtype}, but the experts' matrices are {matrices.dtype}."
        )
    fits = x.ndim == matrices.ndim == 3 and x.shape[2] == in_by_out(matrices, transposed).shape[1]
    if not fits or x.shape[1] not in (1, ids.shape[1]) or x.device != matrices.device:
        raise ArgumentError(
            f"routed_matmul: rows of shape {tuple(x.shape)} on {x.device} do not fit ids of shape "
            f"{tuple(ids.shape)} and matrices of shape {tuple(matrices.shape)} on {matrices.device}."
        )
    return MATMUL(x, ids, matrices, transposed)


def in_by_out(matrices: Tensor, transposed: bool) -> Tensor:
    """Views the experts' matrices as `[experts, inputs, outputs]`."""
    return matrices if transposed else matrices.mT


def _flops(sizes: Any) -> float:
    return 2 * mean_rows(sizes) * sizes["a"] * sizes["b"]


def _busiest_flops(sizes: Any) -> float:
    return 2 * busiest_rows(sizes) * sizes["a"] * sizes["b"]


def _gradient_like(x: Tensor, by_choice: Tensor) -> Tensor:
    """Returns the gradient of `x`, from that of each choice's row."""
    return by_choice if x.shape[1] == by_choice.shape[1] else by_choice.sum(1, keepdim=True)


# The product of each row with its expert's matrix.


def _matmul_fake(x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool) -> Tensor:
    return x.new_empty((*ids.shape, matrices.shape[2 if transposed else 1]))


def _matmul_formula(x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool) -> Tensor:
    out = x.new_zeros(())
    for expert, matrix in enumerate(in_by_out(matrices, transposed)):
        out = torch.where(ids.unsqueeze(2) == expert, x @ matrix, out)
    return out


def _matmul_kernel(
    runner: Any, out: Tensor, x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool
) -> None:
    from funcpar.triton_kernels import routed_matmul as kernels
    from funcpar.triton_kernels import routing

    kernels.matmul(runner, routing.sort(runner, ids, len(matrices)), x, in_by_out(matrices, transposed), out)


def _matmul_blockwise(out: Tensor, x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool) -> None:
    out.zero_()
    for block in expert_blocks(ids, len(matrices)):
        block.write(out, block.rows_of(x) @ in_by_out(matrices, transposed)[block.expert])


def _matmul_on_piece(site: Any, x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool) -> Tensor:
    return site.call.op(x, local_ids(site.operands[2], ids), matrices, transposed)


def _matmul_setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    *tensors, ctx.transposed = inputs
    ctx.save_for_backward(*tensors)


def _matmul_vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, ids, matrices = ctx.saved_tensors
    dx = dmatrices = None
    if ctx.needs_input_grad[0]:
        dx = _gradient_like(x, MATMUL(grad, ids, matrices, not ctx.transposed))
    if ctx.needs_input_grad[2]:
        left, right = (x, grad) if ctx.transposed else (grad, x)
        dmatrices = OUTER(left, right, ids, matrices.shape[0])
    return dx, None, dmatrices, None


MATMUL = FusedPass(
    "routed_matmul(Tensor x, Tensor ids, Tensor matrices, bool transposed) -> Tensor",
    fake=_matmul_fake,
    formula=_matmul_formula,
    kernel=_matmul_kernel,
    kernel_accepts=lambda x, ids, matrices, transposed: kernels_accept(x, ids, len(matrices)),
    blockwise=_matmul_blockwise,
    rule=dict(
        signature=lambda call: f"t k a, t k, {'e a b' if call.transposed else 'e b a'} -> t k b",
        reduce={"a": "sum", "e": "sum"},
        whole=["k"],
        linear=["x", "matrices"],
        flops=_flops,
        executed=_busiest_flops,
        shape=lambda sizes: grouped_shape(sizes, sizes["b"], sizes["a"]),
        local=_matmul_on_piece,
        local_for="e",
    ),
    setup_context=_matmul_setup_context,
    backward=_matmul_vjp,
)


# For each expert, the sum of the outer products of its rows.


def _outer_formula(left: Tensor, right: Tensor, ids: Tensor, n_experts: int) -> Tensor:
    sums = []
    for expert in range(n_experts):
        own_left, own_right = (torch.where(ids.unsqueeze(2) == expert, x, 0) for x in (left, right))
        sums.append(own_left.flatten(0, 1).T @ own_right.flatten(0, 1))
    return torch.stack(sums)


def _outer_kernel(runner: Any, out: Tensor, left: Tensor, right: Tensor, ids: Tensor, n_experts: int) -> None:
    from funcpar.triton_kernels import routed_matmul as kernels
    from funcpar.triton_kernels import routing

    kernels.outer(runner, routing.sort(runner, ids, n_experts), left, right, out)


def _outer_blockwise(out: Tensor, left: Tensor, right: Tensor, ids: Tensor, n_experts: int) -> None:
    for block in expert_blocks(ids, n_experts, with_empty=True):
        block.add_outer_products(out, block.rows_of(left), block.rows_of(right))


def _outer_on_piece(site: Any, left: Tensor, right: Tensor, ids: Tensor, n_experts: int) -> Tensor:
    return site.call.op(left, right, local_ids(site.out, ids), site.sizes["e"])


def _outer_setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _outer_vjp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ids = ctx.saved_tensors
    dleft, dright = MATMUL(right, ids, grad, False), MATMUL(left, ids, grad, True)
    return _gradient_like(left, dleft), _gradient_like(right, dright), None, None


OUTER = FusedPass(
    "routed_outer(Tensor left, Tensor right, Tensor ids, int n_experts) -> Tensor",
    fake=lambda left, right, ids, n_experts: left.new_empty((n_experts, left.shape[2], right.shape[2])),
    formula=_outer_formula,
    kernel=_outer_kernel,
    kernel_accepts=lambda left, right, ids, n_experts: kernels_accept(left, ids, n_experts),
    blockwise=_outer_blockwise,
    rule=dict(
        signature="t k a, t k b, t k -> e a b",
        reduce={"t": "sum"},
        linear=["left", "right"],
        flops=_flops,
        executed=_busiest_flops,
        shape=lambda sizes: grouped_shape(sizes, sizes["b"], sizes["a"]),
        local=_outer_on_piece,
        local_for="e",
    ),
    setup_context=_outer_setup_context,
    backward=_outer_vjp,
)


# The record.


def _reference(x: Tensor, ids: Tensor, matrices: Tensor, transposed: bool = False) -> Tensor:
    by_expert = torch.einsum("tka,eab->tkeb" if transposed else "tka,eba->tkeb", x, matrices)
    is_chosen = ids.unsqueeze(2) == torch.arange(len(matrices), device=ids.device)
    return (by_expert * is_chosen.unsqueeze(3)).sum(2)


ROUTED_MATMUL = FusedOp(
    name="routed_matmul", function=routed_matmul, reference=_reference, forward=MATMUL, other_passes=(OUTER,)
)
