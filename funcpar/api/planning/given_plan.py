"""Follows a plan that the user has passed as `shard(plan=)`, or raises if it was made for another call."""

import dataclasses

from funcpar.api.arguments import Arguments
from funcpar.api.function import UserFunction
from funcpar.api.planning.older_plans import sign_of_another_function
from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.request import CallToPlan, query_for, specs_of_results
from funcpar.api.planning.search import verify_schedule
from funcpar.api.tracing.target import CPU, Target
from funcpar.api.tracing.trace import capture_call, make_traced
from funcpar.api.tracing.traced import Traced
from funcpar.capture import Backward, Captured
from funcpar.capture.checkpoints import ignoring_checkpoints
from funcpar.core.meta import Meta
from funcpar.core.spec import P, resolve
from funcpar.errors import PlanError
from funcpar.ir.graph import BACKWARD, CAPTURE_REVISION
from funcpar.planner.plan import Plan

_NO_BACKWARD = "Its plan was made without a backward pass. Make one for arguments that require gradients."


def capture_for_plan(plan: Plan, function: UserFunction, arguments: Arguments, target: Target) -> Captured:
    """Captures a call. If the plan has no backward pass, neither has the capture, and `backward()` raises."""
    captured = capture_call(function, arguments, target, arguments.backward)
    if not captured.graph.signature.has_backward or _has_backward(plan, captured):
        return captured
    captured = capture_call(function, arguments, target, Backward.NEVER)
    return dataclasses.replace(captured, refusal=_NO_BACKWARD, reads_grad_flags=True)


def query_following(plan: Plan, call: CallToPlan, traced: Traced) -> PlanQuery:
    """The query for a call whose arguments and results keep the plan's layouts.

    If the plan is for this very graph, the query has its schedule. Otherwise it is searched again: PyTorch
    picks other ops on a GPU than for a plan that was made without one, and another release may too.
    A plan that ignores the function's checkpoints is searched again as well.
    """
    options = call.function.options
    made_for = _trace_as_planned(plan, call, traced)
    users_specs = call.inputs.arguments.specs(options.in_specs), specs_of_results(made_for, options)
    _check_plan(plan, query_for(call, made_for, *users_specs))

    in_specs = [each.spec for each in plan.arguments]
    out_specs: list[P | None] = [each.spec for each in plan.results]
    out_specs += specs_of_results(traced, options)[len(out_specs) :]  # funcpar 0.1 had no stored tensors
    query = query_for(call, traced, in_specs, out_specs)
    if plan.saved_schedule.revision == CAPTURE_REVISION and made_for is traced:
        return dataclasses.replace(query, given_schedule=verify_schedule(query, plan.saved_schedule))
    return query


def stored_limit(plan: Plan, device: str) -> int | None:
    """The plan's memory limit, unless it would run out of memory on this type of device.

    A plan made without a GPU may have the whole card for its limit, which is the default on a CPU.
    """
    moves_to_gpu = plan.saved_schedule.device == "cpu" and device != "cpu"
    if moves_to_gpu and plan.memory_limit == plan.hardware.memory:
        return None
    return plan.memory_limit


def _has_backward(plan: Plan, captured: Captured) -> bool:
    """Whether a plan for this function has gradients among its outputs."""
    signature = captured.graph.signature
    if len(plan.schedule.outputs) <= len(signature.updates) + len(plan.results):
        return False
    # In funcpar 0.1 a buffer that the function rebinds was one more update, and not a stored tensor.
    lacks_stored_tensors = len(plan.results) < len(signature.results)
    return not lacks_stored_tensors or any(op.phase == BACKWARD for op in plan.events.ops)


def _trace_as_planned(plan: Plan, call: CallToPlan, traced: Traced) -> Traced:
    """The trace to check the plan against. It ignores the function's checkpoints if the plan did."""
    candidate = _trace_on_planned_device(plan, call, traced)
    if candidate.graph.fingerprint == plan.saved_schedule.fingerprint or not traced.graph.has_checkpoints:
        return candidate
    with ignoring_checkpoints():
        return _trace_on_planned_device(plan, call, _trace_again(call, traced, traced.target))


def _trace_on_planned_device(plan: Plan, call: CallToPlan, traced: Traced) -> Traced:
    """For a plan that was made without a GPU, a trace on the CPU, under whichever device's autocast gives
    the plan's graph. For any other, the given trace."""
    fingerprint = plan.saved_schedule.fingerprint
    if plan.saved_schedule.device != "cpu" or fingerprint == traced.graph.fingerprint:
        return traced
    autocast_choices = (True, False) if traced.captured.uses_autocast else (traced.target.as_on_gpu,)

    candidate = traced
    for as_on_gpu in autocast_choices:
        if traced.target.traced_on == CPU and traced.target.as_on_gpu == as_on_gpu:
            continue  # that is the trace which does not match
        candidate = _trace_again(call, traced, Target(CPU, CPU, as_on_gpu=as_on_gpu))
        if candidate.graph.fingerprint == fingerprint:
            break
    return candidate


def _trace_again(call: CallToPlan, traced: Traced, target: Target) -> Traced:
    """A new trace of the call for this target. It has a backward pass if `traced` has one."""
    function, arguments = call.function, call.inputs.arguments
    backward = arguments.backward if traced.signature.has_backward else Backward.NEVER
    captured = capture_call(function, arguments, target, backward)
    again, _ = make_traced(function, arguments, call.inputs.key, target, captured)
    return again


def _check_plan(plan: Plan, query: PlanQuery) -> None:
    """Raises unless the plan was made for the query's graph, as far as can be told, and honours its specs."""
    graph, signature, mesh = query.traced.graph, query.signature, query.function.mesh
    tensors = [(each.name, graph.values[each.position]) for each in signature.arguments]
    tensors += [(each.name, graph.values[graph.outputs[each.position]]) for each in signature.results]
    if difference := _difference_of_graphs(plan, query, tensors):
        raise PlanError(
            f"The plan was made for another graph: {difference}. Make a new plan, or leave out plan=."
        )

    specs = query.argument_specs + query.result_specs
    for (name, meta), spec, planned in zip(tensors, specs, plan.arguments + plan.results):
        if spec is None:
            continue
        asked_pin = resolve(spec, meta.shape, mesh.axis_names, mesh.grid, name)
        if asked_pin != resolve(planned.spec, meta.shape, mesh.axis_names, mesh.grid, name):
            raise PlanError(
                f"The plan lays '{name}' out as {planned.spec}, but the specs ask for {spec}. Leave out one "
                "of the two."
            )


def _difference_of_graphs(plan: Plan, query: PlanQuery, tensors: list[tuple[str, Meta]]) -> str | None:
    """Says how the plan's graph differs from the query's, which has these arguments and results."""
    planned_tensors = plan.arguments + plan.results
    is_same_graph = plan.saved_schedule.fingerprint == query.traced.graph.fingerprint
    if is_same_graph and len(planned_tensors) == len(tensors):
        return None
    if plan.saved_schedule.revision != CAPTURE_REVISION:
        return sign_of_another_function(plan, query)
    for (name, meta), planned in zip(tensors, planned_tensors):
        if not planned.has_type_of(meta):
            return f"{name} is {meta}, but was {planned.type_text}"
    return (
        "the function's code, a Python value, a module's mode, what requires gradients or a library's "
        "version differs"
    )
