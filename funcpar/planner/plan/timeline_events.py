"""Converts a timeline to op, collective and memory events that can be saved and read without the graph."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Graph, Origin
from funcpar.ir.loops import Slicing
from funcpar.ir.timeline import LOOP_END, LOOP_START, RUN, START, WAIT, Timeline
from funcpar.planner.plan.causes import causes_of, op_name, site_of
from funcpar.planner.plan.events import (
    RESHARD,
    CallEvents,
    CollectiveEvent,
    LoopEvent,
    OpEvent,
    show_obstacle,
)

_MADE_IN = {
    FORWARD: "activations",
    RECOMPUTE: "recomputed activations",
    BACKWARD: "gradients",
    UPDATE: "the update's values",
}
_NAMED_AT_PEAK = 5


def events_of(
    timeline: Timeline, axes: Mapping[str, int], boundary_names: Mapping[int, str], slicing: Slicing | None
) -> CallEvents:
    """Returns a timeline's events. `boundary_names` has the names of the graph's inputs and outputs."""
    tasks, axis_names = timeline.tasks, list(axes)
    site_at = functools.cache(site_of)
    causes = causes_of(tasks, axes, boundary_names, site_at)
    stalls = {action.tasks: end - start for action, start, end, _ in timeline.events if action.kind == WAIT}
    ops: list[OpEvent] = []
    collectives: list[CollectiveEvent] = []
    last_live = timeline.events[0].live if timeline.events else timeline.ledger.peak.bytes
    memory = [(0.0, last_live)]
    now = 0.0
    for (kind, members), start, end, live in timeline.events:
        if live != last_live:
            memory.append((now, live))
            last_live = live
        if kind == START:
            first = members[0]
            assert first.row.collective is not None
            carried = tuple(causes[task] for task in members)
            not_overlapped = (1 - tasks.settings.hardware.overlap) * (end - start)
            collective = CollectiveEvent(
                kind=first.row.collective,
                axes=tuple(axis_names[axis] for axis in first.step.axes),
                bytes=sum(cause.bytes for cause in carried),
                phase=tasks.phase(first),
                start=start,
                end=end,
                wait=not_overlapped + stalls[members],
                causes=carried,
            )
            collectives.append(collective)
            now += not_overlapped
            continue
        now = end
        if kind == RUN and end != start:
            (task,) = members
            node = tasks.node(task)
            name, origin = (op_name(node), node.origin) if node else (RESHARD, Origin())
            ops.append(OpEvent(name, tasks.phase(task), site_at(origin), start, end))
    loops = tuple(_loop_events(timeline, slicing)) if slicing else ()
    return CallEvents(
        tuple(ops), tuple(collectives), tuple(memory), _at_peak(timeline, boundary_names), loops
    )


def _loop_events(timeline: Timeline, slicing: Slicing) -> Iterator[LoopEvent]:
    starts = [event.start for event in timeline.events if event.action.kind == LOOP_START]
    ends = [event.start for event in timeline.events if event.action.kind == LOOP_END]
    for loop, start, end in zip(timeline.tasks.loops.values(), starts, ends):
        obstacle = (
            show_obstacle(op_name(loop.obstacle), site_of(loop.obstacle.origin)) if loop.obstacle else ""
        )
        yield LoopEvent(slicing.turns, start, end, slicing.least_bytes > 0, obstacle)


def _at_peak(timeline: Timeline, boundary_names: Mapping[int, str]) -> tuple[tuple[str, int], ...]:
    """Returns the largest categories of memory at the peak, with their bytes."""
    graph = timeline.tasks.graph
    categories = _categories(graph, boundary_names)
    sizes: Counter[str] = Counter()
    seen_inputs: set[int] = set()
    for allocation in timeline.ledger.peak.allocations:
        # An input's first allocation is the caller's, and any other holds it in another layout.
        if allocation.value in seen_inputs:
            sizes[f"resharded {categories[allocation.value]}"] += allocation.size
        else:
            sizes[categories[allocation.value]] += allocation.size
        if allocation.value < graph.input_count:
            seen_inputs.add(allocation.value)
    ranked = sizes.most_common()
    rest = sum(size for _, size in ranked[_NAMED_AT_PEAK:])
    return tuple((name, size) for name, size in [*ranked[:_NAMED_AT_PEAK], ("the rest", rest)] if size)


def _categories(graph: Graph, boundary_names: Mapping[int, str]) -> dict[int, str]:
    """Returns each value's category: the argument that it is part of, or what its phase makes."""
    categories = {value: re.split(r"[\[.]", boundary_names[value])[0] for value in range(graph.input_count)}
    for node in graph.nodes:
        if not node.is_view:
            category = _MADE_IN[node.phase]
        elif node.operands[0] < graph.input_count:  # a view takes memory only if it is resharded
            category = f"resharded {categories[node.operands[0]]}"
        else:
            category = categories[node.operands[0]]
        categories.update(dict.fromkeys(node.results, category))
    return categories
