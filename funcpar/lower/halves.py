"""Cuts the schedule of a forward and a backward pass in two, so that the caller's code can run in between.

What backward needs of forward's values is returned by the first half, saved, and passed to the second.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from funcpar.ir.graph import FORWARD, Graph, Node, identity_node
from funcpar.ir.liveness import liveness_of
from funcpar.ir.schedule import Instruction, RunOp, Schedule, Slot, is_check, phase_of, slots
from funcpar.ops.prepared import KERNELS
from funcpar.rules.interpreter import Strategy


class Halves(NamedTuple):
    """The schedules of forward and of backward, and what passes from one to the other."""

    forward: Schedule
    """Its outputs are the function's, then the saved slots."""
    backward: Schedule
    """Its inputs are the saved slots, then the cotangents."""
    saved: int
    """The number of saved slots."""
    held: frozenset[Slot]
    """The inputs and results that the caller keeps through backward."""
    copied: tuple[int, ...]
    """The positions of the saved slots that must be copied, because the function changes their memory."""
    read_inputs: tuple[int, ...]
    """The positions of the program's inputs that backward reads, and that must not change until then."""
    read_results: tuple[int, ...]
    """The same, among the result's tensors."""
    shielded: tuple[int, ...]
    """The positions of the saved slots that the caller may change, though they share memory with a result or
    an input. Only fused ops read them, where eager PyTorch may have saved something else."""
    inputs_of_saved: Mapping[int, int]
    """For each saved slot that shares memory with an input, that input's position."""


class Pass(NamedTuple):
    """A backward pass from some of the cotangents to some of the gradients."""

    graph: Graph
    schedule: Schedule
    """Its inputs are the saved slots, the cotangents that are given, then `zeros`."""
    zeros: tuple[Slot, ...]
    """The slots that depend on missing cotangents alone, but that some op reads."""
    gradients: tuple[int, ...]
    """The position of each of its outputs among all the gradients."""
    shared: tuple[int, ...]
    """The positions of the outputs that may share memory with an input or with an earlier output."""


def cut(schedule: Schedule, graph: Graph) -> Halves:
    """Cuts the schedule of a function and its backward pass where the function returns."""
    signature = graph.signature
    inputs = tuple(schedule.inputs[each.position] for each in signature.forward_inputs)
    cotangents = tuple(schedule.inputs[each.position] for each in signature.cotangents)
    outputs = tuple(schedule.outputs[each.position] for each in signature.forward_outputs)
    gradients = tuple(schedule.outputs[each.position] for each in signature.backward_outputs)
    forward = [each for each in schedule.instructions if phase_of(each, graph) == FORWARD]
    later = [each for each in schedule.instructions if phase_of(each, graph) != FORWARD]

    # An output may reach its last layout only at the end of the whole schedule.
    made_in_forward = set(inputs)
    for instruction in forward:
        _, writes = slots(instruction, graph)
        made_in_forward.update(writes)
    last_steps, _ = _needed_for([slot for slot in outputs if slot not in made_in_forward], later, graph)

    # Backward takes forward's views again, since a program makes each of its inputs dense.
    views = [each for each in forward if isinstance(each, RunOp) and graph.nodes[each.node].is_view]
    backward, read_by_backward = _needed_for(gradients, [*views, *later], graph, with_checks=True)
    saved = [slot for slot in read_by_backward if slot not in cotangents]
    if signature.random_key:
        key = schedule.inputs[signature.random_key.position]
        if key not in saved:
            saved.append(key)

    owner = liveness_of(graph).owner
    must_not_change = {owner[slot.value] for slot in saved} - signature.updated_inputs
    results = [schedule.outputs[each.position] for each in signature.results]
    floating_inputs = {slot.value for slot in inputs if graph.values[slot.value].dtype.is_floating_point}
    returned = {owner[slot.value] for slot in results} - {slot.value for slot in inputs}
    read_by_unfused_ops = {owner[slot.value] for slot in _read_by_unfused_ops(backward, graph)}
    may_change = (must_not_change & (floating_inputs | returned)) - read_by_unfused_ops
    must_not_change -= may_change
    return Halves(
        forward=schedule._replace(
            inputs=inputs, instructions=(*forward, *last_steps), outputs=(*outputs, *saved)
        ),
        backward=schedule._replace(
            inputs=(*saved, *cotangents), instructions=tuple(backward), outputs=gradients
        ),
        saved=len(saved),
        held=frozenset((*schedule.inputs, *outputs)),
        copied=tuple(
            index for index, slot in enumerate(saved) if owner[slot.value] in signature.updated_inputs
        ),
        read_inputs=tuple(slot.value for slot in inputs if slot.value in must_not_change),
        read_results=tuple(
            index for index, slot in enumerate(results) if owner[slot.value] in must_not_change
        ),
        shielded=tuple(index for index, slot in enumerate(saved) if owner[slot.value] in may_change),
        inputs_of_saved={
            index: owner[slot.value]
            for index, slot in enumerate(saved)
            if owner[slot.value] < graph.input_count
        },
    )


def _read_by_unfused_ops(instructions: Sequence[Instruction], graph: Graph) -> Iterator[Slot]:
    for instruction in instructions:
        if isinstance(instruction, RunOp):
            node = graph.nodes[instruction.node]
            if not node.is_view and node.call.op not in KERNELS:
                reads, _ = slots(instruction, graph)
                yield from reads


def specialised(halves: Halves, graph: Graph, given: Sequence[bool], wanted: Collection[int]) -> Pass:
    """Returns the backward pass from the cotangents that are `given` to the gradients that are `wanted`.

    Backward is linear in the cotangents, so what comes from the missing ones alone is zero. It is not
    computed: a sum skips it, a gradient is None as in eager PyTorch, and any other op is handed zeros.
    """
    schedule, nodes = halves.backward, list(graph.nodes)
    saved, cotangents = schedule.inputs[: halves.saved], schedule.inputs[halves.saved :]
    given_cotangents = [slot for slot, is_given in zip(cotangents, given) if is_given]
    from_given = {slot.value for slot in given_cotangents}  # the values that depend on a given cotangent
    zero = {slot.value for slot in cotangents} - from_given
    instructions: list[Instruction] = []
    for instruction in schedule.instructions:
        reads, writes = slots(instruction, graph)
        terms = [slot for slot in reads if slot.value in from_given]
        reads_zero = any(slot.value in zero for slot in reads)
        if reads_zero and not terms:
            zero.update(slot.value for slot in writes)
            continue
        if terms:
            from_given.update(slot.value for slot in writes)
        if reads_zero and isinstance(instruction, RunOp):
            node, term = nodes[instruction.node], terms[0]
            if _can_stand_for_sum(term, node, writes, graph):
                meta = graph.values[term.value]
                nodes[instruction.node] = identity_node(meta, term.value, node.results[0], node.phase)
                instruction = RunOp(instruction.node, Strategy((term.layout,), (term.layout,)))
        instructions.append(instruction)

    graph = dataclasses.replace(graph, nodes=tuple(nodes))
    gradients = tuple(position for position in wanted if schedule.outputs[position].value not in zero)
    outputs = tuple(schedule.outputs[position] for position in gradients)
    instructions, read = _needed_for(outputs, instructions, graph, with_checks=True)
    zeros = tuple(slot for slot in read if slot.value in zero)
    schedule = schedule._replace(
        inputs=(*saved, *given_cotangents, *zeros), instructions=tuple(instructions), outputs=outputs
    )
    return Pass(graph, schedule, zeros, gradients, outputs_sharing_memory(schedule, graph))


def _needed_for(
    outputs: Iterable[Slot], instructions: Sequence[Instruction], graph: Graph, with_checks: bool = False
) -> tuple[list[Instruction], list[Slot]]:
    """Returns the instructions that these slots depend on, and the slots that must exist before those run.

    `with_checks` adds the checks of values, which no slot depends on.
    """
    missing = dict.fromkeys(outputs)  # an ordered set
    last_first = []
    for instruction in reversed(instructions):
        reads, writes = slots(instruction, graph)
        if any(slot in missing for slot in writes) or (with_checks and is_check(instruction, graph)):
            for slot in writes:
                missing.pop(slot, None)
            missing.update(dict.fromkeys(reads))
            last_first.append(instruction)
    return last_first[::-1], list(missing)


def _can_stand_for_sum(term: Slot, node: Node, writes: list[Slot], graph: Graph) -> bool:
    """Returns whether the node is a plain sum whose result is laid out exactly like this term."""
    if node.call.op is not torch.ops.aten.add.Tensor or node.call.alpha != 1:
        return False
    (result,) = writes
    return (
        graph.values[term.value] == graph.values[result.value]
        and graph.strides[term.value] == graph.strides[result.value]
        and term.layout == result.layout
    )


def outputs_sharing_memory(schedule: Schedule, graph: Graph) -> tuple[int, ...]:
    owner = liveness_of(graph).owner
    taken = {owner[slot.value] for slot in schedule.inputs}
    sharing = []
    for position, slot in enumerate(schedule.outputs):
        if owner[slot.value] in taken:
            sharing.append(position)
        taken.add(owner[slot.value])
    return tuple(sharing)
