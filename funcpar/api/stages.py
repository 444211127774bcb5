"""Takes a call through the compiler's stages: trace, plan, compile and run."""

from funcpar.api.arguments import Arguments
from funcpar.api.autograd.function import ForwardPass
from funcpar.api.cache.cache import StageCache
from funcpar.api.planning.planned import Planned
from funcpar.api.running.forward import run_forward
from funcpar.api.running.header import Retry, planning_header
from funcpar.api.running.out_of_memory import explained, is_out_of_memory
from funcpar.api.tracing.traced import Traced
from funcpar.api.warning import warn_of_idle_gpus
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime import ranks_of, together
from funcpar.runtime.handshake import TraceAgain
from funcpar.runtime.interrupts import interruptible
from funcpar.runtime.origins import mark_results
from funcpar.runtime.ranks import Key


def run_stages(
    cache: StageCache, arguments: Arguments, is_warmup: bool = False, retry: Retry | None = None
) -> ForwardPass:
    """Runs one call on this rank. After a first call, the cache answers for all stages but the running.

    Call it within `together`: the results are sure to be right only once that block has ended on all ranks.
    """
    mesh = cache.function.mesh
    ranks = ranks_of(mesh)

    # Trace. Each rank also works out alone what to ask the planner, and a header that describes its call.
    with interruptible():
        traced, call = cache.trace(arguments, will_run=True, on_all_ranks=True)
        query = cache.query(traced, call)
        header = cache.header(traced, query, call, is_warmup, retry)

    # Plan. Only rank 0 does, and only if the ranks' headers show that they hold no common plan.
    def find_schedule() -> SavedSchedule:
        return cache.plan_for_all(traced, query, call).plan.saved_schedule

    # Compile rank 0's plan for this rank, and run it.
    def run(random_key: Key, new_schedule: SavedSchedule | None) -> ForwardPass:
        nonlocal query
        if new_schedule:
            query = cache.adopt(traced, query, call, new_schedule, is_agreed=not is_warmup).query
            warn_of_idle_gpus(mesh)
        executable = cache.compile(cache.plan(query), ranks, call)
        return run_forward(executable, traced, call, random_key, is_warmup, cache.accumulator)

    try:
        # This compares the headers, and calls the two functions. If rank 0's key differs, it runs again.
        forward = ranks.call(header, find_schedule, run)
    except TraceAgain as again:
        return run_stages(cache, arguments, is_warmup, _prepare_retry(cache, traced, header.key, again))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise explained(error, cache.plan(query).plan, mesh.is_simulated) from None
        raise
    if not mesh.is_simulated:
        mark_results(forward.outputs, ranks.call_number)
    cache.traces.note_run()
    cache.layouts.note_results(cache.plan(query), forward.outputs)
    return forward


def plan_alone(cache: StageCache, arguments: Arguments) -> Planned:
    """Traces and plans a call on this rank, without running it or asking any other."""
    traced, call = cache.trace(arguments, will_run=False, on_all_ranks=False)
    return cache.plan_at_sizes_of(cache.plan(cache.query(traced, call)), traced, call)


def plan_together(cache: StageCache, arguments: Arguments, retry: Retry | None = None) -> Planned:
    """Traces a call on every rank, and gives all of them rank 0's plan. The arguments need no data."""
    mesh = cache.function.mesh
    with together(mesh):
        ranks = ranks_of(mesh)
        with interruptible():
            traced, call = cache.trace(arguments, will_run=False, on_all_ranks=True)
            query = cache.query(traced, call)
        header = planning_header(traced, query, call, retry)
        try:
            _, schedule = ranks.agree(header, lambda: cache.plan(query).plan.saved_schedule)
        except TraceAgain as again:
            return plan_together(cache, arguments, _prepare_retry(cache, traced, header.key, again))
        assert schedule
        return cache.adopt(traced, query, call, schedule, is_agreed=False)


def _prepare_retry(cache: StageCache, traced: Traced, key: Key, again: TraceAgain) -> Retry:
    """Sees to it that the call's next trace is the same on all ranks."""
    if again.order is None:
        cache.traces.fix_sizes()
    else:
        cache.traces.take_order(traced, again.order)
    return Retry(key, has_rank_0s_order=again.order is not None)
