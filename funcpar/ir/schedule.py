"""The schedule: each op's strategy and each reshard, in the graph's order."""

from typing import NamedTuple

import torch

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Layout
from funcpar.ir.graph import CAPTURE_REVISION, Graph
from funcpar.ir.passes import BoundaryConstraint, with_detours, with_recomputation
from funcpar.rules.interpreter import Strategy
from funcpar.rules.reshard import RESHARDS, Step


class Slot(NamedTuple):
    """A value in one layout."""

    value: int
    layout: Layout


class Run(NamedTuple):
    node: int
    strategy: Strategy


class Move(NamedTuple):
    value: int
    step: Step
    phase: str

    @property
    def collective(self) -> str | None:
        return RESHARDS[self.step.kind].collective


class Schedule(NamedTuple):
    """Refers to its graph by numbers alone, so that it can be sent to other ranks, or saved. A slot that is
    written again replaces the earlier copy."""

    inputs: tuple[Slot, ...]
    instructions: tuple[Run | Move, ...]
    outputs: tuple[Slot, ...]
    cost: float
    bound: float
    """The search's cost of this schedule, and its lower bound for any."""
    recomputed: tuple[int, ...] = ()
    """The graph is the planner's with these nodes recomputed."""
    donated: tuple[int, ...] = ()
    """The inputs whose memory the program may reuse."""

    @property
    def gap(self) -> float:
        return (self.cost - self.bound) / self.cost if self.cost else 0.0


class SavedSchedule(NamedTuple):
    """A schedule, and how to get the graph that it refers to from the captured one."""

    fingerprint: str
    device: str
    """The captured graph's fingerprint, and the type of device on which it was traced."""
    detours: tuple[BoundaryConstraint, ...]
    schedule: Schedule
    hardware: Hardware
    memory_limit: int
    """What the timeline is arranged for. They travel with the schedule, since hosts may differ."""
    reduce_dtype: torch.dtype | None = None
    revision: int = CAPTURE_REVISION
    """The revision of capture that made the graph."""

    def graph(self, captured: Graph) -> Graph:
        return with_recomputation(with_detours(captured, self.detours), self.schedule.recomputed)


def slots(instruction: Run | Move, graph: Graph) -> tuple[list[Slot], list[Slot]]:
    """What an instruction reads, and what it writes."""
    if isinstance(instruction, Move):
        return [Slot(instruction.value, instruction.step.source)], [
            Slot(instruction.value, instruction.step.target)
        ]
    node, strategy = graph.nodes[instruction.node], instruction.strategy
    return list(map(Slot, node.operands, strategy.operands)), list(map(Slot, node.results, strategy.results))
