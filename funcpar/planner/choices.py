"""States a request as the solver's problem: nodes that each take one state, and costs on nodes and edges.

There is a node for each op, for each input and output, and for each hub of a value's tree (see `ports.py`).
An op's states are its strategies, and cost their compute time. An edge costs the reshard between two layouts.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from funcpar.core.meta import Meta
from funcpar.ir.regions import region_of_each_node
from funcpar.planner.memory import Lifetimes, MemoryEstimate
from funcpar.planner.options import OpOptions, OptionFinder
from funcpar.planner.overlap import Guess, OverlapBudget, overlap_budgets, step_price
from funcpar.planner.ports import Branch, Layouts, Port, Reader, build_tree, tree_edges
from funcpar.planner.request import Request
from funcpar.planner.solver import Hold, Problem
from funcpar.planner.tables import TableCache
from funcpar.rules.reshard import RESHARDS, Routes

_PROHIBITIVE_SECONDS = 1e3


class OpChoice(NamedTuple):
    """The node of the problem that stands for one op, and the options that its states stand for."""

    node: int
    options: OpOptions


class _RouteKind(NamedTuple):
    """All that decides what a value's reshards cost."""

    meta: Meta
    budget: OverlapBudget | None
    turns: int
    """How often they run in a call."""


class Choices:
    """Holds the solver's problem, and what its nodes and states stand for in the graph."""

    def __init__(self, request: Request, tables: TableCache, affordable_work: float, guess: Guess) -> None:
        self.request, self._graph, self._tables, self._guess = request, request.graph, tables, guess
        self.is_limited = request.memory_limit < math.inf
        self._finder = OptionFinder(request, tables, affordable_work)
        self.is_pruned, self.listing_work = self._finder.pruning is not None, self._finder.listing_work
        self._lifetimes = Lifetimes(request)
        self._node_costs: dict[int, np.ndarray] = {}
        self._edge_costs: dict[tuple[int, int], np.ndarray] = {}
        self.sources: dict[int, Port] = {}
        """Where each value is made."""
        self.ops: list[OpChoice] = []
        self.outputs: list[Port] = []
        self.trees: dict[int, list[Branch]] = {}
        """For each value that is read, the branches that lead from its source to its readers."""

        readers = self._add_ops_and_boundary()
        self.routes = self._find_routes(readers)
        """For each value that is read, the reshards between the layouts that it may have."""
        for value, its_readers in readers.items():
            self._add_tree(value, its_readers)
        holds = self._memory_holds() if self.is_limited else []
        self.problem = Problem(self._node_costs, self._edge_costs, holds=holds, limit=request.memory_limit)

    @property
    def cost_floor(self) -> float:
        """A bound on the cost that also holds for the strategies that were pruned."""
        return sum(op.options.cost_floor for op in self.ops)

    def _add_ops_and_boundary(self) -> dict[int, list[Reader]]:
        """Adds their nodes in the order of the program, and returns the readers of each value."""
        graph = self._graph
        regions = region_of_each_node(graph)
        readers: dict[int, list[Reader]] = defaultdict(list)
        may_be_partial: set[int] = set()
        for number, node in enumerate(graph.nodes):
            for value in node.operands:
                self._add_input_if_new(value)
            partial = frozenset(index for index, value in enumerate(node.operands) if value in may_be_partial)
            options = self._finder.of_node(number, partial)
            op_node = self._add_node(self._op_costs(number, options))
            self.ops.append(OpChoice(op_node, options))
            end = self._lifetimes.end_of_reading(number)
            for value, layouts in zip(node.operands, options.operands):
                readers[value].append(Reader(regions[number], Branch(Port(op_node, layouts), number, end)))
            for value, layouts in zip(node.results, options.results):
                self.sources[value] = Port(op_node, layouts)
            may_be_partial.update(itertools.compress(node.results, options.may_be_partial_sum))
        for value in range(graph.input_count):
            self._add_input_if_new(value)
        for value, (pin, like) in zip(graph.outputs, self.request.outputs, strict=True):
            if pin is None and like is not None:
                port = self.sources[like]
            else:
                port = self._add_port(self._finder.of_value(value, pin))
            self.outputs.append(port)
            # An output goes to its last layout as soon as it is made.
            time = self._lifetimes.starts[value] if value >= graph.input_count else len(graph.nodes)
            readers[value].append(Reader(regions[time], Branch(port, time, time + 1)))
        return readers

    def _op_costs(self, number: int, options: OpOptions) -> np.ndarray:
        costs = options.costs
        if not self._guess.is_host_bound or not costs.any():
            return costs
        turns = 1 if self._graph.nodes[number].in_time is None else self._graph.turns
        launching = turns * self.request.hardware.host_time
        return self._tables.get(("at least", launching, id(costs)), lambda: np.maximum(costs, launching))

    def _add_node(self, costs: np.ndarray) -> int:
        node = len(self._node_costs)
        self._node_costs[node] = costs
        return node

    def _add_port(self, layouts: Layouts) -> Port:
        """Adds a node whose states are these layouts, and cost nothing."""
        costs = self._tables.get(("zeros", len(layouts)), lambda: np.zeros(len(layouts)))
        return Port(self._add_node(costs), layouts)

    def _add_input_if_new(self, value: int) -> None:
        if value not in self.sources:
            self.sources[value] = self._add_port(self._finder.of_value(value, self.request.inputs[value]))

    def _add_hub(self, source: Port, branches: Sequence[Branch]) -> Port:
        """Adds a node that may take any layout that the source or one of the branches may."""
        ports = [source, *(branch.port for branch in branches)]
        layouts_by_id = {id(port.layouts): port.layouts for port in ports}

        def union() -> Layouts:
            return self._tables.intern(dict.fromkeys(itertools.chain(*layouts_by_id.values())))

        return self._add_port(self._tables.get(("hub", *layouts_by_id), union))

    def _find_routes(self, readers: Mapping[int, list[Reader]]) -> dict[int, Routes]:
        """Returns each value's routes. Values of one kind share theirs."""
        request, graph = self.request, self._graph
        op_times = [
            op.options.least_cost / (1 if node.in_time is None else graph.turns)
            for node, op in zip(graph.nodes, self.ops)
        ]
        budgets = overlap_budgets(request, self._guess, op_times)
        group_of = {
            value: _RouteKind(
                graph.values[value], budgets.get(value), graph.turns if value in graph.loop_of_value else 1
            )
            for value in readers
        }
        endpoints: dict[Meta, dict[int, Layouts]] = defaultdict(dict)
        for value, its_readers in readers.items():
            ports = [self.sources[value], *(reader.branch.port for reader in its_readers)]
            endpoints[graph.values[value]].update((id(port.layouts), port.layouts) for port in ports)
        quickest = {}
        for meta, layouts_by_id in endpoints.items():
            layouts = itertools.chain(*layouts_by_id.values())
            make = functools.partial(Routes, meta, layouts, request.grid, request.hardware)
            quickest[meta] = self._tables.get((meta, *layouts_by_id), make)
        routes = {}
        for kind in dict.fromkeys(group_of.values()):
            unpriced = quickest[kind.meta]
            price = functools.partial(_price, request, self._guess, kind)
            key = unpriced, kind, self._guess.is_host_bound
            routes[kind] = self._tables.get(key, functools.partial(unpriced.priced, price))
        return {value: routes[group] for value, group in group_of.items()}

    def _add_tree(self, value: int, readers: Sequence[Reader]) -> None:
        source, routes = self.sources[value], self.routes[value]
        add_hub = functools.partial(self._add_hub, source)
        self.trees[value] = build_tree(readers, add_hub, self.is_limited, value < self._graph.input_count)
        for parent, child in tree_edges(source, self.trees[value]):
            make = functools.partial(routes.costs, parent.layouts, child.layouts)
            costs = self._tables.get((routes, id(parent.layouts), id(child.layouts)), make)
            self._add_edge(parent.node, child.node, costs)

    def _add_edge(self, first: int, second: int, costs: np.ndarray) -> None:
        if first == second:  # an input that comes back as its own result
            self._node_costs[first] = self._node_costs[first] + costs.diagonal()
            return
        if first > second:
            first, second = second, first
            costs = self._tables.get(("transposed", id(costs)), costs.transpose)
        earlier = self._edge_costs.get((first, second))
        if earlier is not None:
            costs = self._tables.get(
                ("sum", id(earlier), id(costs)), functools.partial(np.add, earlier, costs)
            )
        self._edge_costs[first, second] = costs

    def _memory_holds(self) -> list[Hold]:
        request, graph = self.request, self._graph
        estimate = MemoryEstimate(request, self._lifetimes, self._tables)
        holds: list[Hold] = []
        for value, source in self.sources.items():
            holds += estimate.of_value(value, source, self.trees.get(value, []))
        for value, port in zip(graph.outputs, self.outputs):
            holds += estimate.of_output(value, port)
        for value, count in request.copies_of_inputs.items():
            holds.append(estimate.of_callers_copies(value, self.sources[value], count))
        for position, count in request.copies_of_outputs.items():
            holds.append(estimate.of_callers_copies(graph.outputs[position], self.outputs[position], count))
        return holds


def _price(
    request: Request,
    guess: Guess,
    kind: _RouteKind,
    step_kind: str,
    axes: tuple[int, ...],
    time: float,
    packing: float,
) -> float:
    price = kind.turns * step_price(request, guess, kind.budget, step_kind, axes, time, packing)
    if request.keeps_splits and RESHARDS[step_kind].collective in ("all_gather", "all_to_all"):
        price += _PROHIBITIVE_SECONDS
    return price
