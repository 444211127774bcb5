"""Makes a kernel into an op that autograd, `torch.func`, `torch.compile` and `torch.export` all accept.

`define` makes the custom op, which traced graphs hold as one node. `differentiable` wraps it in an
`autograd.Function`, the only form that `torch.func` can differentiate. `opaque` hides that from Dynamo.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from funcpar._torch.autograd import (
    OpOverload,
    forward_mode_depth,
    is_plain_call,
    records_gradient,
    under_torch_func,
)
from funcpar.ops.prepared import KERNELS, prepared

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)


def define(schema: str, run: Rule, fake: Rule) -> OpOverload:
    """Defines `funcpar::<schema>`. `run` serves every device, and `fake` gives empty results like its own.

    On a GPU, a `run` that only allocates, views and launches Triton kernels is `prepared` for each shape.
    """
    # `torch.library.custom_op` would do, but its first call imports Dynamo and Triton, which takes seconds.
    name, parenthesis, signature = schema.partition("(")
    qualified = f"funcpar::{name}"
    torch.library.define(qualified, parenthesis + signature, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", prepared(run))
    torch.library.register_fake(qualified, fake)
    op = getattr(torch.ops.funcpar, name).default
    torch.library.register_vmap(qualified, functools.partial(_each_sample, op))
    KERNELS[op] = run
    return op


def _each_sample(op: OpOverload, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
    """The vmap rule of a bare op: one call for each sample."""

    def sample(arg: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        # An empty batch still needs the shapes of one result, so it runs on a sample of zeros.
        return arg.select(dim, index) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

    results = [
        op(*(sample(arg, dim, index) for arg, dim in zip(args, in_dims)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    return tuple(torch.stack(result)[: info.batch_size] for result in zip(*results)), (0,) * len(results[0])


def differentiable(
    op: OpOverload,
    formula: Rule,
    *,
    setup_context: Rule | None = None,
    backward: Rule | None = None,
    jvp: Rule | None = None,
    vmap: Rule | None = None,
) -> Rule:
    """`op` as a function of all its arguments, by position, that every transform can see through.

    `formula` computes the same in differentiable PyTorch ops, and stands in for each rule that is not given:
    an op needs rules only where speed matters. They have `autograd.Function`'s signatures. `backward` and
    `jvp` read what `setup_context` kept, and `vmap` may return `NotImplemented` to leave a case to `formula`.
    """
    setup_context = setup_context or _keep_arguments
    backward = backward or functools.partial(_formula_backward, formula)

    def vmap_rule(info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        mapped = vmap(info, in_dims, *args) if vmap else NotImplemented
        if mapped is not NotImplemented:
            return mapped
        result = torch.vmap(formula, in_dims)(*args)
        return result, 0 if isinstance(result, Tensor) else (0,) * len(result)

    def forward(*args: Any) -> Any:
        return op(*args)

    rules: dict[str, Rule] = dict(
        forward=forward, setup_context=setup_context, backward=backward, vmap=vmap_rule
    )
    if jvp:
        rules["jvp"] = jvp
    title = op.name().removeprefix("funcpar::").title().replace("_", "")
    function = _function(title, **rules)
    # The bare op serves `.backward()` through a traced graph.
    torch.library.register_autograd(op, backward, setup_context=setup_context)
    run = prepared(KERNELS[op])

    def run_and_keep(ctx: Any, *args: Any) -> Any:
        result = run(*args)
        setup_context(ctx, args, result)
        return result

    direct = _function(title, forward=run_and_keep, backward=backward)

    def call(*args: Any) -> Any:
        # Crossing from Python to the dispatcher and back, twice, takes longer than a small kernel does.
        if is_plain_call(args):
            return direct.apply(*args) if records_gradient(args) else run(*args)
        depth = forward_mode_depth()
        # An outer jvp does not see what a Function's jvp rule computes, and would silently give zeros.
        if depth > (1 if jvp else 0):
            return formula(*args)
        return function.apply(*args) if depth or under_torch_func() else op(*args)

    return call


def _function(name: str, **rules: Rule) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(rule) for key, rule in rules.items()})


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
    ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in inputs]


def _formula_backward(formula: Rule, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    args = [constant if saved is None else saved for saved, constant in zip(ctx.saved_tensors, ctx.constants)]
    wanted = {index: args[index] for index, needed in enumerate(ctx.needs_input_grad) if needed}

    def of_wanted(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
        result = formula(*(wanted.get(index, arg) for index, arg in enumerate(args)))
        return (result,) if isinstance(result, Tensor) else result

    (found,) = torch.func.vjp(of_wanted, wanted)[1](grads)
    return tuple(found.get(index) for index in range(len(args)))


_opaque: dict[str, Rule] = {}


def opaque(fn: F) -> F:
    """Has Dynamo, which refuses a custom jvp, record calls to `fn` and leave the tracing to AOTAutograd.

    `fn` takes tensors and constants by position.
    """
    name = f"{fn.__module__}.{fn.__qualname__}"
    _opaque[name] = fn

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo really executes an import that it traces, so only programs that compile pay for this one.
            import funcpar.ops.dynamo  # noqa: F401

        return call_opaque(name, *args)

    return cast(F, call)


def call_opaque(name: str, *args: Any) -> Any:
    """The one function that Dynamo is told not to look into."""
    return _opaque[name](*args)
