"""Runs `funcpar check` once, from making the output folder to returning the exit code."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from funcpar.cli.check import machine as machines
from funcpar.cli.check.jobs import Check, Job, Status
from funcpar.cli.check.launch import LaunchedProcess
from funcpar.cli.check.machine import Machine
from funcpar.cli.check.report import Report
from funcpar.cli.check.suite import Suite, suite_for
from funcpar.cli.check.supervisor import Budget, Supervisor
from funcpar.core.files import PathLike
from funcpar.errors import RankError

_DEADLINE_SECONDS = 450
"""The process ends after this long, whatever it is doing. The rest of 8 minutes is for starting up."""


def check_in_time(folder: PathLike) -> int:
    """Runs `check` as a command, which ends in time even if the supervisor itself is stuck."""

    def give_up() -> None:
        message = f"funcpar check: stopped after {_DEADLINE_SECONDS} s. The results so far are in {folder}."
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(_DEADLINE_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    # The report is always up to date and the workers end with this process, so Ctrl-C has nothing to tidy.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return check(folder, suite_for, Budget(), multiprocessing.get_context("spawn"))
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        # Python's exit waits for every worker, so the timer stays if one could not be killed.
        if not multiprocessing.active_children():
            timer.cancel()


def check(
    folder: PathLike, choose_suite: Callable[[Machine, Path], Suite], budget: Budget, context: Any
) -> int:
    """Runs the suite for this machine, and returns the exit code. `context` starts the workers."""
    launch = LaunchedProcess()
    report = Report(folder, writes=launch.rank == 0)
    with tempfile.TemporaryDirectory(prefix="funcpar-check-") as scratch:
        supervisor = Supervisor(launch, report, budget, Path(scratch), context)
        try:
            launch.connect()
            machine = _find_machine(supervisor, report)
            suite = choose_suite(machine, report.folder)
            report.expect([*suite.correctness, *suite.speed])
            supervisor.run(suite.correctness, machine.jobs_at_once, budget.last_correctness_start)
            supervisor.run(suite.speed, 1, budget.last_start)
        except RankError as error:
            report.finish(stopped_by=str(error))
            if launch.rank != 0:
                print(f"funcpar check: {error}", file=sys.stderr)
            return report.exit_code
    report.finish()
    # torchrun stops every rank as soon as one exits with 1, so none may exit before the report is written.
    with contextlib.suppress(RankError):
        launch.share("written", None, seconds=5)
    return report.exit_code


def _find_machine(supervisor: Supervisor, report: Report) -> Machine:
    """Probes every rank's device, and returns what they can all do. Raises if one cannot be used."""
    job = Job("Machine", [Check("the device answers", machines.probe)])
    report.expect([job])
    outcomes = supervisor.outcomes_of(job)
    if not outcomes or any(outcome.status is not Status.MEASURED for outcome in outcomes):
        raise RankError("Nothing else was run, because the device could not be used.")
    machine = machines.of_ranks([outcome.figures for outcome in outcomes])
    report.describe_machine(machine.facts())
    return machine
