"""Writes the solver's answer down as a schedule."""

import itertools
from collections import defaultdict

from funcpar.core.layout import Layout
from funcpar.ir.schedule import Move, Run, Schedule, Slot
from funcpar.planner.choices import Choices
from funcpar.planner.ports import Port, paths, stage
from funcpar.planner.solver import Answer


def write_schedule(choices: Choices, answer: Answer) -> Schedule:
    """The chosen strategies in the graph's order, each reshard just before the first op that needs it."""
    graph = choices.request.graph
    instructions: list[Run | Move] = []
    hubs = {
        (value, user.node, id(user.layouts)): way
        for value, tree in choices.trees.items()
        for user, way in paths(tree)
    }

    def chosen(port: Port) -> Layout:
        return port.layouts[answer.choice[port.node]]

    # Where memory is short a copy serves one phase, unless the search chose to keep it. None is every phase.
    made: dict[Slot, str | None] = {
        Slot(value, chosen(choices.sources[value])): None for value in range(graph.inputs)
    }

    def fetch(value: int, user: Port, phase: str) -> Slot:
        way = [
            chosen(port) for port in (choices.sources[value], *hubs[value, user.node, id(user.layouts)], user)
        ]
        now = stage(phase) if choices.limited else None
        if way[-1] == way[0] and made.get(Slot(value, way[0])) in (None, now):
            return Slot(value, way[0])
        routes = choices.routes[value]
        steps = [step for before, after in itertools.pairwise(way) for step in routes.steps(before, after)]

        def at_hand(layout: Layout) -> bool:
            return (slot := Slot(value, layout)) in made and (
                made[slot] in (None, now) or (layout == way[1] and len(way) > 2)
            )

        done = max((i + 1 for i, step in enumerate(steps) if at_hand(step.target)), default=0)
        for step in steps[done:]:
            if not at_hand(step.target):
                instructions.append(Move(value, step, phase))
                made[Slot(value, step.target)] = now
        return Slot(value, way[-1])

    returned = defaultdict(list)
    for value, port in zip(graph.outputs, choices.outputs):
        returned[value].append(port)
    for number, (node, (at, menu)) in enumerate(zip(graph.nodes, choices.ops)):
        strategy = menu.strategies[answer.choice[at]]
        for value, layouts in zip(node.operands, menu.operands):
            fetch(value, Port(at, layouts), node.phase)
        instructions.append(Run(number, strategy))
        for value, layout in zip(node.results, strategy.results):
            made[Slot(value, layout)] = stage(node.phase) if choices.limited else None
            # A result goes to its last layout at once, so that its first one can be freed.
            for port in returned.get(value, ()):
                made[fetch(value, port, node.phase)] = None
    last = graph.phase_at(len(graph.nodes))
    outputs = tuple(fetch(value, port, last) for value, port in zip(graph.outputs, choices.outputs))
    inputs = tuple(Slot(value, chosen(choices.sources[value])) for value in range(graph.inputs))
    return Schedule(inputs, tuple(instructions), outputs, answer.cost, float(min(answer.bound, answer.cost)))
