"""Answers a `PlanQuery` with a schedule: by the planner's search, or by verifying a stored one."""

from funcpar.api.planning.query import PlanQuery
from funcpar.api.warning import warn_at_callers_line
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import CAPTURE_REVISION, SYMBOLIC_CAPTURE
from funcpar.ir.schedule import SavedSchedule, Schedule
from funcpar.ir.timeline import TimelineSettings, find_peak
from funcpar.planner import search
from funcpar.planner.least_memory import NoPlanFitsError
from funcpar.planner.memory import reserved_bytes
from funcpar.planner.verify import verified


def search_schedule(query: PlanQuery) -> SavedSchedule:
    """The fastest schedule that the planner finds within the memory limit."""
    try:
        schedule = search(query.request)
    except PlanError as error:
        if isinstance(error, NoPlanFitsError) and _fits_last_resort(query, error):
            _warn_of_little_room(query, error.peak)
            return _saved(query, error.schedule)._replace(memory_limit=error.peak)
        error.args = (" ".join([str(error), *_advice(query)]),)
        raise
    _warn_of_fewer_microbatches(query, schedule)
    return _saved(query, schedule)


def verify_schedule(query: PlanQuery, stored: SavedSchedule) -> SavedSchedule:
    """A stored schedule for the query's graph, once it is found to be right and to fit in memory."""
    try:
        graph = stored.graph(query.traced.graph)
        request = query.request.for_graph(graph)
        schedule = verified(stored.schedule, request)
    except (LookupError, TypeError, ArithmeticError) as error:
        raise PlanError("The plan refers to things that its graph lacks. Make a new plan.") from error
    peak = find_peak(schedule, graph, TimelineSettings(request.grid, request.hardware)).bytes
    if peak > request.memory_limit:
        raise PlanError(
            f"The plan needs {show_bytes(peak)} here, but the memory limit is "
            f"{show_bytes(request.memory_limit)}. Pass the donate_argnums that it was made with, raise "
            "memory_limit, or make a new plan."
        )
    return _saved(query, schedule)._replace(boundary_constraints=stored.boundary_constraints)


def _saved(query: PlanQuery, schedule: Schedule) -> SavedSchedule:
    request = query.request
    saved = SavedSchedule(
        query.traced.graph.fingerprint,
        query.device,
        query.boundary_constraints,
        schedule,
        request.hardware,
        int(request.memory_limit) - reserved_bytes(request, schedule),
        query.function.options.reduce_dtype,
        SYMBOLIC_CAPTURE if query.traced.sizes else CAPTURE_REVISION,
        query.traced.sizes,
    )
    if schedule.slicing and request.limit_with_loops:
        gained = request.limit_with_loops(saved.graph(query.traced.graph)) - int(request.memory_limit)
        return saved._replace(memory_limit=saved.memory_limit + gained)
    return saved


def _fits_last_resort(query: PlanQuery, smallest: NoPlanFitsError) -> bool:
    """Whether the smallest plan, which the error carries, fits once less room is left to spare."""
    request = query.last_resort
    if request is None:
        return False
    return smallest.peak + reserved_bytes(request, smallest.schedule) <= request.memory_limit


def _warn_of_little_room(query: PlanQuery, peak: int) -> None:
    advice = "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or use more devices or a smaller batch."
    if query.last_resort and query.last_resort.copies_of_inputs:
        advice += " Give the optimizer fused=True, and call zero_grad() before each forward."
    warn_at_callers_line(
        f"The smallest plan needs a limit of {show_bytes(peak)}, which leaves less room than the default "
        f"memory_limit would, so the call may run out of memory. {advice}"
    )


def _warn_of_fewer_microbatches(query: PlanQuery, schedule: Schedule) -> None:
    if (query.request.microbatches or 1) > 1 and schedule.slicing is None:
        warn_at_callers_line(
            f"{query.function.title} has no dimension along which its ops can run in slices, so it runs "
            f"whole, and not in microbatches={query.request.microbatches}."
        )


def _advice(query: PlanQuery) -> list[str]:
    """Sentences to add to the planner's error, about things that the planner does not know."""
    sentences = []
    request = query.request
    if query.last_resort and request.memory_limit < request.hardware.memory:
        sentences.append(
            f"The default limit leaves room on a card of {show_bytes(request.hardware.memory)} for the CUDA "
            "context, NCCL and the allocator's gaps."
        )
    if query.signature.has_backward:
        sentences.append("This call has a backward pass; if it needs none, use torch.no_grad().")
    if len(query.signature.cotangents) > 1:
        sentences.append("If it returns only its loss, the planner can also run it in microbatches.")
    return sentences
