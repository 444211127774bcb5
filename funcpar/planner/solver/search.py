"""Runs the solver's methods in turn, from the cheapest to the dearest, and decides when to stop."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from funcpar.planner.solver.branching import branch_and_bound
from funcpar.planner.solver.descent import candidates
from funcpar.planner.solver.effort import EXACT_GAP, NODE_WORK, Effort, justified_work
from funcpar.planner.solver.elimination import eliminate
from funcpar.planner.solver.folding import FoldedProblem, depths, fold, refine, repeated_classes
from funcpar.planner.solver.lagrange import Relaxation
from funcpar.planner.solver.linear import count_columns
from funcpar.planner.solver.mixing import mix, splice
from funcpar.planner.solver.packed import Packed, cheapest
from funcpar.planner.solver.prices import peaks
from funcpar.planner.solver.unfolding import unfold

_FEW_NODES = 300
"""On a problem with no more nodes than this, the exact methods are tried first."""
_LARGEST_TABLE = 100_000
"""The most entries of a table that variable elimination may build."""
_FEW_COLUMNS, _MOST_COLUMNS = 1_500, 200_000
"""A linear program of up to the first size is always worth solving, and one beyond the second never."""
_COLUMN_WORK = 40_000
"""The work that branch and bound is given for each column."""
_WORTH_FOLDING = 4e8
"""A problem is folded if relaxing it whole would take more work than this."""
_REFINEMENTS = (3, 12)
"""The rounds of colour refinement that each fold adds to those of the one before."""
_NEAR_MISS = 0.005
"""A finer fold is tried only if the best choice is over the limit by at most this share of it."""


class Search:
    """One run of the solver. After `run`, `best` is the answer, and no choice that fits is below `bound`."""

    def __init__(self, whole: Packed, effort: Effort) -> None:
        self._whole, self._effort = whole, effort
        self._zero_prices = np.zeros(len(whole.capacity))
        self._nothing_fits = (whole.least_overflow > 0).any()
        self.best = whole.evaluate(np.zeros(len(whole.state_counts), np.intp))
        self.bound = float(whole.tables.extremes(np.minimum)[whole.table_index].sum())

    @property
    def _gap(self) -> float:
        return self.best.gap(self.bound)

    @cached_property
    def _repeated_classes(self) -> np.ndarray:
        return repeated_classes(self._whole)

    def run(self) -> None:
        if len(self._whole.state_counts) <= _FEW_NODES and self._solve_small():
            return
        last: tuple[FoldedProblem, Relaxation] | None = None
        for folded in self._folds():
            work = _relaxation_work(folded.packed)
            if last and work > min(justified_work(self._gap), self._effort.left):
                return
            self._effort.expect(work)
            relaxation = self._relax(folded, last)
            relaxation.search()
            last = folded, relaxation
            if folded.packed is self._whole:
                self.best, self.bound = min(self.best, *relaxation.trials), max(self.bound, relaxation.bound)
                self._close_gap(relaxation)
            else:
                self._unfold(folded, relaxation)
            # A finer fold saves little memory, and the caller may have other problems to try instead.
            near_miss = _NEAR_MISS * abs(self._whole.capacity).max(initial=0)
            if not self.best.forbidden and (self._nothing_fits or self.best.peak_overflow > near_miss):
                return

    def _solve_small(self) -> bool:
        """Tries elimination without the limit, and then branch and bound with it.

        Returns whether that settled the problem.
        """
        whole = self._whole
        states = [np.arange(count) for count in whole.state_counts.tolist()]
        choice, exact = eliminate(whole, whole.priced_tables(self._zero_prices), states, _LARGEST_TABLE)
        trial = whole.evaluate(choice)
        self.best = min(trial, self.best)
        if exact:
            self.bound = trial.cost
        if self._gap > EXACT_GAP and count_columns(whole, states) <= _FEW_COLUMNS and not self._nothing_fits:
            self._branch(states, np.flatnonzero(peaks(whole, trial)), complete=True)
        return self._gap <= EXACT_GAP or (exact and trial.forbidden)

    def _folds(self) -> Iterator[FoldedProblem]:
        """Yields ever finer folds, each with at most half of the nodes, and lastly the whole problem."""
        whole = self._whole
        if _relaxation_work(whole) > _WORTH_FOLDING:
            colours, size = self._repeated_classes, 0
            for rounds in _REFINEMENTS:
                colours = refine(whole, colours, self._zero_prices, rounds)
                folded = fold(whole, colours, self._zero_prices)
                previous_size, size = size, len(folded.packed.state_counts)
                if 2 * size > len(whole.state_counts):
                    break
                if size > previous_size:
                    yield folded
        yield FoldedProblem(whole, np.arange(len(whole.state_counts)), np.arange(len(whole.table_index)))

    def _relax(self, folded: FoldedProblem, last: tuple[FoldedProblem, Relaxation] | None) -> Relaxation:
        """Starts a relaxation of this fold, from the trials, prices and messages of the last, coarser one."""
        packed = folded.packed
        trials = [self.best] if packed is self._whole else []
        if last is None:
            return Relaxation(packed, self._zero_prices, trials, self._effort)
        coarse, coarse_relaxation = last
        nodes, edges = folded.within(coarse)
        trials += [packed.evaluate(trial.choice[nodes]) for trial in coarse_relaxation.trials]
        relaxation = Relaxation(packed, coarse_relaxation.prices, trials, self._effort)
        relaxation.messages.inherit(coarse_relaxation.messages, edges)
        return relaxation

    def _unfold(self, folded: FoldedProblem, relaxation: Relaxation) -> None:
        """Carries a fold's results over to the whole problem.

        A fold gives all repeated blocks the same states. Here each may take its own, and the bound is made
        valid for the whole problem.
        """
        whole, prices = self._whole, relaxation.prices
        trials = [whole.evaluate(trial.choice[folded.nodes]) for trial in relaxation.trials]
        self.best = min(self.best, *trials)
        fitting = [trial for trial in trials if trial.fits]
        if not fitting:
            return
        # Sweeps that hand on only a part leave slack at every node, which absorbs the change of fold.
        for share in (0.5, 0.3):
            relaxation.messages.sweep(True, share)
            relaxation.messages.sweep(False, share)
        relaxation.unload()
        start = cheapest(relaxation.trials, prices)
        trial, bound = unfold(whole, folded, relaxation.messages, prices, start, self._effort)
        self.best, self.bound = min(self.best, trial), max(self.bound, bound)
        overfull = [each for each in (*trials, trial) if not each.fits and each.cost < self.best.cost]
        if overfull:
            self.best = mix(whole, [self.best, trial, *trials], prices, self._effort)
            base, other = cheapest(fitting, prices), cheapest(overfull, prices)
            spliced = splice(whole, base, other, depths(whole, self._repeated_classes))
            self.best = mix(whole, [self.best, *spliced], prices, self._effort)

    def _close_gap(self, relaxation: Relaxation) -> None:
        """Runs the exact methods on the states that could still be in a better choice, if they are few.

        Message passing shows by how much each state must raise the cost above the bound. A state for which
        that exceeds the gap is in no better choice.
        """
        whole, prices, best = self._whole, relaxation.prices, self.best
        if self._gap <= EXACT_GAP or not best.fits or self._effort.left < 0:
            return
        priced_bound = relaxation.messages.sweep(forward=True) - prices @ whole.capacity
        relaxation.messages.sweep(forward=False)
        cheapest_trials = sorted(relaxation.trials, key=lambda trial: trial.priced_cost(prices))[:3]
        choices = [trial.choice for trial in (best, *cheapest_trials)]
        states = candidates(
            whole, relaxation.messages.excess(), best.cost * (1 + EXACT_GAP) - priced_bound, choices
        )
        if not prices.any():
            choice, exact = eliminate(whole, whole.priced_tables(prices), states, _LARGEST_TABLE)
            trial = whole.evaluate(choice)
            self.best = min(best, trial)
            self._effort.spend(NODE_WORK * len(states))
            if exact:
                self.bound = max(self.bound, trial.cost)
        affordable = min(max(self._work_for_branching / _COLUMN_WORK, _FEW_COLUMNS), _MOST_COLUMNS)
        most_states = max(map(len, states))
        for count in (most_states, 16, 10, 6, 4, 3):
            fewer = [each[:count] for each in states]
            if self._gap > EXACT_GAP and count_columns(whole, fewer) <= affordable:
                self._branch(fewer, np.flatnonzero(prices), complete=count >= most_states)
                return

    @property
    def _work_for_branching(self) -> float:
        return min(justified_work(self._gap), self._effort.left)

    def _branch(self, states: list[np.ndarray], times: np.ndarray, complete: bool) -> None:
        """Runs branch and bound among these states. The limit is expected to bind at these times.

        `complete` says that `states` leave out no better choice, so that the bound holds for the problem.
        """
        with self._effort.limited_to(self._work_for_branching):
            self.best, bound = branch_and_bound(self._whole, states, times, self.best, self._effort)
        if complete and bound < np.inf:
            self.bound = max(self.bound, bound)


def _relaxation_work(packed: Packed) -> float:
    """Estimates the work that a relaxation of this problem takes."""
    return 100 * packed.entries + 10 * NODE_WORK * len(packed.state_counts)
