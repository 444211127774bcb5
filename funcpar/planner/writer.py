"""Writes the solver's answer down as a schedule."""

import itertools
from collections import defaultdict

from funcpar.core.layout import Layout
from funcpar.ir.regions import Region, region_of_each_node
from funcpar.ir.schedule import Instruction, Move, RunOp, Schedule, Slot
from funcpar.planner.choices import Choices
from funcpar.planner.ports import Port, tree_paths
from funcpar.planner.solver import Answer
from funcpar.rules.reshard import ReshardStep


def write_schedule(choices: Choices, answer: Answer) -> Schedule:
    """Returns the chosen strategies in the graph's order, each reshard just before its first reader."""
    graph = choices.request.graph
    regions = region_of_each_node(graph)
    writer = _InstructionWriter(choices, answer)
    output_ports = defaultdict(list)
    for value, port in zip(graph.outputs, choices.outputs):
        output_ports[value].append(port)

    for number, node in enumerate(graph.nodes):
        writer.run(number, regions[number])
        # An output goes to its last layout at once, so that its first one can be freed.
        for value in node.results:
            for port in output_ports.get(value, ()):
                writer.keep(writer.deliver(value, port, regions[number], node.phase))
    last = regions[-1]
    outputs = tuple(
        writer.deliver(value, port, last, last.kind) for value, port in zip(graph.outputs, choices.outputs)
    )
    bound = float(min(answer.bound, answer.cost))
    return Schedule(writer.inputs, tuple(writer.instructions), outputs, answer.cost, bound)


class _InstructionWriter:
    """Appends instructions, and tracks which copies of each value later ones may read."""

    def __init__(self, choices: Choices, answer: Answer) -> None:
        self._choices, self._graph, self._states = choices, choices.request.graph, answer.choice
        self._hubs_on_way = {
            (value, reader.node, id(reader.layouts)): hubs
            for value, tree in choices.trees.items()
            for reader, hubs in tree_paths(tree)
        }
        self.inputs = tuple(
            Slot(value, self._layout_at(choices.sources[value])) for value in range(self._graph.input_count)
        )
        self.instructions: list[Instruction] = []
        self._region_of_copy: dict[Slot, Region | None] = dict.fromkeys(self.inputs)
        """The region that each existing copy serves, or None if it serves all."""

    def run(self, number: int, region: Region) -> None:
        """Writes a node's op, after the reshards of its operands."""
        node, (op_node, options) = self._graph.nodes[number], self._choices.ops[number]
        strategy = options.strategies[self._states[op_node]]
        for value, layouts in zip(node.operands, options.operands):
            self.deliver(value, Port(op_node, layouts), region, node.phase)
        self.instructions.append(RunOp(number, strategy))
        for value, layout in zip(node.results, strategy.results):
            self._note_copy(Slot(value, layout), region)

    def deliver(self, value: int, reader: Port, region: Region, phase: str) -> Slot:
        """Writes the reshards that bring a value to a reader, from the nearest copy that it may use."""
        source = self._layout_at(self._choices.sources[value])
        hubs = [self._layout_at(hub) for hub in self._hubs_on_way[value, reader.node, id(reader.layouts)]]
        target = self._layout_at(reader)
        if target == source and self._serves(Slot(value, source), region):
            return Slot(value, source)

        def is_usable(layout: Layout) -> bool:
            slot = Slot(value, layout)
            # The search has counted the first hub's copy as kept for all of the value's readers.
            is_kept = layout in hubs[:1] and slot in self._region_of_copy
            return is_kept or self._serves(slot, region)

        routes = self._choices.routes[value]
        steps: list[ReshardStep] = []
        for before, after in itertools.pairwise([source, *hubs, target]):
            steps += routes.steps(before, after)
        already_taken = max(
            (count for count, step in enumerate(steps, 1) if is_usable(step.target)), default=0
        )
        for step in steps[already_taken:]:
            if not is_usable(step.target):
                self.instructions.append(Move(value, step, phase))
                self._note_copy(Slot(value, step.target), region)
        return Slot(value, target)

    def keep(self, slot: Slot) -> None:
        """Lets all regions read this copy."""
        self._region_of_copy[slot] = None

    def _note_copy(self, slot: Slot, region: Region) -> None:
        # Where memory is short, a copy is made again for the next region, so that it can be freed meanwhile.
        self._region_of_copy[slot] = region if self._choices.is_limited else None

    def _serves(self, slot: Slot, region: Region) -> bool:
        return slot in self._region_of_copy and self._region_of_copy[slot] in (None, region)

    def _layout_at(self, port: Port) -> Layout:
        return port.layouts[self._states[port.node]]
