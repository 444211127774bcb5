"""Runs funcpar's solver on a problem from the ASPLOS / EuroSys 2025 contest on intra-operator parallelism.

    python benchmarks/iopddl.py FILE [--record NAME]

FILE is one of the problems at https://github.com/google/iopddl, as plain or gzipped JSON. The last line that
is printed is the strategy of each node, as a JSON list. The exit status is 1 if that does not fit the limit.
`--record B` also writes the figures to benchmarks/results/iopddl.json, under that name.
"""

import argparse
import gzip
import itertools
import json
import math
import sys
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.measuring import RESULTS, write_results
from funcpar.planner.solver import Hold, Problem, solve

FORBIDDEN = 10**18


class Contest(NamedTuple):
    """A contest problem. Its numbers stay integers, since their sums are beyond what a float holds
    exactly."""

    costs: list[np.ndarray]
    usages: list[np.ndarray]
    intervals: list[tuple[int, int]]
    edges: list[tuple[int, int, np.ndarray]]
    limit: float

    def cost(self, choice: list[int]) -> int:
        nodes = sum(int(costs[state]) for costs, state in zip(self.costs, choice))
        return nodes + sum(int(costs[choice[u], choice[v]]) for u, v, costs in self.edges)

    def peak(self, choice: list[int]) -> int:
        steps: Counter[int] = Counter()
        for (start, end), usages, state in zip(self.intervals, self.usages, choice):
            if start < end:
                steps[start] += int(usages[state])
                steps[end] -= int(usages[state])
        return max(itertools.accumulate(steps[moment] for moment in sorted(steps)), default=0)


def read(path: Path) -> Contest:
    """Reads a contest problem, or raises a `ValueError` that says what is wrong with the file."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        document = json.loads(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it cannot be read ({error}).") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}).") from None
    del data

    def columns(group: str, *names: str) -> list[list[Any]]:
        found = []
        for name in names:
            try:
                found.append(document["problem"][group][name])
            except (KeyError, TypeError):
                raise ValueError(f"it has no problem.{group}.{name}.") from None
            if not isinstance(found[-1], list) or len(found[-1]) != len(found[0]):
                raise ValueError(
                    f"problem.{group}.{name} must be a list with one entry for each of the {group}."
                )
        return found

    seen: dict[bytes, np.ndarray] = {}

    def integers(values: Any, name: str, length: int | None = None) -> np.ndarray:
        try:
            array = np.array(values)
        except ValueError:
            array = np.zeros(0)
        if array.dtype.kind != "i" or array.ndim != 1 or array.min() < 0:
            raise ValueError(f"problem.{name} must be a list of integers from 0 to 2**63 - 1, and not empty.")
        if length not in (None, len(array)):
            raise ValueError(f"problem.{name} has {len(array)} entries, but must have {length}.")
        content = array.tobytes()  # equal tables share one array
        return seen.setdefault(content, np.frombuffer(content, array.dtype))

    contest = Contest([], [], [], [], math.inf)
    for i, (costs, usages, interval) in enumerate(zip(*columns("nodes", "costs", "usages", "intervals"))):
        contest.costs.append(integers(costs, f"nodes.costs[{i}]"))
        contest.usages.append(integers(usages, f"nodes.usages[{i}]", len(costs)))
        contest.intervals.append(tuple(integers(interval, f"nodes.intervals[{i}]", 2).tolist()))
    for i, (ends, costs) in enumerate(zip(*columns("edges", "nodes", "costs"))):
        u, v = integers(ends, f"edges.nodes[{i}]", 2).tolist()
        if max(u, v) >= len(contest.costs):
            raise ValueError(
                f"problem.edges.nodes[{i}] names node {max(u, v)}, but there are {len(contest.costs)}."
            )
        shape = len(contest.costs[u]), len(contest.costs[v])
        contest.edges.append((u, v, integers(costs, f"edges.costs[{i}]", math.prod(shape)).reshape(shape)))
    limit = document["problem"].get("usage_limit")
    if limit is not None and (type(limit) is not int or not 0 <= limit < 2**63):
        raise ValueError(f"problem.usage_limit must be an integer from 0 to 2**63 - 1, but is {limit!r}.")
    return contest._replace(limit=math.inf if limit is None else limit)


def as_problem(contest: Contest) -> Problem:
    """Restates a contest problem for the solver. Repeated edges are summed, and times lose their gaps."""
    converted: dict[tuple[int, tuple[int, ...]], np.ndarray] = {}

    def floats(costs: np.ndarray) -> np.ndarray:
        if (key := (costs.ctypes.data, costs.shape)) not in converted:
            converted[key] = np.where(costs >= FORBIDDEN, np.inf, costs)
        return converted[key]

    nodes = {u: floats(costs) for u, costs in enumerate(contest.costs)}
    edges: dict[tuple[int, int], np.ndarray] = {}
    for u, v, costs in contest.edges:
        if u == v:
            nodes[u] = nodes[u] + floats(costs).diagonal()
        else:
            ends, table = ((u, v), floats(costs)) if u < v else ((v, u), floats(costs).T)
            edges[ends] = edges[ends] + table if ends in edges else table
    times = {moment: i for i, moment in enumerate(sorted({*itertools.chain(*contest.intervals)}))}
    holds = [
        Hold((u,), usages, times[start], times[end])
        for u, (usages, (start, end)) in enumerate(zip(contest.usages, contest.intervals))
    ]
    return Problem(nodes, edges, holds=holds, limit=contest.limit)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--record", metavar="NAME", help="the problem's name in the results file")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the results file")
    options = parser.parse_args(arguments)
    path, started = options.file, time.process_time()
    try:
        contest = read(path)
    except ValueError as error:
        parser.exit(2, f"{path} is not a contest problem: {error}\n")
    loaded = time.process_time()
    answer = solve(as_problem(contest))
    choice = [answer.choice[u] for u in range(len(contest.costs))]
    peak = contest.peak(choice)
    print(f"problem  {len(contest.costs):,} nodes, {len(contest.edges):,} edges")
    print(f"cost     {contest.cost(choice):,}")
    print(f"bound    {answer.bound:,.0f}")
    print(
        f"peak     {peak:,}, {'within' if peak <= contest.limit else 'OVER'} the limit of {contest.limit:,}"
    )
    print(f"CPU      {loaded - started:.1f} s to read, {time.process_time() - loaded:.1f} s to solve")
    print(json.dumps(choice))
    if options.record:
        figures = {
            "nodes": len(contest.costs),
            "edges": len(contest.edges),
            "cost": contest.cost(choice),
            "bound": answer.bound,
            "peak": peak,
            "limit": None if math.isinf(contest.limit) else contest.limit,
        }
        file = options.results / "iopddl.json"
        earlier = json.loads(file.read_text())["results"] if file.exists() else {}
        write_results("iopddl", earlier | {options.record: figures}, options.results)
    return 1 if peak > contest.limit else 0


if __name__ == "__main__":
    sys.exit(main())
