"""Solves a small problem exactly, with its limit on memory, as an integer program for HiGHS."""

from typing import NamedTuple

import numpy as np

from funcpar.planner.solver.elimination import restrict
from funcpar.planner.solver.packed import Packed, offsets

_MOST_BRANCHES = 200
_MOST_SECONDS = 10
"""HiGHS can spend minutes on a program before its first branch, and only the clock can limit that."""
_OPTIMAL, _TIME_LIMIT, _INFEASIBLE = 0, 1, 2  # statuses of scipy's `milp`


class Solved(NamedTuple):
    """The best choice that the integer program found, if any, and its lower bound."""

    choice: np.ndarray | None
    bound: float
    """It holds only among the given states, and is infinite if no choice among them fits."""
    timed_out: bool


def count_variables(packed: Packed, states: list[np.ndarray]) -> int:
    """Returns about how many variables the integer program over these states has."""
    sizes = np.array([len(each) for each in states])
    u, v = sizes[packed.u], sizes[packed.v]
    return int(np.where(packed.u == packed.v, u, u * v)[(u > 1) & (v > 1)].sum())


def solve_exactly(
    packed: Packed, states: list[np.ndarray], times: np.ndarray, scale: float, cost_limit: float
) -> Solved:
    """Finds the best choice among these states that fits at these times, within a limit on branching.

    There is one variable for each state and each allowed pair of states. `scale` is the size of the costs
    that matter, and a term that costs more than `cost_limit` is forbidden.
    """
    from scipy import optimize, sparse  # here, to keep `import funcpar` quick

    sizes = np.array([len(each) for each in states])
    first, node_count = offsets(sizes), len(states)

    # For each term, `columns` lists its variables, and `kept` the entries of its table that they stand for.
    # A term with only one state at an end uses the variables of the other end.
    # `entries` are the constraints' rows, columns and coefficients. The first rows pick one state a node.
    columns, costs, kept = [], [], []
    entries: list[tuple[np.ndarray, np.ndarray, np.ndarray | float]]
    entries = [(np.repeat(np.arange(node_count), sizes), np.arange(first[-1]), 1.0)]
    equations, variable_count = node_count, first[-1]
    for u, v, table_index, weight in zip(packed.u, packed.v, packed.table_index, packed.weight):
        table = restrict(packed.tables.arrays[table_index], states[u], states[v], u == v)
        if u == v or 1 in table.shape:
            kept.append(np.arange(table.size))
            columns.append(first[u if sizes[v] == 1 else v] + kept[-1])
        else:
            kept.append(np.flatnonzero(table <= cost_limit))
            columns.append(variable_count + np.arange(len(kept[-1])))
            variable_count += len(kept[-1])
            # A state is taken exactly if one of its pairs is.
            for node, pair_states in zip((u, v), np.divmod(kept[-1], sizes[v])):
                entries.append((equations + pair_states, columns[-1], 1.0))
                entries.append((equations + np.arange(sizes[node]), np.arange(*first[node : node + 2]), -1.0))
                equations += sizes[node]
        costs.append(weight * table.ravel()[kept[-1]])
    objective = np.bincount(np.concatenate(columns), np.concatenate(costs), variable_count)
    allowed = objective <= cost_limit

    # One inequality for each time. The least that a hold can take comes off the capacity.
    capacity = packed.capacity[times].copy()
    byte_unit = np.abs(packed.capacity).max(initial=0) / 1e4 or 1.0
    starts, ends = np.searchsorted(times, packed.holds.start), np.searchsorted(times, packed.holds.end)
    memory: dict[tuple[int, int, int], np.ndarray] = {}
    for term, table_index, start, end in zip(packed.holds.term, packed.holds.table_index, starts, ends):
        if start < end and len(kept[term]):
            u, v = packed.u[term], packed.v[term]
            hold_sizes = restrict(packed.tables.arrays[table_index], states[u], states[v], u == v).ravel()[
                kept[term]
            ]
            capacity[start:end] -= hold_sizes.min()
            memory[term, start, end] = memory.get((term, start, end), 0) + hold_sizes - hold_sizes.min()
    for (term, start, end), hold_sizes in memory.items():
        rows = equations + np.arange(start, end).repeat(len(hold_sizes))
        entries.append(
            (rows, np.tile(columns[term], end - start), np.tile(hold_sizes / byte_unit, end - start))
        )

    values = np.concatenate([np.broadcast_to(value, len(rows)) for rows, _, value in entries])
    all_rows = np.concatenate([rows for rows, _, _ in entries])
    all_columns = np.concatenate([variables for _, variables, _ in entries])
    totals = np.zeros(equations)
    totals[:node_count] = 1
    cost_unit = scale / 1e6 or 1.0
    result = optimize.milp(
        np.where(allowed, objective / cost_unit, 0),
        constraints=optimize.LinearConstraint(
            sparse.csr_array((values, (all_rows, all_columns)), (equations + len(times), variable_count)),
            np.concatenate([totals, np.full(len(times), -np.inf)]),
            np.concatenate([totals, capacity / byte_unit]),
        ),
        integrality=np.arange(variable_count) < first[-1],
        bounds=optimize.Bounds(0, np.where(allowed, 1.0, 0.0)),
        options={"node_limit": _MOST_BRANCHES, "time_limit": _MOST_SECONDS, "mip_rel_gap": 0},
    )
    timed_out = result.status == _TIME_LIMIT
    if result.x is None:
        return Solved(None, np.inf if result.status == _INFEASIBLE else -np.inf, timed_out)
    choice = np.array(
        [each[result.x[offset : offset + len(each)].argmax()] for each, offset in zip(states, first)]
    )
    bound = packed.costs(choice).sum() if result.status == _OPTIMAL else result.mip_dual_bound * cost_unit
    return Solved(choice, bound, timed_out)
