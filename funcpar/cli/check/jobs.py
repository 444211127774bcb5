"""Defines the values that pass between the parts of `funcpar check`: checks, jobs, and their outcomes."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch


class Status(enum.StrEnum):
    """How a check ended, from best to worst."""

    PASSED = "passed"
    MEASURED = "measured"
    SKIPPED = "skipped"
    WRONG = "wrong"
    TIMED_OUT = "timed out"
    CRASHED = "crashed"

    @property
    def is_failure(self) -> bool:
        return self in (Status.WRONG, Status.TIMED_OUT, Status.CRASHED)

    @property
    def was_cut_short(self) -> bool:
        return self in (Status.TIMED_OUT, Status.CRASHED)


@dataclass(frozen=True)
class Outcome:
    """What one check found."""

    status: Status
    note: str
    """One line for the reader."""
    figures: dict[str, Any] = field(default_factory=dict)
    """The numbers behind the note, as JSON values."""
    details: str = ""
    """A traceback, the end of a log, or warnings."""
    needs_new_workers: bool = False
    """Whether the worker processes can no longer be trusted, and must be replaced."""


@dataclass(frozen=True)
class Check:
    """One test of the machine, which makes one line of the report."""

    name: str
    run: Callable[[torch.device], Outcome] | None
    """Does the check on a device. It is sent to a worker, so it must be picklable."""
    why_skipped: str = ""
    """The reason why this machine cannot do the check, if `run` is None."""
    seconds: float = 120
    """The time after which the check counts as hung. It includes starting workers and compiling kernels."""


@dataclass(frozen=True)
class Job:
    """Checks that the same worker processes run, one after another."""

    section: str
    """The heading in the report, which several jobs may share."""
    checks: Sequence[Check]
    backend: str | None = None
    """The backend of the workers' process group. With None there is no group."""
    processes: int = 1
    """The number of workers that each launched process starts."""


def worst_of_ranks(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns one outcome for all ranks: the one with the worst status, largest error or slowest device."""

    def badness(outcome: Outcome) -> tuple[float, ...]:
        figures = outcome.figures
        severity = list(Status).index(outcome.status)
        return severity, figures.get("share_of_tolerance", 0), figures.get("funcpar_seconds", 0)

    worst = max(outcomes, key=badness)
    worst = replace(worst, needs_new_workers=any(outcome.needs_new_workers for outcome in outcomes))
    if len(outcomes) == 1 or not worst.status.is_failure:
        return worst
    # One rank's failure often causes the others', and which came first is unknown. So show each distinct one.
    ranks_by_note: dict[str, list[int]] = {}
    for rank, outcome in enumerate(outcomes):
        if outcome.status.is_failure:
            ranks_by_note.setdefault(outcome.note, []).append(rank)
    parts = [
        f"{name_ranks(ranks)}: {note}\n{outcomes[ranks[0]].details}".strip()
        for note, ranks in ranks_by_note.items()
    ]
    note = f"{name_ranks(ranks_by_note[worst.note])}: {worst.note}"
    return replace(worst, note=note, details="\n\n".join(parts))


def name_ranks(ranks: Sequence[int]) -> str:
    """Names ranks for a sentence, such as "ranks 0, 2", and shortens a long list."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"
