"""Takes the sums over ranks out of a backward pass, so that several passes can share one.

Before its sum, each rank holds a *term* of a gradient. A pass may return that term in place of the gradient,
and a later pass may add it to its own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from funcpar.ir.graph import BACKWARD, Graph, Node
from funcpar.ir.passes import GraphBuilder, reading
from funcpar.ir.schedule import Instruction, Move, RunOp, Slot, loop_of, slots
from funcpar.lower.halves import Pass, outputs_sharing_memory
from funcpar.rules.interpreter import Strategy
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call


class Reduction(NamedTuple):
    """The last steps of one gradient in a pass. They begin with a sum over ranks, and all are linear."""

    gradient: int
    """Its position among all the gradients."""
    term: Slot
    steps: tuple[int, ...]
    """Their positions among the pass's instructions."""


def reductions_of(backward: Pass) -> Iterator[Reduction]:
    """Yields the reductions on which nothing but their own gradients depends."""
    graph, schedule = backward.graph, backward.schedule
    reader_counts = Counter(schedule.outputs)
    writers: dict[Slot, int] = {}
    for position, instruction in enumerate(schedule.instructions):
        reads, writes = slots(instruction, graph)
        reader_counts.update(reads)
        writers.update(dict.fromkeys(writes, position))

    for gradient, slot in zip(backward.gradients, schedule.outputs):
        steps: tuple[int, ...] = ()
        longest = None
        while reader_counts[slot] == 1 and slot in writers:
            instruction = schedule.instructions[writers[slot]]
            if loop_of(instruction, graph) or not _is_linear_in_one_tensor(instruction, graph):
                break
            steps = writers[slot], *steps
            (slot,), _ = slots(instruction, graph)
            is_sum = isinstance(instruction, Move) and instruction.collective and slot.layout.monoid == "sum"
            if is_sum and reader_counts[slot] == 1:
                longest = Reduction(gradient, slot, steps)
        if longest:
            yield longest


def _is_linear_in_one_tensor(instruction: Instruction, graph: Graph) -> bool:
    if isinstance(instruction, Move):
        return instruction.step.source.monoid in (None, "sum")
    node = graph.nodes[instruction.node]
    is_linear = node.is_view or node.call.op is torch.ops.aten._to_copy.default
    return is_linear and len(node.operands) == len(node.results) == 1


def adding_earlier_terms(backward: Pass, reductions: Sequence[Reduction]) -> Pass:
    """Returns the pass that takes one more input for each reduction, and adds it to its own term."""
    graph, schedule = backward.graph, backward.schedule
    builder = GraphBuilder(graph)
    builder.nodes += graph.nodes
    replacements: list[list[Instruction]] = [[each] for each in schedule.instructions]
    inputs, outputs = list(schedule.inputs), dict(zip(backward.gradients, schedule.outputs))
    for gradient, (value, layout), steps in reductions:
        earlier, total = builder.add_value_like(value), builder.add_value_like(value)
        inputs.append(Slot(earlier, layout))
        for position in steps:
            instruction = schedule.instructions[position]
            if isinstance(instruction, RunOp):
                builder.nodes[instruction.node] = reading(graph.nodes[instruction.node], {value: total})
            elif instruction.value == value:
                replacements[position] = [instruction._replace(value=total)]
        if outputs[gradient].value == value:
            outputs[gradient] = outputs[gradient]._replace(value=total)

        meta = graph.values[value]
        bound = bind_call(Call(torch.ops.aten.add.Tensor, (meta, meta, 1), (meta,)))
        replacements[steps[0]].insert(0, RunOp(len(builder.nodes), Strategy((layout, layout), (layout,))))
        builder.nodes.append(Node(bound, bound.call, (value, earlier), (total,), BACKWARD))

    instructions = tuple(instruction for each in replacements for instruction in each)
    schedule = schedule._replace(
        inputs=tuple(inputs), instructions=instructions, outputs=tuple(outputs.values())
    )
    return _with_shared_outputs(backward._replace(graph=builder.finish(graph.outputs), schedule=schedule))


def returning_terms(backward: Pass, reductions: Sequence[Reduction]) -> Pass:
    """Returns the pass that leaves these reductions out, and returns their terms for their gradients."""
    schedule = backward.schedule
    left_out = {position for each in reductions for position in each.steps}
    outputs = dict(zip(backward.gradients, schedule.outputs))
    outputs.update((each.gradient, each.term) for each in reductions)
    instructions = [each for position, each in enumerate(schedule.instructions) if position not in left_out]
    schedule = schedule._replace(instructions=tuple(instructions), outputs=tuple(outputs.values()))
    return _with_shared_outputs(backward._replace(schedule=schedule))


def only_reducing(backward: Pass, reductions: Sequence[Reduction]) -> Pass:
    """Returns the pass that takes these reductions' terms, and returns their gradients."""
    schedule = backward.schedule
    positions = sorted(position for each in reductions for position in each.steps)
    outputs = dict(zip(backward.gradients, schedule.outputs))
    schedule = schedule._replace(
        inputs=tuple(each.term for each in reductions),
        instructions=tuple(schedule.instructions[position] for position in positions),
        outputs=tuple(outputs[each.gradient] for each in reductions),
    )
    return Pass(backward.graph, schedule, (), tuple(each.gradient for each in reductions), ())


def _with_shared_outputs(backward: Pass) -> Pass:
    return backward._replace(shared=outputs_sharing_memory(backward.schedule, backward.graph))
