"""Puts a schedule in the order in which it runs, and predicts the time and memory that follow.

`tasks.py` turns the schedule's instructions into tasks that can be moved. `placement.py` chooses when each
collective starts and is awaited, and `order.py` turns that choice into a list of actions. `ledger.py` follows
memory through the list. `arrange.py` composes these.
"""

from funcpar.ir.timeline.arrange import TimedAction, Timeline, arrange, find_peak
from funcpar.ir.timeline.ledger import Peak
from funcpar.ir.timeline.tasks import (
    COMMIT,
    LOOP_END,
    LOOP_START,
    RUN,
    START,
    WAIT,
    Action,
    Task,
    TimelineSettings,
)

__all__ = [
    "COMMIT",
    "LOOP_END",
    "LOOP_START",
    "RUN",
    "START",
    "WAIT",
    "Action",
    "Peak",
    "Task",
    "TimedAction",
    "Timeline",
    "TimelineSettings",
    "arrange",
    "find_peak",
]
