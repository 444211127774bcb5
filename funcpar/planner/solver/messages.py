"""Bounds the cost from below by sequential tree-reweighted message passing (TRW-S).

Each end of an edge has a message: a cost for each state, which is added to its node and taken from its edge.
That changes the cost of no choice, so the sum of every node's and edge's minimum is a bound. A sweep moves
cost along the graph to raise it. It visits a level at a time, where a level is a set of nodes with no edge
between them. A state's *excess* is by how much its cost, with its messages, lies above its node's minimum.

Edge `e` has the end `2 * e` at its node `u`, and `2 * e + 1` at `v`. So `end ^ 1` is the opposite end.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from funcpar.planner.solver.effort import Effort
from funcpar.planner.solver.folding import distances
from funcpar.planner.solver.packed import Packed, offsets, spans

_LARGE_TABLE = 2_500
"""A table with more entries gets a NumPy call of its own. Smaller ones are copied into one batch."""
_CALL_WORK = 2_000
"""The work that one NumPy call counts as, in entries."""
_MOST_SWEEPS = 40
_PERTURBATION_ROUNDS, _PERTURBATION = 5, 0.3


class _EndGroup:
    """Those ends at a level's nodes whose edges all lead to earlier levels, or all to later ones.

    `starts` and `lengths` place each end's message in the array of all messages, where this group's are
    adjacent. `is_small` marks the ends whose tables are batched, which come first.
    """

    def __init__(
        self, ends: np.ndarray, starts: np.ndarray, lengths: np.ndarray, is_small: np.ndarray
    ) -> None:
        self.span = slice(0, 0)
        if len(ends):
            self.span = slice(starts[ends[0]], starts[ends[-1]] + lengths[ends[-1]])
        batch = ends[is_small[ends]]
        self._batch = batch.tolist()
        self._batch_span = slice(self.span.start, self.span.start + lengths[batch].sum())
        # Each row of a batched table meets the whole message at the opposite end.
        widths = np.repeat(lengths[batch ^ 1], lengths[batch])
        self._sources = spans(np.repeat(starts[batch ^ 1], lengths[batch]), widths)
        self._rows = offsets(widths)[:-1]

        def message_span(end: int) -> slice:
            return slice(starts[end], starts[end] + lengths[end])

        self._single = ends[~is_small[ends]].tolist()
        self._spans = [(message_span(end), message_span(end ^ 1)) for end in self._single]
        self.tables: list[np.ndarray] = []
        self.calls = 4 + len(self._single)

    def load(self, edges: list[np.ndarray]) -> None:
        """Takes each edge's table of costs, turned so that its rows are the states at this group's end."""

        def turned(end: int) -> np.ndarray:
            return edges[end // 2].T if end % 2 else edges[end // 2]

        self._flat = np.concatenate([np.zeros(0), *(turned(end).ravel() for end in self._batch)])
        self.tables = [turned(end) for end in self._single]

    def collect(self, messages: np.ndarray) -> None:
        """Sets these ends' messages to all the cost that their edges can spare."""
        if self._batch:
            sums = messages.take(self._sources)
            np.subtract(self._flat, sums, out=sums)
            np.minimum.reduceat(sums, self._rows, out=messages[self._batch_span])
        for table, (target, source) in zip(self.tables, self._spans):
            np.minimum.reduce(table - messages[source], 1, out=messages[target])


class _Level(NamedTuple):
    """Nodes with no edge between them, which a sweep can therefore update together."""

    state_counts: np.ndarray
    starts: np.ndarray
    """Where each node's states start among the level's."""
    states: slice
    """The level's part of the arrays that have an entry for each state."""
    ends: slice
    """The level's part of the array of messages."""
    to_earlier: _EndGroup
    to_later: _EndGroup


class Messages:
    """The messages on every edge of a problem. Where a folded edge stands for many, they are for one copy."""

    def __init__(self, packed: Packed, effort: Effort) -> None:
        self._packed, self._effort = packed, effort
        node_count = len(packed.state_counts)
        # States are stored level by level, so that each level's are one slice.
        level = _node_levels(packed)
        self._order = np.argsort(level, kind="stable")
        self._state_starts = np.empty(node_count, np.intp)
        self._state_starts[self._order] = offsets(packed.state_counts[self._order])[:-1]

        # These arrays have an entry for each end.
        node = np.stack([packed.u[node_count:], packed.v[node_count:]], 1).ravel()
        ends, weight = np.arange(len(node)), np.repeat(packed.weight[node_count:], 2)
        # Folding can join a node to itself, and then the edge leaves by one end and arrives by the other.
        turn = 2 * level[node] + ends % 2
        leads_later = turn < turn[ends ^ 1]
        self._lengths = lengths = packed.state_counts[node]
        is_small = lengths * lengths[ends ^ 1] <= _LARGE_TABLE
        group = 2 * level[node] + np.where(leads_later, 1, 0)
        order = np.lexsort((~is_small, group))
        self._message_starts = np.empty(len(node), np.intp)
        self._message_starts[order] = offsets(lengths[order])[:-1]

        # These have an entry for each state of each end.
        self._messages = np.zeros(lengths.sum())
        self._weights = np.repeat(weight[order], lengths[order])
        edges_ahead = np.bincount(node[leads_later], weight[leads_later], node_count)
        edges_behind = np.bincount(node[~leads_later], weight[~leads_later], node_count)
        most_edges = np.maximum(edges_ahead, edges_behind)
        self._shares = np.repeat(1 / np.maximum(most_edges[node[order]], 1), lengths[order])
        """The share of its node's excess that a sweep hands on to the edge."""
        self._targets = spans(self._state_starts[node[order]], lengths[order])
        """The place of the entry's state within its level, once the loop below has shifted it."""

        self._levels: list[_Level] = []
        groups = np.split(order, offsets(np.bincount(group, minlength=2 * level.max() + 2))[1:-1])
        done = 0
        for i, nodes in enumerate(np.split(self._order, offsets(np.bincount(level))[1:-1])):
            to_earlier = _EndGroup(groups[2 * i], self._message_starts, lengths, is_small)
            to_later = _EndGroup(groups[2 * i + 1], self._message_starts, lengths, is_small)
            starts, first = offsets(packed.state_counts[nodes]), self._state_starts[nodes[0]]
            span = slice(done, max(done, to_earlier.span.stop, to_later.span.stop))
            done = span.stop
            self._targets[span] -= first
            states = slice(first, first + starts[-1])
            self._levels.append(
                _Level(packed.state_counts[nodes], starts[:-1], states, span, to_earlier, to_later)
            )
        self._excess = np.zeros(packed.state_counts.sum())
        self._groups = [group for each in self._levels for group in (each.to_earlier, each.to_later)]
        self._sweep_work = packed.entries + _CALL_WORK * sum(group.calls for group in self._groups)

    def load(self, tables: list[np.ndarray]) -> None:
        """Takes a new table of costs for each term, and keeps the messages as they are."""
        weights = np.repeat(self._packed.weight[self._order], self._packed.state_counts[self._order])
        self._costs = weights * np.concatenate([tables[u] for u in self._order.tolist()])
        edges = tables[len(self._order) :]
        for group in self._groups:
            group.load(edges)
        self._effort.spend(self._sweep_work)

    def unload(self) -> None:
        """Lets go of the large tables, to make room for others."""
        for group in self._groups:
            group.tables.clear()

    def inherit(self, other: "Messages", edges: np.ndarray) -> None:
        """Starts each edge `e` from the messages of `other`'s edge `edges[e]`."""
        sources = other._message_starts.reshape(-1, 2)[edges].ravel()
        self._messages[spans(self._message_starts, self._lengths)] = other._messages[
            spans(sources, self._lengths)
        ]

    def sweep(self, forward: bool, share: float = 1.0) -> float:
        """Passes once over the levels, and returns the lower bound.

        Each node collects cost from the edges that the sweep has passed, and hands `share` of its excess on
        to the others.
        """
        bound = 0.0
        for level in self._levels if forward else reversed(self._levels):
            if forward:
                incoming, outgoing = level.to_earlier, level.to_later
            else:
                incoming, outgoing = level.to_later, level.to_earlier
            incoming.collect(self._messages)
            costs, sent = self._costs[level.states], self._messages[level.ends] * self._weights[level.ends]
            belief = costs + np.bincount(self._targets[level.ends], sent, len(costs))
            lowest = np.minimum.reduceat(belief, level.starts)
            bound += lowest.sum()
            excess = np.subtract(belief, lowest.repeat(level.state_counts), out=self._excess[level.states])
            span = outgoing.span
            self._messages[span] -= (share * excess).take(self._targets[span]) * self._shares[span]
        self._effort.spend(self._sweep_work)
        return float(bound)

    def ascend(self, tolerance: float, capacity_price: float) -> float:
        """Sweeps back and forth until two rounds raise the bound by less than the share `tolerance`.

        Returns the bound less `capacity_price`, the price of all the memory that the limit allows. That is a
        bound for the problem with the limit.
        """
        bounds: list[float] = []
        while len(bounds) < _MOST_SWEEPS:
            self.sweep(forward=True)
            bounds.append(self.sweep(forward=False))
            if len(bounds) == 1 and bounds[0] < 0:
                self._messages[:] = 0  # messages that were made for very different costs are worse than none
                continue
            if self._effort.used > 1 and len(bounds) > _MOST_SWEEPS // 4:
                break
            scale = max(bounds[-1] - capacity_price, capacity_price / 10)
            if len(bounds) > 2 and bounds[-1] - bounds[-3] <= tolerance * scale:
                break
        return bounds[-1] - capacity_price

    def excess(self) -> np.ndarray:
        """Returns the excess of every node's states, in the order of the nodes.

        A choice that takes a state costs at least its excess more than the bound from before the last sweep.
        """
        return self._excess[spans(self._state_starts, self._packed.state_counts)]

    def collected(self) -> list[np.ndarray]:
        """Returns each end's message as it was, in the last backward sweep, before excess was handed on."""
        messages = self._messages.copy()
        for level in self._levels:
            span = level.to_earlier.span
            messages[span] += self._excess[level.states][self._targets[span]] * self._shares[span]
        return [
            messages[start : start + length]
            for start, length in zip(self._message_starts.tolist(), self._lengths.tolist())
        ]

    def sent(self, edge: int) -> list[np.ndarray]:
        """Returns the messages at the edge's two ends: first at `u`, then at `v`."""
        return [
            self._messages[self._message_starts[end] :][: self._lengths[end]]
            for end in (2 * edge, 2 * edge + 1)
        ]

    @contextlib.contextmanager
    def perturbed(self, rng: np.random.Generator) -> Iterator[None]:
        """Within the block, the messages are those of costs that are randomly pushed towards a decision.

        Each round adds a growing random part of each state's excess to its cost. That breaks ties and near
        ties.
        """
        saved = self._messages.copy(), self._costs.copy(), self._excess.copy()
        for step in range(1, _PERTURBATION_ROUNDS + 1):
            self._costs += _PERTURBATION * step * self._excess * rng.random(len(self._excess))
            self.sweep(forward=True)
            self.sweep(forward=False)
        yield
        self._messages, self._costs, self._excess = saved


def _node_levels(packed: Packed) -> np.ndarray:
    """Returns each node's level. Breadth-first order gives few, wide levels, yet one sweep crosses the
    graph."""
    order = np.argsort(distances(packed.neighbours, packed.state_counts > 0), kind="stable")
    level = [-1] * len(order)
    for u in order.tolist():
        level[u] = 1 + max((level[v] for v in packed.neighbours[u]), default=-1)
    return np.array(level)
