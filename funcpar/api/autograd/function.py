"""Ties a call that has already run into autograd's graph, at every level of `torch.func`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from funcpar.errors import CaptureError
from funcpar.runtime.ranks import as_dense

Gradients = list[Tensor | None]
Pull = Callable[[list[Tensor], Sequence[Tensor | None], Sequence[bool]], Gradients]
"""`pull(saved, cotangents, wanted)` empties `saved`. `wanted` and the gradients stand for the last inputs."""
Dims = tuple[int | None, ...]


@dataclass(eq=False)
class Finished:
    """A forward pass that has run."""

    outputs: list[Tensor]
    rebuild: Callable[[Sequence[Tensor]], Any]
    """From the outputs to the function's result."""
    pull: Pull | None = None
    inputs: Sequence[Tensor | None] = ()
    """They end with the arguments' tensors. None stands for one that gets no gradient."""
    differentiable: Sequence[bool] = ()
    saved: Sequence[Tensor] = ()
    mapped: tuple[Dims, ...] = ()
    """For each `vmap` that the call ran under, from the innermost: the inputs' batch dimensions."""
    together: Callable[[], AbstractContextManager[None]] = nullcontext
    """Goes around the backward pass, so that an error on one rank is raised on all."""


@dataclass(eq=False)
class Pending:
    """A call under `vmap`. The rule for that level runs it, and so gets its arguments unwrapped."""

    run: Callable[[Any, Dims, Sequence[Tensor]], tuple[Finished, Sequence[Tensor]]]
    finished: Finished | None = None


def _finished(call: Finished | Pending) -> Finished:
    finished = call.finished if isinstance(call, Pending) else call
    assert finished is not None
    return finished


class ShardedCall(torch.autograd.Function):
    """The last output is a token. It is batched wherever forward was, and it makes the gradients depend on
    the inputs, so that differentiating them again is an error and not a silent zero."""

    @staticmethod
    def forward(call: Finished, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return *call.outputs, torch.empty((), device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call = _finished(inputs[0])
        ctx.pull, ctx.mapped, ctx.together = call.pull, call.mapped, call.together
        ctx.input_hooks = [None if x is None else hooks_of(x) for x in inputs[1:]]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, flag in zip_longest(output[:-1], call.differentiable) if not flag)
        )
        ctx.save_for_backward(*call.saved, output[-1])

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctx.together():
            check_reverse_mode()
            if cotangents[-1] is not None:
                raise _second_order()
            saved = _saved_tensors(ctx)
            token, job = saved.pop(), _Job(ctx.pull, saved, ctx.needs_input_grad[1:], ctx.mapped)
            gradients = ShardedBackward.apply(job, token, *map(as_dense, cotangents[:-1]))
        if any(wanted and x is None for wanted, x in zip(job.wanted, gradients)):
            _spare_hooks(ctx, gradients)
        return None, *gradients

    @staticmethod
    def vmap(info: Any, dims: Dims, call: Pending, *inputs: Tensor) -> tuple[Any, Any]:
        call.finished, (*outputs, token) = call.run(info, dims[1:], inputs)
        return (*outputs, token.expand(info.batch_size, *token.shape)), 0


def _saved_tensors(ctx: Any) -> list[Tensor]:
    """Eager PyTorch would only check the tensors on the way from the loss, and so might not have raised."""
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
    for hooks, gradient in zip(ctx.input_hooks, gradients):
        if gradient is None:
            ignore_missing_gradients(hooks)
    ignore_missing_gradients_behind(node for node, _ in ctx.next_functions)


@dataclass(eq=False)
class _Job:
    pull: Pull
    saved: list[Tensor]
    wanted: Sequence[bool]
    mapped: tuple[Dims, ...]


class ShardedBackward(torch.autograd.Function):
    @staticmethod
    def forward(job: _Job, token: Tensor, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(job.pull(job.saved, cotangents, job.wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise _second_order()

    @staticmethod
    def vmap(info: Any, dims: Dims, job: _Job, token: Tensor, *cotangents: Tensor | None) -> tuple[Any, Any]:
        size = info.batch_size
        leading = [None if x is None else batch_first(x, dim, size) for x, dim in zip(cotangents, dims[2:])]
        if dims[1] is not None:
            inner = _Job(job.pull, job.saved, job.wanted, job.mapped[1:])
            gradients = ShardedBackward.apply(inner, token, *leading)
            held = ((None,) * len(gradients) + job.mapped[0])[-len(gradients) :]
            return gradients, tuple(None if x is None else dim for x, dim in zip(gradients, held))

        # Only the cotangents are batched, as in `jacrev`: one forward pass serves a backward pass for each.
        def row(index: int) -> Gradients:
            ours = (None if x is None else x[index] if size else x.sum(0) for x in leading)
            return ShardedBackward.apply(_Job(job.pull, [*job.saved], job.wanted, job.mapped), token, *ours)

        columns: Any = zip(*map(row, range(max(size, 1))))
        stacked = tuple(None if each[0] is None else torch.stack(each)[:size] for each in columns)
        return stacked, tuple(None if x is None else 0 for x in stacked)


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) if dim else x


def check_reverse_mode() -> None:
    if forward_mode_depth():
        raise CaptureError(
            "Forward-mode differentiation (jvp, jacfwd, hessian) cannot go through a sharded function. Apply "
            "it inside, as in shard(torch.func.jacfwd(f), mesh)."
        )


def _second_order() -> CaptureError:
    return CaptureError(
        "A gradient that came through a sharded function cannot be differentiated again. Take both gradients "
        "inside it, as in shard(grad(grad(f)), mesh), or the inner one, as in grad(shard(grad(f), mesh)). "
        "In a sharded module, call autograd.grad(create_graph=True) within forward."
    )
