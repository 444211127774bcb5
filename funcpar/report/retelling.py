"""Turns a timeline into a course, which needs no graph to be read."""

import functools
import re
from collections import Counter
from collections.abc import Mapping

from funcpar.ir.graph import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Origin
from funcpar.ir.schedule import Move, Run
from funcpar.ir.timeline import RUN, START, WAIT, Timeline
from funcpar.report.causes import causes_of, op_name, site_of
from funcpar.report.course import RESHARD, Course, Transfer, Work

_MADE_IN = {
    FORWARD: "activations",
    RECOMPUTE: "recomputed activations",
    BACKWARD: "gradients",
    UPDATE: "the update's values",
}


def course_of(timeline: Timeline, axes: Mapping[str, int], given: Mapping[int, str]) -> Course:
    """`given` names the graph's inputs and outputs."""
    tasks, sites = timeline.tasks, functools.cache(site_of)
    causes = causes_of(tasks, axes, given, sites)
    stalls = {event.act.tasks: event.end - event.start for event in timeline.events if event.act.kind == WAIT}
    work: list[Work] = []
    transfers: list[Transfer] = []
    memory = [(0.0, timeline.events[0].live if timeline.events else timeline.ledger.peak.bytes)]
    now = 0.0
    for (kind, its), start, end, live in timeline.events:
        memory += [(now, live)] if live != memory[-1][1] else []
        if kind == START:
            move, carried = its[0].instruction, tuple(causes[task] for task in its)
            assert isinstance(move, Move) and move.collective
            names, size = tuple(list(axes)[i] for i in move.step.axes), sum(cause.bytes for cause in carried)
            lost = (1 - tasks.setting.hardware.overlap) * (end - start)
            transfers.append(
                Transfer(move.collective, names, size, move.phase, start, end, lost + stalls[its], carried)
            )
            now += lost
            continue
        now = end
        if kind != RUN or end == start:
            continue
        if isinstance(each := its[0].instruction, Run):
            node = tasks.graph.nodes[each.node]
            work.append(Work(op_name(node), node.phase, sites(node.origin), start, end))
        else:
            work.append(Work(RESHARD, each.phase, sites(Origin()), start, end))
    return Course(tuple(work), tuple(transfers), tuple(memory), _at_peak(timeline, given))


def _at_peak(timeline: Timeline, given: Mapping[int, str]) -> tuple[tuple[str, int], ...]:
    graph = timeline.tasks.graph
    kinds = {value: re.split(r"[\[.]", given[value])[0] for value in range(graph.inputs)}
    for node in graph.nodes:
        for value in node.results:
            shown = node.operands[0] if node.is_view else value
            kinds[value] = "resharded " * (shown < graph.inputs) + kinds.get(shown, _MADE_IN[node.phase])
    sizes, seen = Counter[str](), set[int]()
    for size, value in timeline.ledger.peak.buffers:
        # An input's first buffer is the caller's, and any other holds it in another layout.
        sizes[f"resharded {kinds[value]}" if value in seen else kinds[value]] += size
        seen.update([value] if value < graph.inputs else [])
    common = sizes.most_common()
    rest = sum(size for _, size in common[5:])
    return (*((kind, size) for kind, size in common[:5] if size), *([("the rest", rest)] if rest else []))
