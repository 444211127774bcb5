"""Defines what the planner is asked: a graph, a mesh, and the layouts of the graph's inputs and outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid
from funcpar.core.spec import Pin, resolve
from funcpar.core.turns import with_turns
from funcpar.errors import PlanError
from funcpar.ir.graph import Graph

MAX_AXES = 4
MAX_RANKS = 1 << 20


class Output(NamedTuple):
    """Says which layout an output must have. With neither field set, the planner chooses."""

    pin: Pin | None = None
    like: int | None = None
    """The input whose layout it takes, if it has no pin."""


@dataclass(frozen=True, eq=False)
class Request:
    """Holds all that one search depends on.

    Where the pin of an input or an output leaves a choice, or there is no pin, the planner picks a layout
    that a DTensor can hold.
    """

    graph: Graph
    grid: Grid
    hardware: Hardware
    inputs: tuple[Pin | None, ...]
    outputs: tuple[Output, ...]
    axis_names: tuple[str, ...] = ()
    """The names of the mesh's axes, which the pins of the graph's nodes refer to."""
    memory_limit: float = math.inf
    keeps_splits: bool = False
    """Whether ops must follow the pinned splits and only reduce, even where moving values is quicker."""
    donated: tuple[int, ...] = ()
    """The inputs whose memory may be reused once the update begins."""
    may_donate: bool = True
    """Whether the caller has any way to donate inputs, for errors."""
    copies_of_inputs: Mapping[int, int] = field(default_factory=dict)
    copies_of_outputs: Mapping[int, int] = field(default_factory=dict)
    """By position, how many more tensors of that size and layout the caller holds throughout the call, such
    as an optimizer's moments. They count against the limit, but are no part of the schedule or its peak."""
    microbatches: int | None = 1
    """How many slices of the batch run one after another. None leaves all loops to the planner."""
    limit_with_loops: Callable[[Graph], int] | None = None
    """If the limit leaves room for the graph's largest buffer, the limit for a graph that slices that."""
    unlikely_cotangents: frozenset[int] = frozenset()
    """The positions of the cotangents that backward will probably not be given. The memory limit covers
    them. The predicted peak counts them only during forward, when a loop still holds the last call's
    results, which have the same size."""

    def for_graph(self, graph: Graph) -> "Request":
        """Returns the request for the graph with recomputed ops, merged nodes or loops."""
        limit = self.limit_with_loops(graph) if self.limit_with_loops and graph.loops else self.memory_limit
        grid = with_turns(self.grid, graph.turns)
        return dataclasses.replace(self, graph=graph, grid=grid, memory_limit=limit)

    @functools.cached_property
    def pins(self) -> dict[int, Pin]:
        """The pin of each value that a pinned node makes."""
        return resolve_pins(self.graph, self.axis_names, self.grid)


def resolve_pins(graph: Graph, axis_names: Sequence[str], grid: Grid) -> dict[int, Pin]:
    """Checks each pinned node's spec against the mesh, and returns the pins by the nodes' results."""
    pins = {}
    for node in graph.nodes:
        if node.pin is not None:
            (value,) = node.results
            shape = graph.values[value].shape
            pins[value] = resolve(node.pin, shape, axis_names, grid, "The spec given to constrain")
    return pins


def check_size(grid: Grid) -> None:
    """Raises `PlanError` if the mesh is too large to plan for."""
    axes = len([size for size in grid if size > 1])
    if axes > MAX_AXES:
        raise PlanError(
            f"The mesh has {axes} axes larger than 1, but the limit is {MAX_AXES}: an op's strategies grow "
            "exponentially with them. Merge axes that have the same links."
        )
    if math.prod(grid) > MAX_RANKS:
        raise PlanError(
            f"The mesh has {math.prod(grid):,} ranks, but the limit is {MAX_RANKS:,}. Use smaller axes."
        )
