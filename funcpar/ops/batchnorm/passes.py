"""The five custom ops of batch norm, and its derivative. None of the ops communicates.

    STATISTICS      x                -> moments [3, C]: count, mean, sum of squared deviations
    UPDATE          moments          -> the new running statistics
    FORWARD         x, statistics    -> y, and the ReLU's bit mask if there is a residual
    BACKWARD_SUMS   grad, x, mask    -> sums [2, C]: the gradients of bias and weight; and grad under the mask
    BACKWARD        grad, x, sums    -> dx

Ranks that share a batch merge their moments before `FORWARD`, and add their sums before `BACKWARD`. So the
leading dimensions split like a batch, and the channels with no collective. A result that a call does not
have is an empty vector. In the last three ops, `*args` are the fields of `NormArguments`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.core.monoids import MONOIDS
from funcpar.ops import bitmask
from funcpar.ops.batchnorm import formulas
from funcpar.ops.batchnorm.formulas import Normalizer
from funcpar.ops.batchnorm.group import group_sum
from funcpar.ops.fused_op import FusedPass
from funcpar.ops.operands import (
    as_matrix,
    as_optional_matrix,
    column_sums,
    compute_dtype,
    dtype_of_sum,
    row_blocks,
)

MAX_CTA_PER_SM = 2
"""How many blocks of a reduction fit on one multiprocessor, given the registers that each needs."""


class NormArguments(NamedTuple):
    """The arguments that follow the matrices in the forward op and in the two backward ops."""

    mean: Tensor
    squares: Tensor
    """In training, the sum of squared deviations from the mean. In evaluation, the variance itself."""
    row_count: Tensor | None
    """How many values each channel's statistics cover in training. It is None in evaluation."""
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    relu: bool
    group: str | None
    """The name of the process group that shares its statistics. Only the derivatives use it."""
    max_cta_per_sm: int = MAX_CTA_PER_SM
    cta_launch_margin: int = 0
    """These two bound how much of a GPU a reduction fills. `BACKWARD`, which has none, does not take them."""

    @property
    def vectors(self) -> dict[str, Tensor | None]:
        """The five tensors, under the names of the ops' and the kernels' parameters."""
        return dict(
            mean=self.mean, squares=self.squares, count=self.row_count, weight=self.weight, bias=self.bias
        )

    def compute_dtype(self, *matrices: Tensor | None) -> torch.dtype:
        return compute_dtype(*matrices, *self.vectors.values())


_NORM_SCHEMA = (
    "Tensor mean, Tensor squares, Tensor? count, Tensor? weight, Tensor? bias, "
    "float eps, bool relu, str? group"
)
_OCCUPANCY_SCHEMA = "int max_cta_per_sm, int cta_launch_margin"


def _given_normalizer(norm: NormArguments, dtype: torch.dtype) -> Normalizer:
    """Makes the normalizer from the statistics that an op was given."""
    variance = norm.squares.to(dtype)
    if norm.row_count is not None:
        variance = variance / norm.row_count.clamp(min=1)
    inverse_std = formulas.inverse_std(variance, norm.eps)
    return Normalizer.of(norm.mean.to(dtype), inverse_std, norm.weight, norm.bias)


def _differentiable_normalizer(norm: NormArguments, x: Tensor) -> Normalizer:
    """Makes the normalizer for a formula that will be differentiated.

    In training the given statistics are detached, so this computes them again from `x`, on which they depend.
    """
    dtype = norm.compute_dtype(x)
    if norm.row_count is not None:
        mean = group_sum(column_sums(x.to(dtype)), norm.group) / norm.row_count.clamp(min=1)
        squares = group_sum(column_sums((x - mean).square()), norm.group)
        norm = norm._replace(mean=mean, squares=squares)
    return _given_normalizer(norm, dtype)


def _gradient_of_normalized(normalizer: Normalizer, grad: Tensor, x: Tensor, relu: bool) -> Tensor:
    """Returns the gradient of the normalised `x`, in the dtype to compute in."""
    grad = grad.to(normalizer.mean.dtype)
    return normalizer.gradient_before_relu(grad, x) if relu else grad


def _signature_terms(call: Any, has_mask: bool) -> tuple[str, str, str]:
    """Returns the terms of a matrix, of the mask and of a vector, for a sharding rule's signature."""
    channels, mask = "c", "?"
    if has_mask:
        channels, mask_bytes = bitmask.signature_terms(call.x.shape[-1])
        mask = f"... {mask_bytes}"
    return f"... {channels}", mask, channels


# The batch's statistics.


def _statistics_kernel(runner: Any, moments: Tensor, x: Tensor, *occupancy: int) -> None:
    from funcpar.triton_kernels import batch_norm as kernels

    kernels.statistics(runner, as_matrix(x), moments, kernels.Occupancy(*occupancy))


def _statistics_blockwise(moments: Tensor, x: Tensor, *occupancy: int) -> None:
    block_moments = [formulas.moments_of(x_block) for (x_block,) in row_blocks(x)]
    moments.copy_(MONOIDS["moments"].fold(torch.stack(block_moments)))


STATISTICS = FusedPass(
    f"batch_norm_statistics(Tensor x, {_OCCUPANCY_SCHEMA}) -> Tensor",
    fake=lambda x, *occupancy: x.new_empty((3, x.shape[-1]), dtype=compute_dtype(x)),
    formula=lambda x, *occupancy: formulas.moments_of(x),
    kernel=_statistics_kernel,
    blockwise=_statistics_blockwise,
    rule=dict(signature="... c -> 3 c", reduce={"...": "moments"}, flops=6),
)


# The update of the running statistics.


def _update_kernel(
    runner: Any, results: tuple[Tensor, Tensor], moments: Tensor, mean: Tensor, var: Tensor, momentum: float
) -> None:
    from funcpar.triton_kernels import batch_norm as kernels

    kernels.update(runner, moments, mean, var, *results, momentum, compute_dtype(moments, mean, var))


def _update_in_one_block(results: tuple[Tensor, Tensor], *args: Any) -> None:
    for result, value in zip(results, formulas.updated_statistics(*args)):
        result.copy_(value)


UPDATE = FusedPass(
    "batch_norm_update(Tensor moments, Tensor mean, Tensor var, float momentum) -> (Tensor, Tensor)",
    fake=lambda moments, mean, var, momentum: (mean.new_empty(mean.shape), var.new_empty(var.shape)),
    formula=formulas.updated_statistics,
    kernel=_update_kernel,
    blockwise=_update_in_one_block,
    rule=dict(signature="3 c, c, c -> c, c", flops=3),
)


# The forward pass.


def _needs_mask(relu: bool, residual: object) -> bool:
    """Says whether forward keeps the ReLU's signs. Without a residual, backward finds them from `x`."""
    return relu and residual is not None


def _forward_fake(x: Tensor, residual: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape, dtype=dtype_of_sum(x, residual))
    mask_shape = bitmask.mask_shape(x.shape) if _needs_mask(NormArguments(*args).relu, residual) else (0,)
    return y, x.new_empty(mask_shape, dtype=torch.uint8)


def _forward_formula(x: Tensor, residual: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    norm = NormArguments(*args)
    y = _differentiable_normalizer(norm, x).normalize(x, residual, norm.relu)
    if _needs_mask(norm.relu, residual):
        mask = bitmask.pack(y)
    else:
        mask = torch.empty(0, dtype=torch.uint8, device=x.device)
    return y.to(dtype_of_sum(x, residual)), mask


def _forward_kernel(
    runner: Any, results: tuple[Tensor, Tensor], x: Tensor, residual: Tensor | None, *args: Any
) -> None:
    from funcpar.triton_kernels import batch_norm as kernels

    norm = NormArguments(*args)
    y, mask = results
    mask_matrix = as_matrix(mask) if _needs_mask(norm.relu, residual) else None
    matrices = as_matrix(x), as_optional_matrix(residual), as_matrix(y), mask_matrix
    kernels.forward(runner, *matrices, norm.vectors, norm.eps, norm.relu, norm.compute_dtype(y))


def _forward_blockwise(
    results: tuple[Tensor, Tensor], x: Tensor, residual: Tensor | None, *args: Any
) -> None:
    norm = NormArguments(*args)
    y, mask = results
    normalizer = _given_normalizer(norm, norm.compute_dtype(y)).folded()
    blocks = row_blocks(y, mask if _needs_mask(norm.relu, residual) else None, x, residual)
    for y_block, mask_block, x_block, residual_block in blocks:
        normalizer.normalize(x_block, residual_block, norm.relu, out=y_block)
        if mask_block is not None:
            mask_block.copy_(bitmask.pack(y_block))


def _forward_signature(call: Any) -> str:
    matrix, mask, c = _signature_terms(call, _needs_mask(call.relu, call.residual))
    return f"{matrix}, {matrix}, {c}, {c}, {c}, {c}, {c} -> {matrix}, {mask}"


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, *args = inputs
    norm = NormArguments(*args)
    _, mask = output
    has_mask = _needs_mask(norm.relu, residual)
    ctx.save_for_backward(x, mask if has_mask else None, *norm.vectors.values())
    finds_signs_again = norm.relu and not has_mask
    ctx.constants = norm.eps, finds_signs_again, norm.group, norm.max_cta_per_sm, norm.cta_launch_margin
    ctx.mark_non_differentiable(mask)
    ctx.set_materialize_grads(False)  # Or autograd would fill a tensor of the mask's size with zeros.


def _vjp(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, mask, *vectors = ctx.saved_tensors
    norm = NormArguments._make([*vectors, *ctx.constants])
    needs_x, _, needs_mean, needs_squares, _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
    if grad is None:  # This rank must still join its group's sum.
        grad = torch.zeros_like(x)
    training = norm.row_count is not None
    dx = batch_sums = dbias = dweight = dmean = dsquares = None
    if training or mask is not None or needs_mean or needs_squares or needs_weight or needs_bias:
        sums, masked_grad = BACKWARD_SUMS(grad, x, mask, *norm)
        dbias, dweight = sums.unbind()
        if mask is not None:
            grad = masked_grad
        if training:
            # Every rank joins in, even one whose x needs no gradient, as an empty batch may not.
            batch_sums = group_sum(sums, norm.group)
        elif needs_mean or needs_squares:
            normalizer = _given_normalizer(norm, sums.dtype)
            dmean = -normalizer.scale * dbias
            dsquares = -0.5 * normalizer.scale * normalizer.inverse_std * dweight
    if needs_x:
        dx = BACKWARD(grad, x, batch_sums, *vectors, norm.eps, norm.relu, norm.group)
    dresidual = grad
    gradients = dx, dresidual, dmean, dsquares, None, dweight, dbias
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


FORWARD = FusedPass(
    f"batch_norm(Tensor x, Tensor? residual, {_NORM_SCHEMA}, {_OCCUPANCY_SCHEMA}) -> (Tensor, Tensor)",
    fake=_forward_fake,
    formula=_forward_formula,
    kernel=_forward_kernel,
    blockwise=_forward_blockwise,
    rule=dict(signature=_forward_signature, flops=4),
    setup_context=_setup_context,
    backward=_vjp,
)


# The first half of backward: the sums over the batch.


def _sums_fake(grad: Tensor, x: Tensor, mask: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    sums = x.new_empty((2, x.shape[-1]), dtype=NormArguments(*args).compute_dtype(x))
    return sums, grad.new_empty(0 if mask is None else grad.shape)


def _sums_formula(grad: Tensor, x: Tensor, mask: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    norm = NormArguments(*args)
    normalizer = _differentiable_normalizer(norm, x)
    if mask is not None:
        grad = bitmask.select(grad, mask)
    sums = normalizer.gradient_sums(_gradient_of_normalized(normalizer, grad, x, norm.relu), x)
    return torch.stack(sums), grad.new_zeros(0) if mask is None else grad


def _sums_kernel(
    runner: Any, results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, mask: Tensor | None, *args: Any
) -> None:
    from funcpar.triton_kernels import batch_norm as kernels

    norm = NormArguments(*args)
    sums, masked_grad = results
    mask_matrix = masked_grad_matrix = None
    if mask is not None:
        mask_matrix, masked_grad_matrix = as_matrix(mask).contiguous(), as_matrix(masked_grad)
    matrices = as_matrix(grad), as_matrix(x), mask_matrix, sums, masked_grad_matrix
    occupancy = kernels.Occupancy(norm.max_cta_per_sm, norm.cta_launch_margin)
    kernels.backward_sums(runner, *matrices, norm.vectors, norm.eps, norm.relu, occupancy)


def _sums_blockwise(
    results: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, mask: Tensor | None, *args: Any
) -> None:
    norm = NormArguments(*args)
    sums, masked_grad = results
    normalizer = _given_normalizer(norm, sums.dtype).folded()
    block_sums = []
    blocks = row_blocks(grad, x, mask, None if mask is None else masked_grad)
    for grad_block, x_block, mask_block, masked_grad_block in blocks:
        if mask_block is not None:
            grad_block = bitmask.select(grad_block, mask_block, out=masked_grad_block)
        x_block = x_block.to(sums.dtype)
        grad_block = _gradient_of_normalized(normalizer, grad_block, x_block, norm.relu)
        block_sums.append(_gradient_sums_in_one_pass(normalizer, grad_block, x_block))
    sums.copy_(torch.stack(block_sums).sum(0))


def _gradient_sums_in_one_pass(normalizer: Normalizer, grad: Tensor, x: Tensor) -> Tensor:
    """Computes `normalizer.gradient_sums` with ATen's kernel, which reads the two matrices only once."""
    # With the formula's four passes, a CPU step of ResNet-50 would take about 2% longer.
    _, dweight, dbias = torch.ops.aten.native_batch_norm_backward.default(
        grad.contiguous(),
        x.contiguous(),
        weight=normalizer.scale,  # These two gradients do not depend on its values.
        running_mean=None,
        running_var=None,
        save_mean=normalizer.mean.contiguous(),
        save_invstd=normalizer.inverse_std,
        train=True,
        eps=0.0,
        output_mask=[False, True, True],
    )
    return torch.stack([dbias, dweight])


def _sums_signature(call: Any) -> str:
    matrix, mask, c = _signature_terms(call, call.mask is not None)
    masked_grad = "?" if call.mask is None else matrix
    return f"{matrix}, {matrix}, {mask}, {c}, {c}, {c}, {c}, {c} -> 2 {c}, {masked_grad}"


BACKWARD_SUMS = FusedPass(
    f"batch_norm_backward_sums(Tensor grad, Tensor x, Tensor? mask, {_NORM_SCHEMA}, {_OCCUPANCY_SCHEMA})"
    " -> (Tensor, Tensor)",
    fake=_sums_fake,
    formula=_sums_formula,
    kernel=_sums_kernel,
    blockwise=_sums_blockwise,
    rule=dict(signature=_sums_signature, reduce={"...": "sum"}, flops=6),
)


# The second half of backward: the gradient of `x`. `sums` is None in evaluation.


def _averages(sums: Tensor | None, norm: NormArguments) -> Tensor | None:
    if sums is None or norm.row_count is None:
        return None
    return sums / norm.row_count.clamp(min=1)


def _backward_formula(grad: Tensor, x: Tensor, sums: Tensor | None, *args: Any) -> Tensor:
    norm = NormArguments(*args)
    normalizer = _differentiable_normalizer(norm, x)
    grad = _gradient_of_normalized(normalizer, grad, x, norm.relu)
    return normalizer.input_gradient(grad, x, _averages(sums, norm)).to(x.dtype)


def _backward_kernel(
    runner: Any, dx: Tensor, grad: Tensor, x: Tensor, sums: Tensor | None, *args: Any
) -> None:
    from funcpar.triton_kernels import batch_norm as kernels

    norm = NormArguments(*args)
    matrices = as_matrix(grad), as_matrix(x), sums, as_matrix(dx)
    kernels.backward(runner, *matrices, norm.vectors, norm.eps, norm.relu, norm.compute_dtype(x))


def _backward_blockwise(dx: Tensor, grad: Tensor, x: Tensor, sums: Tensor | None, *args: Any) -> None:
    norm = NormArguments(*args)
    normalizer = _given_normalizer(norm, norm.compute_dtype(x)).folded()
    averages = _averages(sums, norm)
    for dx_block, grad_block, x_block in row_blocks(dx, grad, x):
        grad_block = _gradient_of_normalized(normalizer, grad_block, x_block, norm.relu)
        normalizer.input_gradient(grad_block, x_block, averages, out=dx_block)


BACKWARD = FusedPass(
    f"batch_norm_backward(Tensor grad, Tensor x, Tensor? sums, {_NORM_SCHEMA}) -> Tensor",
    fake=lambda grad, x, *others: x.new_empty(x.shape),
    formula=_backward_formula,
    kernel=_backward_kernel,
    blockwise=_backward_blockwise,
    rule=dict(signature="... c, ... c, 2 c, c, c, c, c, c -> ... c", flops=7),
)
