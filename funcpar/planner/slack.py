"""What bucketing and overlap will take off a collective's time, estimated before there is a timeline.

In a training step, a weight can be gathered ahead of its use and a gradient reduced behind the backward ops
that follow it. Without this the search would split activations to avoid collectives that cost almost nothing.
"""

from typing import NamedTuple

from funcpar.ir.graph import BACKWARD, UPDATE
from funcpar.ir.timeline.placement import SMALL
from funcpar.planner.request import Request
from funcpar.rules.reshard import RESHARDS, Step

_SHARED = 0.8
"""The part of a small collective's latency that a bucket is expected to save."""


class Slack(NamedTuple):
    """Of one value's collectives, which need not be awaited at once."""

    cover: float
    """The value's share, by size, of the step's seconds of computing."""

    def price(self, step: Step, time: float, request: Request) -> float:
        if RESHARDS[step.kind].collective is None:
            return time
        latency, _ = request.hardware.link(request.grid, step.axes)
        time -= _SHARED * latency * (time <= (1 + SMALL) * latency)
        # A third of the computing is forward's, where weights are gathered.
        cover = self.cover * (1 / 3 if step.kind == "all_gather" else 2 / 3)
        return time - request.hardware.overlap * min(time, cover)


def slacks(request: Request, computing: float) -> dict[int, Slack]:
    """The weights, the gradients and what the update makes of them."""
    graph = request.graph
    if all(node.phase != BACKWARD for node in graph.nodes):
        return {}
    paired = {output.like for output in request.outputs}
    weights = {v for node in graph.nodes if node.phase != UPDATE for v in node.operands if v in paired}
    per_byte = computing / max(sum(graph.values[value].nbytes for value in weights), 1)
    # Under autocast, a linear layer transposes its weight before it casts it.
    viewed, cast = set(weights), set(weights)
    for node in graph.nodes:
        if node.is_view and not viewed.isdisjoint(node.operands):
            viewed.update(node.results)
        if len(node.operands) == 1 and node.operands[0] in (cast if node.is_view else viewed):
            cast.update(node.results)
    awaited: set[int] = set()
    for node in reversed(graph.nodes):
        if node.phase != UPDATE and not (node.is_view and awaited.isdisjoint(node.results)):
            awaited.update(node.operands)

    hidden = cast | {v for node in graph.nodes if node.phase == BACKWARD for v in node.results} - awaited
    covers = request.hardware.overlap > 0
    found = {
        v: Slack(0.0) for node in graph.nodes if node.phase == UPDATE for v in node.operands + node.results
    }
    return found | {value: Slack(covers * per_byte * graph.values[value].nbytes) for value in hidden}
