"""`StageCache`: has a method for each stage of a call, which does that stage's work only if it must."""

import weakref
from typing import NamedTuple

from funcpar.api.arguments import Arguments
from funcpar.api.cache.churn import RecaptureWarning
from funcpar.api.cache.layouts import IncomingLayouts
from funcpar.api.cache.recent import Recent
from funcpar.api.call_key import CallKey, call_key
from funcpar.api.function import UserFunction
from funcpar.api.planning.given_plan import capture_for_plan
from funcpar.api.planning.new_query import named_hardware, new_query
from funcpar.api.planning.planned import Planned, make_planned
from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.search import search_schedule
from funcpar.api.running.checks import check_changes, check_traceable
from funcpar.api.running.executable import Executable, make_executable
from funcpar.api.running.header import HeaderTemplate, call_header, header_template
from funcpar.api.running.programs import Programs, load_programs
from funcpar.api.tracing.draws import with_rank_0s_draws
from funcpar.api.tracing.target import Target, target_of
from funcpar.api.tracing.trace import capture_call, make_traced
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.capture import Captured, TapeOrder
from funcpar.capture.state import Mismatch
from funcpar.core.progress import showing_progress
from funcpar.ir.schedule import SavedSchedule
from funcpar.rules.user import rules_version
from funcpar.runtime import CallHeader, Ranks

_MOST_COSTLY_ENTRIES = 64
"""How many traces, plans and programs a function keeps."""
_MOST_CHEAP_ENTRIES = 4
"""How many headers, executables and other values it keeps that are quick to make again."""


class _KindOfCall(NamedTuple):
    """What all calls with equal keys share."""

    key: CallKey
    """The first such call's key. Later ones go on with it, since an object is quick to compare to itself."""
    trace_key: CallKey
    """The key with only what tracing sees of the tensors, so that plain ones and DTensors share a trace."""
    target: Target


class StageCache:
    """All that one sharded function remembers between calls. The stages' own code keeps no state."""

    def __init__(self, function: UserFunction) -> None:
        self.function = function
        self.given_plan = function.options.plan
        """The plan that new calls must follow. A module drops it once its example has been planned."""
        self.layouts = IncomingLayouts(function.mesh)

        self._traces = Recent[Traced](_MOST_COSTLY_ENTRIES)
        self._queries = Recent[PlanQuery](_MOST_COSTLY_ENTRIES)
        self._plans = Recent[Planned](_MOST_COSTLY_ENTRIES)
        self._programs = Recent[Programs](_MOST_COSTLY_ENTRIES)

        self._kinds_of_calls = Recent[_KindOfCall](_MOST_CHEAP_ENTRIES)
        self._queries_of_calls = Recent[PlanQuery](_MOST_CHEAP_ENTRIES)
        self._header_templates = Recent[HeaderTemplate](_MOST_CHEAP_ENTRIES)
        self._executables = Recent[Executable](_MOST_CHEAP_ENTRIES)

        self._agreed: weakref.WeakSet[Planned] = weakref.WeakSet()
        """The plans that all ranks are known to hold."""
        self.trained_names: set[str] = set()
        """The parameters of a module that any call so far has taken gradients for."""
        self._recaptures = RecaptureWarning(function.title)
        self._rank_0s_order: TapeOrder | None = None
        """The order of rank 0's ops, once this rank has traced the same ones in another."""

    def trace(self, arguments: Arguments, will_run: bool, on_all_ranks: bool) -> tuple[Traced, CallInputs]:
        """A trace that holds for the call, and the call's inputs to it.

        Args:
            will_run: Whether the call runs, and is not only planned.
            on_all_ranks: Whether every rank makes this call, so that they may be asked.
        """
        mesh = self.function.mesh
        key = call_key(arguments, (mesh.device, mesh.is_simulated, self.layouts.noted_for(arguments)))
        key, trace_key, target = self._kinds_of_calls.get(
            (key, will_run), lambda: self._kind_of_call(key, arguments, will_run)
        )
        mismatches = []
        for traced in self._traces.under(trace_key):
            if traced.has_autocast_of(target):
                call = traced.match(arguments, key)
                if not isinstance(call, Mismatch):
                    return self._traces.use(trace_key, traced), call
                mismatches.append(call)

        captured = self._capture(arguments, target, on_all_ranks)
        traced, call = make_traced(self.function, arguments, key, target, captured)
        self._recaptures.note_arguments(arguments)
        if captured.state.unrepeatable:
            self._recaptures.note_unrepeatable(captured.state.unrepeatable)
            return traced, call
        if mismatches and mismatches[0].name:
            self._recaptures.note_state(trace_key, mismatches[0].name)
        return self._traces.use(trace_key, traced), call

    def take_order(self, traced: Traced, rank_0s: TapeOrder) -> None:
        """Drops the trace unless it has rank 0's order of ops, and has later captures take that order."""
        if traced.captured.order != rank_0s:
            self._traces.drop(traced)
            self._rank_0s_order = rank_0s

    def query(self, traced: Traced, call: CallInputs) -> PlanQuery:
        """What to ask the planner for the call. Calls that one plan serves get the very same query."""
        if traced.captured.state.unrepeatable:  # it serves no other call, and its tensors must be freed
            return self._find_query(traced, call)
        return self._queries_of_calls.get((traced, call.key), lambda: self._find_query(traced, call))

    def header(
        self,
        traced: Traced,
        query: PlanQuery,
        call: CallInputs,
        is_warmup: bool,
        first_try: CallHeader | None,
    ) -> CallHeader:
        """What this rank tells the others before the call. It raises if the call cannot run."""
        template = self._header_templates.get((query, call.key), lambda: header_template(traced, query, call))
        check_changes(traced, call)
        planned = self._known_plan(query)
        agreed_hash = planned.schedule_hash if planned and planned in self._agreed else 0
        is_module = self.function.options.is_module
        return call_header(template, traced, call, agreed_hash, is_module, is_warmup, first_try)

    def plan(self, query: PlanQuery) -> Planned:
        """The plan that this rank holds for the query. If it holds none, it searches."""

        def make() -> Planned:
            with showing_progress(self.function.title):
                return make_planned(query, query.given_schedule or search_schedule(query))

        return self._plans.get(query, make)

    def adopt(self, query: PlanQuery, schedule: SavedSchedule, is_agreed: bool) -> Planned:
        """Makes rank 0's schedule the plan for the query.

        Args:
            is_agreed: Whether later calls may count on the ranks' agreement. Only a first call compares
                their data in full, so this is False unless the data was real.
        """
        planned = self._known_plan(query)
        if planned is None or planned.plan.saved_schedule != schedule:
            planned = self._plans.use(query, make_planned(query, schedule))
        if is_agreed:
            self._agreed.add(planned)
        else:
            self._agreed.discard(planned)
        return planned

    def compile(self, planned: Planned, ranks: Ranks, call: CallInputs) -> Executable:
        """The plan as code for these ranks and for tensors like the call's."""
        programs = self._programs.get((planned, ranks), lambda: load_programs(planned, ranks))
        return self._executables.get(
            (programs, call.key), lambda: make_executable(planned, ranks, programs, call.tensors)
        )

    def _kind_of_call(self, key: CallKey, arguments: Arguments, will_run: bool) -> _KindOfCall:
        check_traceable(arguments)
        mesh = self.function.mesh
        target = target_of(mesh, named_hardware(mesh, self.given_plan), arguments.tensors, will_run)
        tensors = [(x.shape, x.dtype, target.device_of(x)) for x in arguments.tensors]
        return _KindOfCall(key, key._replace(tensors=tensors, devices=target.planned_for), target)

    def _capture(self, arguments: Arguments, target: Target, on_all_ranks: bool) -> Captured:
        def capture() -> Captured:
            if self.given_plan:
                return capture_for_plan(self.given_plan, self.function, arguments, target)
            return capture_call(self.function, arguments, target, arguments.backward, self._rank_0s_order)

        with showing_progress(self.function.title):
            captured = capture()
            if captured.state.generators and on_all_ranks:
                return with_rank_0s_draws(captured, self.function.mesh, capture)
            return captured

    def _find_query(self, traced: Traced, call: CallInputs) -> PlanQuery:
        layouts = self.layouts.of_call(call)
        key = traced.graph_key, rules_version()
        for query in self._queries.under(key):
            planned = self._known_plan(query)
            if query.serves(layouts, planned.plan.schedule if planned else None):
                return self._queries.use(key, query)

        trained = self._trained_inputs(traced, call.arguments) if self.function.options.is_module else None
        with showing_progress(self.function.title):
            query = new_query(self.function, traced, call, layouts, self.given_plan, trained)
        return self._queries.use(key, query)

    def _known_plan(self, query: PlanQuery) -> Planned | None:
        return next(self._plans.under(query), None)

    def _trained_inputs(self, traced: Traced, arguments: Arguments) -> list[int]:
        """The positions of a module's parameters that this call or an earlier one trains. An optimizer keeps
        its state while the module is evaluated, and for parameters that have since been frozen."""
        parameters = dict(zip(arguments.args[0], traced.signature.arguments))
        differentiated = {gradient.input for gradient in traced.signature.backward_outputs}
        self.trained_names.update(name for name, each in parameters.items() if each in differentiated)
        return [each.position for name, each in parameters.items() if name in self.trained_names]
