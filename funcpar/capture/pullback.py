"""Adds the function's backward pass to its trace: from the outputs' cotangents to the inputs' gradients."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from funcpar._torch.interception import has_outside_autograd
from funcpar._torch.sizes import traced_value
from funcpar._torch.tracing import from_functional, make_fake, really, to_functional, version
from funcpar.capture.devices import without_autocast
from funcpar.capture.explain import explaining_errors
from funcpar.capture.inputs import Input, Inputs
from funcpar.capture.state import StoredTensor
from funcpar.capture.tape import Record
from funcpar.capture.tracer import Tracer
from funcpar.core.layout import dense_strides, memory_order
from funcpar.errors import CaptureError

Edge = tuple[Node, int]
"""An edge of autograd's graph: a node, and the number of one of its forward op's results."""
BACKWARD_FAILED = "Its backward pass could not be captured."


@dataclass(frozen=True)
class TracedPullback:
    """A backward pass on the tape, with fake tensors. Without `gradients`, there is none."""

    cotangents: dict[int, Tensor] = field(default_factory=dict)
    """The cotangent of each seed, by the seed's position among the outputs."""
    gradients: list[tuple[Input, Tensor]] = field(default_factory=list)
    needed: tuple[frozenset[int], ...] = ()
    """The value for `Captured.needed_cotangents`."""
    records: list[Record] = field(default_factory=list)
    stored_count: int = 0
    """How many of the last `gradients` are really tensors that hooks store in Python state."""
    refusal: str = ""
    """Why there is no backward pass, if some outputs require gradients."""


def trace_pullback(tracer: Tracer, seeds: dict[int, Tensor]) -> TracedPullback:
    """Traces a backward pass from the seeds, which are outputs by position. A failure is no error yet, since
    forward still serves a caller who never calls backward."""
    tracer.facts.reads_grad_flags = True
    differentiable = tracer.inputs.differentiable(tracer.facts.calls_autograd)
    if not seeds or not differentiable:
        return TracedPullback()
    forward_length = len(tracer.recorder.tape)
    try:
        with explaining_errors():
            pullback = _differentiate(tracer, seeds, differentiable)
            tracer.facts.raise_caught_refusal()
        if pullback.gradients:
            return _with_stored_tensors(pullback, tracer)
        refusal = ""
    except Exception as error:
        refusal = f"{BACKWARD_FAILED} {error}"
    del tracer.recorder.tape[forward_length:]
    return TracedPullback(refusal=refusal)


def _differentiate(tracer: Tracer, seeds: dict[int, Tensor], differentiable: list[Input]) -> TracedPullback:
    inputs, recorder = tracer.inputs, tracer.recorder
    # Autograd's graph goes on beyond a real input that is no leaf, into the caller's own graph.
    boundary = {(x.real.grad_fn, x.real.output_nr): x for x in differentiable if x.real.grad_fn}
    edges = _edges_behind(seeds.values(), boundary)
    targets: list[tuple[Input, Any]] = []
    for input in differentiable:
        grad_fn = input.initial_grad_fn
        targets.append((input, GradientEdge(grad_fn, 0) if grad_fn else input.stand_in))
    targets += [(input, input.real) for input in _inputs_seen_as_real(inputs, edges, boundary)]
    custom_gradients = _collect_custom_gradients(edges)

    cotangents = {}
    for position, seed in seeds.items():
        strides = dense_strides(seed.shape, memory_order(traced_value(seed.stride())))
        cotangents[position] = make_fake(recorder, seed.shape, strides, seed.dtype, seed.device)
    versions_before = {key: version(input.stand_in) for key, input in inputs.by_stand_in.items()}

    with recorder.watch() as records:
        # As in a training loop, backward runs outside autocast.
        with without_autocast(), tracer.below_autograd():
            with tracer.watch.running():
                gradients = _summed_gradients(seeds.values(), cotangents.values(), targets)
            gradients = [(input, inputs.traced(gradient)) for input, gradient in gradients]
            custom = [(node, inputs.traced(gradient)) for node, gradient in custom_gradients]
        gradients = [(input, from_functional(gradient)) for input, gradient in gradients]
        custom = [(node, from_functional(gradient)) for node, gradient in custom]
    for key, input in inputs.by_stand_in.items():
        if version(input.stand_in) != versions_before.get(key, 0):
            raise CaptureError(
                "A backward changes an input in place. Return that value as a gradient instead."
            )

    dependent = _values_computed_from(cotangents.values(), records)
    needed = [_seeds_above(node, seeds, boundary) for node, value in custom if id(value) not in dependent]
    return TracedPullback(cotangents, gradients, tuple(needed), records)


def _summed_gradients(
    seeds: Iterable[Tensor], cotangents: Iterable[Tensor], targets: list[tuple[Input, Any]]
) -> list[tuple[Input, Tensor]]:
    """Runs autograd. An input may be two targets, its stand-in and its real tensor, whose gradients add."""
    found = torch.autograd.grad(
        list(seeds),
        [target for _, target in targets],
        [to_functional(cotangent, requires_grad=False, leaf=True) for cotangent in cotangents],
        allow_unused=True,
    )
    sums: dict[int, tuple[Input, Tensor]] = {}
    for (input, _), gradient in zip(targets, found):
        if gradient is None:
            continue
        if id(input) in sums:
            _, earlier = sums[id(input)]
            gradient = earlier + gradient
        sums[id(input)] = input, gradient
    return list(sums.values())


def _collect_custom_gradients(edges: Sequence[Edge]) -> list[tuple[Node, Tensor]]:
    """Returns a list that the backward pass fills with what each `autograd.Function` returns."""
    collected: list[tuple[Node, Tensor]] = []

    def collect(node: Node, gradients: Sequence[Tensor | None], cotangents: Any) -> None:
        collected.extend((node, gradient) for gradient in gradients if gradient is not None)

    for node in {node for node, _ in edges}:
        if isinstance(node, BackwardCFunction):
            node.register_hook(functools.partial(collect, node))
    return collected


def _values_computed_from(sources: Iterable[Tensor], records: list[Record]) -> set[int]:
    """Returns the `id`s of the sources, and of all that the records compute from them."""
    found = {id(source) for source in sources}
    for record in records:
        if any(id(operand) in found for operand in record.operands):
            found.update(id(result) for result in record.results)
    return found


def _seeds_above(node: Node, seeds: dict[int, Tensor], boundary: Container[Any]) -> frozenset[int]:
    """Returns the positions of the seeds from which a backward pass comes to the node."""
    positions = []
    for position, seed in seeds.items():
        if any(other is node for other, _ in _edges_behind([seed], boundary)):
            positions.append(position)
    return frozenset(positions)


def _edges_behind(outputs: Iterable[Tensor], boundary: Container[Any]) -> list[Edge]:
    """Returns the edges that a backward pass from the outputs follows, up to those in `boundary`."""
    edges: list[Any] = list({(output.grad_fn, output.output_nr) for output in outputs if output.grad_fn})
    seen = set(edges)
    for edge in edges:  # The list grows while it is walked.
        if edge in boundary:
            continue
        node, _ = edge
        for earlier in node.next_functions:
            earlier_node, _ = earlier
            if earlier_node is not None and earlier not in seen:
                seen.add(earlier)
                edges.append(earlier)
    return edges


def _inputs_seen_as_real(inputs: Inputs, edges: Sequence[Edge], boundary: dict[Any, Input]) -> list[Input]:
    """Returns the closed-over tensors that autograd has recorded in place of their stand-ins. That happens to
    those that go straight to an `autograd.Function` or to `vmap`, which no mode is shown."""
    real_leaves = []
    for node, _ in edges:
        leaf = getattr(node, "variable", None)
        if leaf is not None and not inputs.is_traced(leaf):
            real_leaves.append(leaf)
    found = [boundary[edge] for edge in edges if edge in boundary]
    found += [inputs.closed_over[id(leaf)] for leaf in real_leaves if id(leaf) in inputs.closed_over]
    has_unknown_leaf = any(id(leaf) not in inputs.closed_over for leaf in real_leaves)
    if has_unknown_leaf or has_outside_autograd([input.real for input in found]):
        raise CaptureError(
            "A closed-over tensor goes straight to an autograd.Function or to vmap, where capture cannot "
            "follow its gradient. Pass it to the sharded function as an argument."
        )
    return found


def _with_stored_tensors(pullback: TracedPullback, tracer: Tracer) -> TracedPullback:
    """Adds the tensors that hooks have stored in Python state during the backward pass."""
    with tracer.recorder.watch() as records:
        stored = [_as_gradient(store, tracer.inputs) for store in tracer.watch.record_backward_writes()]
    return dataclasses.replace(
        pullback,
        gradients=pullback.gradients + stored,
        records=pullback.records + records,
        stored_count=len(stored),
    )


def _as_gradient(store: StoredTensor, inputs: Inputs) -> tuple[Input, Tensor]:
    """Makes a stored tensor the gradient of one more input, since a backward pass returns only gradients.
    That input takes no memory, and nothing reads it."""
    if inputs.in_transform or id(store.replaces) in inputs.closed_over:
        when = "under a torch.func transform" if inputs.in_transform else "from its old value"
        raise CaptureError(
            f"A hook or a custom backward sets {store.name} {when}. Have it append to a list, and use "
            "that after backward()."
        )
    value = from_functional(store.tensor)
    shape, dtype, device = value.shape, value.dtype, value.device
    with really():
        placeholder = torch.zeros((), dtype=dtype, device=device).expand(shape)
    inputs.traced(placeholder)
    return inputs.closed_over[id(placeholder)], value
