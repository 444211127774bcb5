"""Captures one call of a user's function, and wraps what comes out as a `Traced`."""

from torch import Tensor

from funcpar.api.arguments import Arguments
from funcpar.api.call_key import CallKey
from funcpar.api.function import UserFunction
from funcpar.api.nested import capturing_for
from funcpar.api.tracing.target import Target
from funcpar.api.tracing.traced import CallInputs, Traced, call_inputs, tensor_assumptions
from funcpar.capture import Backward, Captured, TapeOrder, capture
from funcpar.core.progress import report
from funcpar.ir.checkpoints import with_checkpoints
from funcpar.ir.gradient_sums import with_gradient_sums
from funcpar.ir.graph import Graph


def capture_call(
    function: UserFunction,
    arguments: Arguments,
    target: Target,
    backward: Backward,
    order: TapeOrder | None = None,
) -> Captured:
    """Runs the function once on tensors without data."""
    report("capturing")
    with capturing_for(function.mesh):
        return capture(
            function.fn,
            arguments.args,
            arguments.kwargs,
            names=arguments.leaf_names,
            place=target.device_of,
            backward=backward,
            in_transform=arguments.under_transform,
            as_on_gpu=target.as_on_gpu,
            order=order,
        )


def make_traced(
    function: UserFunction, arguments: Arguments, key: CallKey, target: Target, captured: Captured
) -> tuple[Traced, CallInputs]:
    """The `Traced` for a call that has just been captured, and that call's inputs."""
    inputs = call_inputs(captured, arguments, key, captured.state.guard.unchecked())
    traced = Traced(
        fn=function.fn,
        captured=captured,
        graph=with_checkpoints(_with_sum_dtypes(captured, function, arguments)),
        target=target,
        argument_tree=arguments.tree,
        is_tensor_argument=tuple(isinstance(leaf, Tensor) for leaf in arguments.leaves),
        assumptions=tensor_assumptions(captured, inputs),
        had_grad_inputs=any(x.requires_grad for x in inputs.tensors),
    )
    return traced, inputs


def _with_sum_dtypes(captured: Captured, function: UserFunction, arguments: Arguments) -> Graph:
    """The graph with `reduce_dtype` applied. That is for parameters' gradients, and only a module tells
    which of the arguments are no parameters."""
    signature = captured.graph.signature
    gradients_of_data = []
    if function.options.is_module:
        parameters = arguments.args[0]
        data = set(signature.arguments[len(parameters) :])
        gradients_of_data = [each.position for each in signature.backward_outputs if each.input in data]
    return with_gradient_sums(captured.graph, function.options.reduce_dtype, gradients_of_data)
