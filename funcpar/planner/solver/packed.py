"""Stores a problem as flat arrays of numbers, with each distinct table of costs or sizes kept once."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from funcpar.planner.solver.problem import Problem


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the ranges that have these starts and lengths, joined into one array."""
    return np.repeat(starts - offsets(lengths)[:-1], lengths) + np.arange(lengths.sum())


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns where each of these lengths starts if they are laid end to end, and lastly their total."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.intp)


class Tables:
    """Keeps vectors and matrices in one buffer, so that one gather can read an entry from each of many."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self.sizes = np.array([array.size for array in arrays], np.intp)
        self.starts = offsets(self.sizes)
        self.flat = np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)])
        self.arrays = [
            self.flat[start : start + array.size].reshape(array.shape)
            for start, array in zip(self.starts, arrays)
        ]
        self._row_stride = np.array([array.size // len(array) for array in arrays], np.intp)
        self._column_stride = np.array([array.ndim - 1 for array in arrays], np.intp)

    def read(self, table: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Returns one entry of each of the numbered tables. For a vector, the column is ignored."""
        return self.flat[
            self.starts[table] + row * self._row_stride[table] + column * self._column_stride[table]
        ]

    def extremes(self, function: np.ufunc) -> np.ndarray:
        """Returns each table's least entry for `np.minimum`, or its greatest for `np.maximum`."""
        return function.reduceat(self.flat, self.starts[:-1])


class HoldArrays(NamedTuple):
    """The problem's holds of memory, as arrays with one entry for each hold.

    Times are renumbered, so that only those remain at which some choice could pass the limit.
    """

    term: np.ndarray
    """The node or edge whose states decide the hold's size."""
    table_index: np.ndarray
    """The number of the table of its sizes."""
    start: np.ndarray
    end: np.ndarray

    def over_time(self, sizes: np.ndarray, times: int) -> np.ndarray:
        """Returns the bytes held at each of so many times, if the holds have these sizes."""
        changes = np.bincount(self.start, sizes, times + 1) - np.bincount(self.end, sizes, times + 1)
        return changes.cumsum()[:-1]

    def take(self, which: np.ndarray) -> "HoldArrays":
        """Returns the holds that a mask or an array of indices selects."""
        return HoldArrays(*(column[which] for column in self))


@dataclass(frozen=True, eq=False)
class Trial:
    """A choice of states that has been evaluated. Of two trials, the better one compares as less."""

    choice: np.ndarray
    cost: float
    overflow: np.ndarray
    """The bytes by which it is over the limit at each time, which are negative where it is under."""
    forbidden: bool
    """Whether it takes a state or a pair of states whose cost is infinite."""

    @cached_property
    def peak_overflow(self) -> float:
        """The most by which it is over the limit, or 0 if it never is."""
        return float(self.overflow.max(initial=0))

    @property
    def fits(self) -> bool:
        """Whether it is allowed, and always within the limit."""
        return not self.forbidden and self.peak_overflow == 0

    def priced_cost(self, prices: np.ndarray) -> float:
        """Returns the cost if bytes over the limit are paid for at these prices, and bytes under it earn."""
        return self.cost + float(prices @ self.overflow)

    def gap(self, bound: float) -> float:
        """Returns the share of the cost that lies above a lower bound, or 1 if the choice does not fit."""
        if not self.fits:
            return 1.0
        return min(1 - bound / self.cost, 1.0) if bound < self.cost and self.cost else 0.0

    def __lt__(self, other: "Trial") -> bool:
        """Being allowed counts first, then being near to fitting, and then being cheap."""
        mine = self.forbidden, self.peak_overflow, self.cost
        return mine < (other.forbidden, other.peak_overflow, other.cost)


def cheapest(trials: Iterable[Trial], prices: np.ndarray) -> Trial:
    """Returns the trial that costs least at these prices of memory, whether or not it fits."""
    return min(trials, key=lambda trial: trial.priced_cost(prices))


@dataclass(frozen=True, eq=False)
class Packed:
    """A problem as a sum of terms: first one for each node, and then one for each edge.

    Term `i` reads the table numbered `table_index[i]` at the states of the nodes `u[i]` and `v[i]`, which are
    the same node in a node's term. It counts `weight[i]` times, because a folded problem has one term for
    many equal ones. A choice is an array with each node's state.
    """

    tables: Tables
    state_counts: np.ndarray
    """The number of states of each node."""
    u: np.ndarray
    v: np.ndarray
    table_index: np.ndarray
    weight: np.ndarray
    holds: HoldArrays
    capacity: np.ndarray
    """The limit at each time, less the holds that depend on no node."""
    forbidden_cost: float
    """The finite cost that stands for infinity. Every allowed choice costs far less."""

    @cached_property
    def entries(self) -> int:
        """The number of entries in all the terms' tables."""
        return int(self.tables.sizes[self.table_index].sum())

    @cached_property
    def neighbours(self) -> list[list[int]]:
        neighbours: list[list[int]] = [[] for _ in self.state_counts]
        for u, v in zip(self.u.tolist(), self.v.tolist()):
            if u != v:
                neighbours[u].append(v)
                neighbours[v].append(u)
        return neighbours

    @cached_property
    def least_overflow(self) -> np.ndarray:
        """A lower bound on any choice's overflow at each time. If it is ever above zero, nothing fits."""
        return self.extreme_usage(np.minimum) - self.capacity

    def costs(self, choice: np.ndarray) -> np.ndarray:
        """Returns what each term costs under the choice."""
        return self.weight * self.tables.read(self.table_index, choice[self.u], choice[self.v])

    def hold_sizes(self, choice: np.ndarray) -> np.ndarray:
        """Returns the bytes of each hold under the choice."""
        return self.tables.read(
            self.holds.table_index, choice[self.u][self.holds.term], choice[self.v][self.holds.term]
        )

    def overflow(self, choice: np.ndarray) -> np.ndarray:
        """Returns the bytes by which the choice is over the limit at each time."""
        return self.holds.over_time(self.hold_sizes(choice), len(self.capacity)) - self.capacity

    def extreme_usage(self, function: np.ufunc) -> np.ndarray:
        """Returns the bytes at each time if each hold is least (`np.minimum`) or greatest (`np.maximum`)."""
        return self.holds.over_time(
            self.tables.extremes(function)[self.holds.table_index], len(self.capacity)
        )

    def evaluate(self, choice: np.ndarray) -> Trial:
        cost = float(self.costs(choice).sum())
        return Trial(choice, cost, self.overflow(choice), cost >= self.forbidden_cost)

    def hold_prices(self, prices: np.ndarray) -> np.ndarray:
        """Returns what a byte of each hold costs over its lifetime, given a byte's price at each time."""
        total = np.concatenate([[0], prices.cumsum()])
        return total[self.holds.end] - total[self.holds.start]

    def priced_tables(self, prices: np.ndarray) -> list[np.ndarray]:
        """Returns each term's table of costs, with the price of the memory that it holds added.

        The copies that a term stands for hold their memory at different times, so it gets their mean price.
        """
        arrays, hold_prices = self.tables.arrays, self.hold_prices(prices)
        paid = self.holds.take(hold_prices > 0)
        # Holds with the same term and the same table of sizes are added as one.
        pairs, group = np.unique(paid.term * len(arrays) + paid.table_index, return_inverse=True)
        terms, size_tables = np.divmod(pairs, len(arrays))
        mean_prices = np.bincount(group, hold_prices[hold_prices > 0]) / self.weight[terms]
        tables = [arrays[index] for index in self.table_index.tolist()]
        sums: dict[tuple[int, int, float], np.ndarray] = {}  # equal sums share one array
        for term, size_table, price in zip(terms.tolist(), size_tables.tolist(), mean_prices.tolist()):
            key = id(tables[term]), size_table, price
            if key not in sums:
                sums[key] = tables[term] + price * arrays[size_table]
            tables[term] = sums[key]
        return tables


class _TableNumbering:
    """Numbers arrays as it is called with them, and gives equal arrays the same number."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._alive: list[np.ndarray] = []
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, array: np.ndarray) -> int:
        base = array.base
        if isinstance(base, np.ndarray) and _memory_format(base) == _memory_format(array):
            array = base  # transposed twice
        identity = id(array)  # an array that was seen before is not hashed again
        if identity not in self._numbers:
            self._alive.append(array)  # so that no other array gets its id
            plain = np.ascontiguousarray(array, float)
            content = plain.shape, hashlib.sha256(plain.data).digest()
            self._numbers[identity] = self._numbers.setdefault(content, len(self.arrays))
            if self._numbers[identity] == len(self.arrays):
                self.arrays.append(plain)
        return self._numbers[identity]


def _memory_format(array: np.ndarray) -> Hashable:
    return array.shape, array.strides, array.dtype


def pack(problem: Problem) -> Packed:
    """Converts a problem to flat arrays. Nodes are numbered in their order, and the constant is left out."""
    number_of, index = _TableNumbering(), {u: i for i, u in enumerate(problem.nodes)}
    terms = [(i, i, number_of(costs)) for i, costs in enumerate(problem.nodes.values())]
    term_of: dict[tuple[int, ...], int] = {(u,): i for u, i in index.items()}
    for (u, v), costs in problem.edges.items():
        if not costs.flags.c_contiguous:  # a transposed view then shares its base's number
            u, v, costs = v, u, costs.T
        term_of[u, v] = len(terms)
        terms.append((index[u], index[v], number_of(costs)))

    live = [hold for hold in problem.holds if hold.start < hold.end and problem.limit < np.inf]
    capacity = np.full(max((hold.end for hold in live), default=0), float(problem.limit))
    rows = []
    for scope, sizes, start, end in live:
        if not scope:
            capacity[start:end] -= sizes
        elif scope in term_of:
            rows.append((term_of[scope], number_of(sizes), start, end))
        else:
            rows.append((term_of[scope[::-1]], number_of(sizes.T), start, end))

    tables = Tables(number_of.arrays)
    u_nodes, v_nodes, table_index = np.array(terms, np.intp).reshape(-1, 3).T.copy()
    holds = HoldArrays(*np.array(rows, np.intp).reshape(-1, 4).T.copy())
    forbidden = np.isinf(tables.flat)
    tables.flat[forbidden] = 0
    largest = tables.extremes(np.maximum)
    forbidden_cost = 1e3 * float(largest[table_index].sum()) or 1.0
    tables.flat[forbidden] = forbidden_cost
    holds, capacity = _drop_loose_times(holds, largest[holds.table_index], capacity)
    state_counts = tables.sizes[table_index[: len(index)]]
    return Packed(
        tables,
        state_counts,
        u_nodes,
        v_nodes,
        table_index,
        np.ones(len(terms)),
        holds,
        capacity,
        forbidden_cost,
    )


def _drop_loose_times(
    holds: HoldArrays, largest: np.ndarray, capacity: np.ndarray
) -> tuple[HoldArrays, np.ndarray]:
    """Drops the times at which no choice can pass the limit, and renumbers the rest.

    A hold that is left without any time stays, so that repeated blocks still look alike. If no time is left,
    all holds go.
    """
    tight = holds.over_time(largest, len(capacity)) > capacity
    renumbered = offsets(tight)
    holds = holds._replace(start=renumbered[holds.start], end=renumbered[holds.end])
    return holds.take(np.full(len(largest), tight.any())), capacity[tight]
