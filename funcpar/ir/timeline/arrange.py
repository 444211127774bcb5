"""The timeline: a schedule's acts in the order that the runtime follows, with their times and memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcpar.ir.graph import Graph
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline.ledger import Ledger, Peak
from funcpar.ir.timeline.order import Dependencies
from funcpar.ir.timeline.placement import Placement, bucket_time
from funcpar.ir.timeline.tasks import RUN, START, WAIT, Act, Setting, Tasks

_ATTEMPTS = 3


class Event(NamedTuple):
    act: Act
    start: float
    end: float
    """Predicted seconds. A START spans its collective's time on the link, and a WAIT the stall for it."""
    live: int
    """The bytes on the fullest device."""


class Timeline(NamedTuple):
    tasks: Tasks
    events: list[Event]
    time: float
    ledger: Ledger


def find_peak(schedule: Schedule, graph: Graph, setting: Setting) -> Peak:
    """With no collective moved. If this is within the limit, so is the timeline's."""
    tasks = Tasks(schedule, graph, setting)
    dependencies = Dependencies(tasks)
    return Ledger(dependencies.order(dependencies.unmoved()).acts, tasks).peak


def arrange(schedule: Schedule, graph: Graph, setting: Setting) -> Timeline:
    tasks = Tasks(schedule, graph, setting)
    dependencies = Dependencies(tasks)
    acts, positions = dependencies.order(unmoved := dependencies.unmoved())
    ledger = Ledger(acts, tasks)
    limit = max(setting.memory_limit, ledger.peak.bytes)

    # A position without an act holds no more than the next one with.
    used = np.zeros(len(tasks.tasks) + 1)
    np.maximum.at(used, [*positions, len(tasks.tasks)], ledger.live)
    occupied = np.flatnonzero(np.bincount([*positions, len(tasks.tasks)]))
    room = limit - used[occupied[np.searchsorted(occupied, np.arange(len(used)))]]
    # The placement only estimates what moving costs. Where the ledger finds more, it gets less room.
    for attempt in range(_ATTEMPTS if unmoved else 0):
        moved = dependencies.order(Placement(dependencies, room.copy(), ledger.overwrites).buckets()).acts
        if (excess := (checked := Ledger(moved, tasks)).peak.bytes - limit) <= 0:
            acts, ledger = moved, checked
            break
        room -= excess * 4**attempt
    events, time = _timed(acts, tasks, ledger.live)
    return Timeline(tasks, events, time, ledger)


def _timed(acts: Sequence[Act], tasks: Tasks, live: Sequence[int]) -> tuple[list[Event], float]:
    """Each axis carries one collective at a time, and ops lose the part of it that does not overlap."""
    now, overlap = 0.0, tasks.setting.hardware.overlap
    free: dict[int, float] = defaultdict(float)
    ends: dict[int, float] = {}
    events = []
    for act, held in zip(acts, live):
        start = now
        if act.kind == RUN:
            now += tasks.time(act.tasks[0])
        elif act.kind == WAIT:
            now = max(now, ends[act.tasks[0].writes[0]])
        elif act.kind == START:
            axes, time = act.tasks[0].step.axes, bucket_time(tasks, act.tasks)
            start = max(now, *(free[axis] for axis in axes))
            ends[act.tasks[0].writes[0]] = start + time
            free.update(dict.fromkeys(axes, start + time))
            now += (1 - overlap) * time
            events.append(Event(act, start, start + time, held))
            continue
        events.append(Event(act, start, now, held))
    return events, now
