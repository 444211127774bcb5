"""The plan cache of one sharded function: finds a trace that holds for a call, and a plan for its graph."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcpar.api.arguments import Arguments
from funcpar.api.autograd.joint import JointBinding
from funcpar.api.cache.churn import Churn
from funcpar.api.cache.draws import with_rank_0s_draws
from funcpar.api.cache.entry import Entry
from funcpar.api.cache.traced import Traced
from funcpar.api.call import Binding
from funcpar.api.checks import check_given, check_not_donated
from funcpar.api.nested import capturing_for
from funcpar.api.options import Options
from funcpar.api.placement import CPU, Placement, placement_of
from funcpar.api.planning.boundary import Boundary
from funcpar.api.planning.default_limit import default_limit, with_default_room
from funcpar.api.planning.older_plans import carried_over
from funcpar.api.planning.requests import (
    binding_layout,
    cotangents_beside_a_loss,
    make_boundary,
    pins_of,
    result_specs,
)
from funcpar.capture import Backward, Captured, capture
from funcpar.core.hardware import default_hardware
from funcpar.core.layout import Layout
from funcpar.core.mesh import Mesh
from funcpar.core.progress import report, showing_progress
from funcpar.core.spec import P, Pin
from funcpar.ir.graph import BACKWARD, CAPTURE_REVISION
from funcpar.report.plan import Plan
from funcpar.rules.user import rules_version
from funcpar.runtime import is_dtensor

T = TypeVar("T")

_CACHED_CALLS, _RECENT_CALLS = 64, 4
_FORWARD_ONLY = "Its plan was made without a backward pass. Make one for arguments that require gradients."


class _Recent(Generic[T]):
    """Values under keys, several to a key, of which the least recently used are dropped."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, list[T]] = OrderedDict()

    def under(self, key: Hashable) -> list[T]:
        """The latest first."""
        return self._values.get(key, [])

    def use(self, key: Hashable, value: T) -> T:
        self._values[key] = [value, *(other for other in self._values.pop(key, []) if other is not value)]
        if sum(map(len, self._values.values())) > _CACHED_CALLS:
            oldest_key, oldest = next(iter(self._values.items()))
            oldest.pop()
            if not oldest:
                del self._values[oldest_key]
        return value


class PlanCache:
    def __init__(self, fn: Callable[..., Any], mesh: Mesh, options: Options) -> None:
        self.fn, self._mesh, self.options = fn, mesh, options
        self._title = getattr(fn, "__name__", type(fn).__name__)
        self._traces, self._entries = _Recent[Traced](), _Recent[Entry]()
        self._recent: list[tuple[Any, Binding]] = []
        self._simulated_layouts = WeakIdKeyDictionary()
        """What real ranks know from a DTensor: the layouts of results that may come back as arguments."""
        self._churn = Churn(self._title)
        self._trained: set[str] = set()
        """The names of a module's parameters that any call so far takes gradients for."""

    def binding(self, arguments: Arguments) -> Binding:
        """A loop's calls are told by their signature and a guard, which is quicker than finding an entry."""
        remembered = self._simulated_layouts and list(map(self._simulated_layouts.get, arguments.tensors))
        context = self._mesh.device, self._mesh.is_simulated, rules_version(), remembered or None
        for at, (its_context, binding) in enumerate(self._recent):
            if its_context == context and binding.serves(arguments):
                self._recent.insert(0, self._recent.pop(at))
                return binding
        traced, entry = self._find(arguments, runs=True, on_all_ranks=True)
        binding = (JointBinding if entry.captured.pullback.wrt else Binding)(traced, entry, arguments)
        if not traced.captured.state.unrepeatable:
            self._recent = [(context, binding), *self._recent[: _RECENT_CALLS - 1]]
        return binding

    def entry(self, arguments: Arguments, on_all_ranks: bool = False) -> Entry:
        """The entry for a call that is only planned."""
        return self._find(arguments, runs=False, on_all_ranks=on_all_ranks)[1]

    def _find(self, arguments: Arguments, runs: bool, on_all_ranks: bool) -> tuple[Traced, Entry]:
        check_not_donated(arguments)
        given = self.options.plan
        hardware = self._mesh.given_hardware or (given._summary.hardware if given else None)
        placement = placement_of(self._mesh, hardware, arguments.tensors, runs)
        setting = placement.planned_for, *map(placement.device_of, arguments.tensors), rules_version()
        traced = self._traced((arguments.key, setting), arguments, placement, on_all_ranks)
        key = traced.program_key, tuple(arguments.names), setting
        for entry in self._entries.under(key):
            trees = entry.boundary.argument_tree, entry.captured.result_tree
            is_alike = trees == (arguments.tree, traced.captured.result_tree)
            if is_alike and entry.takes(self._brought(arguments, entry.pins)):
                return traced, self._entries.use(key, entry)
        with showing_progress(self._title):
            return traced, self._entries.use(key, self._new_entry(arguments, placement, traced.captured))

    def _traced(
        self, key: Hashable, arguments: Arguments, placement: Placement, on_all_ranks: bool
    ) -> Traced:
        """A trace that holds for the call. Afterwards `arguments` have their state."""
        changed = []
        for traced in self._traces.under(key):
            if placement.admits(traced.captured):
                if (mismatch := traced.check(arguments)) is None:
                    return self._traces.use(key, traced)
                changed.append(mismatch.name)
        with showing_progress(self._title):
            captured = self._capture(arguments, placement)
            if captured.state.generators and on_all_ranks:
                captured = with_rank_0s_draws(
                    captured, self._mesh, lambda: self._capture(arguments, placement)
                )
        traced = Traced(self.fn, captured, arguments)
        self._churn.note_arguments(arguments)
        if captured.state.unrepeatable:
            self._churn.note_unrepeatable(captured.state.unrepeatable)
            return traced
        if changed and changed[0]:
            self._churn.note_state(key, changed[0])
        return self._traces.use(key, traced)

    def _capture(self, arguments: Arguments, placement: Placement) -> Captured:
        captured, given = self._trace(arguments, placement, arguments.backward), self.options.plan
        if given and captured.pullback.wrt and not _has_backward(given, captured):
            forward = self._trace(arguments, placement, Backward.NEVER)
            return dataclasses.replace(forward, refusal=_FORWARD_ONLY, reads_grad_flags=True)
        return captured

    def remember_layouts(self, entry: Entry, results: Sequence[Tensor]) -> None:
        if not self._mesh.is_simulated or self._mesh.size == 1:
            return
        span, end = entry.captured.results, entry.captured.arguments.stop
        outputs, slots = entry.boundary.request.outputs[span], entry.schedule.outputs[span]
        for x, (pin, like), slot in zip(results[len(results) - len(slots) :], outputs, slots):
            if pin is None and like is not None and like < end:
                self._simulated_layouts[x] = slot.layout

    def _brought(self, arguments: Arguments, pins: list[Pin | None]) -> list[Layout | None]:
        def layout(x: Any, at: int) -> Layout | None:
            if not is_dtensor(x):
                return self._simulated_layouts.get(x) if at >= 0 and x.ndim else None
            from funcpar.runtime.dtensors import layout_of  # imports DTensor

            return layout_of(
                x,
                self._mesh.grid,
                lambda: f"Argument '{arguments.tensor_names[at]}'" if at >= 0 else "A tensor",
            )

        pairs = enumerate(zip(arguments.tensors, pins))
        given = [binding_layout(x, layout(x, at), pin, self._mesh.grid) for at, (x, pin) in pairs]
        return [layout(x, -1) for x in arguments.closed_over] + given

    def _new_entry(self, arguments: Arguments, placement: Placement, captured: Captured) -> Entry:
        mesh, options, given = self._mesh, self.options, self.options.plan
        specs = arguments.specs(options.in_specs)
        pins, donated = pins_of(specs, arguments, mesh), arguments.donated(options.donate_argnums)
        device, traced_on = placement.planned_for, placement.traced_on.type
        hardware = mesh.given_hardware or (given._summary.hardware if given else default_hardware(device))
        limit = options.memory_limit or default_limit(hardware, mesh.grid, device)
        if given and not options.memory_limit and not _is_searched_for_whole_card(given, traced_on):
            limit = given._summary.memory_limit

        def bounded(captured: Captured, out_specs: list[P | None]) -> Boundary:
            brought = self._brought(arguments, pins)
            return make_boundary(
                captured, arguments, specs, brought, out_specs, mesh, hardware, limit, traced_on, donated
            )

        recipe = None
        if given is None:
            boundary = bounded(captured, result_specs(captured, options))
        else:
            # PyTorch picks other ops on a GPU. A plan made without one is checked against the graph that it
            # was made for; its layouts at the boundary are kept, and the rest is searched again.
            made_for = self._trace_as_planned(given, captured, arguments, placement)
            check_given(given, bounded(made_for, result_specs(made_for, options)), self._title)
            specs = [x.spec for x in given._summary.arguments]
            pins = pins_of(specs, arguments, mesh)
            out_specs: list[P | None] = [x.spec for x in given._summary.results]
            out_specs += result_specs(captured, options)[len(out_specs) :]  # stores that an older plan lacks
            boundary = bounded(captured, out_specs)
            if given._recipe.revision == CAPTURE_REVISION and made_for is captured:
                recipe = boundary.verify(given._recipe)
        trained = self._trained_inputs(captured, arguments) if options.is_module else None
        if options.is_module:
            boundary = dataclasses.replace(boundary, unlikely_cotangents=cotangents_beside_a_loss(captured))
        if not given and not options.memory_limit:
            boundary = with_default_room(boundary, device, trained)
        elif given and given._recipe.revision != CAPTURE_REVISION:
            boundary, recipe = carried_over(given, boundary, bool(options.memory_limit), device, trained)
        brought = self._brought(arguments, pins)
        return Entry(boundary, pins, brought, self._title, recipe, options)

    def _trained_inputs(self, captured: Captured, arguments: Arguments) -> list[int]:
        """The parameters that this call or an earlier one trains. An optimizer keeps its state while the
        module is evaluated, and for parameters that have since been frozen."""
        parameters = dict(enumerate(arguments.args[0], captured.first_argument))
        self._trained.update(parameters[value] for value in captured.pullback.wrt if value in parameters)
        return [value for value, name in parameters.items() if name in self._trained]

    def _trace(self, arguments: Arguments, placement: Placement, backward: Backward) -> Captured:
        report("capturing")
        with capturing_for(self._mesh):
            captured = capture(
                self.fn,
                arguments.args,
                arguments.kwargs,
                names=arguments.names,
                place=placement.device_of,
                backward=backward,
                enclosed=arguments.enclosed,
                as_on_gpu=placement.as_on_gpu,
            )
        count = len(arguments.args[0]) if self.options.is_module else None
        return dataclasses.replace(captured, reduce_dtype=self.options.reduce_dtype, parameter_count=count)

    def _trace_as_planned(
        self, given: Plan, captured: Captured, arguments: Arguments, placement: Placement
    ) -> Captured:
        """The trace to check a given plan against. For a plan that was made without a GPU it is one on the
        CPU, under whichever device's autocast gives the plan's graph."""
        if given._recipe.device != "cpu" or given._recipe.fingerprint == captured.graph.fingerprint:
            return captured
        backward = arguments.backward if captured.pullback.wrt else Backward.NEVER
        traced = captured
        for as_on_gpu in (True, False) if captured.uses_autocast else (placement.as_on_gpu,):
            if (placement.traced_on, placement.as_on_gpu) != (CPU, as_on_gpu):
                traced = self._trace(arguments, Placement(CPU, CPU, as_on_gpu=as_on_gpu), backward)
                if traced.graph.fingerprint == given._recipe.fingerprint:
                    break
        return traced


def _has_backward(given: Plan, captured: Captured) -> bool:
    """Whether the plan has gradients among its outputs, after the changed inputs and the results."""
    summary = given._summary
    if len(given._schedule.outputs) <= len(captured.mutated) + len(summary.results):
        return False
    # In funcpar 0.1 a buffer that the function rebinds was one more changed input, and not a stored tensor.
    lacks_stores = len(summary.results) < len(captured.differentiable)
    return not lacks_stores or any(work.phase == BACKWARD for work in summary.course.work)


def _is_searched_for_whole_card(given: Plan, traced_on: str) -> bool:
    """Whether a plan must be searched again on this GPU, and has the whole card as its limit. That is the
    default for a CPU, and runs out of memory on a GPU."""
    summary = given._summary
    return given._recipe.device == "cpu" != traced_on and summary.memory_limit == summary.hardware.memory
