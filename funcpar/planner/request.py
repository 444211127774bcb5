"""What the planner is asked: a graph, a mesh, and the layouts that its boundary may take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid
from funcpar.core.spec import Pin
from funcpar.errors import PlanError
from funcpar.ir.graph import Graph, Node
from funcpar.ops.constraint import constrain_op
from funcpar.rules.notation import Call

MAX_AXES = 4
MAX_RANKS = 1 << 20


class Output(NamedTuple):
    pin: Pin | None = None
    like: int | None = None
    """The input whose layout it takes, if it has no pin."""


@dataclass(frozen=True, eq=False)
class Request:
    """Where a pin leaves a choice, or there is none, the planner picks a layout that a DTensor can hold."""

    graph: Graph
    grid: Grid
    hardware: Hardware
    inputs: tuple[Pin | None, ...]
    outputs: tuple[Output, ...]
    constraints: Mapping[Call, Pin] = field(default_factory=dict)
    """The pin of each call of `constrain`."""
    memory_limit: float = math.inf
    names: Sequence[str] = ()
    """The inputs', for errors."""
    stay: bool = False
    """Follow the pinned splits and only reduce, even where moving the values would be quicker."""
    donated: tuple[int, ...] = ()
    """The inputs whose memory may be reused once the update begins."""
    may_donate: bool = True
    """Whether the caller has any way to donate inputs, for errors."""
    pauses: bool = False
    """Whether the caller runs between forward and backward."""
    copies_of_inputs: Mapping[int, int] = field(default_factory=dict)
    copies_of_outputs: Mapping[int, int] = field(default_factory=dict)
    """By position, how many more tensors of that size and layout the caller holds throughout the call, such
    as an optimizer's moments. They count against the limit, but are no part of the schedule or its peak."""

    def constraint(self, node: Node) -> Pin | None:
        return self.constraints.get(node.call) if node.call.op is constrain_op else None


def check_size(grid: Grid) -> None:
    if (axes := sum(size > 1 for size in grid)) > MAX_AXES:
        raise PlanError(
            f"The mesh has {axes} axes larger than 1, but the limit is {MAX_AXES}: an op's strategies grow "
            "exponentially with them. Merge axes that have the same links."
        )
    if math.prod(grid) > MAX_RANKS:
        raise PlanError(
            f"The mesh has {math.prod(grid):,} ranks, but the limit is {MAX_RANKS:,}. Use smaller axes."
        )
