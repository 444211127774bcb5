"""`shard` inside `shard`: the inner function joins the outer's graph, and its specs become constraints."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_flatten, tree_unflatten
from funcpar._torch.tracing import unobserved, version
from funcpar.api.arguments import Arguments
from funcpar.api.trees import named_leaves, spread
from funcpar.capture.state import ArgumentCopies
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, resolve
from funcpar.errors import ArgumentError
from funcpar.ops.constraint import constrained, encode

_OUTER = contextvars.ContextVar[Mesh | None]("outer mesh", default=None)


@contextlib.contextmanager
def capturing_for(mesh: Mesh) -> Iterator[None]:
    token = _OUTER.set(mesh)
    try:
        yield
    finally:
        _OUTER.reset(token)


def call_inline(
    fn: Callable[..., Any], mesh: Mesh, arguments: Arguments, specs: Sequence[P | None], out_specs: Any
) -> Any:
    if (outer := _OUTER.get()) and list(outer.shape.items()) != list(mesh.shape.items()):
        raise ArgumentError(
            f"A function sharded on {mesh} is called inside one sharded on {outer}. Use the same mesh for "
            "both, or call the plain function."
        )

    def pinned(x: Any, spec: P | None, subject: str) -> Any:
        if spec is None or not isinstance(x, Tensor):
            return x
        resolve(spec, tuple(x.shape), mesh.axis_names, mesh.grid, subject)
        return constrained(x, encode(spec))

    # A tensor that is passed twice stays one tensor, with its first spec.
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    for x, spec, name in zip(arguments.tensors, specs, arguments.tensor_names):
        if id(x) not in copies:
            copies[id(x)] = x, pinned(x, spec, f"in_specs for argument '{name}'")
    with unobserved():
        before = [(x, copy, version(copy), copy.grad_fn) for x, copy in copies.values() if copy is not x]
    args, kwargs = arguments.rebuilt(copies[id(x)][1] for x in arguments.tensors)
    containers = ArgumentCopies((arguments.args, arguments.kwargs), (args, kwargs))
    result = fn(*args, **kwargs)
    containers.copy_back()
    for x, copy, seen, made_by in before:
        if version(copy) != seen:
            with torch.set_grad_enabled(copy.grad_fn is not made_by):
                x.copy_(copy)

    named = zip(named_leaves(result, "result"), spread(out_specs, result, "result", "out_specs"), strict=True)
    leaves = [pinned(x, spec, f"out_specs for '{name}'") for (name, x), spec in named]
    return tree_unflatten(leaves, tree_flatten(result)[1])
