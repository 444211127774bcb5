"""Checks a schedule that came from a file against the rules, so that it cannot give a wrong number."""

import functools
import itertools

from funcpar.core.layout import Grid, Layout, Shape, fits, make_layout, storable
from funcpar.core.turns import without_turns
from funcpar.errors import PlanError
from funcpar.ir.graph import FORWARD, Node
from funcpar.ir.loops.strategies import strategies_of
from funcpar.ir.schedule import Instruction, Move, RunOp, Schedule, Slot, loop_of, slots
from funcpar.planner.request import Request
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, cuts_like, with_layouts_of
from funcpar.rules.reshard import is_step


def verified(schedule: Schedule, request: Request) -> Schedule:
    """Returns the schedule with this release's own strategies, or raises `PlanError` if it breaks a rule.

    The request's graph must be the one that the schedule refers to, with its recomputed nodes and its loops.
    """
    graph, grid = request.graph, request.grid
    is_known_step = functools.cache(is_step)

    @functools.cache
    def find_strategy(bound: Bound, in_time: Strategy | None, stored: Strategy) -> Strategy | None:
        node = Node(bound, bound.call, (), (), FORWARD, in_time=in_time)
        return with_layouts_of(stored, strategies_of(node, grid, cuts_like(bound, stored, grid)))

    _require([slot.value for slot in schedule.inputs] == list(range(graph.input_count)), "its inputs differ")
    _require(tuple(slot.value for slot in schedule.outputs) == graph.outputs, "its results differ")
    for value, layout in schedule.inputs + schedule.outputs:
        shape = graph.values[value].shape
        _require(_is_layout_of(shape, layout, without_turns(grid)), f"{layout} is no layout of {list(shape)}")
    node_numbers = [each.node for each in schedule.instructions if isinstance(each, RunOp)]
    _require(node_numbers == list(range(len(graph.nodes))), "its ops differ")
    loops = [
        loop for _, (loop, *_) in itertools.groupby((loop_of(x, graph) for x in schedule.instructions), id)
    ]
    _require(
        len(list(filter(None, loops))) == len(graph.loops), "a reshard stands on the wrong side of a loop"
    )

    made: set[Slot] = set(schedule.inputs)
    instructions: list[Instruction] = []
    for instruction in schedule.instructions:
        if isinstance(instruction, Move):
            value, step = instruction.value, instruction.step
            _require(Slot(value, step.source) in made, "it reshards a value that it has not made")
            _require(is_known_step(step, graph.values[value], grid), f"it has an unknown {step.kind}")
        elif graph.nodes[instruction.node].pin is not None and not graph.loop_of_node(instruction.node):
            _require(
                instruction.strategy.operands == instruction.strategy.results, "a constraint changes a layout"
            )
        else:
            node = graph.nodes[instruction.node]
            strategy = find_strategy(node.bound_rule, node.in_time, instruction.strategy)
            if strategy is None:
                raise _refusal(f"no rule gives its strategy for {node.call.op}")
            instruction = RunOp(instruction.node, strategy)
        reads, writes = slots(instruction, graph)
        _require(made.issuperset(reads), "an op reads a layout that it has not made")
        made.update(writes)
        instructions.append(instruction)
    for slot in schedule.outputs:
        is_storable = storable(graph.values[slot.value].shape, slot.layout, grid) == slot.layout
        _require(is_storable and slot in made, "it returns a layout that it has not made, or cannot return")
    return schedule._replace(instructions=tuple(instructions), donated=request.donated)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise _refusal(fault)


def _refusal(fault: str) -> PlanError:
    return PlanError(f"The plan does not fit this release's rules: {fault}. Make a new plan.")


def _is_layout_of(shape: Shape, layout: Layout, grid: Grid) -> bool:
    if len(layout.dims) != len(shape):
        return False
    if not all(fits(size, splits, grid) for size, splits in zip(shape, layout.dims)):
        return False
    return make_layout(shape, layout.dims, grid) == layout
