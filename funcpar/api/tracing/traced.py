"""`Traced`: a function's graph for one kind of call, and the check that it holds for a later call."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from funcpar._torch.interception import has_gradient_hooks
from funcpar._torch.pytree import TreeSpec, tree_unflatten
from funcpar.api.arguments import Arguments
from funcpar.api.call_key import CallKey, tensor_keys
from funcpar.api.fast_trees import TreeBuilder, tree_builder
from funcpar.api.tracing.target import Target
from funcpar.capture import Captured
from funcpar.capture.state import Mismatch, State
from funcpar.core.layout import dense_order, has_dense_strides, memory_order
from funcpar.core.meta import Meta
from funcpar.core.symbols import SymbolValues
from funcpar.ir.graph import Graph
from funcpar.ir.signature import Signature
from funcpar.ir.sizes import Shapes

_requires_grad = operator.attrgetter("requires_grad")
_MOST_SIZES = 4096
"""For how many sizes a trace remembers whether it holds."""


class CallInputs(NamedTuple):
    """All that one call gives to a trace: its arguments, and what it finds in Python state."""

    arguments: Arguments
    state: State
    """The objects that are now in the places that the trace read."""
    closed_over: list[Tensor]
    """The tensors among those objects that the graph takes as inputs, and the function's literals."""
    tensors: list[Tensor]
    """The closed-over tensors, then the arguments'. They line up with `Signature.call_tensors`."""
    key: CallKey
    """The call's key, which here describes all of `tensors`."""
    sizes: SymbolValues
    """The values of the trace's symbolic sizes."""


class TensorAssumptions(NamedTuple):
    """What a trace relied on in its tensors, beyond the arguments' shapes and dtypes. A field is None if the
    function never looked."""

    shapes_in_state: list[tuple[Any, ...]]
    """The shape, dtype and device of each tensor that it found in Python state."""
    requires_grad: list[bool] | None
    strides: list[Any] | None
    autograd_state: list[tuple[bool, bool]] | None
    """Whether each tensor is a leaf without a `.grad`, and whether it has gradient hooks."""


@dataclass(frozen=True, eq=False)
class Traced:
    """A function's graph, with all that is needed to use it in place of the function."""

    fn: Callable[..., Any]
    captured: Captured
    graph: Graph
    """The captured graph, with the dtype of each gradient's sum, and checkpointed blocks' second runs."""
    sizes: tuple[int, ...]
    """The values of the symbolic sizes that the shapes in `graph` have."""
    target: Target
    argument_tree: TreeSpec
    is_tensor_argument: tuple[bool, ...]
    """For each leaf of the arguments, whether it is a tensor."""
    assumptions: TensorAssumptions
    had_grad_inputs: bool
    """Whether any input required gradients when the function was traced."""

    @property
    def signature(self) -> Signature:
        return self.graph.signature

    def match(self, arguments: Arguments, key: CallKey, sizes: SymbolValues) -> CallInputs | Mismatch:
        """The inputs of a call with arguments like the traced ones, or what keeps the trace from holding.

        A mismatch has no name if it lies in the arguments, and not in Python state.
        """
        if not self.holds_at(sizes):
            return Mismatch("")
        python_state = self.captured.state
        state = python_state.guard.check([self.fn, *arguments.objects], arguments.tensors)
        if isinstance(state, Mismatch):
            return state
        inputs = call_inputs(self.captured, arguments, key, state, sizes)
        assumptions = tensor_assumptions(self.captured, inputs)
        if assumptions == self.assumptions:
            return inputs

        places = [*python_state.sources, *python_state.inspected]
        for place, now, then in zip(places, assumptions.shapes_in_state, self.assumptions.shapes_in_state):
            if now != then and place is not None:
                return Mismatch(f"the shape of {python_state.guard.name_of(place)}")
        return Mismatch("")

    def holds_at(self, sizes: SymbolValues) -> bool:
        """Whether the function does the same with these values for its symbolic sizes."""
        return sizes.sizes == self.sizes or self._holds_at(sizes.sizes)

    @cached_property
    def _holds_at(self) -> Callable[[tuple[int, ...]], bool]:
        guard = self.captured.size_guard
        return lru_cache(_MOST_SIZES)(lambda sizes: guard.holds(SymbolValues(sizes)))

    def at(self, sizes: SymbolValues) -> "Traced":
        """The trace with the shapes that it has at other sizes at which it holds."""
        if sizes.sizes == self.sizes:
            return self
        shapes = Shapes(sizes)
        leaves = [
            shapes.meta(leaf) if isinstance(leaf, Meta) else leaf for leaf in self.captured.result_leaves
        ]
        captured = replace(self.captured, result_leaves=tuple(leaves))
        return replace(self, captured=captured, graph=shapes.graph(self.graph), sizes=sizes.sizes)

    def has_autocast_of(self, target: Target) -> bool:
        """Whether the trace used no autocast, or the autocast rules of the device that the target has."""
        return not self.captured.uses_autocast or self.target.as_on_gpu == target.as_on_gpu

    @cached_property
    def graph_key(self) -> tuple[Any, ...]:
        """A value that is equal for two traces if one plan and one program serve both."""
        captured, graph = self.captured, self.graph
        # The fingerprint leaves out strides and the indices of GPUs.
        devices = [graph.values[each.position].device for each in self.signature.arguments]
        strides = tuple(tuple(memory_order(each)) for each in graph.strides) if self.sizes else graph.strides
        return (
            (graph.symbolic_fingerprint, hash(strides), self.target.planned_for, devices),
            (self.signature, captured.needed_cotangents, captured.refusal),
            (self.argument_tree, self.is_tensor_argument, captured.result_tree, self._is_tensor_result),
        )

    @cached_property
    def input_subjects(self) -> list[str]:
        """For each of a call's tensors, the words that open an error about it."""
        closed_over = [
            f"A tensor of shape {list(x.shape)} that the function closes over (number {number})"
            for number, x in enumerate(self.captured.closed_over)
        ]
        return closed_over + [f"Argument '{each.name}'" for each in self.signature.arguments]

    @cached_property
    def build_result(self) -> TreeBuilder:
        """Makes the function's result from its leaves."""
        return tree_builder(self.captured.result_tree)

    @cached_property
    def result_metas(self) -> Any:
        """The function's result, with a `Meta` for each tensor."""
        return tree_unflatten(list(self.captured.result_leaves), self.captured.result_tree)

    def like_arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The positional arguments, with one of these values for each tensor and None for other leaves."""
        args, _ = _filled(self.argument_tree, self.is_tensor_argument, values)
        return args

    def like_result(self, values: Sequence[Any]) -> Any:
        """The function's result, with one of these values for each tensor and None for other leaves."""
        return _filled(self.captured.result_tree, self._is_tensor_result, values)

    @cached_property
    def _is_tensor_result(self) -> tuple[bool, ...]:
        return tuple(isinstance(leaf, Meta) for leaf in self.captured.result_leaves)


def call_inputs(
    captured: Captured, arguments: Arguments, key: CallKey, state: State, sizes: SymbolValues
) -> CallInputs:
    """Looks up, in a call's Python state, the tensors that the function closes over."""
    closed_over = [
        traced_tensor if source is None else state.value(source)
        for source, traced_tensor in zip(captured.state.sources, captured.closed_over)
    ]
    if closed_over:
        key = key._replace(tensors=tensor_keys(closed_over) + key.tensors)
    return CallInputs(arguments, state, closed_over, [*closed_over, *arguments.tensors], key, sizes)


def tensor_assumptions(captured: Captured, inputs: CallInputs) -> TensorAssumptions:
    """Reads, from a call's tensors, each property that the function looked at while it was traced."""
    in_state = [*inputs.closed_over, *map(inputs.state.value, captured.state.inspected)]
    tensors = [*in_state, *inputs.arguments.tensors]
    requires_grad = autograd_state = None
    strides: list[Any] | None = None
    if captured.reads_grad_flags:
        requires_grad = list(map(_requires_grad, tensors))
    if captured.reads_strides:
        strides = [x.stride() for x in tensors]
        for index in captured.size_guard.dims.symbols:
            x = inputs.arguments.tensors[index]
            strides[len(in_state) + index] = dense_order(x), has_dense_strides(x)
    if captured.calls_autograd or captured.touches_gradients:
        autograd_state = [(x.is_leaf and x.grad is None, has_gradient_hooks(x)) for x in tensors]
    shapes_in_state = [(x.shape, x.dtype, x.device) for x in in_state]
    return TensorAssumptions(shapes_in_state, requires_grad, strides, autograd_state)


def _filled(tree: TreeSpec, is_tensor: Sequence[bool], values: Sequence[Any]) -> Any:
    remaining = iter(values)
    return tree_unflatten([next(remaining) if flag else None for flag in is_tensor], tree)
