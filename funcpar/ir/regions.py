"""Divides a graph into regions: stretches of consecutive nodes that make up one pass or one update.

A plain training step has three regions: forward, backward and update. A step that accumulates gradients has a
forward and a backward region for each microbatch. What is made for one pass belongs to its region:

- where memory is short, a gathered copy of a value serves the readers in one region;
- a recomputed value serves the one backward region that its node stands in;
- donated arguments are given up at the start of the last update region.
"""

import itertools
from typing import NamedTuple

from funcpar.core.hardware import Hardware
from funcpar.core.kernel_time import under_load
from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Graph, Node


class Region(NamedTuple):
    """One occurrence of a forward pass, a backward pass or an update."""

    kind: str
    """`FORWARD`, `BACKWARD` or `UPDATE`. Recomputation is part of the backward region that needs it."""
    nodes: range
    """The numbers of its nodes in the graph."""


def regions_of(graph: Graph) -> list[Region]:
    """Returns the graph's regions in order. A graph without nodes has one, which is empty."""
    regions = []
    start = 0
    for kind, nodes in itertools.groupby(graph.nodes, _region_kind):
        stop = start + len(list(nodes))
        regions.append(Region(kind, range(start, stop)))
        start = stop
    return regions or [Region(FORWARD, range(0))]


def stretches_of_one_phase(graph: Graph, region: Region) -> list[Region]:
    """Cuts a region wherever the phase changes. The parts of a backward region that recompute get the kind
    `RECOMPUTE`."""
    stretches = []
    for phase, group in itertools.groupby(region.nodes, lambda number: graph.nodes[number].phase):
        numbers = list(group)
        stretches.append(Region(phase, range(numbers[0], numbers[-1] + 1)))
    return stretches


def region_of_each_node(graph: Graph) -> list[Region]:
    """Returns each node's region. The last region is repeated once more, for the graph's return."""
    regions = regions_of(graph)
    return [region for region in regions for _ in region.nodes] + regions[-1:]


def backward_regions(graph: Graph) -> list[Region]:
    return [region for region in regions_of(graph) if region.kind == BACKWARD]


def hardware_running(graph: Graph, hardware: Hardware) -> Hardware:
    """Returns the hardware as it runs this graph. A call with a backward pass trains, and so never rests."""
    return under_load(hardware) if backward_regions(graph) else hardware


def commit_region(graph: Graph) -> Region | None:
    """Returns the region from whose start the program may overwrite donated arguments.

    Until then a failure, such as an index out of range, must cost the caller nothing. A graph without an
    update has no such region, and may overwrite them from its start.
    """
    updates = [region for region in regions_of(graph) if region.kind == UPDATE]
    return updates[-1] if updates else None


def _region_kind(node: Node) -> str:
    return BACKWARD if node.phase == RECOMPUTE else node.phase
