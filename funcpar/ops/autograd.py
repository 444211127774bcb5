"""Makes a function into an op that autograd, `torch.func`, `torch.compile` and `torch.export` all accept.

`define` makes the custom op, which traced graphs hold as one node. `differentiable` wraps it in an
`autograd.Function`, the only form that `torch.func` can differentiate. `opaque` hides that from Dynamo.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from funcpar._torch.autograd import (
    forward_mode_depth,
    is_plain_call,
    records_gradient,
    under_torch_func,
)
from funcpar._torch.ops import Op

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


def define(schema: str, run: Function, fake: Function, vmap: Function | None = None) -> Op:
    """Defines the op `funcpar::<schema>`. `run` serves every device, and `fake` gives empty results.

    `vmap` is a rule for `torch.library.register_vmap`. Without one, the op runs once for each sample.
    """
    # `torch.library.custom_op` would do, but its first call imports Dynamo and Triton, which takes seconds.
    name, parenthesis, signature = schema.partition("(")
    qualified_name = f"funcpar::{name}"
    torch.library.define(qualified_name, parenthesis + signature, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified_name, "default", run)
    torch.library.register_fake(qualified_name, fake)
    op = getattr(torch.ops.funcpar, name).default
    torch.library.register_vmap(qualified_name, vmap or functools.partial(_vmap_by_loop, op))
    return op


def _vmap_by_loop(op: Op, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
    """Maps an op over a batch by calling it once for each sample."""

    def sample(arg: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        if info.batch_size == 0:
            # An empty batch still needs the shapes of one result, so it runs on a sample of zeros.
            return arg.sum(dim, dtype=arg.dtype)
        return arg.select(dim, index)

    results = []
    for index in range(max(info.batch_size, 1)):
        results.append(op(*(sample(arg, dim, index) for arg, dim in zip(args, in_dims))))
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacked = tuple(torch.stack(samples)[: info.batch_size] for samples in zip(*results))
    return stacked, (0,) * len(stacked)


def differentiable(
    op: Op,
    formula: Function,
    *,
    run: Function | None = None,
    setup_context: Function | None = None,
    backward: Function | None = None,
    jvp: Function | None = None,
    vmap: Function | None = None,
) -> Function:
    """Returns a function that calls `op`, with all its arguments by position, and works under any transform.

    `formula` computes the same in differentiable PyTorch ops, and stands in for each of `backward`, `jvp` and
    `vmap` that is not given: an op needs those only where speed matters. They have `autograd.Function`'s
    signatures, and `vmap` may return `NotImplemented` to leave a case to `formula`. `run` is the Python
    function behind `op`. If it is given, ordinary eager code calls it without going through the dispatcher.
    """
    run = run or op
    setup_context = setup_context or _save_arguments
    backward = backward or functools.partial(_backward_by_formula, formula)
    # This serves `.backward()` through a traced graph, which holds the op and not the function below.
    torch.library.register_autograd(op, backward, setup_context=setup_context)

    def forward(*args: Any) -> Any:
        return op(*args)

    def vmap_or_formula(info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        if vmap is not None and (mapped := vmap(info, in_dims, *args)) is not NotImplemented:
            return mapped
        result = torch.vmap(formula, in_dims)(*args)
        out_dims = 0 if isinstance(result, Tensor) else (0,) * len(result)
        return result, out_dims

    def run_and_save(ctx: Any, *args: Any) -> Any:
        result = run(*args)
        setup_context(ctx, args, result)
        return result

    methods: dict[str, Function] = dict(
        forward=forward, setup_context=setup_context, backward=backward, vmap=vmap_or_formula
    )
    if jvp is not None:
        methods["jvp"] = jvp
    class_name = op.name().removeprefix("funcpar::").title().replace("_", "")
    transformable_function = _autograd_function(class_name, **methods)
    eager_function = _autograd_function(class_name, forward=run_and_save, backward=backward)
    # An outer jvp does not see what a Function's own jvp computes, and would silently give zeros.
    most_jvp_levels = 0 if jvp is None else 1

    def call(*args: Any) -> Any:
        # Crossing from Python to the dispatcher and back, twice, takes longer than a small kernel does.
        if is_plain_call(args):
            return eager_function.apply(*args) if records_gradient(args) else run(*args)
        jvp_levels = forward_mode_depth()
        if jvp_levels > most_jvp_levels:
            return formula(*args)
        if jvp_levels > 0 or under_torch_func():
            return transformable_function.apply(*args)
        return op(*args)

    return call


def _autograd_function(name: str, **methods: Function) -> Any:
    """Makes a subclass of `torch.autograd.Function` with these static methods."""
    return type(name, (torch.autograd.Function,), {key: staticmethod(fn) for key, fn in methods.items()})


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
    ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in inputs]


def _backward_by_formula(formula: Function, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates `formula` at the arguments that `_save_arguments` kept."""
    args = [constant if saved is None else saved for saved, constant in zip(ctx.saved_tensors, ctx.constants)]

    def formula_of(variables: dict[int, Tensor]) -> tuple[Tensor, ...]:
        result = formula(*(variables.get(index, arg) for index, arg in enumerate(args)))
        return (result,) if isinstance(result, Tensor) else result

    variables = {index: args[index] for index, is_needed in enumerate(ctx.needs_input_grad) if is_needed}
    pullback = torch.func.vjp(formula_of, variables)[1]
    (gradients,) = pullback(grads)
    return tuple(gradients.get(index) for index in range(len(args)))


def opaque(fn: F) -> F:
    """Has Dynamo, which refuses a custom jvp, record calls to `fn` and leave tracing them to AOTAutograd.

    `fn` must stand at the top level of its module, and take only tensors and constants.
    """
    module, name = fn.__module__, fn.__name__

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return fn(*args, **kwargs)
        # Dynamo really executes an import that it traces, so only programs that compile pay for this one.
        from funcpar.ops.dynamo import call_undecorated

        return call_undecorated(module, name, *args, **kwargs)

    return cast(F, call)
