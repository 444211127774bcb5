"""Approximates memory for the search, which must price choices before there is a timeline to measure.

Lifetimes come from the graph's liveness, and a time is a node's number. The approximation leaves out results
that overwrite an operand, kernels' scratch space, and small copies. `solutions.py` checks each answer
against the timeline's ledger, which is exact.
"""

import math
from collections.abc import Iterator

import numpy as np

from funcpar.core.meta import Meta
from funcpar.core.spec import Pin
from funcpar.ir.liveness import Allocation, bytes_in_use, liveness_of
from funcpar.ir.regions import commit_region
from funcpar.ir.schedule import Schedule
from funcpar.planner.ports import Branch, Layouts, Port
from funcpar.planner.request import Request
from funcpar.planner.solver import Hold
from funcpar.planner.tables import TableCache
from funcpar.rules.in_place import IN_PLACE
from funcpar.rules.reshard import local_bytes

_SMALL_SHARE_OF_LIMIT, _FEW_NODES = 1e-3, 8
"""A copy that is smaller than the first and lives no longer than the second is left to the exact check."""


class Lifetimes:
    """Says when each value of a request's graph is made, and the time before which it must not be freed."""

    def __init__(self, request: Request) -> None:
        graph = self._graph = request.graph
        liveness = liveness_of(graph)
        self.end_of_call = len(graph.nodes) + 1
        self.starts = liveness.made_at
        self.ends = [last_use + 1 for last_use in liveness.last_use]
        self.ends[: graph.input_count] = [self.end_of_call] * graph.input_count  # the caller keeps them
        region = commit_region(graph)
        commit = max([region.nodes.start if region else 0, *(loop.nodes.stop for loop in graph.loops)])
        for value in set(request.donated) - set(graph.outputs):
            last_use = liveness.last_use[value]
            # If its last reader works in place, that reader's result takes its memory over.
            is_overwritten = last_use >= 0 and graph.nodes[last_use].call.op in IN_PLACE
            self.ends[value] = max(last_use if is_overwritten else last_use + 1, commit, 1)

    def end_of_reading(self, number: int) -> int:
        """Returns until when a node needs its operands. A view needs them for as long as it lives itself."""
        node = self._graph.nodes[number]
        if node.is_view and node.results:
            return max(self.ends[value] for value in node.results)
        return number + 1


def peak_if_divided(request: Request, ranks: int) -> int:
    """Returns the peak if every unpinned value were split over this many ranks, and never gathered."""
    graph, lifetimes = request.graph, Lifetimes(request)
    last_time = lifetimes.end_of_call - 1

    def least_bytes(value: int, pin: Pin | None) -> int:
        meta = graph.values[value]
        if pin is None or ranks == 1:
            return graph.bytes_in_turn(value) // ranks
        free_ranks = math.prod(request.grid[axis] for axis in pin.free)
        return local_bytes(meta, pin.layout, request.grid) // free_ranks

    def until_last_use(value: int, pin: Pin | None) -> Allocation:
        return Allocation(least_bytes(value, pin), lifetimes.starts[value], lifetimes.ends[value] - 1)

    allocations = [until_last_use(value, pin) for value, pin in enumerate(request.inputs)]
    outputs = dict(zip(graph.outputs, request.outputs))
    for node in graph.nodes:
        if not node.is_view:
            allocations += [until_last_use(value, None) for value in node.results if value not in outputs]
    for value, (pin, like) in outputs.items():
        if pin is None and like is not None:
            pin = request.inputs[like]
        if value >= graph.input_count:
            allocations.append(Allocation(least_bytes(value, pin), lifetimes.starts[value] + 1, last_time))

    callers_copies = 0
    for value, count in request.copies_of_inputs.items():
        callers_copies += count * least_bytes(value, request.inputs[value])
    for position, count in request.copies_of_outputs.items():
        callers_copies += count * least_bytes(graph.outputs[position], request.outputs[position].pin)
    return callers_copies + max(bytes_in_use(allocations, lifetimes.end_of_call))


def reserved_bytes(request: Request, schedule: Schedule) -> int:
    """Returns what the caller's copies of inputs and outputs take, in the layouts that the schedule gives."""
    copies = [(schedule.inputs[position], count) for position, count in request.copies_of_inputs.items()]
    copies += [(schedule.outputs[position], count) for position, count in request.copies_of_outputs.items()]
    return sum(
        count * local_bytes(request.graph.values[slot.value], slot.layout, request.grid)
        for slot, count in copies
    )


class MemoryEstimate:
    """States memory as the solver's `Hold`s: tables of bytes by choice, each held for a span of time."""

    def __init__(self, request: Request, lifetimes: Lifetimes, tables: TableCache) -> None:
        self._graph, self._grid, self._limit = request.graph, request.grid, request.memory_limit
        self._lifetimes, self._tables = lifetimes, tables
        self._views = {value for node in request.graph.nodes if node.is_view for value in node.results}

    def of_value(self, value: int, source: Port, branches: list[Branch]) -> Iterator[Hold]:
        """Yields the memory of a value in the layout in which it is made, and of its copies in others."""
        meta = self._graph.values[value]
        start, end = self._lifetimes.starts[value], self._lifetimes.ends[value]
        owns_memory = value not in self._views
        has_one_hub = len(branches) == 1 and bool(branches[0].branches)
        if owns_memory and has_one_hub and value >= self._graph.input_count:
            # The value moves into its hub's layout, and its first layout is then freed.
            (hub,) = branches
            moved = hub.start + 1
            yield self._at_port(meta, hub.port, moved, end)
            yield from self._copies(meta, source, hub._replace(end=moved))
            end = moved
        else:
            for branch in branches:
                yield from self._copies(meta, source, branch)
        if owns_memory:
            yield self._at_port(meta, source, start, end)

    def of_output(self, value: int, port: Port) -> Iterator[Hold]:
        """Yields the memory of an output in the layout in which it is returned."""
        if value >= self._graph.input_count:
            start = self._lifetimes.starts[value] + 1
            yield self._at_port(self._graph.values[value], port, start, self._lifetimes.end_of_call)

    def of_callers_copies(self, value: int, port: Port, count: int) -> Hold:
        """Returns the memory of `count` tensors like this input or output, which the caller holds."""
        sizes = self._sizes(self._graph.values[value], port.layouts)
        scaled = self._tables.get(("times", count, id(sizes)), lambda: count * sizes)
        return Hold((port.node,), scaled, 0, self._lifetimes.end_of_call)

    def _at_port(self, meta: Meta, port: Port, start: int, end: int) -> Hold:
        return Hold((port.node,), self._sizes(meta, port.layouts), start, end)

    def _copies(self, meta: Meta, parent: Port, branch: Branch) -> Iterator[Hold]:
        port, start, end, children = branch
        is_large = meta.nbytes >= _SMALL_SHARE_OF_LIMIT * self._limit
        if port.node != parent.node and (is_large or end - start > _FEW_NODES):
            copy, staging = self._reshard_sizes(meta, parent.layouts, port.layouts)
            if is_large:
                yield Hold((parent.node, port.node), staging, start, start + 1)
            yield Hold((parent.node, port.node), copy, start, end)
        for child in children:
            yield from self._copies(meta, port, child)

    def _sizes(self, meta: Meta, layouts: Layouts) -> np.ndarray:
        def make() -> np.ndarray:
            return np.array([local_bytes(meta, layout, self._grid) for layout in layouts], float)

        return self._tables.get(("sizes", meta, id(layouts)), make)

    def _reshard_sizes(self, meta: Meta, sources: Layouts, targets: Layouts) -> tuple[np.ndarray, np.ndarray]:
        """Returns two matrices of bytes by source and target: the copy's, and its collective's buffer's."""

        def make() -> tuple[np.ndarray, np.ndarray]:
            numbers = {layout: number for number, layout in enumerate(targets)}
            source_numbers = _column([numbers.get(layout, -1) for layout in sources])
            differs = source_numbers != np.array([numbers[layout] for layout in targets])
            source_sizes, target_sizes = self._sizes(meta, sources)[:, None], self._sizes(meta, targets)
            is_partial = _column([bool(layout.partial) for layout in sources])
            communicates = differs & ((target_sizes >= source_sizes) | is_partial)
            staging = np.maximum(source_sizes, target_sizes)
            if meta.sum_dtype:  # a sum is sent in that dtype
                is_sum = _column([layout.monoid == "sum" for layout in sources])
                staging = np.where(is_sum, staging * meta.sum_dtype.itemsize / meta.dtype.itemsize, staging)
            return np.where(differs, target_sizes, 0.0), np.where(communicates, staging, 0.0)

        return self._tables.get(("copies", meta, id(sources), id(targets)), make)


def _column(items: list[int]) -> np.ndarray:
    return np.array(items)[:, None]
