"""Cuts the schedule of forward and backward in two. What is alive across the cut is saved between them."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from funcpar.capture import Captured
from funcpar.core.spec import P
from funcpar.ir.graph import FORWARD, Graph, Node
from funcpar.ir.schedule import Move, Run, Schedule, Slot, slots
from funcpar.ops.constraint import constrain_op, encode
from funcpar.planner.recompute import owners
from funcpar.rules.interpreter import Strategy
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call

Instruction = Run | Move


class Halves(NamedTuple):
    forward: Schedule
    """Its outputs are the function's, then the saved slots."""
    backward: Schedule
    """Its inputs are the saved slots, then the cotangents."""
    saved: int
    held: frozenset[Slot]
    """What the caller keeps through backward."""
    copied: tuple[int, ...]
    """The saved slots that show an input which the function changes in place."""
    read_inputs: tuple[int, ...]
    read_results: tuple[int, ...]
    """Backward needs these as they were, by their positions in the program's inputs and in the result."""


class Pass(NamedTuple):
    """A backward pass for some of the cotangents and some of the gradients."""

    graph: Graph
    schedule: Schedule
    """Its inputs are the saved slots, the cotangents that there are, then `zeros`."""
    zeros: tuple[Slot, ...]
    gradients: tuple[int, ...]
    """Which of the pullback's gradients its outputs are."""
    shared: tuple[int, ...]
    """The outputs that may show the memory of an input or of an earlier output."""


def cut(schedule: Schedule, graph: Graph, captured: Captured) -> Halves:
    inputs, cotangents = (
        schedule.inputs[: captured.arguments.stop],
        schedule.inputs[captured.arguments.stop :],
    )
    outputs, gradients = schedule.outputs[: captured.results.stop], schedule.outputs[captured.results.stop :]
    early: list[Instruction] = []
    late: list[Instruction] = []
    for each in schedule.instructions:
        phase = each.phase if isinstance(each, Move) else graph.nodes[each.node].phase
        (early if phase == FORWARD else late).append(each)
    made = {slot for each in early for slot in slots(each, graph)[1]}.union(inputs)
    last_steps, _ = _needed(late, graph, (slot for slot in outputs if slot not in made))

    # Views are taken again, since a program makes each of its inputs dense.
    views = [each for each in early if isinstance(each, Run) and graph.nodes[each.node].is_view]
    late, read = _needed([*views, *late], graph, gradients)
    saved = [slot for slot in read if slot not in cotangents]
    if captured.random and (key := inputs[len(captured.hidden)]) not in saved:
        saved.append(key)

    owner = owners(graph)
    shown = {owner[slot.value] for slot in saved}
    kept = shown - set(captured.mutated)
    return Halves(
        schedule._replace(inputs=inputs, instructions=(*early, *last_steps), outputs=(*outputs, *saved)),
        schedule._replace(inputs=(*saved, *cotangents), instructions=tuple(late), outputs=gradients),
        len(saved),
        frozenset((*schedule.inputs, *outputs)),
        tuple(at for at, slot in enumerate(saved) if owner[slot.value] in captured.mutated),
        tuple(value for value in range(len(inputs)) if value in kept),
        tuple(at for at, slot in enumerate(outputs[captured.results]) if owner[slot.value] in kept),
    )


def specialised(halves: Halves, graph: Graph, given: Sequence[bool], wanted: Collection[int]) -> Pass:
    """Backward is linear in the cotangents, so what comes from the missing ones alone is zero. It is not
    computed: a sum skips it, a gradient is None as in eager PyTorch, and any other op is handed zeros."""
    schedule, nodes = halves.backward, list(graph.nodes)
    saved, cotangents = schedule.inputs[: halves.saved], schedule.inputs[halves.saved :]
    present = [slot for slot, flag in zip(cotangents, given) if flag]
    flowing = {slot.value for slot in present}
    absent = {slot.value for slot in cotangents} - flowing
    kept: list[Instruction] = []
    for each in schedule.instructions:
        reads, writes = slots(each, graph)
        live = [slot for slot in reads if slot.value in flowing]
        lacks = any(slot.value in absent for slot in reads)
        (flowing if live else absent if lacks else set()).update(slot.value for slot in writes)
        if live and lacks and isinstance(each, Run) and _passes_on(nodes[each.node], live[0], writes, graph):
            nodes[each.node] = _identity(nodes[each.node], live[0].value, graph)
            each = Run(each.node, Strategy((live[0].layout,), (live[0].layout,)))
        if live or not lacks:
            kept.append(each)

    graph = dataclasses.replace(graph, nodes=tuple(nodes))
    gradients = tuple(at for at in wanted if schedule.outputs[at].value not in absent)
    outputs = tuple(schedule.outputs[at] for at in gradients)
    kept, read = _needed(kept, graph, outputs)
    zeros = tuple(slot for slot in read if slot.value in absent)
    schedule = schedule._replace(inputs=(*saved, *present, *zeros), instructions=tuple(kept), outputs=outputs)
    owner = owners(graph)
    first = {owner[slot.value]: -1 for slot in schedule.inputs}
    shared = tuple(at for at, slot in enumerate(outputs) if first.setdefault(owner[slot.value], at) != at)
    return Pass(graph, schedule, zeros, gradients, shared)


def _needed(
    instructions: Sequence[Instruction], graph: Graph, outputs: Iterable[Slot]
) -> tuple[list[Instruction], list[Slot]]:
    """The instructions that these slots depend on, and the slots that must be there before them."""
    wanted, kept = dict.fromkeys(outputs), []
    for each in reversed(instructions):
        reads, writes = slots(each, graph)
        if [wanted.pop(slot) for slot in writes if slot in wanted]:
            wanted.update(dict.fromkeys(reads))
            kept.append(each)
    return kept[::-1], list(wanted)


def _passes_on(node: Node, term: Slot, writes: list[Slot], graph: Graph) -> bool:
    """Whether the node adds something to `term`, which could stand for the sum."""
    if node.call.op is not torch.ops.aten.add.Tensor or node.call.alpha != 1:
        return False
    a, b = ((graph.values[value], graph.strides[value], layout) for value, layout in (term, *writes))
    return a == b


def _identity(node: Node, operand: int, graph: Graph) -> Node:
    call = Call(constrain_op, (graph.values[operand], encode(P())), (graph.values[operand],))
    return node._replace(bound=bind_call(call), call=call, operands=(operand,))
