"""Controls worker processes from their supervisor: starts them, sends them checks, and kills them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any

from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.worker import Assignment, serve

_GRACE_SECONDS = 2
"""How long the other ranks get to report their own errors, once one has failed."""
_LOG_LINES = 60
_starting = threading.Lock()


class Worker:
    """One worker process. `context` is a `multiprocessing` context that does not fork this process."""

    def __init__(self, assignment: Assignment, context: Any) -> None:
        self._log = assignment.log
        self.connection, workers_end = context.Pipe()
        self._process = context.Process(target=serve, args=(workers_end, assignment), daemon=True)
        with _starting:  # `multiprocessing` keeps its list of children without a lock
            self._process.start()
        workers_end.close()
        self._log_start = 0

    def begin(self, check: Check, seconds: float) -> None:
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        with contextlib.suppress(OSError):  # `outcome` reports a worker that has died
            self.connection.send((check, seconds))

    def outcome(self) -> Outcome:
        """Returns the worker's answer, or an account of its death. Call it once the connection is
        readable."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(_GRACE_SECONDS)
        code = self._process.exitcode
        if code is not None and code < 0:
            note = f"The process was killed by signal {-code} ({signal.strsignal(-code)})."
        else:
            note = f"The process exited with code {code}."
        return Outcome(Status.CRASHED, note, details=self._end_of_log(), needs_new_workers=True)

    def give_up(self, seconds: float) -> Outcome:
        """Returns the outcome of a check that has not ended in time, with the stack at which it is stuck."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(0.2)
        note = f"It did not end in {seconds:.0f} s."
        return Outcome(Status.TIMED_OUT, note, details=self._end_of_log(), needs_new_workers=True)

    def kill(self) -> None:
        self._process.kill()
        self._process.join(_GRACE_SECONDS)  # a process that is stuck in the GPU's driver may never end
        self.connection.close()

    def _end_of_log(self) -> str:
        written = self._log.read_bytes()[self._log_start :] if self._log.exists() else b""
        lines = written.decode(errors="replace").splitlines()
        # A stack is written innermost frame first, so its start says most.
        stack = next((i for i, line in enumerate(lines) if "most recent call first" in line), len(lines))
        shown = lines[max(stack - _LOG_LINES // 2, 0) : stack + _LOG_LINES]
        return "\n".join([f"From {self._log}:", *shown])


def run_on_workers(
    workers: Sequence[Worker], check: Check, seconds: float, count_failures: Callable[[int], int]
) -> list[Outcome]:
    """Runs a check on each worker, and returns their outcomes after little more than `seconds` at most.

    `count_failures(new)` adds to and returns the number of the group's ranks, on any host, that crashed or
    timed out. Once there is one, the others may be waiting for it forever, so they get only a moment more.
    """
    for worker in workers:
        worker.begin(check, seconds)
    outcomes: dict[Worker, Outcome] = {}
    limit = deadline = time.monotonic() + seconds
    while len(outcomes) < len(workers) and time.monotonic() < deadline:
        waiting = {worker.connection: worker for worker in workers if worker not in outcomes}
        answers = {waiting[ready]: waiting[ready].outcome() for ready in wait(list(waiting), timeout=0.25)}
        outcomes |= answers
        cut_short = [outcome for outcome in answers.values() if outcome.status.was_cut_short]
        if count_failures(len(cut_short)):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    stopped = Outcome(Status.SKIPPED, "It was stopped because another rank failed.", needs_new_workers=True)
    for worker in workers:
        if worker not in outcomes:
            outcomes[worker] = stopped if deadline < limit else worker.give_up(seconds)
    return [outcomes[worker] for worker in workers]
