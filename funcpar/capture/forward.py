"""Finds a traced function's outputs: the inputs that it changed in place, the tensors that it returned, and
those that it stored in Python state. It refuses the effects that no later call could reproduce."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from funcpar._torch.interception import has_gradient_hooks, has_outside_autograd
from funcpar._torch.pytree import TreeSpec
from funcpar._torch.tracing import from_functional, untransformed, was_written
from funcpar._torch.transforms import batch_dims
from funcpar.capture.fusions.fusion import Fusion
from funcpar.capture.inputs import Input
from funcpar.capture.links import Links, find_links
from funcpar.capture.state import StoredTensor
from funcpar.capture.tracer import Tracer
from funcpar.errors import CaptureError


@dataclass(frozen=True)
class TracedForward:
    """What a function has produced. "Results" are the returned tensors, followed by the `stored` ones."""

    outputs: list[Tensor]
    """The values on the tape of the `mutated` inputs, followed by those of the results."""
    mutated: list[Input]
    result_leaves: list[Any]
    """The leaves of what the function returned, with fake tensors."""
    result_tree: TreeSpec
    stored: list[tuple[StoredTensor, Tensor]]
    """Each tensor that is stored and not also returned, with its value on the tape."""
    stored_positions: tuple[int, ...]
    """For each tensor that is stored, returned or not, its position among the results."""
    seeds: dict[int, Tensor]
    """The outputs that a backward pass may start from, as stand-ins, by their position in `outputs`. They are
    the changes that autograd has recorded, and the results that require gradients."""
    changed_requires_grad: list[Input]
    links: Links
    mutation_depends_on_strides: bool
    """Whether inputs with other strides could make a write reach other tensors."""


def read_forward(tracer: Tracer, fusion: Fusion, leaves: list[Any], result_tree: TreeSpec) -> TracedForward:
    """Collects the outputs once the function has returned a tree with these leaves."""
    inputs = tracer.inputs

    def final(tensor: Tensor) -> Tensor:
        return untransformed(fusion.current(inputs.traced(tensor)))

    leaves = [final(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    returned = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    results = list(returned)
    positions = {id(tensor): position for position, tensor in enumerate(results)}
    only_stored, stored_positions = [], []
    for store in tracer.watch.record_forward_writes(inputs.source_of, returned):
        _check_storable(store, tracer.facts.calls_autograd)
        tensor = final(store.tensor)
        if id(tensor) not in positions:
            positions[id(tensor)] = len(results)
            results.append(tensor)
            only_stored.append(store)
        stored_positions.append(positions[id(tensor)])

    # `from_functional` records the ops that bring a tensor up to date, so the order here is the graph's.
    result_leaves = [from_functional(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    result_values = [from_functional(tensor) for tensor in results]
    mutated = _mutated_inputs(tracer)
    new_values = [from_functional(input.stand_in) for input in mutated]

    seeds = {}
    for position, input in enumerate(mutated):
        if input.stand_in.grad_fn is not input.initial_grad_fn:
            seeds[position] = input.stand_in
    for position, tensor in enumerate(results, start=len(mutated)):
        if tensor.requires_grad:
            seeds[position] = tensor

    stand_ins_by_fake = {id(input.fake): input.stand_in for input in inputs.by_stand_in.values()}
    copies = tracer.facts.stride_dependent_copies.values()
    return TracedForward(
        outputs=new_values + result_values,
        mutated=mutated,
        result_leaves=result_leaves,
        result_tree=result_tree,
        stored=list(zip(only_stored, result_values[len(returned) :], strict=True)),
        stored_positions=tuple(stored_positions),
        seeds=seeds,
        changed_requires_grad=[] if inputs.in_transform else inputs.with_changed_requires_grad(),
        links=find_links(results, stand_ins_by_fake, fusion.has_hooks),
        mutation_depends_on_strides=bool(mutated) or any(map(was_written, copies)),
    )


def _check_storable(store: StoredTensor, function_calls_autograd: bool) -> None:
    if batch_dims(store.tensor):
        raise CaptureError(
            f"Under vmap, the function stores a tensor in {store.name}, which has one value for each sample. "
            "Return it instead."
        )
    tensor = untransformed(store.tensor)
    is_new_leaf = tensor.is_leaf and tensor.requires_grad and not function_calls_autograd
    if isinstance(tensor, nn.Parameter) or is_new_leaf:
        raise CaptureError(
            f"The function makes {store.name}, a new parameter or a leaf that requires gradients, which no "
            "gradient could reach. Make it outside, or call the plain function once first."
        )


def _mutated_inputs(tracer: Tracer) -> list[Input]:
    """Returns the inputs whose data the function has changed. Any other change to an input is an error."""
    closed_over = tracer.inputs.closed_over
    inputs = [*closed_over.values(), *tracer.arguments.values()]
    if tracer.facts.calls_autograd and has_outside_autograd([input.real for input in inputs]):
        raise CaptureError(
            "The function calls autograd, but one of its inputs has a gradient hook or was "
            "computed from another, which capture cannot see. Do that inside the function, or "
            "detach the input."
        )
    for input in inputs:
        # A hook on a tensor that outlasts the call would have to run in later backward passes too.
        outlasts_call = id(input.real) in closed_over or isinstance(input.real, nn.Parameter)
        if outlasts_call and has_gradient_hooks(input.stand_in):
            raise CaptureError(
                "The function leaves a gradient hook on a parameter or on a tensor that it closes over, "
                "which later calls would lose. Register it outside, or on a view such as "
                "`weight.view_as(weight)`."
            )
    for input in inputs:
        _check_only_data_changed(input)
    return [input for input in inputs if was_written(input.stand_in)]


def _check_only_data_changed(input: Input) -> None:
    stand_in = input.stand_in
    if stand_in.shape != input.fake.shape or stand_in.stride() != input.fake.stride():
        raise CaptureError(
            "The function reshapes one of its inputs in place. Use the op that returns a view."
        )
    if stand_in.is_leaf and stand_in.grad is not None:
        raise CaptureError(
            "The function leaves a `.grad` on one of its inputs, which the caller would never see. Compute "
            "gradients with torch.func.grad or torch.autograd.grad, and return them. If it steps an "
            "optimizer, call zero_grad() after the step."
        )
