"""Packs a finished tape, and all else that a trace has found, into a `Captured`.

The program's inputs are the closed-over tensors that it needs, the literals, the random key if it draws, the
arguments, and the cotangents. Its outputs are the new values of the mutated inputs, the returned tensors, the
stored tensors, and the gradients.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import draws
from funcpar._torch.pytree import TreeSpec, contents, tree_flatten, tree_unflatten
from funcpar._torch.sizes import SYMBOLIC_NUMBERS, always_equal, meta_of, template_of
from funcpar.capture.call_log import CallLog
from funcpar.capture.captured import Captured, PythonState
from funcpar.capture.export import Buffer, export_tape
from funcpar.capture.forward import TracedForward
from funcpar.capture.inputs import Input
from funcpar.capture.names import named_leaves
from funcpar.capture.pullback import TracedPullback
from funcpar.capture.rewrites.simplify import READS_STRIDES
from funcpar.capture.state import StoredTensor
from funcpar.capture.symbolic import SizeGuard
from funcpar.capture.tape import LITERALS, Record, Recorder
from funcpar.capture.tape_order import TapeOrder
from funcpar.capture.tracer import Tracer
from funcpar.core.symbols import is_symbolic
from funcpar.errors import CaptureError
from funcpar.ir.graph import read_graph
from funcpar.ir.signature import GraphInput, InputRole, OutputRole, SignatureBuilder


class RawTrace(NamedTuple):
    """A trace whose fusions all hold, before any op is rewritten."""

    tracer: Tracer
    key: Input
    """The input from which counter-based random ops draw."""
    streams: Iterator[int]
    """Yields the numbers that no random op has taken yet."""
    forward: TracedForward
    pullback: TracedPullback
    tape: list[Record]
    outputs: list[Tensor]
    call_log: CallLog | None
    """The function's torch calls, if any size is symbolic."""


def assemble(
    trace: RawTrace, tape: list[Record], outputs: list[Tensor], names: Sequence[str] | None, order: TapeOrder
) -> Captured:
    """Builds the `Captured`, given the trace's tape and outputs as they are after the rewrites."""
    tracer, forward, pullback, facts = trace.tracer, trace.forward, trace.pullback, trace.tracer.facts
    tape, literals = _literals_as_inputs(tape, tracer.recorder)
    needed = _needed_values(trace, tape, outputs)

    # The inputs.
    closed_over = [(input.fake, input.real) for input in tracer.inputs.closed_over.values()]
    closed_over = [(fake, real) for fake, real in closed_over if id(fake) in needed] + literals
    buffers = [Buffer(f"closed_over_{index}", fake, real) for index, (fake, real) in enumerate(closed_over)]
    signature = SignatureBuilder()
    for buffer in buffers:
        signature.add_input(buffer.fake, InputRole.CLOSED_OVER, "a closed-over tensor")
    if _is_random(trace, tape, needed):
        buffers.append(Buffer("random_key", trace.key.fake, trace.key.real))
        signature.add_input(trace.key.fake, InputRole.RANDOM_KEY, "the random key")
    argument_leaves = _fake_argument_leaves(tracer)
    arguments = list(zip(names or ["argument"] * len(argument_leaves), argument_leaves, strict=True))
    for name, leaf in arguments:
        if isinstance(leaf, Tensor):
            signature.add_input(leaf, InputRole.ARGUMENT, name)
    for output_position, cotangent in pullback.cotangents.items():
        arguments.append((f"cotangent_{output_position}", cotangent))
        signature.add_input(cotangent, InputRole.COTANGENT, "a cotangent", cotangent_of=output_position)

    # The outputs.
    _add_outputs(signature, trace)
    remaining = iter(outputs)
    updates = [(input.fake, next(remaining)) for input in forward.mutated]
    result_leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in forward.result_leaves]
    results = [*result_leaves, *remaining]
    symbols = tracer.symbolic.symbols if tracer.symbolic else None
    program = export_tape(tape, buffers, arguments, updates, results, _trees(trace), symbols)

    real_closed_over = tuple(real for _, real in closed_over)
    call_indices = signature.call_indices()
    return Captured(
        program=program,
        graph=read_graph(program, signature.build()),
        closed_over=real_closed_over,
        result_tree=forward.result_tree,
        result_leaves=tuple(map(_described, result_leaves)),
        state=_python_state(trace, real_closed_over),
        size_guard=tracer.symbolic.guard(tracer.constants.conditions()) if tracer.symbolic else SizeGuard(),
        calls_autograd=facts.calls_autograd,
        touches_gradients=facts.touches_gradients,
        reads_grad_flags=facts.reads_grad_flags,
        grad_flags=tuple(
            (call_indices[id(input.fake)], not input.real.requires_grad)
            for input in forward.changed_requires_grad
        ),
        reads_strides=_depends_on_strides(trace),
        links=forward.links.in_program(call_indices, has_backward=bool(pullback.gradients)),
        needed_cotangents=pullback.needed,
        refusal=pullback.refusal,
        checks=tuple(tracer.checks.found),
        uses_autocast=facts.uses_autocast,
        as_on_gpu=tracer.as_on_gpu,
        order=order,
    )


def _described(leaf: Any) -> Any:
    """Returns a leaf of the result as `Captured.result_leaves` has it."""
    if isinstance(leaf, Tensor):
        return meta_of(leaf)
    if type(leaf) in SYMBOLIC_NUMBERS:
        return template_of(leaf)
    if any(is_symbolic(template_of(value)) for value in contents(leaf) or ()):
        raise CaptureError(f"The function returns a size in a {type(leaf).__name__}.")
    return leaf


def _add_outputs(signature: SignatureBuilder, trace: RawTrace) -> None:
    """Adds the updates, the returned and the stored tensors, and what the backward pass gives."""
    forward, pullback = trace.forward, trace.pullback
    requires_grad = (position in forward.seeds for position in range(len(forward.outputs)))
    for input in forward.mutated:
        updated = signature.input_for(input.fake)
        signature.add_output(OutputRole.UPDATE, updated.name, updated, requires_grad=next(requires_grad))
    for name, leaf in named_leaves(tree_unflatten(forward.result_leaves, forward.result_tree), "result"):
        if isinstance(leaf, Tensor):
            signature.add_output(OutputRole.RETURNED, name, requires_grad=next(requires_grad))
    for store, value in forward.stored:
        replaced = _replaced_input(signature, trace.tracer, store, value)
        signature.add_output(OutputRole.STORED, store.name, replaced, requires_grad=next(requires_grad))

    gradient_count = len(pullback.gradients) - pullback.stored_count
    for index, (input, _) in enumerate(pullback.gradients):
        role = OutputRole.GRADIENT if index < gradient_count else OutputRole.STORED_BY_HOOK
        graph_input = signature.input_for(input.fake)
        signature.add_output(role, graph_input.name, graph_input)


def _replaced_input(
    signature: SignatureBuilder, tracer: Tracer, store: StoredTensor, value: Tensor
) -> GraphInput | None:
    """Returns the input of the same shape and dtype whose place in Python state a stored tensor takes."""
    inputs_by_id = tracer.inputs.closed_over | tracer.arguments | tracer.inputs.by_stand_in
    old = inputs_by_id.get(id(store.replaces))
    if old is None or old.fake.dtype != value.dtype or not always_equal(old.fake.shape, value.shape):
        return None
    return signature.input_for(old.fake) if signature.has_input(old.fake) else None


def _literals_as_inputs(
    tape: list[Record], recorder: Recorder
) -> tuple[list[Record], list[tuple[Tensor, Tensor]]]:
    """Turns each `torch.tensor([...])` into a copy of one more input. Returns the new tape, and each such
    input as a fake and a real tensor."""
    new_tape, literals = [], []
    for record in tape:
        if record.op in LITERALS:
            fake = recorder.like(record.out)
            literals.append((fake, record.args[0]))
            record = record._replace(op=torch.ops.aten.clone.default, args=(fake,))
        new_tape.append(record)
    return new_tape, literals


def _needed_values(trace: RawTrace, tape: list[Record], outputs: list[Tensor]) -> set[int]:
    """Returns the `id`s of the values that the program reads or returns, or that a call acts on otherwise."""
    needed = {id(operand) for record in tape for operand in record.operands}
    needed.update(id(output) for output in outputs)
    needed.update(id(input.fake) for input in trace.forward.mutated)
    needed.update(id(input.fake) for input in trace.forward.changed_requires_grad)
    needed.update(id(input.fake) for input, _ in trace.pullback.gradients)
    return needed


def _is_random(trace: RawTrace, tape: list[Record], needed: set[int]) -> bool:
    """Returns whether the program draws random numbers, from the key or from PyTorch's generator."""
    if id(trace.key.fake) not in needed and not any(draws(r.op, r.args, r.kwargs) for r in tape):
        return False
    if trace.tracer.facts.sets_random_state:
        raise CaptureError(
            "The function sets PyTorch's random state, but under shard random ops take one key for "
            "each call. Call torch.manual_seed before the step, or use the keys of funcpar.random."
        )
    return True


def _depends_on_strides(trace: RawTrace) -> bool:
    """Returns whether the trace holds only for inputs with the strides that it was made for."""
    if trace.forward.mutation_depends_on_strides or trace.forward.links.has_view_of_input:
        return True
    return any(record.op in READS_STRIDES for record in trace.tape)


def _fake_argument_leaves(tracer: Tracer) -> list[Any]:
    """Returns the arguments' leaves with fake tensors. A tensor that is passed twice is read through its
    first position, and the later ones get inputs that nothing reads."""
    leaves: list[Any] = []
    seen = set()
    for leaf in tracer.argument_leaves:
        if not isinstance(leaf, Tensor):
            leaves.append(leaf)
            continue
        fake = tracer.arguments[id(leaf)].fake
        leaves.append(tracer.recorder.like(fake) if id(leaf) in seen else fake)
        seen.add(id(leaf))
    return leaves


def _python_state(trace: RawTrace, closed_over: Sequence[Tensor]) -> PythonState:
    watch = trace.tracer.watch
    sources = tuple(watch.number_of(tensor) for tensor in closed_over)
    inspected = set()
    for input in trace.tracer.inputs.closed_over.values():
        number = watch.number_of(input.real)
        if number is not None:
            inspected.add(number)
    return PythonState(
        guard=watch.guard(),
        sources=sources,
        inspected=tuple(sorted(inspected.difference(sources))),
        writes=watch.writes(with_backward=bool(trace.pullback.gradients)),
        computed=trace.forward.stored_positions,
        unrepeatable=watch.unrepeatable,
        generators=watch.generators(),
    )


def _trees(trace: RawTrace) -> tuple[TreeSpec, TreeSpec]:
    """Returns the structures of the program's arguments and of its result.

    The program returns `(result, stored)` if the function stores tensors. With a backward pass, it also takes
    `cotangents=`, and returns `(all that, gradients)`.
    """
    forward, pullback = trace.forward, trace.pullback
    args, kwargs = tree_unflatten(trace.tracer.argument_leaves, trace.tracer.argument_tree)
    result = tree_unflatten(forward.result_leaves, forward.result_tree)
    if forward.stored:
        result = result, [value for _, value in forward.stored]
    if pullback.gradients:
        kwargs = kwargs | {"cotangents": list(pullback.cotangents.values())}
        result = result, [gradient for _, gradient in pullback.gradients]
    _, argument_tree = tree_flatten((args, kwargs))
    _, result_tree = tree_flatten(result)
    return argument_tree, result_tree
