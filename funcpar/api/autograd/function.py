"""Ties a call that has already run into autograd's graph, at every level of `torch.func`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autograd import forward_mode_depth
from funcpar._torch.dynamo import never_compiled
from funcpar._torch.hooks import hooks_of
from funcpar._torch.transforms import take_saved
from funcpar.api.autograd.unreached import ignore_missing_gradients, ignore_missing_gradients_behind
from funcpar.core.mesh import Mesh
from funcpar.errors import CaptureError
from funcpar.runtime import together
from funcpar.runtime.ranks import as_dense

Gradients = list[Tensor | None]
BackwardFunction = Callable[[list[Tensor], Sequence[Tensor | None], Sequence[bool]], Gradients]
"""`backward(saved, cotangents, is_wanted)` returns a gradient or None for each flag of `is_wanted`. The last
flags stand for the tensors among the call's arguments. It empties `saved`, to free its tensors early."""
BatchDims = tuple[int | None, ...]
"""For each of several tensors, the dimension that one `vmap` maps over, if any."""


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """A forward pass that has run, with all that autograd needs to make a node of it."""

    outputs: list[Tensor]
    finish: Callable[[Sequence[Tensor]], Any]
    """Makes the function's result from the outputs, or from the node's copies of them."""
    mesh: Mesh | None
    """The mesh whose ranks all run the backward pass, so that an error on one is raised on all."""
    backward: BackwardFunction | None = None
    """None if no output requires gradients, so that there is to be no node."""
    inputs: Sequence[Tensor | None] = ()
    """The node's inputs, which end with the arguments' tensors. None stands for one without a gradient."""
    differentiable: Sequence[bool] = ()
    """For each output, whether it requires gradients."""
    saved: Sequence[Tensor] = ()
    """The tensors that `backward` is to be given."""
    batch_dims: tuple[BatchDims, ...] = ()
    """The arguments' batch dimensions under each `vmap` that the call ran under, from the innermost."""


@dataclass(eq=False)
class PendingCall:
    """A call under `vmap` that has yet to run. `ShardedCall.vmap` runs it, and gets its inputs unwrapped."""

    run: Callable[[Any, BatchDims, Sequence[Tensor]], tuple[ForwardPass, Sequence[Tensor]]]
    """Takes the arguments of a vmap rule. Returns the forward pass, and the outputs of its node."""
    forward: ForwardPass | None = None


class ShardedCall(torch.autograd.Function):
    """The autograd node of one call. It computes nothing in forward, and passes on the call's outputs.

    One more output, the token, comes last. It is batched wherever forward was. It also makes the gradients
    depend on the inputs, so that differentiating them again is an error and not a silent zero.
    """

    @staticmethod
    def forward(call: ForwardPass, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return *call.outputs, torch.empty((), device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *tensors = inputs
        *outputs, token = output
        forward: Any = call.forward if isinstance(call, PendingCall) else call
        ctx.run_backward = forward.backward
        ctx.batch_dims = forward.batch_dims
        ctx.mesh = forward.mesh
        ctx.input_hooks = [None if x is None else hooks_of(x) for x in tensors]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, flag in zip_longest(outputs, forward.differentiable) if not flag)
        )
        ctx.save_for_backward(*forward.saved, token)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *all_cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        *cotangents, token_cotangent = all_cotangents
        is_wanted = ctx.needs_input_grad[1:]
        with together(ctx.mesh) if ctx.mesh else nullcontext():
            check_reverse_mode()
            if token_cotangent is not None:
                raise _second_order_error()
            saved = _saved_tensors(ctx)
            token = saved.pop()
            job = _BackwardJob(ctx.run_backward, saved, is_wanted, ctx.batch_dims)
            gradients = ShardedBackward.apply(job, token, *map(as_dense, cotangents))
        if any(flag and x is None for flag, x in zip(is_wanted, gradients)):
            _spare_hooks(ctx, gradients)
        return None, *gradients

    @staticmethod
    def vmap(info: Any, dims: BatchDims, call: PendingCall, *inputs: Tensor) -> tuple[Any, Any]:
        call.forward, (*outputs, token) = call.run(info, dims[1:], inputs)
        return (*outputs, token.expand(info.batch_size, *token.shape)), 0


def _saved_tensors(ctx: Any) -> list[Tensor]:
    """Takes the node's saved tensors. If one was changed or freed, the error says why eager PyTorch, which
    only checks the tensors on the way from the loss, might not have raised."""
    try:
        return take_saved(ctx)
    except RuntimeError as error:
        if "inplace operation" not in str(error) and "a second time" not in str(error):
            raise
        raise CaptureError(
            f"{error} A sharded call saves the tensors for all its results together, so this holds "
            "whichever of them backward starts from."
        ) from error


def _spare_hooks(ctx: Any, gradients: Sequence[Tensor | None]) -> None:
    """Keeps autograd from calling hooks with None, on the inputs without a gradient and on all before."""
    for hooks, gradient in zip(ctx.input_hooks, gradients):
        if gradient is None:
            ignore_missing_gradients(hooks)
    ignore_missing_gradients_behind(node for node, _ in ctx.next_functions)


@dataclass(eq=False)
class _BackwardJob:
    """A backward pass that is ready to run, but for its cotangents. `torch.func` does not look inside."""

    backward: BackwardFunction
    saved: list[Tensor]
    is_wanted: Sequence[bool]
    batch_dims: tuple[BatchDims, ...]


class ShardedBackward(torch.autograd.Function):
    """Runs a backward pass. It is a node too, so that `torch.func` unwraps its cotangents."""

    @staticmethod
    def forward(job: _BackwardJob, token: Tensor, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(job.backward(job.saved, cotangents, job.is_wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise _second_order_error()

    @staticmethod
    def vmap(
        info: Any, dims: BatchDims, job: _BackwardJob, token: Tensor, *cotangents: Tensor | None
    ) -> tuple[Any, Any]:
        _, token_dim, *cotangent_dims = dims
        size = info.batch_size
        batches = [None if x is None else batch_first(x, d, size) for x, d in zip(cotangents, cotangent_dims)]
        if token_dim is None:
            return _backward_for_each_sample(job, token, batches, size)
        return _backward_for_all_samples(job, token, batches)


def _backward_for_all_samples(
    job: _BackwardJob, token: Tensor, cotangents: Sequence[Tensor | None]
) -> tuple[Sequence[Tensor | None], BatchDims]:
    """The vmap rule if forward ran under this `vmap` too, so that its backward pass takes whole batches."""
    argument_dims, *outer_dims = job.batch_dims
    inner_job = _BackwardJob(job.backward, job.saved, job.is_wanted, tuple(outer_dims))
    gradients = ShardedBackward.apply(inner_job, token, *cotangents)
    # The last gradients are the arguments', and are batched as those were.
    padded_dims = (None,) * len(gradients) + argument_dims
    dims = padded_dims[-len(gradients) :]
    return gradients, tuple(None if x is None else dim for x, dim in zip(gradients, dims))


def _backward_for_each_sample(
    job: _BackwardJob, token: Tensor, cotangents: Sequence[Tensor | None], size: int
) -> tuple[Sequence[Tensor | None], BatchDims]:
    """The vmap rule if only the cotangents are batched, as in `jacrev`. One forward pass then serves a
    backward pass for each sample. An empty batch runs one with zeros, which gives the gradients' shapes."""

    def run(index: int) -> Gradients:
        samples: list[Tensor | None] = []
        for x in cotangents:
            if x is None:
                samples.append(None)
            else:
                samples.append(x[index] if size else x.sum(0))
        its_job = _BackwardJob(job.backward, list(job.saved), job.is_wanted, job.batch_dims)
        return ShardedBackward.apply(its_job, token, *samples)

    by_input: Any = zip(*(run(index) for index in range(max(size, 1))))
    gradients = tuple(None if each[0] is None else torch.stack(each)[:size] for each in by_input)
    return gradients, tuple(None if x is None else 0 for x in gradients)


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """`x` with its batch dimension `dim` moved to the front. If it has none, it is repeated `size` times."""
    if dim is None:
        return x.expand(size, *x.shape)
    return x if dim == 0 else x.movedim(dim, 0)


def check_reverse_mode() -> None:
    """Raises if forward-mode differentiation is on."""
    if forward_mode_depth():
        raise CaptureError(
            "Forward-mode differentiation (jvp, jacfwd, hessian) cannot go through a sharded function. Apply "
            "it inside, as in shard(torch.func.jacfwd(f), mesh)."
        )


def _second_order_error() -> CaptureError:
    return CaptureError(
        "A gradient that came through a sharded function cannot be differentiated again. Take both gradients "
        "inside it, as in shard(grad(grad(f)), mesh), or the inner one, as in grad(shard(grad(f), mesh)). "
        "In a sharded module, call autograd.grad(create_graph=True) within forward."
    )
