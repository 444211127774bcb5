"""States a problem as a linear program, in which a node may take a mixture of its states, and solves that.

There is a *column*, or variable, for each state and for each allowed pair of states of an edge.
"""

from typing import Any, NamedTuple

import numpy as np

from funcpar.planner.solver.effort import Effort
from funcpar.planner.solver.elimination import restrict
from funcpar.planner.solver.packed import Packed, offsets

_CALL_WORK, _COLUMN_WORK, _PIVOT_WORK = 2_500_000, 2_500, 2
"""The work of calling HiGHS, of each column that it is given, and of each column in each pivot."""
_TERM_WORK = 40_000
"""The work of adding one term to the program."""
_OPTIMAL, _INFEASIBLE = 0, 2  # statuses of scipy's `linprog`
_FEW_TIMES = 12
"""With no more times than this, the program has the limit at all of them from the start."""
_ROUNDING = 1e-6


class Mixture(NamedTuple):
    """The best solution of a linear program."""

    shares: np.ndarray
    """The value of each column. Those of one node, or of one edge, add up to 1."""
    bound: float
    """Its cost. No choice among the columns costs less."""
    excess: np.ndarray
    """For each column, the least by which a choice that takes it costs more than `bound`."""
    prices: np.ndarray
    """What one more byte at each time would save."""


def count_columns(packed: Packed, states: list[np.ndarray]) -> int:
    """Returns about how many columns the program over these states has."""
    sizes = np.array([len(each) for each in states])
    u, v = sizes[packed.u], sizes[packed.v]
    return int(np.where(packed.u == packed.v, u, u * v)[(u > 1) & (v > 1)].sum())


class LinearProgram:
    """The program over some states of each node. It has the limit at a few times, and gains more as needed.

    Args:
        times: The times at which the limit is expected to bind.
        cost_limit: A term that costs more is forbidden.
    """

    def __init__(
        self, packed: Packed, states: list[np.ndarray], times: np.ndarray, cost_limit: float, effort: Effort
    ) -> None:
        self._packed, self._states, self._effort = packed, states, effort
        self._sizes = np.array([len(each) for each in states])
        self._first = offsets(self._sizes)
        self._times = np.arange(len(packed.capacity)) if len(packed.capacity) <= _FEW_TIMES else times
        self._term_columns: list[np.ndarray] = []
        self._term_entries: list[np.ndarray] = []
        """For each term, its columns, and the entries of its restricted table that they stand for."""
        self._add_terms(cost_limit)
        self._add_holds()
        self.allowed = self._costs <= cost_limit
        """Marks the columns that a choice may take."""
        effort.spend(_TERM_WORK * (len(packed.u) + len(packed.holds.term)))

    def solve(self, is_open: np.ndarray, cost_unit: float) -> Mixture | float:
        """Returns the best mixture of the marked columns, or else only a bound on the cost of any.

        That bound is infinite if no mixture fits, and minus infinity if the effort ran out.
        """
        from scipy import optimize  # here, to keep `import funcpar` quick

        columns = np.flatnonzero(is_open)
        if not len(columns):
            return np.inf
        byte_unit = np.abs(self._packed.capacity).max(initial=0) / 1e4 or 1.0
        pivot_work = _PIVOT_WORK * len(columns)
        result = optimize.linprog(
            self._costs[columns] / cost_unit,
            self._usage_rows(self._times)[:, columns] / byte_unit,
            self._capacity[self._times] / byte_unit,
            self._equations[:, columns],
            self._totals,
            method="highs-ds",
            options={"maxiter": int(np.clip(self._effort.left / pivot_work, 1, 1e9))},
        )
        self._effort.spend(_CALL_WORK + _COLUMN_WORK * len(columns) + pivot_work * result.nit)
        if result.status != _OPTIMAL:
            return np.inf if result.status == _INFEASIBLE else -np.inf
        shares, excess, prices = np.zeros(len(is_open)), np.zeros(len(is_open)), np.zeros(len(self._capacity))
        shares[columns] = np.where(result.x > _ROUNDING, result.x, 0)
        excess[columns] = result.lower.marginals * cost_unit
        prices[self._times] = -result.ineqlin.marginals * cost_unit / byte_unit
        return Mixture(shares, result.fun * cost_unit, excess, prices)

    def limit_fullest_time(self, mixture: Mixture) -> bool:
        """Adds the limit at the time at which the mixture is furthest over it. Returns whether it did."""
        usage = self._packed.holds.over_time(self._hold_sizes @ mixture.shares, len(self._capacity))
        overflow = usage - self._capacity - _ROUNDING * np.abs(self._packed.capacity)
        overflow[self._times] = 0
        if overflow.max(initial=0) <= 0:
            return False
        self._times = np.append(self._times, overflow.argmax())
        return True

    def rent(self, prices: np.ndarray) -> np.ndarray:
        """Returns what the memory of each column costs at these prices."""
        return self._hold_sizes.T @ self._packed.hold_prices(prices)

    def choice(self, scores: np.ndarray) -> np.ndarray:
        """Returns the choice in which each node takes the state whose column has the highest score."""
        count = self._first[-1]
        ranked = np.lexsort((-scores[:count], self.owners[:count]))
        return np.concatenate(self._states)[ranked[self._first[:-1]]]

    def _table(self, term: int, table_index: int) -> np.ndarray:
        u, v = self._packed.u[term], self._packed.v[term]
        return restrict(self._packed.tables.arrays[table_index], self._states[u], self._states[v], u == v)

    def _add_terms(self, cost_limit: float) -> None:
        """Makes the columns, their costs and the equations. The first equations pick one state a node."""
        packed, sizes, first = self._packed, self._sizes, self._first
        owners = [np.repeat(np.arange(len(sizes)), sizes)]
        entries = [(owners[0], np.arange(first[-1]), np.ones(first[-1]))]
        costs, row_count, column_count = [], len(sizes), first[-1]
        for term, (u, v) in enumerate(zip(packed.u, packed.v)):
            table = self._table(term, packed.table_index[term])
            if u == v or 1 in table.shape:  # it can use the columns of one node
                kept = np.arange(table.size)
                columns = first[u if sizes[v] == 1 else v] + kept
            else:
                kept = np.flatnonzero(table <= cost_limit)
                columns = column_count + np.arange(len(kept))
                column_count += len(kept)
                owners.append(np.full(len(kept), term))
                # A state is taken exactly if one of its pairs is.
                for node, pair_states in zip((u, v), np.divmod(kept, sizes[v])):
                    own = np.arange(sizes[node])
                    entries.append((row_count + pair_states, columns, np.ones(len(kept))))
                    entries.append((row_count + own, first[node] + own, -np.ones(len(own))))
                    row_count += sizes[node]
            self._term_columns.append(columns)
            self._term_entries.append(kept)
            costs.append(packed.weight[term] * table.ravel()[kept])
        self.owners = np.concatenate(owners)
        """For each column, the term of the node or the edge that it belongs to."""
        self._costs = np.bincount(np.concatenate(self._term_columns), np.concatenate(costs), column_count)
        self._equations = _sparse(entries, (row_count, column_count))
        self._totals = (np.arange(row_count) < len(sizes)).astype(float)

    def _add_holds(self) -> None:
        """Makes the matrix of each hold's bytes by column. The least that it takes comes off the capacity."""
        holds = self._packed.holds
        entries, least = [], np.zeros(len(holds.term))
        for hold in np.flatnonzero(holds.start < holds.end):
            term = holds.term[hold]
            sizes = self._table(term, holds.table_index[hold]).ravel()[self._term_entries[term]]
            if len(sizes):
                least[hold] = sizes.min()
                entries.append((np.full(len(sizes), hold), self._term_columns[term], sizes - least[hold]))
        self._hold_sizes = _sparse(entries, (len(least), len(self._costs)))
        self._capacity = self._packed.capacity - holds.over_time(least, len(self._packed.capacity))

    def _usage_rows(self, times: np.ndarray) -> Any:
        """Returns a sparse matrix of the bytes that each column holds at each of these times."""
        from scipy import sparse

        holds = self._packed.holds
        is_live = (holds.start <= times[:, None]) & (times[:, None] < holds.end)
        return sparse.csc_array(sparse.csr_array(is_live.astype(float)) @ self._hold_sizes)


def _sparse(entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]], shape: tuple[int, int]) -> Any:
    """Returns the matrix that has these rows, columns and values."""
    from scipy import sparse

    if not entries:
        return sparse.csc_array(shape)
    rows, columns, values = map(np.concatenate, zip(*entries))
    return sparse.csc_array((values, (rows, columns)), shape)
