"""Picks the quickest of the last few solutions by their timelines, which the solver's costs only estimate.

The estimate rests on a guess about what overlap will hide. So the best variant is solved again under other
guesses, and with its weights pinned in the layouts that people compare with.
"""

import dataclasses

from funcpar.core.layout import Split, make_layout
from funcpar.core.progress import report
from funcpar.core.spec import Pin
from funcpar.ir.regions import backward_regions
from funcpar.ir.schedule import Move
from funcpar.ir.signature import InputRole
from funcpar.ir.timeline import TimelineSettings, arrange
from funcpar.planner.overlap import Guess
from funcpar.planner.pruning import single_axes
from funcpar.planner.solutions import Solution, VariantSolver
from funcpar.planner.variants import Variant

_CONTENDER = 1.05
"""A solution whose cost is more than so many times the best gets no closer look."""
_FAR_BEHIND = 1.3
"""If a pinned solution costs more than so many times what the free one does, it gets no closer look."""
_BUSY_HOST = 0.5
"""A host that is busy for this share of a call on average holds the device up in parts of it."""
_LESS_HIDDEN = 0.4
"""A weight may need several collectives, and the first guess lets each hide behind the same ops."""


def quickest_in_timeline(solutions: list[Solution], solver: VariantSolver) -> Solution:
    """Returns the quickest of these solutions, which all fit, or a quicker one for the same variant."""
    least_cost = min(each.schedule.cost for each in solutions)
    contenders = [each for each in solutions if each.schedule.cost <= _CONTENDER * least_cost]
    ranking = _Ranking(contenders)
    first = ranking.best
    guesses = _other_guesses(first)
    if not guesses:
        return first

    solver.begin_stage(solver.budget.ranking - solver.overrun, listed=[first.variant.request.grid])
    usual = _with_usual_pins(first)
    for guess in [Guess(), *guesses][: solver.budget.guesses]:
        free = first
        if guess != Guess() and solver.has_work_left:
            free = solver.solve(first.variant, first.solved_under, guess)
            ranking.enter(free)
        for variant in list(usual):
            if not solver.has_work_left:
                break
            pinned = solver.solve(variant, first.solved_under, guess)
            if pinned.fits and pinned.schedule.cost <= _FAR_BEHIND * free.schedule.cost:
                # Its own bound holds only under the pins.
                bound = min(free.schedule.lower_bound, pinned.schedule.cost)
                ranking.enter(pinned._replace(schedule=pinned.schedule._replace(lower_bound=bound)))
            else:
                usual.remove(variant)
    return ranking.best


class _Ranking:
    """Keeps the quickest solution so far. It makes no timeline until there are two to compare."""

    def __init__(self, solutions: list[Solution]) -> None:
        self.best, *others = solutions
        self._best_time: float | None = None
        self._seen = [self.best.schedule.instructions]
        for solution in others:
            self.enter(solution)

    def enter(self, solution: Solution) -> None:
        if not solution.fits or solution.schedule.instructions in self._seen:
            return
        self._seen.append(solution.schedule.instructions)
        report("comparing timelines")
        if self._best_time is None:
            self._best_time = _predicted_time(self.best)
        time = _predicted_time(solution)
        if time < self._best_time:
            self.best, self._best_time = solution, time


def _predicted_time(solution: Solution) -> float:
    request = solution.variant.request
    settings = TimelineSettings(
        request.grid,
        request.hardware,
        request.memory_limit - (solution.needed_bytes - solution.peak.bytes),
        pauses_after_forward=request.graph.signature.has_backward,
        forward_only=request.unlikely_cotangents,
    )
    return arrange(solution.schedule, request.graph, settings).time


def _other_guesses(solution: Solution) -> list[Guess]:
    """Returns the guesses that could change the solution, the likeliest to help first."""
    request = solution.variant.request
    if not any(isinstance(each, Move) and each.collective for each in solution.schedule.instructions):
        return []
    hides = request.hardware.overlap > 0 and bool(backward_regions(request.graph))
    guesses = [
        Guess(hiding=_LESS_HIDDEN),
        Guess(is_host_bound=True),
        Guess(hiding=0),
        Guess(hiding=_LESS_HIDDEN, is_host_bound=True),
    ]
    if _waits_for_host(solution):
        guesses.sort(key=lambda guess: not guess.is_host_bound)
    return [
        guess
        for guess in guesses
        if (hides or guess.hiding == 1) and (request.hardware.host_time or not guess.is_host_bound)
    ]


def _waits_for_host(solution: Solution) -> bool:
    """Says whether launching the kernels may take as long as running them."""
    request = solution.variant.request
    launches = sum(
        request.graph.turns if node.in_time else 1 for node in request.graph.nodes if not node.is_view
    )
    return launches * request.hardware.host_time >= _BUSY_HOST * solution.schedule.cost


def _with_usual_pins(solution: Solution) -> list[Variant]:
    """Returns the solution's variant with its unpinned trained tensors held as under FSDP, if it has any.

    Where the host sets the pace it adds data parallelism, which needs the fewest launches.
    """
    variant, request = solution.variant, solution.variant.request
    graph = request.graph
    replaced = {output.like for output in request.outputs if output.like is not None}
    trained = [
        each.position
        for each in graph.signature.inputs
        if each.position in replaced and each.role is not InputRole.COTANGENT
        if request.inputs[each.position] is None
        if graph.values[each.position].ndim and graph.values[each.position].dtype.is_floating_point
    ]
    if not trained or not backward_regions(graph):
        return []

    def with_rows_split(splits: tuple[Split, ...]) -> Variant:
        pins = list(request.inputs)
        for value in trained:
            meta = graph.values[value]
            pins[value] = Pin(make_layout(meta.shape, [splits, *[()] * (meta.ndim - 1)], request.grid))
        return variant._replace(request=dataclasses.replace(request, inputs=tuple(pins)))

    usual = [with_rows_split(tuple(Split(axis) for (axis,) in single_axes(request.grid)))]
    if (
        _waits_for_host(solution)
        and sum(graph.values[value].nbytes for value in trained) < request.memory_limit
    ):
        usual.append(with_rows_split(()))
    return usual
