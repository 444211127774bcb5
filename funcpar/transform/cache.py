"""The plan cache of one sharded function: finds the entry for a call, or captures a new one."""

import dataclasses
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcpar.capture import Backward, Captured, capture
from funcpar.graph import CAPTURE_REVISION
from funcpar.hardware import default_hardware
from funcpar.layout import Layout
from funcpar.mesh import Mesh
from funcpar.plan import Plan
from funcpar.progress import report, showing_progress
from funcpar.rules.user import rules_version
from funcpar.runtime import is_dtensor
from funcpar.spec import P, Pin
from funcpar.transform.arguments import Arguments
from funcpar.transform.boundary import Boundary
from funcpar.transform.call import Binding
from funcpar.transform.checks import check_given, check_not_donated
from funcpar.transform.default_limit import default_limit, with_default_room
from funcpar.transform.entry import Entry
from funcpar.transform.joint import JointBinding
from funcpar.transform.nested import capturing_for
from funcpar.transform.older_plans import carried_over
from funcpar.transform.options import Options
from funcpar.transform.placement import CPU, Placement, placement_of
from funcpar.transform.requests import (
    binding_layout,
    cotangents_beside_a_loss,
    make_boundary,
    pins_of,
    result_specs,
)

_CACHED_CALLS, _RECENT_CALLS = 64, 4
_CHANGES = 3
"""The number of new plans that one Python number may force before the warning."""
_FORWARD_ONLY = "Its plan was made without a backward pass. Make one for arguments that require gradients."


class PlanCache:
    def __init__(self, fn: Callable[..., Any], mesh: Mesh, options: Options) -> None:
        self.fn, self._mesh, self.options = fn, mesh, options
        self._title = getattr(fn, "__name__", type(fn).__name__)
        self._entries: OrderedDict[Hashable, list[Entry]] = OrderedDict()
        self._recent: list[tuple[Any, Binding]] = []
        self._simulated_layouts = WeakIdKeyDictionary()
        """What real ranks know from a DTensor: the layouts of results that may come back as arguments."""
        self._numbers: dict[str, Any] = {}
        self._changes: Counter[str] | None = Counter()
        self._trained: set[str] = set()
        """The names of a module's parameters that any call so far takes gradients for."""

    def binding(self, arguments: Arguments) -> Binding:
        """A loop's calls are told by their signature alone, which is quicker than finding their entry."""
        remembered = self._simulated_layouts and list(map(self._simulated_layouts.get, arguments.tensors))
        context = self._mesh.device, self._mesh._simulated, rules_version(), remembered or None
        for its_context, binding in self._recent:
            if its_context == context and binding.serves(arguments):
                return binding
        entry = self.entry(arguments)
        binding = (JointBinding if entry.captured.pullback.wrt else Binding)(entry, arguments)
        self._recent = [(context, binding), *self._recent[: _RECENT_CALLS - 1]]
        return binding

    def entry(self, arguments: Arguments, runs: bool = True) -> Entry:
        """The entry for a call that `runs`, or for one that is only planned."""
        check_not_donated(arguments)
        given = self.options.plan
        hardware = self._mesh._hardware or (given._summary.hardware if given else None)
        placement = placement_of(self._mesh, hardware, arguments.tensors, runs)
        devices = placement.planned_for, *map(placement.device_of, arguments.tensors)
        key = arguments.key, devices, rules_version()
        alike = [
            entry
            for entry in self._entries.get(key, ())
            if entry.traces_alike(arguments) and placement.admits(entry.captured)
        ]
        for entry in alike:
            if entry.takes(self._brought(entry.captured, arguments, entry.pins)):
                self._entries.move_to_end(key)
                return entry

        with showing_progress(self._title):
            entry = self._new_entry(arguments, placement, alike[0].captured if alike else None)
        self._entries[key] = [*self._entries.pop(key, []), entry][-_CACHED_CALLS:]
        while sum(map(len, self._entries.values())) > _CACHED_CALLS:
            self._entries.popitem(last=False)
        self._warn_of_changing_numbers(arguments)
        return entry

    def remember_layouts(self, entry: Entry, results: Sequence[Tensor]) -> None:
        if not self._mesh._simulated or self._mesh.size == 1:
            return
        span, end = entry.captured.results, entry.captured.arguments.stop
        outputs, slots = entry.boundary.request.outputs[span], entry.schedule.outputs[span]
        for x, (pin, like), slot in zip(results[len(results) - len(slots) :], outputs, slots):
            if pin is None and like is not None and like < end:
                self._simulated_layouts[x] = slot.layout

    def _warn_of_changing_numbers(self, arguments: Arguments) -> None:
        if self._changes is None:
            return
        numbers = {n: x for n, x in zip(arguments.names, arguments.leaves) if type(x) in (int, float)}
        self._changes.update(name for name, x in numbers.items() if self._numbers.get(name, x) != x)
        self._numbers = numbers
        if name := next((name for name, count in self._changes.items() if count >= _CHANGES), None):
            self._changes = None
            warnings.warn(
                f"Argument '{name}' of {self._title} is a Python number that keeps changing, and each new "
                "value is captured and planned again. Pass it as a 0-dim tensor.",
                stacklevel=6,
            )

    def _brought(
        self, captured: Captured, arguments: Arguments, pins: list[Pin | None]
    ) -> list[Layout | None]:
        def layout(x: Any, at: int) -> Layout | None:
            if not is_dtensor(x):
                return self._simulated_layouts.get(x) if at >= 0 and x.ndim else None
            from funcpar.runtime.dtensors import layout_of  # imports DTensor

            return layout_of(
                x,
                self._mesh._grid,
                lambda: f"Argument '{arguments.tensor_names[at]}'" if at >= 0 else "A tensor",
            )

        pairs = enumerate(zip(arguments.tensors, pins))
        given = [binding_layout(x, layout(x, at), pin, self._mesh._grid) for at, (x, pin) in pairs]
        return [layout(x, -1) for x in captured.hidden] + given

    def _new_entry(self, arguments: Arguments, placement: Placement, captured: Captured | None) -> Entry:
        mesh, options, given = self._mesh, self.options, self.options.plan
        specs = arguments.specs(options.in_specs)
        pins, donated = pins_of(specs, arguments, mesh), arguments.donated(options.donate_argnums)
        device, traced_on = placement.planned_for, placement.traced_on.type
        hardware = mesh._hardware or (given._summary.hardware if given else default_hardware(device))
        limit = options.memory_limit or default_limit(hardware, mesh._grid, device)
        if given and not options.memory_limit and not _is_searched_for_whole_card(given, traced_on):
            limit = given._summary.memory_limit

        def bounded(captured: Captured, out_specs: list[P | None]) -> Boundary:
            brought = self._brought(captured, arguments, pins)
            return make_boundary(
                captured, arguments, specs, brought, out_specs, mesh, hardware, limit, traced_on, donated
            )

        captured, recipe = captured or self._trace(arguments, placement, arguments.backward), None
        if given is None:
            boundary = bounded(captured, result_specs(captured, options))
        else:
            if captured.pullback.wrt and len(given._schedule.outputs) <= captured.results.stop:
                forward = self._trace(arguments, placement, Backward.NEVER)
                captured = dataclasses.replace(forward, refusal=_FORWARD_ONLY, reads_grad_flags=True)
            # PyTorch picks other ops on a GPU. A plan made without one is checked against the graph that it
            # was made for; its layouts at the boundary are kept, and the rest is searched again.
            made_for = self._trace_as_planned(given, captured, arguments, placement)
            check_given(given, bounded(made_for, result_specs(made_for, options)), self._title)
            specs = [x.spec for x in given._summary.arguments]
            pins = pins_of(specs, arguments, mesh)
            boundary = bounded(captured, [x.spec for x in given._summary.results])
            if given._recipe.revision == CAPTURE_REVISION and made_for is captured:
                recipe = boundary.verify(given._recipe)
        trained = self._trained_inputs(captured, arguments) if options.is_module else None
        if options.is_module:
            boundary = dataclasses.replace(boundary, unlikely_cotangents=cotangents_beside_a_loss(captured))
        if not given and not options.memory_limit:
            boundary = with_default_room(boundary, device, trained)
        elif given and given._recipe.revision != CAPTURE_REVISION:
            boundary, recipe = carried_over(given, boundary, bool(options.memory_limit), device, trained)
        brought = self._brought(captured, arguments, pins)
        return Entry(boundary, arguments, pins, brought, self._title, recipe, options)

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


def _is_searched_for_whole_card(given: Plan, traced_on: str) -> bool:
    """Whether a plan must be searched again on this GPU, and has the whole card as its limit. That is the
    default for a CPU, and runs out of memory on a GPU."""
    summary = given._summary
    return given._recipe.device == "cpu" != traced_on and summary.memory_limit == summary.hardware.memory
