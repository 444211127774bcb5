"""`TraceCache`: finds a trace that holds for a call, and captures the function if there is none."""

from funcpar.api.arguments import Arguments
from funcpar.api.cache.churn import RecaptureWarning
from funcpar.api.cache.kinds import CallKinds, KindOfCall
from funcpar.api.cache.recent import MOST_CHEAP_ENTRIES, MOST_COSTLY_ENTRIES, Recent
from funcpar.api.call_key import CallKey, call_key
from funcpar.api.function import UserFunction
from funcpar.api.planning.given_plan import capture_for_plan
from funcpar.api.planning.new_query import named_hardware
from funcpar.api.running.checks import check_traceable
from funcpar.api.tracing.draws import with_rank_0s_draws
from funcpar.api.tracing.target import target_of
from funcpar.api.tracing.trace import NeedsFixedSizes, capture_call, make_traced
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.capture import Captured, TapeOrder
from funcpar.capture.state import Mismatch
from funcpar.core.progress import showing_progress
from funcpar.core.symbols import SymbolValues
from funcpar.planner.plan import Plan

_MOST_NARROW_TRACES = 4
_RANKS_DIFFER = "The ranks do different things with a size, as when one alone prints it."


class TraceCache:
    """A function's traces, and the history of sizes that decides which dimensions they leave symbolic."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self.given_plan: Plan | None = function.options.plan
        """The plan that new calls must follow. A module drops it once its example has been planned."""
        self._traces = Recent[Traced](MOST_COSTLY_ENTRIES)
        self._kinds = CallKinds(function)
        self._recent_kinds = Recent[KindOfCall](MOST_CHEAP_ENTRIES)
        self._latest: KindOfCall | None = None
        """The kind of the latest call that all ranks made. Its history holds once they have agreed on it."""
        self._recaptures = RecaptureWarning(function.title)
        self._rank_0s_order: TapeOrder | None = None
        """The order of rank 0's ops, once this rank has traced the same ones in another."""

    def trace(
        self, arguments: Arguments, devices: object, will_run: bool, on_all_ranks: bool
    ) -> tuple[Traced, CallInputs]:
        """A trace that holds for the call, and the call's inputs to it. `StageCache.trace` has the flags."""
        key = call_key(arguments, devices)
        kind = self._recent_kinds.get((key, will_run), lambda: self._kind_of(key, arguments, will_run))
        found = self._known_trace(kind, arguments)
        # A rank alone leaves no dimension symbolic, since the others would not know of it.
        if kind.dims and isinstance(found, Mismatch) and not on_all_ranks:
            kind = self._fixed_kind_of(key, arguments, will_run)
            found = self._known_trace(kind, arguments)

        cause, is_in_backward = "", False
        if isinstance(found, Mismatch):
            try:
                found = self._new_trace(kind, arguments, on_all_ranks, found)
            except NeedsFixedSizes as raised:
                cause, is_in_backward = str(raised), raised.is_in_backward
        if isinstance(found, Mismatch):  # If this trace fails too, the error is the function's own.
            kind = self._fixed_kind_of(key, arguments, will_run)
            kind = kind._replace(history=kind.history._replace(allows_symbols=False))
            traced, _ = found = self._new_trace(kind, arguments, on_all_ranks, Mismatch(""))
            if not (is_in_backward and traced.captured.refusal):
                self._recaptures.note_fixed_size(cause)
        if on_all_ranks:
            self._latest = kind
        return found

    def note_agreed(self, traced: Traced) -> None:
        """Adds the latest call to its family's history, now that all ranks are known to have made it."""
        kind = self._latest
        assert kind
        history, fixed = kind.history, traced.captured.size_guard.fixed
        if kind.dims and fixed:
            history = history.with_fixed(kind.dims, list(fixed))
        if history != kind.family.history:
            kind.family.history = history
            self._recent_kinds.clear()

    def note_run(self) -> None:
        """Notes that the latest call has run."""
        assert self._latest
        self._latest.note_run()

    def largest_sizes(self) -> SymbolValues | None:
        """The symbols' values in the largest call so far that is like the latest, if that is larger."""
        assert self._latest
        return self._latest.largest_sizes()

    def take_order(self, traced: Traced, rank_0s_order: TapeOrder) -> None:
        """Drops a trace whose ops are not in rank 0's order, and has later ones take that."""
        if traced.captured.order != rank_0s_order:
            self._traces.drop(traced)
            self._rank_0s_order = rank_0s_order

    def fix_sizes(self) -> None:
        """Leaves no size symbolic in calls like the latest, whose graph has differed between the ranks."""
        kind = self._latest
        assert kind
        kind.family.history = kind.history._replace(allows_symbols=False)
        self._recent_kinds.clear()
        self._recaptures.note_fixed_size(_RANKS_DIFFER)

    def _kind_of(self, key: CallKey, arguments: Arguments, will_run: bool) -> KindOfCall:
        kind = self._fixed_kind_of(key, arguments, will_run)
        return kind if self.given_plan else kind.with_symbols(arguments.tensors)

    def _fixed_kind_of(self, key: CallKey, arguments: Arguments, will_run: bool) -> KindOfCall:
        check_traceable(arguments)
        mesh = self._function.mesh
        target = target_of(mesh, named_hardware(mesh, self.given_plan), arguments.tensors, will_run)
        return self._kinds.with_fixed_sizes(key, arguments, target)

    def _known_trace(self, kind: KindOfCall, arguments: Arguments) -> tuple[Traced, CallInputs] | Mismatch:
        """A trace that holds for the call, or else what keeps the latest of its kind from holding."""
        mismatches = []
        for traced in self._traces.under(kind.trace_key):
            if traced.has_autocast_of(kind.target):
                call = traced.match(arguments, kind.key, kind.sizes)
                if not isinstance(call, Mismatch):
                    return self._traces.use(kind.trace_key, traced), call
                mismatches.append(call)
        return mismatches[0] if mismatches else Mismatch("")

    def _new_trace(
        self, kind: KindOfCall, arguments: Arguments, on_all_ranks: bool, mismatch: Mismatch
    ) -> tuple[Traced, CallInputs]:
        captured = self._capture(arguments, kind, on_all_ranks)
        traced, call = make_traced(self._function, arguments, kind.key, kind.target, captured)
        self._recaptures.note_arguments(arguments)
        self._warn_of_fixed_sizes(kind, captured)
        if captured.state.unrepeatable:
            self._recaptures.note_unrepeatable(captured.state.unrepeatable)
            return traced, call
        if mismatch.name:
            self._recaptures.note_state(kind.trace_key, mismatch.name)
        return self._traces.use(kind.trace_key, traced), call

    def _warn_of_fixed_sizes(self, kind: KindOfCall, captured: Captured) -> None:
        """Warns if the function has fixed a size for the second time, or if trace after trace serves only a
        few sizes. Once may be a special case in its code."""
        guard, causes = captured.size_guard, []
        for symbol, lines in guard.fixed.items():
            if kind.history.with_fixed(guard.dims, [symbol]).symbolic_dims(kind.shapes) != kind.dims:
                causes.append(lines)
        others = [traced for traced in self._traces.under(kind.trace_key) if not traced.holds_at(kind.sizes)]
        if guard.narrowed_at and len(others) >= _MOST_NARROW_TRACES:
            causes.append(guard.narrowed_at)
        if causes:
            self._recaptures.note_fixed_size(f"This code needs a size as a plain number:{causes[0]}")

    def _capture(self, arguments: Arguments, kind: KindOfCall, on_all_ranks: bool) -> Captured:
        function, target = self._function, kind.target
        if not function.mesh.is_simulated:
            _prepare_for_split_results()

        def capture() -> Captured:
            if self.given_plan:
                return capture_for_plan(self.given_plan, function, arguments, target)
            return capture_call(
                function, arguments, target, arguments.backward, self._rank_0s_order, kind.dims
            )

        with showing_progress(function.title):
            captured = capture()
            if captured.state.generators and on_all_ranks:
                return with_rank_0s_draws(captured, function.mesh, capture)
            return captured


def _prepare_for_split_results() -> None:
    """Lets `save_pretrained` take split tensors. That changes classes, which a later guard would notice, so
    it must come before the first capture."""
    from funcpar.checkpoint.pretrained import wrap_save_pretrained  # imports DTensor

    wrap_save_pretrained()
