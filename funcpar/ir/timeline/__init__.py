"""Puts a schedule in the order in which it runs, and predicts the time and memory that follow."""

from funcpar.ir.timeline.arrange import Event, Timeline, arrange, find_peak
from funcpar.ir.timeline.ledger import Peak
from funcpar.ir.timeline.tasks import COMMIT, RUN, START, WAIT, Act, Setting, Task

__all__ = [
    "COMMIT",
    "RUN",
    "START",
    "WAIT",
    "Act",
    "Event",
    "Peak",
    "Setting",
    "Task",
    "Timeline",
    "arrange",
    "find_peak",
]
