"""Captures one call of a user's function, and wraps what comes out as a `Traced`."""

from torch import Tensor

from funcpar.api.arguments import Arguments
from funcpar.api.call_key import CallKey
from funcpar.api.function import UserFunction
from funcpar.api.nested import capturing_for
from funcpar.api.tracing.target import Target
from funcpar.api.tracing.traced import (
    CallInputs,
    Traced,
    call_inputs,
    tensor_assumptions,
)
from funcpar.capture import Backward, Captured, SymbolicDims, TapeOrder, capture
from funcpar.capture.explain import lines_of
from funcpar.capture.pullback import BACKWARD_FAILED
from funcpar.capture.trace import DiffersWithSymbols
from funcpar.core.layout import has_dense_strides
from funcpar.core.progress import report
from funcpar.core.symbols import SymbolValues
from funcpar.ir.checkpoints import with_checkpoints
from funcpar.ir.gradient_sums import with_gradient_sums
from funcpar.ir.graph import Graph


class NeedsFixedSizes(Exception):
    """A capture with symbolic sizes has failed, or would not serve. The message is for the user."""

    def __init__(self, message: str, is_in_backward: bool = False) -> None:
        super().__init__(message)
        self.is_in_backward = is_in_backward


def capture_call(
    function: UserFunction,
    arguments: Arguments,
    target: Target,
    backward: Backward,
    order: TapeOrder | None = None,
    symbolic_dims: SymbolicDims | None = None,
) -> Captured:
    """Runs the function once on tensors without data.

    With `symbolic_dims`, any failure is a `NeedsFixedSizes`. Only a capture without them tells whose it is.
    """
    report("capturing")
    try:
        with capturing_for(function.mesh):
            captured = capture(
                function.fn,
                arguments.args,
                arguments.kwargs,
                names=arguments.leaf_names,
                place=target.device_of,
                backward=backward,
                in_transform=arguments.under_transform,
                as_on_gpu=target.as_on_gpu,
                order=order,
                symbolic_dims=symbolic_dims,
            )
    except DiffersWithSymbols as lines:
        raise NeedsFixedSizes(
            "The function tells a symbolic size from an `int`, as `type(size) is int` does, and so makes "
            f"other calls. Use `isinstance`.{lines}"
        ) from None
    except Exception as error:
        if symbolic_dims is None:
            raise
        cause, _, _ = str(error).partition("\n")
        raise NeedsFixedSizes(f"With a symbolic size, it fails with `{cause}`:{lines_of(error)}") from error
    if symbolic_dims:
        _check_serves(captured, arguments, symbolic_dims)
    return captured


def _check_serves(captured: Captured, arguments: Arguments, dims: SymbolicDims) -> None:
    if captured.refusal.startswith(BACKWARD_FAILED):
        raise NeedsFixedSizes(captured.refusal, is_in_backward=True)
    for index in dims.symbols if captured.reads_strides else ():
        if not has_dense_strides(arguments.tensors[index]):
            name = arguments.tensor_names[index]
            raise NeedsFixedSizes(
                f"It changes an input in place or returns a view of one, and '{name}' has gaps in memory. "
                "Call .contiguous() on that."
            )


def make_traced(
    function: UserFunction, arguments: Arguments, key: CallKey, target: Target, captured: Captured
) -> tuple[Traced, CallInputs]:
    """The `Traced` for a call that has just been captured, and that call's inputs."""
    sizes = captured.size_guard.dims.sizes
    inputs = call_inputs(captured, arguments, key, captured.state.guard.unchecked(), SymbolValues(sizes))
    traced = Traced(
        fn=function.fn,
        captured=captured,
        graph=with_checkpoints(_with_sum_dtypes(captured, function, arguments)),
        sizes=sizes,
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
