import gzip
import json

import pytest

from benchmarks import iopddl

HUGE = 2**53


def contest(**changes):
    """Node 0 must take 1, and the limit keeps nodes 1 and 2 from both taking 1. Node 3 holds nothing."""
    nodes = {
        "costs": [[10**18, HUGE + 1], [900, 0, 5_000], [700, 0], [4]],
        "usages": [[0, 1], [1, 5, 1], [1, 5], [99]],
        "intervals": [[0, 10**12], [3, 8], [7, 9], [5, 5]],
    }
    edges = {
        "nodes": [[0, 1], [1, 0], [2, 1], [2, 2]],
        "costs": [[0, 0, 0, 1, 2, 3], [0, 10, 0, 20, 0, 30], [0, 100, 0, 0, 0, 10**18], [6, 0, 0, 8]],
    }
    fields = {"nodes": nodes, "edges": edges, "usage_limit": 7}
    for name, value in changes.items():
        group, _, field = name.partition("__")
        fields[group] = fields[group] | {field: value} if field else value
    return json.dumps({"problem": fields}).encode()


def run(tmp_path, data):
    (tmp_path / "problem").write_bytes(data)
    return iopddl.main([str(tmp_path / "problem")])


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_the_last_line_is_the_choice_and_the_cost_is_exact(tmp_path, capsys, encode):
    assert run(tmp_path, encode(contest())) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    choice = json.loads(last)
    totals = {(1, 1, 0, 0): 700 + 2 + 20 + 100 + 6, (1, 0, 1, 0): 900 + 1 + 10 + 8, (1, 0, 0, 0): 1_617}
    assert f"cost     {HUGE + 5 + totals[tuple(choice)]:,}" in lines


def test_the_choice_is_the_best_that_fits(tmp_path, capsys):
    assert run(tmp_path, contest(nodes__costs=[[10**18, 1], [900, 0, 5_000], [700, 0], [4]])) == 0
    assert capsys.readouterr().out.endswith("\n[1, 1, 0, 0]\n")


def test_each_recorded_problem_keeps_its_figures(tmp_path):
    for name, limit in (("limited", 7), ("free", None)):
        costs = [[10**18, 1], [900, 0, 5_000], [700, 0], [4]]
        (tmp_path / name).write_bytes(contest(nodes__costs=costs, usage_limit=limit))
        iopddl.main([str(tmp_path / name), "--record", name, "--results", str(tmp_path)])
    results = json.loads((tmp_path / "iopddl.json").read_text())["results"]
    assert (results["limited"]["cost"], results["limited"]["peak"]) == (5 + 700 + 2 + 20 + 100 + 6, 7)
    assert (results["free"]["cost"], results["free"]["limit"]) == (5 + 2 + 20 + 8, None)


def test_a_limit_that_nothing_fits_is_reported(tmp_path, capsys):
    assert run(tmp_path, contest(usage_limit=2)) == 1
    assert "peak     3, OVER the limit of 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not JSON"),
        (contest()[:-9], "not JSON"),
        (gzip.compress(contest())[:-9], "cannot be read"),
        (b"[1]", "no problem.nodes.costs"),
        (contest(nodes__usages=[[1]]), "usages must be a list with one entry for each of the nodes"),
        (contest(nodes__usages=[[1]] * 4), "nodes.usages[0] has 1 entries, but must have 2"),
        (contest(nodes__costs=[[1, 2], [], [1], [1]]), "nodes.costs[1] must be a list of integers"),
        (contest(nodes__costs=[[1, "2"]] * 4), "nodes.costs[0] must be a list of integers"),
        (contest(edges__nodes=[[0, 4]] * 4), "names node 4, but there are 4"),
        (contest(edges__nodes=[[0, -1]] * 4), "edges.nodes[0] must be a list of integers"),
        (contest(edges__costs=[[1, 2]] * 4), "edges.costs[0] has 2 entries, but must have 6"),
        (contest(usage_limit="7"), "usage_limit must be an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_a_sentence(tmp_path, capsys, data, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, data)
    assert message in capsys.readouterr().err
