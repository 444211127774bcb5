"""Finds when each tensor of a straight-line program is alive, and how many bytes are alive at each step.

This is the only model of liveness. It applies to any sequence of steps that read and write numbered tensors:
to a graph's nodes before any layout is chosen, and to the actions of a timeline, for which it is exact.
A view allocates nothing, and keeps the tensor that it was taken from alive.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from funcpar.ir.graph import Graph


class Access(NamedTuple):
    """The tensors, by number, that one step of a program reads and writes."""

    reads: Sequence[int]
    writes: Sequence[int]
    is_view: bool = False
    """Whether what it writes shares the memory of the first tensor that it reads."""


class Liveness(NamedTuple):
    """Says, for each tensor by number, whose memory it uses and during which steps it is needed."""

    owner: list[int]
    """The tensor that allocated its memory: itself, unless it is a view."""
    made_at: list[int]
    """The step that writes it, or 0 for an input."""
    last_use: list[int]
    """The last step that touches it or any view of it, or -1 for an input that none does."""


@dataclass(slots=True)
class Allocation:
    """Bytes that are in use from the step `first` to the step `last`, both included."""

    size: int
    first: int
    last: int
    value: int = -1
    """The graph's value that they are held for, where that is of interest."""
    tensors: Sequence[int] = ()
    """The tensors of a timeline whose sizes decide its own."""


def find_liveness(steps: Sequence[Access], tensor_count: int) -> Liveness:
    """Returns the liveness of the tensors. It is for the caller to keep inputs and outputs alive longer."""
    owner = list(range(tensor_count))
    made_at = [0] * tensor_count
    last_use = [-1] * tensor_count
    for number, (reads, writes, is_view) in enumerate(steps):
        for tensor in reads:
            last_use[tensor] = number
        for tensor in writes:
            made_at[tensor] = last_use[tensor] = number
            if is_view:
                owner[tensor] = owner[reads[0]]
    for reads, writes, is_view in reversed(steps):
        if is_view:
            for view in writes:
                last_use[reads[0]] = max(last_use[reads[0]], last_use[view])
    return Liveness(owner, made_at, last_use)


def liveness_of(graph: Graph, within: range | None = None) -> Liveness:
    """Returns the liveness of a graph's values, with one step for each node.

    If `within` is given, only those nodes count, and the first of them is step 0. The graph must then
    have no loops.
    """
    nodes = graph.nodes if within is None else graph.nodes[within.start : within.stop]
    steps = [Access(node.operands, node.results, node.is_view) for node in nodes]
    for loop in graph.loops:  # What enters a loop is needed until its last turn is over.
        made = {value for number in loop.nodes for value in nodes[number].results}
        entering = {value for number in loop.nodes for value in nodes[number].operands} - made
        last = steps[loop.nodes[-1]]
        steps[loop.nodes[-1]] = last._replace(reads=[*last.reads, *entering])
    liveness = find_liveness(steps, len(graph.values))
    for loop in graph.loops:  # What leaves it exists from its first.
        for value in (value for number in loop.nodes for value in nodes[number].results):
            if liveness.owner[value] == value and liveness.last_use[value] >= loop.nodes.stop:
                liveness.made_at[value] = loop.nodes.start
    return liveness


def bytes_in_use(allocations: Iterable[Allocation], step_count: int) -> list[int]:
    """Returns the total size of the allocations that are in use at each step."""
    changes = [0] * (step_count + 1)
    for allocation in allocations:
        changes[allocation.first] += allocation.size
        changes[allocation.last + 1] -= allocation.size
    return list(itertools.accumulate(changes[:-1]))
