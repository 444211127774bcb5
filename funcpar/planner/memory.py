"""Memory as the search sees it: what each choice holds, and when. Time counts the graph's nodes."""

import math
from collections.abc import Iterator

import numpy as np

from funcpar.core.layout import Grid
from funcpar.core.meta import Meta
from funcpar.core.spec import Pin
from funcpar.ir.graph import UPDATE, Graph
from funcpar.ir.schedule import Schedule
from funcpar.planner.menus import Shared
from funcpar.planner.ports import Branch, Layouts, Port
from funcpar.planner.request import Request
from funcpar.planner.solver import Hold
from funcpar.rules.in_place import IN_PLACE
from funcpar.rules.reshard import local_bytes

_NEGLIGIBLE, _BRIEF = 1e-3, 8
"""Copies of less than this share of the limit that live for no more than so many ops are left to the
check of the finished schedule."""


def lifetimes(graph: Graph) -> tuple[list[int], list[int], list[int]]:
    """When each value is made, and until when (exclusive) each value and each node's operands must live.

    A view keeps its operand alive for as long as it lives itself.
    """
    born, ends, reads = [0] * len(graph.values), [0] * len(graph.values), [0] * len(graph.nodes)
    for at in reversed(range(len(graph.nodes))):
        node = graph.nodes[at]
        for value in node.results:
            born[value], ends[value] = at, max(ends[value], at + 1)
        reads[at] = max(ends[value] for value in node.results) if node.is_view and node.results else at + 1
        for value in node.operands:
            ends[value] = max(ends[value], reads[at])
    return born, ends, reads


def input_ends(request: Request, ends: list[int]) -> list[int]:
    """Until when each input lives. The caller keeps those that it does not donate."""
    graph = request.graph
    commit = next((at for at, node in enumerate(graph.nodes) if node.phase == UPDATE), 0)
    lives = [len(graph.nodes) + 1] * graph.inputs
    for value in set(request.donated) - set(graph.outputs):
        overwritten = ends[value] > 0 and graph.nodes[ends[value] - 1].call.op in IN_PLACE
        lives[value] = max(ends[value] - overwritten, commit, 1)
    return lives


def peak_if_divided(request: Request, ranks: int) -> float:
    """The peak if every value that is not pinned were split over this many ranks, and never gathered."""
    graph, grid = request.graph, request.grid
    born, ends, _ = lifetimes(graph)
    changes = np.zeros(len(graph.nodes) + 2)

    for value, (pin, end) in enumerate(zip(request.inputs, input_ends(request, ends))):
        changes[0] += (size := _share(graph.values[value], pin, grid, ranks))
        changes[end] -= size
    outputs = dict(zip(graph.outputs, request.outputs))
    for node in graph.nodes:
        for value in node.results:
            size = 0 if node.is_view or value in outputs else graph.values[value].nbytes / ranks
            changes[born[value]] += size
            changes[ends[value]] -= size
    for value, (pin, like) in outputs.items():
        if value >= graph.inputs:
            changes[born[value] + 1] += _share(
                graph.values[value], pin or (None if like is None else request.inputs[like]), grid, ranks
            )
    for value, count in request.copies_of_inputs.items():
        changes[0] += count * _share(graph.values[value], request.inputs[value], grid, ranks)
    for at, count in request.copies_of_outputs.items():
        changes[0] += count * _share(graph.values[graph.outputs[at]], request.outputs[at].pin, grid, ranks)
    return float(changes.cumsum().max())


def reserved_bytes(request: Request, schedule: Schedule) -> int:
    """What the caller's copies of inputs and outputs take, in the layouts that the schedule gives those."""
    values = request.graph.values
    inputs = ((at, schedule.inputs[at].layout, count) for at, count in request.copies_of_inputs.items())
    outputs = (
        (request.graph.outputs[at], schedule.outputs[at].layout, count)
        for at, count in request.copies_of_outputs.items()
    )
    return sum(
        count * local_bytes(values[value], layout, request.grid)
        for value, layout, count in (*inputs, *outputs)
    )


def _share(meta: Meta, pin: Pin | None, grid: Grid, ranks: int) -> float:
    if pin is None or ranks == 1:
        return meta.nbytes / ranks
    return local_bytes(meta, pin.layout, grid) / math.prod(grid[axis] for axis in pin.free)


class Holds:
    """Turns each value's tree of layouts into the solver's holds. Equal tables are one object."""

    def __init__(self, request: Request, shared: Shared) -> None:
        self._graph, self._grid, self._limit = request.graph, request.grid, request.memory_limit
        self._born, self._ends, _ = lifetimes(request.graph)
        self._views = {value for node in request.graph.nodes if node.is_view for value in node.results}
        self._end = len(request.graph.nodes) + 1
        self._ends[: request.graph.inputs] = input_ends(request, self._ends)
        self._shared = shared

    def of_value(self, value: int, source: Port, branches: list[Branch]) -> Iterator[Hold]:
        meta, is_input = self._graph.values[value], value < self._graph.inputs
        owns, end = value not in self._views, self._ends[value]
        if owns and not is_input and len(branches) == 1 and branches[0].branches:
            # The value moves into its hub's layout, and the first one is freed.
            (hub,) = branches
            yield self._own(meta, hub.port, hub.start + 1, end)
            yield from self._copies(meta, source, hub._replace(end=hub.start + 1))
            end = hub.start + 1
        else:
            for branch in branches:
                yield from self._copies(meta, source, branch)
        if owns:
            yield self._own(meta, source, self._born[value], end)

    def of_output(self, value: int, port: Port) -> Iterator[Hold]:
        if value >= self._graph.inputs:
            yield self._own(self._graph.values[value], port, self._born[value] + 1, self._end)

    def of_callers_copies(self, value: int, port: Port, count: int) -> Hold:
        sizes = self._sizes(self._graph.values[value], port.layouts)
        scaled = self._shared.get(("times", count, id(sizes)), lambda: count * sizes)
        return Hold((port.node,), scaled, 0, self._end)

    def _own(self, meta: Meta, port: Port, start: int, end: int) -> Hold:
        return Hold((port.node,), self._sizes(meta, port.layouts), start, end)

    def _copies(self, meta: Meta, parent: Port, branch: Branch) -> Iterator[Hold]:
        port, start, end, branches = branch
        if port.node != parent.node and meta.nbytes >= _NEGLIGIBLE * self._limit:
            copy, buffer = self._pair(meta, parent.layouts, port.layouts)
            yield Hold((parent.node, port.node), buffer, start, start + 1)
            yield Hold((parent.node, port.node), copy, start, end)
        elif port.node != parent.node and end - start > _BRIEF:
            yield Hold(
                (parent.node, port.node), self._pair(meta, parent.layouts, port.layouts)[0], start, end
            )
        for child in branches:
            yield from self._copies(meta, port, child)

    def _sizes(self, meta: Meta, layouts: Layouts) -> np.ndarray:
        def make() -> np.ndarray:
            return np.array([local_bytes(meta, layout, self._grid) for layout in layouts], float)

        return self._shared.get(("sizes", meta, id(layouts)), make)

    def _pair(self, meta: Meta, before: Layouts, after: Layouts) -> tuple[np.ndarray, np.ndarray]:
        """The copy's bytes, and those of the buffer of the collective that makes it."""

        def make() -> tuple[np.ndarray, np.ndarray]:
            numbers = {layout: i for i, layout in enumerate(after)}
            differs = np.array([numbers.get(x, -1) for x in before])[:, None] != np.array(
                [numbers[x] for x in after]
            )
            old, new = self._sizes(meta, before)[:, None], self._sizes(meta, after)
            talks = (new >= old) | np.array([bool(layout.partial) for layout in before])[:, None]
            buffer = np.maximum(old, new)
            if meta.sum_dtype:  # a sum is sent in that dtype
                sums = np.array([layout.monoid == "sum" for layout in before])[:, None]
                buffer = np.where(sums, buffer * meta.sum_dtype.itemsize / meta.dtype.itemsize, buffer)
            return differs * new, differs * talks * buffer

        return self._shared.get(("copies", meta, id(before), id(after)), make)
