"""The fused op `experts`: a layer of experts, from sorting the tokens to summing their weighted results.

It splits by tokens `t`, by experts `e` and by the experts' width `f`. The last two leave partial sums of the
tokens' results, so nothing wider than a token passes between ranks.

Forward also returns `projected`, the first matmul's result, which is all that backward needs of it. That has
a row for each choice of each token, so it has room for any routing. A rank fills the rows of its own experts,
and its backward pass reads just those: they are an owned sum (see `core/monoids.py`).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.experts import gates
from funcpar.ops.experts.gates import ALONE, HALVES, INTERLEAVED, Gate
from funcpar.ops.experts.matmul import MATMUL, in_by_out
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
from funcpar.ops.operands import check_floating, check_operand, compute_dtype, empty_contiguous


class _Layer(NamedTuple):
    """The arguments that every pass takes, in their order."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    transposed: bool
    gate: Gate

    @staticmethod
    def of(*args: Any) -> "_Layer":
        """Takes an op's arguments, which end with the gate's fields."""
        count = len(_Layer._fields) - 1
        return _Layer(*args[:count], Gate(*args[count:]))  # type: ignore[call-arg]

    @property
    def up_matrices(self) -> Tensor:
        """`[experts, D, parts * width]`"""
        return in_by_out(self.up, self.transposed)

    @property
    def down_matrices(self) -> Tensor:
        """`[experts, width, D]`"""
        return in_by_out(self.down, self.transposed)

    @property
    def n_experts(self) -> int:
        return self.up.shape[0]

    @property
    def width(self) -> int:
        return self.down.shape[1 if self.transposed else 2]

    def new_rows(self, cols: int) -> Tensor:
        """Returns an uninitialised activation, with a row for each choice of each token."""
        return self.x.new_empty((*self.ids.shape, cols))

    def has_kernels(self) -> bool:
        return self.width > 0 and kernels_accept(self.x, self.ids, self.n_experts)


_PARAMETERS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, bool transposed, "
    + gates.SCHEMA
)
_SWIGLU = Gate()


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    transposed: bool = False,
    gate: Gate = _SWIGLU,
) -> Tensor:
    """Sums `weights[t, k] * F.linear(gate(F.linear(x[t], up[e], up_bias[e])), down[e])` over each token's
    choices `k`, where `e = ids[t, k]`. If `transposed`, the matrices are `[experts, inputs, outputs]`."""
    check_floating("experts", "x", x)
    check_ids("experts", ids, x)
    check_operand("experts", "weights", weights, ids.shape, ids, "ids")
    if x.ndim != 2 or down.ndim != 3:
        raise ArgumentError(
            f"experts: x must have 2 dimensions and down 3, but they have {x.ndim} and {down.ndim}."
        )
    n_experts, width, _ = in_by_out(down, transposed).shape
    depth, projected = x.shape[1], gate.parts * width
    order = 1 if transposed else -1
    check_operand("experts", "up", up, (n_experts, *(depth, projected)[::order]), x)
    check_operand("experts", "down", down, (n_experts, *(width, depth)[::order]), x)
    if up_bias is not None:
        check_operand("experts", "up_bias", up_bias, (n_experts, projected), x)
    if any(each is not None and each.dtype != x.dtype for each in (up, down, up_bias)):
        raise ArgumentTypeError(f"experts: x is {x.dtype}, so the experts' parameters must be too.")
    y, _ = FORWARD(x, ids, weights, up, down, up_bias, transposed, *gate)
    return y


# The rules.


def _terms(call: Any) -> dict[str, str]:
    """Returns the terms of a call's tensors, for the fields of a signature."""
    columns = {HALVES: "(2 f)", INTERLEAVED: "(f 2)", ALONE: "f"}[call.arrangement]
    up, down = (f"e d {columns}", "e f d") if call.transposed else (f"e {columns} d", "e d f")
    return {
        "layer": f"t d, t k, t k, {up}, {down}, e {columns}",
        "projected": f"t k {columns}",
        "parameters": f"{up}, {down}, e {columns if call.up_bias else '_'}",
    }


def _rule(signature: str, passes: int, first: int, **fields: Any) -> dict[str, Any]:
    """Returns the rule of a pass that does the layer's matmuls so many times, and whose operands from the
    position `first` on are the layer's."""

    def parts_of(call: Any) -> int:
        return Gate(arrangement=call.arrangement).parts

    def flops_of_row(sizes: Any) -> float:
        return 2 * passes * (parts_of(sizes.call) + 1) * sizes["d"] * sizes["f"]

    def traffic(sizes: Any) -> float:
        """Counts the matrices of the experts that get tokens, and the rows that the kernels exchange."""
        rows, d, f, parts = busiest_rows(sizes), sizes["d"], sizes["f"], parts_of(sizes.call)
        matrices = min(sizes["e"], rows) * (parts + 1) * d * f
        exchanged = rows * (3 * d + (parts + 2) * f)
        for_any_routing = sizes["t"] * (sizes["k"] * parts * f + d)
        return (passes * (matrices + exchanged) + for_any_routing) * sizes.call.x.dtype.itemsize

    def on_piece(site: Any, *args: Any) -> Any:
        ids = local_ids(site.operands[first + 3], args[first + 1])
        return site.call.op(*args[: first + 1], ids, *args[first + 2 :])

    return dict(
        signature=lambda call: signature.format(**_terms(call)),
        reduce=dict.fromkeys("tef", "sum"),
        whole=["k", "d"],
        flops=lambda sizes: mean_rows(sizes) * flops_of_row(sizes),
        executed=lambda sizes: busiest_rows(sizes) * flops_of_row(sizes),
        shape=lambda sizes: grouped_shape(sizes, sizes["f"], sizes["d"]),
        bytes=traffic,
        local=on_piece,
        local_for="e",
        **fields,
    )


# The forward pass.


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor]:
    layer = _Layer.of(*args)
    return empty_contiguous(layer.x), layer.new_rows(layer.gate.parts * layer.width)


def _forward_formula(*args: Any) -> tuple[Tensor, Tensor]:
    x, ids, weights, up, down, up_bias, transposed, gate = _Layer.of(*args)
    projected = MATMUL(x.unsqueeze(1), ids, up, transposed)
    if up_bias is not None:
        projected = projected + MATMUL(x.new_ones((x.shape[0], 1, 1)), ids, up_bias.unsqueeze(2), False)
    hidden = gates.apply_gate(gate, projected.to(compute_dtype(x))).to(x.dtype)
    y = (MATMUL(hidden, ids, down, transposed) * weights.unsqueeze(2)).sum(1)
    return y.to(x.dtype), projected.detach()


def _forward_kernel(runner: Any, results: tuple[Tensor, Tensor], *args: Any) -> None:
    from funcpar.triton_kernels import expert_gate, routed_matmul, routing

    (y, projected), layer = results, _Layer.of(*args)
    hidden, rows = layer.new_rows(layer.width), layer.new_rows(y.shape[1])
    groups = routing.sort(runner, layer.ids, layer.n_experts)
    routed_matmul.matmul(runner, groups, layer.x.unsqueeze(1), layer.up_matrices, projected, layer.up_bias)
    expert_gate.forward(runner, groups, layer.gate, projected, hidden)
    routed_matmul.matmul(runner, groups, hidden, layer.down_matrices, rows, zeroes_the_rest=False)
    routing.combine(runner, rows, layer.ids, layer.weights, layer.n_experts, y)


def _forward_blockwise(results: tuple[Tensor, Tensor], *args: Any) -> None:
    (y, projected), layer = results, _Layer.of(*args)
    dtype, up, down = compute_dtype(y), layer.up_matrices, layer.down_matrices
    total = _zeros_to_sum_in(y)
    projected.zero_()
    for block in expert_blocks(layer.ids, layer.n_experts):
        bias = None if layer.up_bias is None else layer.up_bias[block.expert]
        its_projected = F.linear(block.rows_of(layer.x.unsqueeze(1)), up[block.expert].T, bias)
        block.write(projected, its_projected)
        hidden = gates.apply_gate(layer.gate, its_projected.to(dtype)).to(y.dtype)
        rows = (hidden @ down[block.expert]).to(dtype)
        total.index_add_(0, block.tokens, rows.mul_(block.rows_of(layer.weights.unsqueeze(2))))
    y.copy_(total)


def _zeros_to_sum_in(result: Tensor) -> Tensor:
    """Returns the result itself, zeroed, unless it is too narrow for sums."""
    dtype = compute_dtype(result)
    return result.zero_() if result.dtype == dtype else torch.zeros_like(result, dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, projected = output
    ctx.mark_non_differentiable(projected)
    ctx.save_for_backward(projected, *inputs[:6])
    ctx.settings = inputs[6:]


def _vjp(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    args = grad, *ctx.saved_tensors, *ctx.settings
    dup = ddown = dbias = None
    if any(ctx.needs_input_grad[3:6]):
        dx, dweights, dup, ddown, dbias = BACKWARD(*args)
    else:
        dx, dweights = INPUT_BACKWARD(*args)
    has_bias = _Layer.of(*args[2:]).up_bias is not None
    return dx, None, dweights, dup, ddown, dbias if has_bias else None, *[None] * len(ctx.settings)


FORWARD = FusedPass(
    f"experts({_PARAMETERS}) -> (Tensor, Tensor)",
    fake=_forward_fake,
    formula=_forward_formula,
    kernel=_forward_kernel,
    kernel_accepts=lambda *args: _Layer.of(*args).has_kernels(),
    blockwise=_forward_blockwise,
    rule=_rule("{layer} -> t d, {projected}", passes=1, first=0, owned_by={-1: "e"}),
    setup_context=_setup_context,
    backward=_vjp,
)


# The backward passes. Both give the gradients of `x` and `weights`. `BACKWARD` adds those of `up`, `down` and
# `up_bias`, the last of which has no columns if there is no bias.


def _input_backward_fake(grad: Tensor, projected: Tensor, *args: Any) -> tuple[Tensor, ...]:
    layer = _Layer.of(*args)
    return empty_contiguous(layer.x), empty_contiguous(layer.weights)


def _backward_fake(grad: Tensor, projected: Tensor, *args: Any) -> tuple[Tensor, ...]:
    layer = _Layer.of(*args)
    dbias = grad.new_empty((layer.n_experts, 0 if layer.up_bias is None else projected.shape[2]))
    dparameters = empty_contiguous(layer.up), empty_contiguous(layer.down), dbias
    return *_input_backward_fake(grad, projected, *args), *dparameters


def _backward_formula(grad: Tensor, projected: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """It computes `projected` again, since no gradient of a higher order can pass through the saved one."""
    x, ids, weights, up, down, up_bias, *settings = args

    def forward(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, bias: Tensor) -> Tensor:
        return _forward_formula(x, ids, weights, up, down, None if up_bias is None else bias, *settings)[0]

    bias = grad.new_zeros((up.shape[0], 0)) if up_bias is None else up_bias
    return torch.func.vjp(forward, x, weights, up, down, bias)[1](grad)


def _backward_kernel(
    runner: Any, results: tuple[Tensor, ...], grad: Tensor, projected: Tensor, *args: Any
) -> None:
    from funcpar.triton_kernels import expert_gate, routed_matmul, routing

    (dx, dweights, *dparameters), layer = results, _Layer.of(*args)
    x, grad, projected = layer.x.unsqueeze(1), grad.unsqueeze(1), projected.contiguous()
    hidden, dprojected, rows = map(layer.new_rows, (layer.width, projected.shape[2], dx.shape[1]))
    groups = routing.sort(runner, layer.ids, layer.n_experts)
    routed_matmul.matmul(runner, groups, grad, layer.down_matrices.mT, hidden, zeroes_the_rest=False)
    expert_gate.backward(runner, groups, layer.gate, projected, layer.weights, hidden, dprojected, dweights)
    routed_matmul.matmul(runner, groups, dprojected, layer.up_matrices.mT, rows, zeroes_the_rest=False)
    routing.combine(runner, rows, layer.ids, None, layer.n_experts, dx)
    if dparameters:
        dup, ddown, dbias = dparameters
        routed_matmul.outer(runner, groups, *_as_stored(x, dprojected, layer.transposed), dup)
        routed_matmul.outer(runner, groups, *_as_stored(hidden, grad, layer.transposed), ddown)
        if layer.up_bias is not None:
            routed_matmul.outer(runner, groups, None, dprojected, dbias.unsqueeze(1))


def _backward_blockwise(results: tuple[Tensor, ...], grad: Tensor, projected: Tensor, *args: Any) -> None:
    (dx, dweights, *dparameters), layer = results, _Layer.of(*args)
    dtype, up, down = compute_dtype(dx), layer.up_matrices, layer.down_matrices
    total = _zeros_to_sum_in(dx)
    dweights.zero_()
    for block in expert_blocks(layer.ids, layer.n_experts, with_empty=bool(dparameters)):
        its_grad, weights = (
            block.rows_of(grad.unsqueeze(1)),
            block.rows_of(layer.weights.unsqueeze(2)).to(dtype),
        )
        dweighted = (its_grad @ down[block.expert].T).to(dtype)
        its_projected = block.rows_of(projected).to(dtype)
        hidden, dprojected = gates.gate_and_gradient(layer.gate, its_projected, dweighted * weights)
        dprojected = dprojected.to(dx.dtype)
        block.write(dweights.unsqueeze(2), dweighted.mul_(hidden).sum(1, keepdim=True).to(dweights.dtype))
        total.index_add_(0, block.tokens, (dprojected @ up[block.expert].T).to(dtype))
        if dparameters:
            dup, ddown, dbias = dparameters
            x, weighted = block.rows_of(layer.x.unsqueeze(1)), hidden.mul_(weights).to(dx.dtype)
            block.add_outer_products(dup, *_as_stored(x, dprojected, layer.transposed))
            block.add_outer_products(ddown, *_as_stored(weighted, its_grad, layer.transposed))
            if layer.up_bias is not None:
                block.add_outer_products(dbias.unsqueeze(1), torch.ones_like(x[:, :1]), dprojected)
    dx.copy_(total)


def _as_stored(inputs: Tensor, doutputs: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """Orders the two factors of a matrix's gradient as the matrix has its dimensions."""
    return (inputs, doutputs) if transposed else (doutputs, inputs)


BACKWARD = FusedPass(
    f"experts_backward(Tensor grad, Tensor projected, {_PARAMETERS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_backward_fake,
    formula=_backward_formula,
    kernel=_backward_kernel,
    kernel_accepts=lambda grad, projected, *args: _Layer.of(*args).has_kernels(),
    blockwise=_backward_blockwise,
    rule=_rule("t d, {projected}, {layer} -> t d, t k, {parameters}", passes=2, first=2, owned_by={1: "e"}),
)
INPUT_BACKWARD = FusedPass(
    f"experts_input_backward(Tensor grad, Tensor projected, {_PARAMETERS}) -> (Tensor, Tensor)",
    fake=_input_backward_fake,
    formula=lambda *args: _backward_formula(*args)[:2],
    kernel=_backward_kernel,
    kernel_accepts=lambda grad, projected, *args: _Layer.of(*args).has_kernels(),
    blockwise=_backward_blockwise,
    rule=_rule("t d, {projected}, {layer} -> t d, t k", passes=1, first=2, owned_by={1: "e"}),
)


# The record.


def _reference(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    transposed: bool = False,
    gate: Gate = _SWIGLU,
) -> Tensor:
    y = torch.zeros_like(x, dtype=compute_dtype(x))
    for expert, (its_up, its_down) in enumerate(zip(up, down)):
        tokens, choices = torch.where(ids == expert)
        bias = None if up_bias is None else up_bias[expert]
        projected = F.linear(x[tokens], its_up.T if transposed else its_up, bias)
        rows = F.linear(_reference_gate(gate, projected), its_down.T if transposed else its_down)
        y = y.index_add(0, tokens, rows.to(y.dtype) * weights[tokens, choices, None].to(y.dtype))
    return y.to(x.dtype)


def _reference_gate(gate: Gate, projected: Tensor) -> Tensor:
    h, up = projected, torch.ones_like(projected)
    if gate.arrangement == HALVES:
        h, up = projected.chunk(2, 1)
    elif gate.arrangement == INTERLEAVED:
        h, up = projected[:, ::2], projected[:, 1::2]
    h = h.clamp(max=gate.gate_max)
    if gate.activation == "silu":
        activated = h * torch.sigmoid(gate.steepness * h)
    elif gate.activation.startswith("relu"):
        activated = F.relu(h) ** (2 if gate.activation == "relu_squared" else 1)
    else:
        activated = F.gelu(h, approximate="tanh" if gate.activation == "gelu_tanh" else "none")
    return activated.clamp(max=gate.activated_max) * (up.clamp(gate.up_min, gate.up_max) + gate.up_offset)


EXPERTS = FusedOp(
    name="experts",
    function=experts,
    reference=_reference,
    forward=FORWARD,
    other_passes=(BACKWARD, INPUT_BACKWARD),
)
