"""Runs jobs in worker processes within a budget of time, and replaces the workers that fail.

Under `torchrun` every launched process supervises its own workers. All take the same jobs in the same order,
and share each check's time limit and outcomes, so they skip the same checks and replace workers together.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from funcpar.cli.check.jobs import Check, Job, Outcome, Status, worst_of_ranks
from funcpar.cli.check.launch import LaunchedProcess
from funcpar.cli.check.report import Report
from funcpar.cli.check.worker import Assignment, Group
from funcpar.cli.check.workers import Worker, run_on_workers

_SILENCE_SECONDS = 30
"""How long past a check's own limit another launched process may stay silent."""
_MOST_GROUP_TIMEOUTS = 2
"""After a job's ranks have hung this often, its other checks are skipped."""


@dataclass(frozen=True)
class Budget:
    """The time that a run may take, in seconds from its start."""

    last_correctness_start: float = 310
    """The latest start of a check of correctness. It leaves the check its whole time limit, so that a hang is
    never taken for a lack of time."""
    last_start: float = 415
    """The latest start of any other check."""
    end: float = 435


class Supervisor:
    """Runs jobs on this process's workers, and records their outcomes in the report."""

    def __init__(
        self, launch: LaunchedProcess, report: Report, budget: Budget, scratch: Path, context: Any
    ) -> None:
        """Takes an empty folder as `scratch`, and the `multiprocessing` context that starts workers."""
        self._launch, self._report, self._budget = launch, report, budget
        self._scratch, self._context = scratch, context
        self._started = time.monotonic()
        self._job_numbers = itertools.count()

    def run(self, jobs: Sequence[Job], at_once: int, last_start: float) -> None:
        """Runs `at_once` jobs at a time. Checks that cannot begin by `last_start` are skipped."""
        with ThreadPoolExecutor(at_once) as pool:
            running = [
                pool.submit(self.run_job, job, last_start, next(self._job_numbers), at_once > 1)
                for job in jobs
            ]
            try:
                for job in running:
                    job.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def outcomes_of(self, job: Job) -> list[Outcome]:
        """Runs a job of one check, and returns each rank's outcome."""
        return self.run_job(job, self._budget.last_start, next(self._job_numbers), shares_cores=False)

    def run_job(self, job: Job, last_start: float, number: int, shares_cores: bool) -> list[Outcome]:
        """Runs a job's checks and records their outcomes. Returns each rank's outcome of the last that
        ran."""
        workers: list[Worker] = []
        outcomes: list[Outcome] = []
        timeouts = 0
        try:
            for index, check in enumerate(job.checks):
                topic = f"job-{number}-check-{index}"
                seconds = self._agree_on_limit(check, topic, last_start)
                if reason := _why_skipped(job, check, seconds, timeouts):
                    self._report.record(job, check, Outcome(Status.SKIPPED, reason), 0.0)
                    continue
                began = time.monotonic()
                if not workers:
                    workers = self._start_workers(job, number, topic, shares_cores)
                outcomes = self._run_everywhere(job, check, workers, topic, seconds)
                outcome = worst_of_ranks(outcomes)
                if outcome.needs_new_workers:
                    while workers:
                        workers.pop().kill()
                if outcome.status is Status.TIMED_OUT and seconds < check.seconds:
                    note = f"The run's time was up after {seconds:.0f} s of it."
                    outcome = Outcome(Status.SKIPPED, note, details=outcome.details)
                if outcome.status is Status.TIMED_OUT:
                    timeouts += 1
                self._report.record(job, check, outcome, time.monotonic() - began)
        finally:
            for worker in workers:
                worker.kill()
        return outcomes

    def _agree_on_limit(self, check: Check, topic: str, last_start: float) -> float:
        """Returns the seconds that all processes allow a check, or 0 if it is too late to begin."""
        elapsed = time.monotonic() - self._started
        seconds = min(check.seconds, self._budget.end - elapsed) if elapsed < last_start else 0
        return min(self._launch.share(f"{topic}/limit", seconds, seconds + _SILENCE_SECONDS))

    def _start_workers(self, job: Job, number: int, topic: str, shares_cores: bool) -> list[Worker]:
        launch, workers = self._launch, []
        for index in range(job.processes):
            rank = launch.rank * job.processes + index
            group = None
            if job.backend:
                store_file = self._scratch / topic if launch.size == 1 else None
                size = launch.size * job.processes
                group = Group(job.backend, rank, size, store_file, f"{launch.prefix}/{topic}/group")
            log = self._report.log_of(number, rank)
            one_thread = shares_cores or job.processes > 1
            workers.append(Worker(Assignment(log, launch.local_rank, group, one_thread), self._context))
        return workers

    def _run_everywhere(
        self, job: Job, check: Check, workers: list[Worker], topic: str, seconds: float
    ) -> list[Outcome]:
        """Runs a check on these workers, and returns the outcomes of all processes' workers, by rank."""
        # Workers without a group do not wait for each other, so one's failure does not stop the rest.
        count_failures = functools.partial(self._launch.count_failures, topic) if job.backend else lambda _: 0
        local_outcomes = run_on_workers(workers, check, seconds, count_failures)
        sent = [dataclasses.asdict(outcome) for outcome in local_outcomes]
        by_process = self._launch.share(f"{topic}/outcomes", sent, seconds + _SILENCE_SECONDS)
        return [
            Outcome(**fields | {"status": Status(fields["status"])})
            for fields in itertools.chain.from_iterable(by_process)
        ]


def _why_skipped(job: Job, check: Check, seconds: float, timeouts: int) -> str:
    """Returns the reason to skip a check, or an empty string if it should run."""
    if check.run is None:
        return check.why_skipped
    if seconds <= 0:
        return "There was no time left. Run the command again: compiled kernels are cached."
    if job.backend and timeouts >= _MOST_GROUP_TIMEOUTS:
        return f"These ranks have hung {timeouts} times, and other checks need the time."
    return ""
