import dataclasses
import itertools
import math

import numpy as np
import pytest

from funcpar.planner.solver import Hold, Problem, search, solve
from funcpar.planner.solver.effort import Effort
from funcpar.planner.solver.folding import fold, repeated_classes
from funcpar.planner.solver.lagrange import Relaxation
from funcpar.planner.solver.packed import pack
from funcpar.planner.solver.unfolding import unfold

ROUNDING = 1 + 1e-9


def random_problem(seed):
    """Any graph, some pairs forbidden, and holds of every kind."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, rng.integers(1, 9))
    density, edges = rng.uniform(0.2, 1), {}
    for u, v in itertools.combinations(range(len(sizes)), 2):
        if rng.random() < density:
            shape = sizes[u], sizes[v]
            edges[u, v] = np.where(rng.random(shape) < 0.1, np.inf, rng.random(shape))
    scopes = [(), *((u,) for u in range(len(sizes))), *(edge[:: rng.choice([1, -1])] for edge in edges)]
    holds = [
        Hold(scope, rng.integers(0, 100, sizes[list(scope)]), *sorted(rng.integers(0, 8, 2).tolist()))
        for scope in scopes
    ]
    return Problem({u: rng.random(size) for u, size in enumerate(sizes)}, edges, rng.random(), holds)


def chain(seed, blocks, states=2, width=2):
    """Equal blocks in a row, all joined to one more node, with memory held from forward to backward.

    One table in every other chain is changed, so that a block only looks like the rest.
    """
    rng = np.random.default_rng(seed)
    costs, sizes = rng.random((width, states)), rng.integers(1, 100, (width, states)).astype(float)
    onward, inner = rng.random((2, width, states, states)) + rng.choice([0, 1]) * (1 - np.eye(states))
    shared, copies = rng.random((states, states)), rng.integers(0, 30, (states, states)).astype(float)
    hub = blocks * width
    nodes, edges, holds = {hub: rng.random(states)}, {}, []
    for block, part in itertools.product(range(blocks), range(width)):
        u = block * width + part
        nodes[u] = costs[part]
        holds.append(Hold((u,), sizes[part], block, 2 * blocks - block))
        if block:
            edges[u - width, u] = onward[part]
        if part:
            edges[u - 1, u] = inner[part]
        else:
            edges[u, hub] = shared.T
            holds.append(Hold((hub, u), copies, blocks + block, blocks + block + 1))
    nodes[0] = 3 * rng.random(states)
    if seed % 2:
        nodes[int(rng.integers(hub))] = 3 * rng.random(states)
    return Problem(nodes, edges, holds=holds)


def every_choice(problem):
    """The cost and the peak of all choices, with one dimension for each node."""
    shape = [len(problem.nodes[u]) for u in range(len(problem.nodes))]

    def spread(scope, table):
        return np.expand_dims(
            np.transpose(table, np.argsort(scope)), [u for u in range(len(shape)) if u not in scope]
        )

    terms = [*(((u,), costs) for u, costs in problem.nodes.items()), *problem.edges.items()]
    costs = sum((spread(*term) for term in terms), np.full(shape, problem.constant))
    peaks = np.zeros(shape)
    for time in {hold.start for hold in problem.holds}:
        live = [spread(hold.scope, hold.sizes) for hold in problem.holds if hold.start <= time < hold.end]
        peaks = np.maximum(peaks, sum(live))
    return costs, peaks


def cases(problems):
    """Each problem without a limit and with one that something fits: its answer, and its optimum."""
    for seed, problem in enumerate(problems):
        costs, peaks = every_choice(problem)
        if np.isinf(costs).all():
            assert solve(problem).cost == math.inf
            continue
        least, free = peaks[np.isfinite(costs)].min(), peaks.flat[costs.argmin()]
        for limit in (math.inf, least + (free - least) * (seed % 5) // 5):
            answer = solve(dataclasses.replace(problem, limit=limit))
            at = tuple(answer.choice[u] for u in range(costs.ndim))
            assert (answer.cost, answer.peak) == pytest.approx((costs[at], peaks[at])), seed
            best = costs[peaks <= limit].min()
            assert answer.bound <= best * ROUNDING, seed
            yield answer, best, limit


@pytest.fixture
def as_if_large(monkeypatch):
    """Folds whatever repeats, and has no exact method."""
    for name in ("_FEW_NODES", "_WORTH_FOLDING"):
        monkeypatch.setattr(search, name, 0)
    monkeypatch.setattr(search.Search, "_close_gap", lambda *_: None)


@pytest.mark.parametrize(
    "problems",
    [map(random_problem, range(200)), (chain(seed, 6) for seed in range(40))],
    ids=["any", "chains"],
)
def test_small_problems_are_solved_exactly(problems):
    for answer, best, limit in cases(problems):
        assert answer.bound == answer.cost == pytest.approx(best) and answer.peak <= limit


def test_without_exact_methods_the_bound_is_still_true(as_if_large):
    results = list(cases(map(random_problem, range(25))))
    fitting = [answer.cost / best for answer, best, limit in results if answer.peak <= limit]
    assert min(answer.bound / best for answer, best, _ in results) < 0.999, "nothing was hard enough"
    assert len(fitting) > 0.95 * len(results) and np.mean(fitting) < 1.01


def test_branch_and_bound_closes_what_the_messages_leave(monkeypatch):
    monkeypatch.setattr(search, "_FEW_NODES", 0)
    for answer, best, limit in cases(map(random_problem, range(12))):
        assert answer.peak > limit or answer.bound == answer.cost == pytest.approx(best)


def best_of_chain(problem, width):
    """Dynamic programming over the blocks and the hub, without a limit."""
    hub = max(problem.nodes)
    states = np.array(list(itertools.product(range(len(problem.nodes[0])), repeat=width))).T
    totals = problem.nodes[hub][:, None]
    for first in range(0, hub, width):
        block = range(first, first + width)
        if first:
            steps = sum(problem.edges[u - width, u][np.ix_(each, each)] for u, each in zip(block, states))
            totals = (totals[:, :, None] + steps).min(1)
        totals = totals + problem.edges[first, hub][states[0]].T
        totals = totals + sum(problem.nodes[u][each] for u, each in zip(block, states))
        totals = totals + sum(
            problem.edges[u - 1, u][states[u - first - 1], states[u - first]] for u in block[1:]
        )
    return totals.min()


def test_messages_from_a_fold_bound_the_whole():
    free, too_high, gaps = np.zeros(0), 0, []
    for seed in range(30):
        problem, spent = chain(seed, 40, states=3, width=3), Effort()
        # This drags node 1 away from the state of its class.
        problem.nodes[0], problem.edges[0, 1] = np.array([0, 99, 99]), 30 * (1 - np.eye(3))
        whole, best = pack(problem), best_of_chain(problem, 3)
        folded = fold(whole, repeated_classes(whole), free)
        tied = Relaxation(folded.packed, free, [], spent)
        tied.search()
        found, bound = unfold(whole, folded, tied.messages, free, min(tied.trials), spent)
        assert (
            bound <= best * ROUNDING and best <= found.cost * ROUNDING <= min(tied.trials).cost * ROUNDING**2
        ), seed
        too_high += tied.bound > best * ROUNDING
        gaps.append(1 - bound / best)
    assert too_high > 5, "the fold's own bound would have done"
    assert np.median(gaps) < 0.2


def test_the_fold_does_not_grow_with_depth():
    def classes(blocks):
        whole = pack(chain(0, blocks, width=3))
        return len(fold(whole, repeated_classes(whole), np.zeros(0)).packed.state_counts)

    assert classes(20) == classes(200) == 3 + 2  # the block, the first node and the hub


def two_ways(blocks, switch):
    """Each block is quick and large or slow and small, and pays `switch` to differ from the last."""
    costs, sizes, edge = np.array([1.0, 2.0]), np.array([3.0, 1.0]), switch * (1 - np.eye(2))
    holds = [Hold((u,), sizes, u, 2 * blocks - u) for u in range(blocks)]
    return Problem(
        dict.fromkeys(range(blocks), costs), {(u, u + 1): edge for u in range(blocks - 1)}, holds=holds
    )


def test_work_hardly_grows_with_depth():
    def work(blocks):
        spent = Effort()
        search.Search(pack(two_ways(blocks, 1)), spent).run()
        return spent.spent

    assert work(20_000) < 1.5 * work(2_000)


@pytest.mark.parametrize("switch", [0, 2])
def test_blocks_are_mixed_to_fill_the_limit(switch):
    answer = solve(dataclasses.replace(two_ways(2_000, switch), limit=2_000 + 2 * 700))
    assert (answer.cost, answer.peak) == (700 + 2 * 1_300 + switch, 3_400)
    assert 0.99 * answer.cost < answer.bound <= answer.cost


@pytest.mark.parametrize("blocks", [5, 2_000])
@pytest.mark.parametrize("limit", [0, 4])
def test_when_nothing_fits_the_peak_is_the_smallest(blocks, limit):
    answer = solve(dataclasses.replace(two_ways(blocks, 1), limit=limit))
    assert (answer.cost, answer.peak) == (2 * blocks, blocks) and answer.bound < answer.cost


def test_a_forbidden_choice_is_no_way_to_fit():
    holds = [Hold((u,), np.array([5, 1]), 0, 1) for u in (0, 1)]
    edges = {(0, 1): np.array([[0, 1], [2, np.inf]])}
    answer = solve(Problem({0: np.zeros(2), 1: np.zeros(2)}, edges, holds=holds, limit=3))
    assert (answer.choice, answer.cost, answer.peak) == ({0: 0, 1: 1}, 1, 6)


def test_folded_blocks_with_a_limit_keep_the_bound_true(as_if_large, monkeypatch):
    monkeypatch.setattr(search, "_REFINEMENTS", (0,))
    monkeypatch.setattr(search, "justified_work", lambda gap: 0)  # so the whole is never solved
    results = list(cases(chain(seed, 14, width=1) for seed in range(25)))
    assert np.median([answer.cost / best for answer, best, limit in results if answer.peak <= limit]) < 1.01


def test_a_problem_without_nodes():
    assert solve(Problem({}, {}, 2.0, [Hold((), np.array(7), 0, 3)], limit=5)) == ({}, 2, 2, 7)


def test_the_answer_repeats_and_progress_rises(monkeypatch):
    monkeypatch.setattr(search, "_FEW_NODES", 0)
    problem, seen = chain(3, 12, states=3, width=3), []
    problem = dataclasses.replace(problem, limit=0.8 * solve(problem).peak)
    assert solve(problem, Effort(progress=seen.append)) == solve(problem)
    assert len(seen) > 10 and seen == sorted(seen) and 0 <= seen[0] < seen[-1] <= 1


@pytest.mark.parametrize("work", [1, 1e7])
def test_a_search_that_runs_out_of_work_leaves_an_answer_and_a_true_bound(work):
    problems = [random_problem(seed) for seed in range(20)]
    problems = [dataclasses.replace(problem, limit=0.9 * solve(problem).peak) for problem in problems]
    exact = [(problem, solve(problem)) for problem in problems]
    answers = [(solve(problem, Effort(work)), best, problem.limit) for problem, best in exact]
    fitting = [(answer, best, limit) for answer, best, limit in answers if best.peak <= limit]
    assert len(fitting) >= 10 and any(answer.bound < 0.99 * best.cost for answer, best, _ in fitting)
    for answer, best, limit in fitting:
        assert answer.bound <= best.cost * ROUNDING
        assert answer.peak > limit or best.cost <= answer.cost * ROUNDING


def test_a_choice_that_no_price_of_memory_favours_is_found():
    """A knapsack whose best filling leaves out the item that is worth most for its size."""
    sizes, worths = [60, 50, 50] + [1] * 400, [70, 55, 55] + [0] * 400
    nodes = {u: np.array([worth, 0.0]) for u, worth in enumerate(worths)}
    holds = [Hold((u,), np.array([0, size]), 0, 1) for u, size in enumerate(sizes)]
    answer = solve(Problem(nodes, {}, holds=holds, limit=100))
    assert (answer.cost, answer.bound, answer.peak) == (70, 70, 100)
