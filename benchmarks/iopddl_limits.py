"""Solves a contest problem under other limits on memory, and compares with HiGHS's integer program.

    python benchmarks/iopddl_limits.py FILE [--seconds 120]

FILE is as for `iopddl.py`. Each limit is a multiple of the smallest peak that any choice has. The integer
program is written here from the contest's own terms, and shares no code with funcpar's solver. HiGHS gets
`--seconds` for each limit; with 0, its figures are taken from the results file.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.iopddl import FORBIDDEN, Contest, as_problem, read
from benchmarks.measuring import RESULTS, write_results
from funcpar.planner.solver import solve

FACTORS = (1.002, 1.005, 1.01, 1.02, 1.3, 1.6, 2, 4, 10)


def with_funcpar(contest: Contest) -> dict[str, Any]:
    started = time.process_time()
    answer = solve(as_problem(contest))
    choice = [answer.choice[u] for u in range(len(contest.costs))]
    peak = contest.peak(choice)
    cost = contest.cost(choice) if peak <= contest.limit else None
    return {"cost": cost, "bound": answer.bound, "peak": peak, "cpu seconds": time.process_time() - started}


def with_highs(contest: Contest, seconds: float) -> dict[str, Any]:
    """Solves the program that has a variable for each state, and for each pair of states of an edge."""
    first = np.cumsum([0, *map(len, contest.costs)])
    costs = np.concatenate([*contest.costs, *(table.ravel() for _, _, table in contest.edges)])
    equations = [dict.fromkeys(range(first[u], first[u + 1]), 1) for u in range(len(contest.costs))]
    totals = [1] * len(equations)
    next_pair = first[-1]
    for u, v, table in contest.edges:
        pairs = next_pair + np.arange(table.size).reshape(table.shape)
        next_pair += table.size
        for node, pairs_by_state in ((u, pairs), (v, pairs.T)):
            for state, its_pairs in enumerate(pairs_by_state):
                equations.append(dict.fromkeys(its_pairs.tolist(), 1) | {first[node] + state: -1})
                totals.append(0)
    usages = []
    for moment in sorted({start for start, _ in contest.intervals}):
        live = [u for u, (start, end) in enumerate(contest.intervals) if start <= moment < end]
        usages.append(
            {first[u] + s: size / contest.limit for u in live for s, size in enumerate(contest.usages[u])}
        )

    def matrix(rows: list[dict[int, Any]]) -> Any:
        places = [(row, column) for row, entries in enumerate(rows) for column in entries]
        values = [value for entries in rows for value in entries.values()]
        return sparse.csr_array((values, tuple(zip(*places))), (len(rows), len(costs)))

    result = optimize.milp(
        np.where(costs < FORBIDDEN, costs, 0),
        constraints=[
            optimize.LinearConstraint(matrix(equations), totals, totals),
            optimize.LinearConstraint(matrix(usages), ub=1),
        ],
        integrality=np.arange(len(costs)) < first[-1],
        bounds=optimize.Bounds(0, costs < FORBIDDEN),
        options={"time_limit": seconds, "mip_rel_gap": 1e-3},
    )
    return {"cost": result.fun, "bound": result.mip_dual_bound, "is infeasible": result.status == 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    contest = read(options.file)
    least_peak = with_funcpar(contest._replace(limit=1))["peak"]
    earlier = {} if options.seconds else json.loads((RESULTS / "iopddl_limits.json").read_text())["results"]
    results = {}
    for factor in FACTORS:
        name, limit = str(factor), int(factor * least_peak)
        if earlier:
            limit = earlier[name]["limit"]
        tight = contest._replace(limit=limit)
        peer = earlier[name]["HiGHS"] if earlier else with_highs(tight, options.seconds)
        results[name] = {"limit": limit, "funcpar": with_funcpar(tight), "HiGHS": peer}
        print(name, json.dumps(results[name]), flush=True)
    write_results("iopddl_limits", results)


if __name__ == "__main__":
    main()
