"""Runs a call that is made under `torch.func`, on the plain tensors inside the transforms' wrappers.

`vmap` of a sharded function is a sharded `vmap` of it, with plans of its own. `grad` and `vjp` only need the
call's backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autograd import sample_indices
from funcpar._torch.pytree import tree_flatten, tree_unflatten
from funcpar._torch.tracing import is_transformed, untransformed
from funcpar._torch.transforms import batch_dims, is_tracked_above, outside_transforms
from funcpar.api.arguments import Arguments
from funcpar.api.autograd.function import BatchDims, ForwardPass, PendingCall, ShardedCall, batch_first
from funcpar.api.cache.cache import StageCache
from funcpar.api.function import UserFunction
from funcpar.api.nested import call_inline
from funcpar.api.options import Options
from funcpar.api.stages import run_stages
from funcpar.capture import Backward

_VMAP_VARIANTS = 16
"""For how many combinations of batch dimensions, batch size and randomness a function keeps plans."""


class TransformedCalls:
    """Makes the calls of one sharded function that come from inside `torch.func` transforms."""

    def __init__(self, cache: StageCache) -> None:
        self._cache = cache
        self._vmapped = functools.lru_cache(_VMAP_VARIANTS)(functools.partial(_vmapped, cache.function))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function's result, wrapped as the enclosing transforms expect."""
        arguments = Arguments(args, kwargs)
        forward, (*outputs, _) = self._run(arguments, outer_wants=[False] * len(arguments.tensors))
        return forward.finish(outputs)

    def _run(self, arguments: Arguments, outer_wants: Sequence[bool]) -> tuple[ForwardPass, Sequence[Tensor]]:
        """Returns the forward pass, and the outputs of its `ShardedCall` node.

        Args:
            outer_wants: For each tensor, whether a transform that has unwrapped it needs its gradient.
        """
        # These stand for each `vmap` with its own randomness, which counts even if it maps no argument.
        markers = sample_indices(torch.empty((), device="cpu"))
        vmap_levels = [level for x in (*markers, *arguments.tensors) for level in batch_dims(x)]
        innermost_vmap = max(vmap_levels, default=0)
        is_recording = torch.is_grad_enabled()
        wants_gradient = [
            is_wanted or (is_recording and is_tracked_above(x, innermost_vmap))
            for x, is_wanted in zip(arguments.tensors, outer_wants)
        ]
        if vmap_levels:
            return self._run_under_vmap(arguments, markers, wants_gradient)
        return self._run_unwrapped(arguments, wants_gradient, outer_wants)

    def _run_under_vmap(
        self, arguments: Arguments, markers: Sequence[Tensor], wants_gradient: Sequence[bool]
    ) -> tuple[ForwardPass, Sequence[Tensor]]:
        """Has PyTorch take off the innermost `vmap`, and calls the vmapped function with what is inside."""
        was_recording = torch.is_grad_enabled()

        def run(info: Any, dims: BatchDims, inputs: Sequence[Tensor]) -> tuple[ForwardPass, Sequence[Tensor]]:
            tensors, tensor_dims = list(inputs[len(markers) :]), list(dims[len(markers) :])
            for index, is_wanted in enumerate(wants_gradient):
                # Each sample's gradient of a shared tensor is the gradient of that sample's own copy.
                if is_wanted and tensor_dims[index] is None:
                    tensors[index] = batch_first(tensors[index], None, info.batch_size)
                    tensor_dims[index] = 0
            vmapped = self._vmapped(tuple(tensor_dims), info.batch_size, info.randomness)
            with torch.set_grad_enabled(was_recording and torch.is_grad_enabled()):
                forward, outputs = vmapped._run(Arguments(*arguments.with_tensors(tensors)), wants_gradient)
            return dataclasses.replace(forward, batch_dims=(tuple(tensor_dims), *forward.batch_dims)), outputs

        pending = PendingCall(run)
        outputs = ShardedCall.apply(pending, *markers, *arguments.tensors)
        assert pending.forward
        return pending.forward, outputs

    def _run_unwrapped(
        self, arguments: Arguments, wants_gradient: Sequence[bool], outer_wants: Sequence[bool]
    ) -> tuple[ForwardPass, Sequence[Tensor]]:
        """Runs the call outside all transforms, and ties it to the wrapped tensors."""
        function, tensors = self._cache.function, arguments.tensors
        needs_backward = any(wants_gradient)
        with outside_transforms(), torch.set_grad_enabled(torch.is_grad_enabled() or needs_backward):
            args, kwargs = arguments.with_tensors(_unwrapped(tensors, wants_gradient, outer_wants))
            backward = Backward.ALWAYS if needs_backward else function.backward
            plain = Arguments(args, kwargs, function.parameter_names, backward, under_transform=True)
            forward = run_stages(self._cache, plain)

        # The node's last inputs are the arguments' tensors. Those before them were never wrapped.
        other_count = max(len(forward.inputs) - len(tensors), 0)
        wrapped = [None if x is None else given for x, given in zip(forward.inputs[other_count:], tensors)]
        return forward, ShardedCall.apply(forward, *forward.inputs[:other_count], *wrapped)


def _unwrapped(
    tensors: Sequence[Tensor], wants_gradient: Sequence[bool], outer_wants: Sequence[bool]
) -> list[Tensor]:
    """The plain tensors inside the wrappers. One that is passed twice stays one, unless an outer transform
    wants its gradients: its unwrapping may have made two tensors one, and their gradients must stay apart."""
    keys = [(id(x), index if outer_wants[index] else None) for index, x in enumerate(tensors)]
    by_key = {key: _plain(x, is_wanted) for key, x, is_wanted in zip(keys, tensors, wants_gradient)}
    return [by_key[key] for key in keys]


def _plain(x: Tensor, wants_gradient: bool) -> Tensor:
    if not (wants_gradient or is_transformed(x)):
        return x
    x = untransformed(x)
    return x.detach().requires_grad_(wants_gradient or x.requires_grad)


def _vmapped(function: UserFunction, dims: BatchDims, size: int, randomness: str) -> TransformedCalls:
    """The sharded `vmap` of a function. Its specs become constraints on each sample."""
    fn = _vmap_of(functools.partial(call_inline, function), dims, size, randomness)
    fn.__name__ = f"vmap({function.title})"
    given = function.options
    options = Options(
        memory_limit=given.memory_limit,
        compile=given.compile,
        reduce_dtype=given.reduce_dtype,
        microbatches=given.microbatches,
        wants_whole=given.wants_whole,
    )
    return TransformedCalls(StageCache(dataclasses.replace(function, fn=fn, options=options)))


def _vmap_of(fn: Callable[..., Any], dims: BatchDims, size: int, randomness: str) -> Callable[..., Any]:
    """Like `torch.vmap(fn)`, but `dims` has an entry for each tensor among the arguments, no argument has to
    be mapped, and the result may hold values that are no tensors."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        flat_results = []

        def run_sample(placeholder: Tensor, *tensors: Tensor) -> list[Tensor]:
            sample_args, sample_kwargs = arguments.with_tensors(tensors)
            leaves, tree = tree_flatten(fn(*sample_args, **sample_kwargs))
            flat_results.append((leaves, tree))
            return [x for x in leaves if isinstance(x, Tensor)] or [placeholder]

        run_all = torch.vmap(run_sample, (0, *dims), randomness=randomness)
        batched = iter(run_all(torch.empty(size), *arguments.tensors))
        ((leaves, tree),) = flat_results
        return tree_unflatten([next(batched) if isinstance(x, Tensor) else x for x in leaves], tree)

    return mapped
