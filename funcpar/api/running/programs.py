"""`Programs`: a plan's timeline, lowered for the ranks of this process and loaded into their runtime."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from funcpar.api.planning.planned import Planned
from funcpar.api.running.backward_programs import BackwardPrograms
from funcpar.api.running.sparse import check_sparse_values
from funcpar.ir.timeline import Timeline
from funcpar.lower import compiled, lower, with_bindings, with_lists
from funcpar.runtime import Pieces, Program, Ranks
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.ranks import nothing


@dataclass(eq=False)
class Programs:
    """The code that runs one plan. All calls that follow the plan share it, and what Inductor compiled."""

    forward: Program
    """Returns the graph's forward outputs, and then the values that backward needs."""
    backward: BackwardPrograms | None
    has_run: bool = False
    """Whether `forward` has run to its end once, so that any compiling is over."""


def load_programs(planned: Planned, ranks: Ranks) -> Programs:
    """Every rank must call this at the same point, since it may make process groups."""
    load = functools.partial(_load, planned, ranks)
    if not planned.signature.has_backward:
        return Programs(load(planned.timeline), backward=None)
    backward = BackwardPrograms(planned, ranks, load)
    return Programs(load(backward.forward_timeline()), backward)


def _load(planned: Planned, ranks: Ranks, timeline: Timeline) -> Program:
    """Makes the plan's timeline, or that of one of its passes, runnable."""
    function = planned.query.function
    check_sparse_values(timeline.tasks, function.mesh.is_simulated)
    graphs = [lower(timeline, coordinate, function.options.compile) for coordinate in ranks.coordinates]
    if function.options.compile:
        program = ranks.load([compiled(graph) for graph in graphs])
    else:
        program = ranks.load([with_bindings(with_lists(graph)) for graph in graphs])

    host_bytes = 0
    if planned.query.device == "cpu":
        host_bytes = timeline.ledger.peak.bytes * len(graphs)

    def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
        with reusing_buffers(host_bytes):
            return program(inputs, on_commit)

    return run
