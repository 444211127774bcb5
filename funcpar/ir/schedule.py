"""Defines the planner's answer, a schedule: each op's strategy and each reshard, in the graph's order."""

from typing import NamedTuple

import torch

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Layout
from funcpar.ir.graph import CAPTURE_REVISION, Graph, Loop
from funcpar.ir.loops import Slicing, with_loops
from funcpar.ir.merges import with_merges
from funcpar.ir.passes import BoundaryConstraint, with_boundary_constraints, with_recomputation
from funcpar.rules.interpreter import Strategy
from funcpar.rules.reshard import ReshardStep, row_of


class Slot(NamedTuple):
    """One of a graph's values, in one layout."""

    value: int
    layout: Layout


class RunOp(NamedTuple):
    """The instruction to run one of a graph's nodes, with its tensors in the layouts of `strategy`."""

    node: int
    strategy: Strategy


class Move(NamedTuple):
    """The instruction to make a copy of a value in another layout, by one reshard step."""

    value: int
    step: ReshardStep
    phase: str

    @property
    def collective(self) -> str | None:
        return row_of(self.step).collective


Instruction = RunOp | Move


class Schedule(NamedTuple):
    """Lists the instructions that run a graph on a mesh. A slot that is written again replaces its old copy.

    It refers to the graph by numbers alone, so that it can be saved, or sent to other ranks.
    """

    inputs: tuple[Slot, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Slot, ...]
    cost: float
    """The seconds that the search estimated for it."""
    lower_bound: float
    """The search's lower bound on the cost of any schedule."""
    recomputed: tuple[int, ...] = ()
    """The nodes that backward runs again. The instructions refer to the graph that has those copies."""
    donated: tuple[int, ...] = ()
    """The inputs whose memory the program may reuse."""
    slicing: Slicing | None = None
    """What its loops go along, if it has any. The layouts in those have one more axis than the mesh."""

    @property
    def gap(self) -> float:
        """The share of its cost by which the schedule may at most be worse than the best."""
        return (self.cost - self.lower_bound) / self.cost if self.cost else 0.0


class SavedSchedule(NamedTuple):
    """A schedule, with all that another process needs to run it on its own capture of the function."""

    fingerprint: str
    """The fingerprint of the captured graph."""
    device: str
    """The type of device on which that graph was traced."""
    boundary_constraints: tuple[BoundaryConstraint, ...]
    schedule: Schedule
    hardware: Hardware
    memory_limit: int
    """The bytes that the call itself may take: the limit, less any room that is left for the caller's
    optimizer. It is sent with `hardware`, because both decide how every rank orders its collectives."""
    reduce_dtype: torch.dtype | None = None
    revision: int = CAPTURE_REVISION
    """The revision of capture that made the graph."""
    sizes: tuple[int, ...] = ()
    """The values of the graph's symbolic sizes at which it was searched. A file leaves them out."""

    def graph(self, captured: Graph) -> Graph:
        """Returns the graph that the schedule refers to: the captured one, with nodes added and merged."""
        constrained = with_boundary_constraints(captured, self.boundary_constraints)
        merged = with_merges(with_recomputation(constrained, self.schedule.recomputed))
        return with_loops(merged, self.schedule.slicing)


def slots(instruction: Instruction, graph: Graph) -> tuple[list[Slot], list[Slot]]:
    """Returns the slots that an instruction reads, and those that it writes."""
    if isinstance(instruction, Move):
        value, step = instruction.value, instruction.step
        return [Slot(value, step.source)], [Slot(value, step.target)]
    node, strategy = graph.nodes[instruction.node], instruction.strategy
    return list(map(Slot, node.operands, strategy.operands)), list(map(Slot, node.results, strategy.results))


def is_check(instruction: Instruction, graph: Graph) -> bool:
    """Returns whether an instruction is a check of values: an op that has no result, and can only raise."""
    return isinstance(instruction, RunOp) and not graph.nodes[instruction.node].results


def phase_of(instruction: Instruction, graph: Graph) -> str:
    return instruction.phase if isinstance(instruction, Move) else graph.nodes[instruction.node].phase


def loop_of(instruction: Instruction, graph: Graph) -> Loop | None:
    """Returns the loop in each turn of which an instruction runs, if any."""
    if isinstance(instruction, Move):
        return graph.loop_of_value.get(instruction.value)
    return graph.loop_of_node(instruction.node)
