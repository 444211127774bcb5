"""`shard` inside `shard`: the inner function joins the outer's graph, and its specs become constraints."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_flatten, tree_unflatten
from funcpar._torch.tracing import unobserved, version
from funcpar.api.function import UserFunction
from funcpar.api.spec_trees import spread
from funcpar.capture.names import named_leaves
from funcpar.capture.state import ArgumentCopies
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, resolve
from funcpar.errors import ArgumentError
from funcpar.ops.constraint import constrained, encode

_OUTER_MESH = contextvars.ContextVar[Mesh | None]("outer mesh", default=None)


class _ConstrainedArgument(NamedTuple):
    """An argument, and the constrained copy that the function gets in its place."""

    original: Tensor
    copy: Tensor
    version_before: int
    grad_fn_before: Any


@contextlib.contextmanager
def capturing_for(mesh: Mesh) -> Iterator[None]:
    """Tells sharded functions that are called within the block which mesh the outer one has."""
    token = _OUTER_MESH.set(mesh)
    try:
        yield
    finally:
        _OUTER_MESH.reset(token)


def call_inline(function: UserFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the plain function while another is being captured, with constraints for its specs."""
    mesh, options = function.mesh, function.options
    arguments = function.arguments(args, kwargs)
    in_specs = arguments.specs(options.in_specs)
    outer_mesh = _OUTER_MESH.get()
    if outer_mesh and list(outer_mesh.shape.items()) != list(mesh.shape.items()):
        raise ArgumentError(
            f"A function sharded on {mesh} is called inside one sharded on {outer_mesh}. Use the same mesh "
            "for both, or call the plain function."
        )

    # A tensor that is passed twice stays one tensor, with its first spec.
    copies: dict[int, Tensor] = {}
    watched = []
    for x, spec, name in zip(arguments.tensors, in_specs, arguments.tensor_names):
        if id(x) in copies:
            continue
        copy = copies[id(x)] = _constrained(x, spec, mesh, f"in_specs for argument '{name}'")
        if copy is not x:
            with unobserved():
                watched.append(_ConstrainedArgument(x, copy, version(copy), copy.grad_fn))

    inner_args, inner_kwargs = arguments.with_tensors(copies[id(x)] for x in arguments.tensors)
    containers = ArgumentCopies((args, kwargs), (inner_args, inner_kwargs))
    result = function.fn(*inner_args, **inner_kwargs)
    containers.copy_back()
    for argument in watched:
        _copy_change_back(argument)

    out_specs = spread(options.out_specs, result, "result", "out_specs")
    leaves = [
        _constrained(leaf, spec, mesh, f"out_specs for '{name}'")
        for (name, leaf), spec in zip(named_leaves(result, "result"), out_specs, strict=True)
    ]
    return tree_unflatten(leaves, tree_flatten(result)[1])


def _constrained(leaf: Any, spec: P | None, mesh: Mesh, subject: str) -> Any:
    if spec is None or not isinstance(leaf, Tensor):
        return leaf
    resolve(spec, tuple(leaf.shape), mesh.axis_names, mesh.grid, subject)  # raises if the spec does not fit
    return constrained(leaf, encode(spec))


def _copy_change_back(argument: _ConstrainedArgument) -> None:
    """If the function has changed the copy in place, the caller's tensor changes in the same way."""
    if version(argument.copy) != argument.version_before:
        was_recorded = argument.copy.grad_fn is not argument.grad_fn_before
        with torch.set_grad_enabled(was_recorded):
            argument.original.copy_(argument.copy)
