"""The boundary of a call: the planner's request, and its answer in the caller's terms."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from funcpar._torch.pytree import TreeSpec, tree_unflatten
from funcpar.capture import Captured
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P, spec_of
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.passes import BoundaryConstraint
from funcpar.ir.schedule import SavedSchedule, Schedule, Slot
from funcpar.ir.timeline import Setting, arrange, find_peak
from funcpar.planner import Request, search
from funcpar.planner.memory import reserved_bytes
from funcpar.planner.search import NoPlanFitsError
from funcpar.planner.verify import verified
from funcpar.report.plan import Plan
from funcpar.report.summary import Labelled, Places, summarise


@dataclass(frozen=True, eq=False)
class Boundary:
    """A request, and what is needed to state its answer in the caller's terms."""

    request: Request
    captured: Captured
    mesh: Mesh
    argument_tree: TreeSpec
    is_tensor: tuple[bool, ...]
    arguments: tuple[tuple[str, P | None], ...]
    results: tuple[tuple[str, P | None], ...]
    """Each tensor's name, and its spec if the caller fixed it."""
    detours: tuple[BoundaryConstraint, ...]
    device: str
    unlikely_cotangents: frozenset[int] = frozenset()
    """The inputs that backward will probably not be given. The limit covers them, but the predicted peak
    counts them only during forward, when a loop still holds the last call's results of the same size."""
    last_resort: Request | None = None
    """The request with less room to spare. If no plan fits `request`, the smallest may still fit this."""

    def search(self) -> SavedSchedule:
        try:
            return self._recipe(self.detours, search(self.request))
        except PlanError as error:
            if isinstance(error, NoPlanFitsError) and (recipe := self._as_last_resort(error)):
                return recipe
            if self.last_resort and self.request.memory_limit < self.request.hardware.memory:
                card = show_bytes(self.request.hardware.memory)
                error.args = (
                    f"{error} The default limit leaves room on a card of {card} for the CUDA context, NCCL "
                    "and the allocator's gaps.",
                )
            if self.captured.pullback.wrt:
                error.args = (
                    f"{error} This call has a backward pass; if it needs none, use torch.no_grad().",
                )
            raise

    def _as_last_resort(self, smallest: NoPlanFitsError) -> SavedSchedule | None:
        request = self.last_resort
        if not request or smallest.peak + reserved_bytes(request, smallest.schedule) > request.memory_limit:
            return None
        advice = "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or use more devices or a smaller batch."
        if request.copies_of_inputs:
            advice += " Give the optimizer fused=True, and call zero_grad() before each forward."
        warnings.warn(
            f"The smallest plan needs a limit of {show_bytes(smallest.peak)}, which leaves less room "
            f"than the default memory_limit would, so the call may run out of memory. {advice}",
            stacklevel=2,
        )
        return self._recipe(self.detours, smallest.schedule)._replace(memory_limit=smallest.peak)

    def _recipe(self, detours: tuple[BoundaryConstraint, ...], schedule: Schedule) -> SavedSchedule:
        hardware = self.request.hardware
        limit = int(self.request.memory_limit) - reserved_bytes(self.request, schedule)
        fingerprint, reduce_dtype = self.captured.graph.fingerprint, self.captured.reduce_dtype
        return SavedSchedule(fingerprint, self.device, detours, schedule, hardware, limit, reduce_dtype)

    def verify(self, recipe: SavedSchedule) -> SavedSchedule:
        try:
            graph = recipe.graph(self.captured.graph)
            request = dataclasses.replace(self.request, graph=graph)
            schedule = verified(recipe.schedule, request)
        except (LookupError, TypeError, ArithmeticError) as error:
            raise PlanError("The plan refers to things that its graph lacks. Make a new plan.") from error
        if (
            peak := find_peak(schedule, graph, Setting(request.grid, request.hardware)).bytes
        ) > request.memory_limit:
            raise PlanError(
                f"The plan needs {show_bytes(peak)} here, but the memory limit is "
                f"{show_bytes(request.memory_limit)}. Pass the donate_argnums that it was made with, raise "
                "memory_limit, or make a new plan."
            )
        return self._recipe(recipe.detours, schedule)

    def plan(self, recipe: SavedSchedule, title: str) -> Plan:
        captured, schedule, graph = self.captured, recipe.schedule, recipe.graph(self.captured.graph)

        def labelled(named: Sequence[tuple[str, P | None]], slots: Sequence[Slot]) -> tuple[Labelled, ...]:
            return tuple(
                Labelled(
                    name,
                    str(graph.values[value]),
                    spec_of(layout, self.mesh.axis_names) if spec is None else spec,
                )
                for (name, spec), (value, layout) in zip(named, slots, strict=True)
            )

        arguments = labelled(self.arguments, schedule.inputs[captured.arguments])
        results = labelled(self.results, schedule.outputs[captured.results])
        setting = Setting(
            self.request.grid,
            recipe.hardware,
            recipe.memory_limit,
            self.request.pauses,
            forward_only=self.unlikely_cotangents,
        )
        timeline = arrange(schedule, graph, setting)
        places = Places(captured.arguments.start, captured.results.start, captured.pullback.wrt)
        summary = summarise(title, timeline, schedule.gap, self.mesh.shape, (arguments, results), places)
        in_specs = _as_tree(arguments, self.is_tensor, self.argument_tree)[0]
        out_specs = _as_tree(
            results, [isinstance(x, Meta) for x in captured.result_leaves], captured.result_tree
        )
        return Plan(summary, recipe, in_specs, out_specs, captured.program, timeline)


def _as_tree(tensors: Sequence[Labelled], is_tensor: Sequence[bool], tree: TreeSpec) -> Any:
    specs = (tensor.spec for tensor in tensors)
    return tree_unflatten([next(specs) if flag else None for flag in is_tensor], tree)
