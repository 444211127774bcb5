"""Prints the results of `funcpar check` as they come, and keeps them up to date in two files."""

import collections
import contextlib
import datetime
import tempfile
import textwrap
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from funcpar.cli.check.jobs import Check, Job, Outcome, Status
from funcpar.core.files import PathLike, as_path, write_file
from funcpar.errors import FileError

_FILE_VERSION = 1
_NOT_REACHED = Outcome(Status.SKIPPED, "The run did not get this far.")


class Report:
    """The outcome of every check of a run.

    An expected check counts as skipped until it has an outcome, so the files are true at any moment. Under
    `torchrun` every process keeps the same report, and only the one with `writes` prints and saves it.
    """

    def __init__(self, folder: PathLike, writes: bool) -> None:
        self.folder, self._writes = _usable_folder(folder), writes
        self._began = time.monotonic()
        self._date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._machine: dict[str, Any] = {}
        self._entries: dict[tuple[str, str], tuple[Outcome, float]] = {}
        self._finished = False
        self._stopped_by: str | None = None
        self._logs: set[Path] = set()
        self._lock = threading.RLock()
        self._save()

    def log_of(self, job_number: int, rank: int) -> Path:
        """Returns the file for a worker's output.

        A file from an earlier run is removed. A worker that replaces another continues its file.
        """
        log = self.folder / "logs" / f"job-{job_number}-rank-{rank}.log"
        if log not in self._logs:
            self._logs.add(log)
            log.unlink(missing_ok=True)
        return log

    def describe_machine(self, facts: dict[str, Any]) -> None:
        with self._lock:
            self._machine = facts
            self._print("\n".join(_machine_lines(facts)))
            self._save()

    def expect(self, jobs: Iterable[Job]) -> None:
        """Lists these jobs' checks as not yet reached."""
        with self._lock:
            for job in jobs:
                for check in job.checks:
                    self._entries[job.section, check.name] = _NOT_REACHED, 0.0
            self._save()

    def record(self, job: Job, check: Check, outcome: Outcome, seconds: float) -> None:
        with self._lock:
            self._entries[job.section, check.name] = outcome, seconds
            self._print(f"{_label(outcome.status)}  {job.section}: {check.name}. {outcome.note}")
            self._save()

    def finish(self, stopped_by: str | None = None) -> None:
        """Ends the report and prints its summary. `stopped_by` says why, if the run had to stop early."""
        with self._lock:
            self._finished, self._stopped_by = stopped_by is None, stopped_by
            self._save()
            self._print("\n".join(["", *self._summary(), "", f"The report is {self.folder / 'report.txt'}"]))

    @property
    def exit_code(self) -> int:
        failed = any(outcome.status.is_failure for outcome, _ in self._entries.values())
        return 1 if failed or not self._finished else 0

    def _print(self, text: str) -> None:
        if self._writes:
            with contextlib.suppress(BrokenPipeError):  # the files matter more than a closed terminal
                print(text, flush=True)

    def _save(self) -> None:
        if not self._writes:
            return
        write_file(self.folder / "report.json", "check", _FILE_VERSION, self._body(), indent=2)
        path = self.folder / "report.txt"
        try:
            path.write_text(self._text(), encoding="utf-8")
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}. Give --out another folder.") from error

    def _body(self) -> dict[str, Any]:
        checks = [
            {
                "section": section,
                "name": name,
                "status": outcome.status,
                "note": outcome.note,
                "figures": outcome.figures,
                "details": outcome.details,
                "seconds": round(seconds, 2),
            }
            for (section, name), (outcome, seconds) in self._entries.items()
        ]
        return {
            "date": self._date,
            "seconds": round(time.monotonic() - self._began, 2),
            "finished": self._finished,
            "stopped_by": self._stopped_by,
            "counts": self._counts(),
            "machine": self._machine,
            "checks": checks,
        }

    def _counts(self) -> dict[Status, int]:
        counts = collections.Counter(outcome.status for outcome, _ in self._entries.values())
        return {status: counts[status] for status in Status}

    def _summary(self) -> list[str]:
        """Returns a line with the verdict, and then one for each check that failed or was skipped."""
        counts = self._counts()
        tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "no checks"
        if not self._finished:
            verdict = "NOT FINISHED"
        elif self.exit_code:
            verdict = "FAILED"
        else:
            verdict = "No failures, but not all was checked" if counts[Status.SKIPPED] else "All passed"
        lines = [f"{verdict}: {tally}, in {time.monotonic() - self._began:.0f} s."]
        if self._stopped_by:
            lines.append(self._stopped_by)
        for status in (Status.CRASHED, Status.TIMED_OUT, Status.WRONG, Status.SKIPPED):
            for (section, name), (outcome, _) in self._entries.items():
                if outcome.status is status:
                    lines.append(f"  {_label(status)}  {section}: {name}. {outcome.note}")
        return lines

    def _text(self) -> str:
        lines = [f"funcpar check, {self._date}", "", *self._summary(), "", *_machine_lines(self._machine)]
        for section in dict.fromkeys(section for section, _ in self._entries):
            outcomes = {
                name: outcome
                for (its_section, name), (outcome, _) in self._entries.items()
                if its_section == section
            }
            width = max(map(len, outcomes))
            lines += ["", section]
            for name, outcome in sorted(outcomes.items()):
                lines.append(f"  {_label(outcome.status)}  {name:{width}}  {outcome.note}")
                if outcome.details:
                    lines.append(textwrap.indent(outcome.details, " " * 8))
        return "\n".join(lines) + "\n"


def _label(status: Status) -> str:
    return f"{status.upper() if status.is_failure else status:9}"


def _machine_lines(facts: dict[str, Any]) -> list[str]:
    return [f"  {name.replace('_', ' '):18}{value}" for name, value in facts.items() if value is not None]


def _usable_folder(given: PathLike) -> Path:
    """Makes the output folder and returns it, or raises if it cannot be written in."""
    if given == "":
        raise FileError("--out is empty. Give a folder, such as --out funcpar-check.")
    folder = as_path(given).absolute()
    try:
        if folder.exists() and not folder.is_dir():
            raise FileError(f"--out names {folder}, which is a file. Give a folder.")
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder / "logs").close()
    except OSError as error:
        raise FileError(
            f"Cannot write in the folder {folder}: {error.strerror}. Give --out another folder."
        ) from error
    return folder
