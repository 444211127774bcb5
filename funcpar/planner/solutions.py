"""Solves one variant of a graph, and checks the answer against the exact peak of its schedule."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from funcpar.core.layout import Grid
from funcpar.core.progress import report
from funcpar.ir.graph import RECOMPUTE
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline import Peak, TimelineSettings, find_peak
from funcpar.planner.budget import OP_WORK, Budget
from funcpar.planner.choices import Choices
from funcpar.planner.memory import reserved_bytes
from funcpar.planner.overlap import Guess
from funcpar.planner.solver import Answer, Effort, solve
from funcpar.planner.tables import TableCache
from funcpar.planner.variants import Variant
from funcpar.planner.writer import write_schedule

_TIGHTENINGS = 3
_RELISTING_SHARE = 0.15
"""The share of the work of listing that is done again for another variant on the same grid."""
_FIRST_GUESS = Guess()


class Solution(NamedTuple):
    """A schedule that the solver found, whether or not it fits, with the variant that it refers to."""

    variant: Variant
    """The variant under its own limit, which need not be the one that the solver was given."""
    solved_under: float
    """The limit that the solver was given."""
    schedule: Schedule
    peak: Peak
    needed_bytes: int
    """The peak, and the caller's copies of inputs and outputs."""
    compute_time: float
    """The sum of each op's quickest strategy."""
    overhead_time: float
    """The part of that which only saves memory: the ops that run again, and those at the edges of loops."""

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.variant.request.memory_limit


class VariantSolver:
    """Solves variants with the tables that they have in common, and counts the work.

    Neither an answer nor its count depends on what was solved before it.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget, self._spent, self._stage_ends_at = budget, 0.0, math.inf
        self._tables: dict[Grid, TableCache] = defaultdict(TableCache)
        self._grids_of_stage: set[Grid] = set()

    def begin_stage(self, work: float, listed: Iterable[Grid] = ()) -> None:
        """Allows so much work from now on. The strategies for the `listed` grids are there already."""
        self._spent, self._stage_ends_at, self._grids_of_stage = 0.0, work, set(listed)

    @property
    def work_left(self) -> float:
        """What remains of the stage's work. It is negative once the stage has overrun."""
        return self._stage_ends_at - self._spent

    @property
    def overrun(self) -> float:
        """The work that the stage has done beyond its own. The next stage may be given that much less."""
        return max(-self.work_left, 0)

    @property
    def has_work_left(self) -> bool:
        return self.work_left > 0

    def solve(self, variant: Variant, limit: float, guess: Guess = _FIRST_GUESS) -> Solution:
        """Solves one graph. If the exact peak is over `limit`, the solver tries again under a lower one."""
        request = dataclasses.replace(variant.request, memory_limit=limit)
        report(f"listing the strategies of {len(request.graph.nodes):,} ops")
        choices = Choices(request, self._tables[request.grid], self.budget.listing, guess)
        is_listed = request.grid in self._grids_of_stage
        self._spent += choices.listing_work * (_RELISTING_SHARE if is_listed else 1)
        self._grids_of_stage.add(request.grid)

        problem, bound = choices.problem, None
        for attempt in range(_TIGHTENINGS + 1):
            effort = Effort(self._work_for_solver, lambda done: report(f"searching, {done:.0%}"))
            answer = solve(problem, effort)
            self._spent += effort.spent + OP_WORK * len(request.graph.nodes)
            if bound is None:  # later bounds hold only under the lowered limits
                bound = choices.cost_floor if choices.is_pruned else answer.bound
            solution = _solution(variant, choices, answer._replace(bound=bound))
            excess = solution.needed_bytes - limit
            solver_found_no_fit = answer.peak > problem.limit
            if excess <= 0 or solver_found_no_fit or not self.has_work_left:
                break
            is_last_tightening = attempt >= _TIGHTENINGS - 1
            lowered = 0 if is_last_tightening else max(answer.peak - excess * 2**attempt, 0)
            problem = dataclasses.replace(problem, limit=lowered)
        return solution

    @property
    def _work_for_solver(self) -> float:
        """A third of what the stage has left, within bounds, so that one hard problem cannot use it all."""
        most = self.budget.solving
        return min(max(self.work_left / 3, most / 4), most)


def _solution(variant: Variant, choices: Choices, answer: Answer) -> Solution:
    request = choices.request
    schedule = write_schedule(choices, answer)._replace(
        recomputed=tuple(sorted(variant.recomputed)),
        donated=request.donated,
        slicing=variant.slicing if request.graph.loops else None,
    )
    settings = TimelineSettings(
        request.grid, request.hardware, pauses_after_forward=request.graph.signature.has_backward
    )
    peak = find_peak(schedule, request.graph, settings)
    needed_bytes = peak.bytes + reserved_bytes(request, schedule)
    compute_time = sum(op.options.least_cost for op in choices.ops)
    overhead_time = sum(
        op.options.least_cost
        for op, node in zip(choices.ops, request.graph.nodes)
        if node.phase == RECOMPUTE or edge_name(node)
    )
    return Solution(variant, request.memory_limit, schedule, peak, needed_bytes, compute_time, overhead_time)
