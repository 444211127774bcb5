"""`Programs`: a plan's timelines, lowered for the ranks of this process and loaded into their runtime."""

from dataclasses import dataclass

from funcpar.api.planning.planned import Planned
from funcpar.api.running.backward_programs import BackwardPrograms
from funcpar.api.running.lowered import Lowered
from funcpar.runtime import Ranks


@dataclass(eq=False)
class Programs:
    """The code that runs one plan. All calls that follow the plan share it, and what Inductor compiled."""

    forward: Lowered
    """Its programs return the graph's forward outputs, and then the values that backward needs."""
    backward: BackwardPrograms | None
    has_run: bool = False
    """Whether `forward` has run to its end once, so that any compiling is over."""


def load_programs(planned: Planned, ranks: Ranks) -> Programs:
    if not planned.signature.has_backward:
        return Programs(Lowered(planned, ranks, planned.timeline), backward=None)
    backward = BackwardPrograms(planned, ranks)
    return Programs(backward.lowered_forward(), backward)
