"""`StageCache`: has a method for each stage of a call, which does that stage's work only if it must."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from funcpar.api.arguments import Arguments
from funcpar.api.cache.layouts import IncomingLayouts
from funcpar.api.cache.recent import MOST_CHEAP_ENTRIES, MOST_COSTLY_ENTRIES, Recent
from funcpar.api.cache.traces import TraceCache
from funcpar.api.function import UserFunction
from funcpar.api.planning.fallbacks import warn_of_slow_fallbacks
from funcpar.api.planning.new_query import new_query
from funcpar.api.planning.planned import Planned, make_planned, planned_at
from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.search import search_schedule
from funcpar.api.running.checks import check_changes
from funcpar.api.running.executable import Executable, executable_at, make_executable
from funcpar.api.running.header import HeaderTemplate, Retry, call_header, header_template
from funcpar.api.running.no_sync import Accumulator
from funcpar.api.running.programs import Programs, load_programs
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.core.collector import without_garbage_collection
from funcpar.core.progress import showing_progress
from funcpar.core.symbols import SymbolValues
from funcpar.errors import PlanError
from funcpar.ir.schedule import SavedSchedule
from funcpar.rules.user import rules_version
from funcpar.runtime import CallHeader, Ranks

T = TypeVar("T")


class StageCache:
    """All that one sharded function remembers between calls. The stages' own code keeps no state."""

    def __init__(self, function: UserFunction) -> None:
        self.function = function
        self.traces = TraceCache(function)
        self.layouts = IncomingLayouts(function.mesh)

        self._queries = Recent[PlanQuery](MOST_COSTLY_ENTRIES)
        self._plans = Recent[Planned](MOST_COSTLY_ENTRIES)
        self._programs = Recent[Programs](MOST_COSTLY_ENTRIES)

        self._queries_of_calls = Recent[PlanQuery](MOST_CHEAP_ENTRIES)
        self._symbolic_plans_of_calls = Recent[list[Planned]](MOST_CHEAP_ENTRIES)
        self._plans_at_sizes = Recent[Planned](MOST_CHEAP_ENTRIES)
        self._header_templates = Recent[HeaderTemplate](MOST_CHEAP_ENTRIES)
        self._executables = Recent[Executable](MOST_CHEAP_ENTRIES)
        self._resized_executables = Recent[Executable](MOST_CHEAP_ENTRIES)

        self._agreed: weakref.WeakSet[Planned] = weakref.WeakSet()
        """The plans that all ranks are known to hold."""
        self.trained_names: set[str] = set()
        """The parameters of a module that any call so far has taken gradients for."""
        self.accumulator: Accumulator | None = None
        """For a module's `forward`, what holds its gradients under `no_sync`."""

    def trace(self, arguments: Arguments, will_run: bool, on_all_ranks: bool) -> tuple[Traced, CallInputs]:
        """A trace that holds for the call, and the call's inputs to it.

        Args:
            will_run: Whether the call runs, and is not only planned.
            on_all_ranks: Whether every rank makes this call, so that they may be asked.
        """
        mesh = self.function.mesh
        devices = mesh.device, mesh.is_simulated, self.layouts.noted_for(arguments)
        return self.traces.trace(arguments, devices, will_run, on_all_ranks)

    def query(self, traced: Traced, call: CallInputs) -> PlanQuery:
        """What to ask the planner for the call. Calls that one plan serves get the very same query."""

        def own_query() -> PlanQuery:
            return self._query_at(traced, call, call.sizes)

        if not call.sizes.has_symbols:
            return self._for_call(self._queries_of_calls, traced, call, own_query)
        plans = self._for_call(
            self._symbolic_plans_of_calls, traced, call, lambda: self._plans_for_layouts(traced, call)
        )
        serving = next((planned for planned in plans if planned.size_range.serves(call.sizes)), None)
        return serving.query if serving else own_query()

    def header(
        self, traced: Traced, query: PlanQuery, call: CallInputs, is_warmup: bool, retry: Retry | None
    ) -> CallHeader:
        """What this rank tells the others before the call. It raises if the call cannot run."""
        template = self._header_templates.get((query, call.key), lambda: header_template(traced, query, call))
        check_changes(traced, call)
        planned = self._known_plan(query)
        agreed_hash = planned.schedule_hash if planned and planned in self._agreed else 0
        is_module = self.function.options.is_module
        return call_header(template, traced, call, agreed_hash, is_module, is_warmup, retry)

    def plan(self, query: PlanQuery) -> Planned:
        """The plan that this rank holds for the query. If it holds none, it searches."""

        def make() -> Planned:
            self._symbolic_plans_of_calls.clear()
            with showing_progress(self.function.title), without_garbage_collection():
                planned = make_planned(query, query.given_schedule or search_schedule(query))
            warn_of_slow_fallbacks(planned)
            return planned

        return self._plans.get(query, make)

    def plan_for_all(self, traced: Traced, query: PlanQuery, call: CallInputs) -> Planned:
        """Rank 0's plan for a call that all ranks make. If it must search, it does so at the sizes of the
        largest call so far, where that serves. Such calls will follow the plan too, and take the most time.
        """
        largest = None if self._known_plan(query) else self.traces.largest_sizes()
        if largest is not None and traced.holds_at(largest):
            with contextlib.suppress(PlanError):
                planned = self.plan(self._query_at(traced, call, largest))
                if planned.size_range.serves(call.sizes):
                    return planned
        return self.plan(query)

    def plan_at_sizes_of(self, planned: Planned, traced: Traced, call: CallInputs) -> Planned:
        """The plan with the call's own shapes and predictions, if it was searched at other sizes."""
        sizes = call.sizes
        if planned.query.traced.sizes == sizes.sizes:
            return planned
        return self._plans_at_sizes.get(
            (planned, sizes.sizes), lambda: planned_at(planned, self._new_query(traced, call, sizes), sizes)
        )

    def adopt(
        self, traced: Traced, query: PlanQuery, call: CallInputs, schedule: SavedSchedule, is_agreed: bool
    ) -> Planned:
        """Makes rank 0's schedule the plan for the call.

        Args:
            is_agreed: Whether later calls may count on the ranks' agreement. Only a first call compares
                their data in full, so this is False unless the data was real.
        """
        self.traces.note_agreed(traced)
        if schedule.sizes != query.traced.sizes:
            query = self._query_at(traced, call, SymbolValues(schedule.sizes))
        planned = self._known_plan(query)
        if planned is None or planned.plan.saved_schedule != schedule:
            planned = self._plans.use(query, make_planned(query, schedule))
        self._symbolic_plans_of_calls.clear()
        if is_agreed:
            self._agreed.add(planned)
        else:
            self._agreed.discard(planned)
        return planned

    def compile(self, planned: Planned, ranks: Ranks, call: CallInputs) -> Executable:
        """The plan as code for these ranks and for tensors like the call's."""
        programs = self._programs.get((planned, ranks), lambda: load_programs(planned, ranks))
        resized = planned.size_range.at(call.sizes)
        executable = self._executables.get(
            (programs, call.key), lambda: make_executable(planned, ranks, programs, call.tensors, resized)
        )
        if executable.resized is resized:
            return executable
        return self._resized_executables.get(
            (executable, resized), lambda: executable_at(executable, call.tensors, resized)
        )

    def _for_call(self, recent: Recent[T], traced: Traced, call: CallInputs, find: Callable[[], T]) -> T:
        if traced.captured.state.unrepeatable:  # it serves no other call, and its tensors must be freed
            return find()
        return recent.get((traced, call.key), find)

    def _queries_for_layouts(self, traced: Traced, call: CallInputs) -> Iterator[PlanQuery]:
        """Yields the queries for this graph whose answers take the layouts that the call's tensors have."""
        layouts = self.layouts.of_call(call)
        for query in self._queries.under((traced.graph_key, rules_version())):
            planned = self._known_plan(query)
            if query.serves(layouts, planned.plan.schedule if planned else None):
                yield query

    def _plans_for_layouts(self, traced: Traced, call: CallInputs) -> list[Planned]:
        """The plans that serve the call but for its sizes. Those that all ranks hold come first, and then
        those for the smallest sizes, which had the most memory to spare."""
        plans = filter(None, map(self._known_plan, self._queries_for_layouts(traced, call)))
        return sorted(plans, key=lambda planned: (planned not in self._agreed, planned.size_range.elements))

    def _query_at(self, traced: Traced, call: CallInputs, sizes: SymbolValues) -> PlanQuery:
        """The query for a call like this one, with these values for any symbolic sizes."""
        known = (each for each in self._queries_for_layouts(traced, call) if each.traced.sizes == sizes.sizes)
        query = next(known, None) or self._new_query(traced, call, sizes)
        return self._queries.use((traced.graph_key, rules_version()), query)

    def _new_query(self, traced: Traced, call: CallInputs, sizes: SymbolValues) -> PlanQuery:
        trained = self._trained_inputs(traced, call.arguments) if self.function.options.is_module else None
        layouts, given_plan = self.layouts.of_call(call), self.traces.given_plan
        with showing_progress(self.function.title):
            return new_query(self.function, traced.at(sizes), call, layouts, given_plan, trained)

    def _known_plan(self, query: PlanQuery) -> Planned | None:
        return next(self._plans.under(query), None)

    def _trained_inputs(self, traced: Traced, arguments: Arguments) -> list[int]:
        """The positions of a module's parameters that this call or an earlier one trains. An optimizer keeps
        its state while the module is evaluated, and for parameters that have since been frozen."""
        parameters = dict(zip(arguments.args[0], traced.signature.arguments))
        differentiated = {gradient.input for gradient in traced.signature.backward_outputs}
        self.trained_names.update(name for name, each in parameters.items() if each in differentiated)
        return [each.position for name, each in parameters.items() if name in self.trained_names]
