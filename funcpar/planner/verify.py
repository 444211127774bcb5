"""Checks a schedule that came from a file against the rules, so that it cannot give a wrong number."""

import functools

from funcpar.core.layout import Grid, Split, fits, make_layout, storable
from funcpar.errors import PlanError
from funcpar.ir.schedule import Move, Run, Schedule, Slot, slots
from funcpar.planner.request import Request
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, expand
from funcpar.rules.reshard import is_step


def verified(schedule: Schedule, request: Request) -> Schedule:
    """The schedule with this release's own strategies. `request` has the graph that the schedule refers
    to."""
    graph, grid = request.graph, request.grid
    find, is_known_step = functools.cache(_find_strategy), functools.cache(is_step)

    def require(condition: object, what: str) -> None:
        if not condition:
            raise PlanError(f"The plan does not fit this release's rules: {what}. Make a new plan.")

    require([slot.value for slot in schedule.inputs] == list(range(graph.inputs)), "its inputs differ")
    require(tuple(slot.value for slot in schedule.outputs) == graph.outputs, "its results differ")
    for value, layout in schedule.inputs + schedule.outputs:
        shape = graph.values[value].shape
        valid = len(layout.dims) == len(shape) and all(
            fits(n, splits, grid) for n, splits in zip(shape, layout.dims)
        )
        require(
            valid and make_layout(shape, layout.dims, grid) == layout,
            f"{layout} is no layout of {list(shape)}",
        )
    runs = [each.node for each in schedule.instructions if isinstance(each, Run)]
    require(runs == list(range(len(graph.nodes))), "its ops differ")

    made: set[Slot] = set(schedule.inputs)
    instructions: list[Run | Move] = []
    for each in schedule.instructions:
        if isinstance(each, Move):
            require(Slot(each.value, each.step.source) in made, "it reshards a value that it has not made")
            require(
                is_known_step(each.step, graph.values[each.value], grid),
                f"it has an unknown {each.step.kind}",
            )
        elif request.constraint(node := graph.nodes[each.node]):
            require(each.strategy.operands == each.strategy.results, "a constraint changes a layout")
        else:
            strategy = find(node.bound, each.strategy, grid)
            require(strategy, f"no rule gives its strategy for {node.call.op}")
            each = Run(each.node, strategy or each.strategy)
        reads, writes = slots(each, graph)
        require(made.issuperset(reads), "an op reads a layout that it has not made")
        made.update(writes)
        instructions.append(each)
    held = all(
        storable(graph.values[value].shape, layout, grid) == layout for value, layout in schedule.outputs
    )
    require(
        held and made.issuperset(schedule.outputs),
        "it returns a layout that it has not made, or cannot return",
    )
    return schedule._replace(instructions=tuple(instructions), donated=request.donated)


def _find_strategy(bound: Bound, stored: Strategy, grid: Grid) -> Strategy | None:
    """Factors' names may change between releases, so a file keeps only how each axis cuts its factor."""
    cuts: list[dict[str, list[tuple[int, int]]]] = [{} for _ in grid]
    for _, (axis, outer, inner) in stored.splits:
        cuts[axis] = {
            f: [(outer, inner)]
            for f in bound.splittable
            if fits(bound.sizes[f], (Split(axis, outer, inner),), grid)
        }
    return next((strategy for strategy in expand(bound, grid, cuts) if strategy[:2] == stored[:2]), None)
