"""Builds the choice problem: a node for each op, boundary value and hub, and reshard costs on the edges."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from funcpar.core.meta import Meta
from funcpar.ir.graph import RECOMPUTE
from funcpar.planner.memory import Holds, lifetimes
from funcpar.planner.menus import Menu, Menus, Shared
from funcpar.planner.ports import Branch, Layouts, Port, grow, legs
from funcpar.planner.request import Request
from funcpar.planner.slack import Slack, slacks
from funcpar.planner.solver import Hold, Problem
from funcpar.rules.reshard import Routes, Step


class Choices:
    """The problem, and what its nodes and states stand for. Its nodes are in the order of the program."""

    def __init__(self, request: Request, shared: Shared | None = None) -> None:
        self.request, self._graph, self._shared = request, request.graph, shared or Shared()
        self.limited = request.memory_limit < math.inf
        self._menus = Menus(request, self._shared)
        self._costs: dict[int, np.ndarray] = {}
        self._edges: dict[tuple[int, int], np.ndarray] = {}
        self.sources: dict[int, Port] = {}
        self.ops: list[tuple[int, Menu]] = []
        self.outputs: list[Port] = []
        self.trees: dict[int, list[Branch]] = {}
        self.routes: dict[int, Routes] = {}
        self._connect(self._add_users())
        self.problem = Problem(self._costs, self._edges, holds=self._holds(), limit=request.memory_limit)

    def _add(self, costs: np.ndarray) -> int:
        self._costs[len(self._costs)] = costs
        return len(self._costs) - 1

    def _port(self, layouts: Layouts) -> Port:
        return Port(self._add(self._shared.get(len(layouts), lambda: np.zeros(len(layouts)))), layouts)

    def _source(self, value: int) -> Port:
        if value not in self.sources:
            self.sources[value] = self._port(self._menus.of_value(value, self.request.inputs[value]))
        return self.sources[value]

    def _add_users(self) -> dict[int, list[tuple[str, Branch]]]:
        graph, partial = self._graph, set[int]()
        users: dict[int, list[tuple[str, Branch]]] = defaultdict(list)
        born, _, reads = lifetimes(graph)
        for number, node in enumerate(graph.nodes):
            for value in node.operands:
                self._source(value)
            menu = self._menus.of_node(
                number, frozenset(i for i, v in enumerate(node.operands) if v in partial)
            )
            self.ops.append((at := self._add(menu.costs), menu))
            for value, layouts in zip(node.operands, menu.operands):
                users[value].append((node.phase, Branch(Port(at, layouts), number, reads[number])))
            self.sources.update(
                (value, Port(at, layouts)) for value, layouts in zip(node.results, menu.results)
            )
            partial.update(itertools.compress(node.results, menu.sums))
        for value in range(graph.inputs):
            self._source(value)
        for value, (pin, like) in zip(graph.outputs, self.request.outputs, strict=True):
            port = self._port(self._menus.of_value(value, pin)) if pin or like is None else self.sources[like]
            self.outputs.append(port)
            at = born[value] if value >= graph.inputs else len(graph.nodes)
            users[value].append((graph.phase_at(at), Branch(port, at, at + 1)))
        return users

    def _hub(self, source: Port, branches: Sequence[Branch]) -> Port:
        menus = {id(port.layouts): port.layouts for port in (source, *(branch.port for branch in branches))}
        intern = self._shared.intern
        return self._port(
            self._shared.get(("hub", *menus), lambda: intern(dict.fromkeys(itertools.chain(*menus.values()))))
        )

    def _connect(self, users: dict[int, list[tuple[str, Branch]]]) -> None:
        values = self._graph.values
        once = (menu for node, (_, menu) in zip(self._graph.nodes, self.ops) if node.phase != RECOMPUTE)
        slack = slacks(self.request, sum(menu.quickest for menu in once))
        ends: dict[tuple[Meta, Slack | None], dict[int, Layouts]] = defaultdict(dict)
        for value, its_users in users.items():
            ports = self.sources[value], *(user.port for _, user in its_users)
            ends[values[value], slack.get(value)].update((id(port.layouts), port.layouts) for port in ports)
        shared = {}
        for (meta, its_slack), menus in ends.items():
            make = functools.partial(
                Routes,
                meta,
                itertools.chain(*menus.values()),
                self.request.grid,
                self.request.hardware,
                functools.partial(self._price, its_slack),
            )
            shared[meta, its_slack] = self._shared.get((meta, its_slack, frozenset(menus)), make)
        for value, its_users in users.items():
            source = self.sources[value]
            routes = self.routes[value] = shared[values[value], slack.get(value)]
            self.trees[value] = grow(
                its_users, functools.partial(self._hub, source), self.limited, value < self._graph.inputs
            )
            for before, after in legs(source, self.trees[value]):
                costs = functools.partial(routes.costs, before.layouts, after.layouts)
                self._join(
                    before.node,
                    after.node,
                    self._shared.get((routes, id(before.layouts), id(after.layouts)), costs),
                )

    def _join(self, u: int, v: int, costs: np.ndarray) -> None:
        if u == v:  # an input that comes back as its own result
            self._costs[u] = self._costs[u] + costs.diagonal()
            return
        pair, table = (
            ((u, v), costs) if u < v else ((v, u), self._shared.get(("T", id(costs)), lambda: costs.T))
        )
        if (other := self._edges.get(pair)) is not None:
            table = self._shared.get(("+", id(other), id(table)), functools.partial(np.add, other, table))
        self._edges[pair] = table

    def _price(self, slack: Slack | None, step: Step, time: float) -> float:
        time = time if slack is None else slack.price(step, time, self.request)
        return time + 1e3 if self.request.stay and step.joins else time

    def _holds(self) -> list[Hold]:
        if not self.limited:
            return []
        holds = Holds(self.request, self._shared)
        values = (
            holds.of_value(value, port, self.trees.get(value, [])) for value, port in self.sources.items()
        )
        outputs = map(holds.of_output, self._graph.outputs, self.outputs)
        copies = [
            holds.of_callers_copies(value, self.sources[value], count)
            for value, count in self.request.copies_of_inputs.items()
        ] + [
            holds.of_callers_copies(self._graph.outputs[at], self.outputs[at], count)
            for at, count in self.request.copies_of_outputs.items()
        ]
        return list(itertools.chain(*values, *outputs, copies))
