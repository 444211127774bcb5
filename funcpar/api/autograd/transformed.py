"""A call under `torch.func`. The function runs on the plain tensors inside the wrappers.

`vmap` of a sharded function is a sharded `vmap` of it, with a plan of its own. `grad` and `vjp` only need the
call's backward pass.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcpar._torch.autograd import sample_indices
from funcpar._torch.pytree import tree_flatten, tree_unflatten
from funcpar._torch.tracing import is_transformed, untransformed
from funcpar._torch.transforms import batch_dims, is_tracked_above, outside_transforms
from funcpar.api.arguments import Arguments
from funcpar.api.autograd.function import Dims, Finished, Pending, ShardedCall, batch_first
from funcpar.capture import Backward

if TYPE_CHECKING:
    from funcpar.api.sharded import Sharded


def call_transformed(sharded: "Sharded", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = Arguments(args, kwargs, [])
    call, outputs = _attached(sharded, arguments, [False] * len(arguments.tensors))
    return call.rebuild(outputs[:-1])


def _attached(
    sharded: "Sharded", arguments: Arguments, forced: Sequence[bool]
) -> tuple[Finished, Sequence[Tensor]]:
    """`forced` are the tensors whose gradients a transform needs that has already unwrapped them."""
    tensors, recording = arguments.tensors, torch.is_grad_enabled()
    markers = sample_indices(torch.empty((), device="cpu"))  # such a vmap counts even if it maps no argument
    floor = max((level for x in (*markers, *tensors) for level in batch_dims(x)), default=0)
    wanted = [flag or (recording and is_tracked_above(x, floor)) for x, flag in zip(tensors, forced)]

    def run_mapped(info: Any, dims: Dims, inputs: Sequence[Tensor]) -> tuple[Finished, Sequence[Tensor]]:
        # Each sample's gradient of a shared tensor is the gradient of that sample's copy.
        pairs = [
            (batch_first(x, None, info.batch_size), 0) if dim is None and flag else (x, dim)
            for x, dim, flag in zip(inputs[len(markers) :], dims[len(markers) :], wanted)
        ]
        dims = tuple(dim for _, dim in pairs)
        batched = sharded._batched(dims, info.batch_size, info.randomness)
        with torch.set_grad_enabled(recording and torch.is_grad_enabled()):
            call, outputs = _attached(batched, Arguments(*arguments.rebuilt(x for x, _ in pairs), []), wanted)
        return dataclasses.replace(call, mapped=(dims, *call.mapped)), outputs

    if floor:
        outputs = ShardedCall.apply(pending := Pending(run_mapped), *markers, *tensors)
        assert pending.finished
        return pending.finished, outputs

    with outside_transforms(), torch.set_grad_enabled(recording or any(wanted)):
        # Unwrapping may have made two tensors one, and their gradients must stay apart.
        keys = [(id(x), at if flag else None) for at, (x, flag) in enumerate(zip(tensors, forced))]
        plain = {key: _plain(x, flag) for key, x, flag in zip(keys, tensors, wanted)}
        backward = Backward.ALWAYS if any(wanted) else None
        args, kwargs = arguments.rebuilt([plain[key] for key in keys])
        call = sharded._forward(args, kwargs, enclosed=True, backward=backward)
    others = max(len(call.inputs) - len(tensors), 0)
    edges = [None if edge is None else x for edge, x in zip(call.inputs[others:], tensors)]
    return call, ShardedCall.apply(call, *call.inputs[:others], *edges)


def _plain(x: Tensor, wanted: bool) -> Tensor:
    if not (wanted or is_transformed(x)):
        return x
    x = untransformed(x)
    return x.detach().requires_grad_(wanted or x.requires_grad)


def vmapped(fn: Callable[..., Any], dims: Dims, size: int, randomness: str) -> Callable[..., Any]:
    """`vmap(fn)` with a dimension for each tensor of the arguments, and results that may hold other
    values."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments, traced = Arguments(args, kwargs, []), list[Any]()

        def sample(_: Tensor, *tensors: Tensor) -> list[Tensor]:
            args, kwargs = arguments.rebuilt(tensors)
            traced.extend(tree_flatten(fn(*args, **kwargs)))
            return [x for x in traced[0] if isinstance(x, Tensor)] or [_]

        found = iter(
            torch.vmap(sample, (0, *dims), randomness=randomness)(torch.empty(size), *arguments.tensors)
        )
        return tree_unflatten([next(found) if isinstance(x, Tensor) else x for x in traced[0]], traced[1])

    mapped.__name__ = f"vmap({getattr(fn, '__name__', type(fn).__name__)})"
    return mapped
