"""`PlanQuery`: all that decides the plan of a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from funcpar.api.function import UserFunction
from funcpar.api.tracing.traced import Traced
from funcpar.core.layout import Grid, Layout
from funcpar.core.spec import P, Pin
from funcpar.ir.graph import Graph
from funcpar.ir.passes import BoundaryConstraint
from funcpar.ir.schedule import SavedSchedule, Schedule
from funcpar.ir.signature import InputRole, Signature
from funcpar.planner import Request


@dataclass(frozen=True, eq=False)
class PlanQuery:
    """The request for the planner, with what is needed to state its answer in the caller's terms.

    Every rank makes the query, and only rank 0 searches. Later traces that give an equal graph share it.
    """

    function: UserFunction
    traced: Traced
    request: Request
    device: str
    """The type of the device on which the call is traced."""
    pins: tuple[Pin | None, ...]
    """For each of the call's tensors, what `in_specs` asks of its layout."""
    incoming_layouts: tuple[Layout | None, ...]
    """For each of the call's tensors, the layout that it arrives in, if the plan has to keep that."""
    argument_specs: tuple[P | None, ...]
    result_specs: tuple[P | None, ...]
    """The specs that leave the planner no choice, as the user wrote them. The plan shows these same ones."""
    boundary_constraints: tuple[BoundaryConstraint, ...]
    """What the request's graph has beyond the traced one."""
    last_resort: Request | None = None
    """The request with less memory to spare. If no plan fits `request`, the smallest may still fit this."""
    given_schedule: SavedSchedule | None = None
    """The answer, if `shard(plan=)` has given one that serves."""

    @property
    def signature(self) -> Signature:
        return self.traced.signature

    def serves(self, layouts: Sequence[Layout | None], schedule: Schedule | None) -> bool:
        """Whether its answer also serves a call whose tensors arrive in these layouts.

        Once it has been answered with a `schedule`, a tensor may also arrive in the layout which that chose.
        So the results of one step of a loop can be the arguments of the next.
        """
        incoming = layouts_to_keep(layouts, self.pins, self.traced.graph, self.signature, self.request.grid)
        if schedule is None:
            return incoming == self.incoming_layouts
        chosen = [schedule.inputs[each.position].layout for each in self.signature.call_tensors]
        return all(now in (then, ours) for now, then, ours in zip(incoming, self.incoming_layouts, chosen))

    @cached_property
    def fingerprint(self) -> str:
        """A text that is equal on two ranks if they ask the same, wherever their arguments are, and at
        whichever values of any symbolic sizes."""
        signature = self.signature
        arguments = [(each.name, spec) for each, spec in zip(signature.arguments, self.argument_specs)]
        results = [(each.name, spec) for each, spec in zip(signature.results, self.result_specs)]
        updated = [each.input.position for each in signature.updates if each.input]
        options = self.function.options
        rest = arguments, results, updated, self.request.donated, options.reduce_dtype, options.microbatches
        return self.traced.graph.symbolic_fingerprint + repr(rest)

    @cached_property
    def results_like_inputs(self) -> list[int]:
        """The indices of the results that take the layout of one of the call's tensors, and so are likely
        to come back in its place."""
        indices = []
        for index, result in enumerate(self.signature.results):
            pin, like = self.request.outputs[result.position]
            is_paired = like is not None and self.signature.inputs[like].role is not InputRole.COTANGENT
            if pin is None and is_paired:
                indices.append(index)
        return indices


def layouts_to_keep(
    layouts: Sequence[Layout | None],
    pins: Sequence[Pin | None],
    graph: Graph,
    signature: Signature,
    grid: Grid,
) -> tuple[Layout | None, ...]:
    """Of the layouts that a call's tensors arrive in, those that the plan has to take as they are.

    A tensor with a spec is moved to that spec instead, unless the spec has free axes and admits its layout.
    """
    kept = []
    for graph_input, layout, pin in zip(signature.call_tensors, layouts, pins, strict=True):
        if layout is not None and pin is not None:
            shape = graph.values[graph_input.position].shape
            if not (pin.free and pin.admits(shape, layout, grid)):
                layout = None
        kept.append(layout)
    return tuple(kept)
