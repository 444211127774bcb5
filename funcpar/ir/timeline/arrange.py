"""Makes a schedule's timeline: its actions in the order that the runtime follows, with times and memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcpar.ir.graph import Graph
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline.ledger import MemoryLedger, Peak
from funcpar.ir.timeline.order import Dependencies, Order
from funcpar.ir.timeline.placement import BucketPlacer, bucket_time
from funcpar.ir.timeline.tasks import LOOP_END, LOOP_START, RUN, START, WAIT, Action, Tasks, TimelineSettings

_ATTEMPTS = 3
LAUNCHES_FOR_COLLECTIVE = 3
"""Packing, starting and awaiting a collective take the host about as long as so many launches."""


class TimedAction(NamedTuple):
    """An action, with the seconds from the start of the call at which it is predicted to start and to end.

    A `START` spans its collective's time on the link, and a `WAIT` spans the stall for it. The times count
    only the first turn of each loop.
    """

    action: Action
    start: float
    end: float
    live: int
    """The bytes in use on the fullest device meanwhile."""


class Timeline(NamedTuple):
    """What every rank does in one call, in order. Predictions and programs are made from it."""

    tasks: Tasks
    events: list[TimedAction]
    time: float
    ledger: MemoryLedger


def find_peak(schedule: Schedule, graph: Graph, settings: TimelineSettings) -> Peak:
    """Returns the peak with no collective moved. If this is within the limit, so is the timeline's."""
    tasks = Tasks(schedule, graph, settings)
    dependencies = Dependencies(tasks)
    return MemoryLedger(dependencies.order(dependencies.unmoved()).actions, tasks).peak


def arrange(schedule: Schedule, graph: Graph, settings: TimelineSettings) -> Timeline:
    """Returns the schedule's timeline, with collectives bucketed and overlapped as far as memory allows."""
    tasks = Tasks(schedule, graph, settings)
    dependencies = Dependencies(tasks)
    order = dependencies.order(dependencies.unmoved())
    ledger = MemoryLedger(order.actions, tasks)
    if dependencies.collectives:
        order, ledger = _with_collectives_moved(dependencies, order, ledger)
    events, time = _timed(order.actions, tasks, ledger.live)
    return Timeline(tasks, events, time, ledger)


def _with_collectives_moved(
    dependencies: Dependencies, unmoved: Order, unmoved_ledger: MemoryLedger
) -> tuple[Order, MemoryLedger]:
    tasks = dependencies.tasks
    limit = max(tasks.settings.memory_limit, unmoved_ledger.peak.bytes)
    room = limit - _bytes_at_positions(unmoved, unmoved_ledger, len(tasks.tasks))
    # The placer counts each bucket's own buffers. But a move can also keep some other op from working in
    # place, which shows only in the ledger of the whole order. The placer then gets less room.
    for attempt in range(_ATTEMPTS):
        placer = BucketPlacer(dependencies, room.copy(), unmoved_ledger.overwrites)
        order = dependencies.order(placer.buckets())
        ledger = MemoryLedger(order.actions, tasks)
        excess = ledger.peak.bytes - limit
        if excess <= 0:
            return order, ledger
        room -= excess * 4**attempt
    return unmoved, unmoved_ledger


def _bytes_at_positions(order: Order, ledger: MemoryLedger, task_count: int) -> np.ndarray:
    """Returns the most bytes in use at each position in the list of tasks, and after the last."""
    most = np.full(task_count + 1, -1.0)
    np.maximum.at(most, [*order.positions, task_count], ledger.live)
    for position in reversed(range(task_count)):
        if most[position] < 0:  # nothing happens here, so no more is in use than at the next position
            most[position] = most[position + 1]
    return most


def _timed(actions: Sequence[Action], tasks: Tasks, live: Sequence[int]) -> tuple[list[TimedAction], float]:
    """Returns the actions with their times, and the time of the whole call.

    Each axis carries one collective at a time. Ops lose the part of a collective that does not overlap. The
    host launches each kernel in turn, and an op takes longer if the device has had to wait for that.
    """
    overlap, host_time = tasks.settings.hardware.overlap, tasks.settings.hardware.host_time
    now = host_now = 0.0
    axis_free_at: dict[int, float] = defaultdict(float)
    bucket_ends: dict[tuple[int, ...], float] = {}
    loop_start = host_loop_start = later_turns = 0.0
    events = []
    for action, live_bytes in zip(actions, live):
        start = end = now
        if action.kind == RUN:
            if duration := tasks.time(action.tasks[0]):
                end = now = max(now, host_now) + duration
                host_now += host_time
        elif action.kind == WAIT:
            end = max(now, bucket_ends[action.tasks[0].writes])
            now = end + _packing_times(tasks, action)[1]
        elif action.kind == START:
            axes, duration = action.tasks[0].step.axes, bucket_time(tasks, action.tasks)
            now += _packing_times(tasks, action)[0]
            start = max(now, host_now, *(axis_free_at[axis] for axis in axes))
            end = bucket_ends[action.tasks[0].writes] = start + duration
            axis_free_at.update(dict.fromkeys(axes, end))
            now += (1 - overlap) * duration
            host_now += LAUNCHES_FOR_COLLECTIVE * host_time
        elif action.kind == LOOP_START:
            loop_start, host_loop_start = now, host_now
        elif action.kind == LOOP_END:
            later_turns += (tasks.graph.turns - 1) * max(now - loop_start, host_now - host_loop_start)
        events.append(TimedAction(action, start, end, live_bytes))
    return events, now + later_turns


def _packing_times(tasks: Tasks, action: Action) -> tuple[float, float]:
    """Returns the seconds before a `START` and after a `WAIT`. A bucket's own time includes its copies."""
    return tasks.packing_times(action.tasks[0]) if len(action.tasks) == 1 else (0.0, 0.0)
