"""Makes the `PlanQuery` of a call that no earlier one serves: its hardware, memory limit and layouts."""

import dataclasses
from collections.abc import Collection, Sequence

from funcpar.api.function import UserFunction
from funcpar.api.planning.default_limit import default_limit, with_default_room
from funcpar.api.planning.given_plan import query_following, stored_limit
from funcpar.api.planning.older_plans import carried_over
from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.request import CallToPlan, query_for, specs_of_results
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.core.hardware import Hardware, default_hardware
from funcpar.core.kernel_time import with_tf32_settings
from funcpar.core.layout import Layout
from funcpar.core.mesh import Mesh
from funcpar.ir.graph import CAPTURE_REVISION
from funcpar.planner.plan import Plan


def new_query(
    function: UserFunction,
    traced: Traced,
    inputs: CallInputs,
    layouts: Sequence[Layout | None],
    given_plan: Plan | None,
    trained: Collection[int] | None,
) -> PlanQuery:
    """The query for one call.

    Args:
        layouts: For each of the call's tensors, the layout that it arrives in. A plain tensor has none.
        given_plan: The plan that the user wants followed.
        trained: If the function is a module's, the positions of the inputs that an optimizer trains.
    """
    mesh, options, target = function.mesh, function.options, traced.target
    hardware = with_tf32_settings(named_hardware(mesh, given_plan) or default_hardware(target.planned_for))
    limit = options.memory_limit
    if limit is None and given_plan:
        limit = stored_limit(given_plan, target.traced_on.type)
    if limit is None:
        limit = default_limit(hardware, mesh.grid, target.planned_for)

    call = CallToPlan(function, inputs, layouts, hardware, limit, target.traced_on.type)
    if given_plan:
        query = query_following(given_plan, call, traced)
    else:
        in_specs = inputs.arguments.specs(options.in_specs)
        query = query_for(call, traced, in_specs, specs_of_results(traced, options))
    if options.is_module:
        request = dataclasses.replace(query.request, unlikely_cotangents=_cotangents_beside_a_loss(traced))
        query = dataclasses.replace(query, request=request)

    if given_plan is None and options.memory_limit is None:
        return with_default_room(query, trained, options.optimizer_copies)
    if given_plan is None and trained is not None and options.optimizer_copies:
        copies = dict.fromkeys(trained, options.optimizer_copies)
        return dataclasses.replace(query, request=dataclasses.replace(query.request, copies_of_inputs=copies))
    if given_plan and query.given_schedule is None:
        is_from_another_release = given_plan.saved_schedule.revision != CAPTURE_REVISION
        if is_from_another_release or traced.graph.has_checkpoints:
            return carried_over(given_plan, query, trained)
    return query


def named_hardware(mesh: Mesh, given_plan: Plan | None) -> Hardware | None:
    """The hardware that the mesh names, or else the one that the given plan was made for."""
    if mesh.given_hardware is None and given_plan:
        return given_plan.hardware
    return mesh.given_hardware


def _cotangents_beside_a_loss(traced: Traced) -> frozenset[int]:
    """The positions of the cotangents of all other results, if backward can start from a scalar loss."""
    cotangents = [each.position for each in traced.signature.cotangents]
    not_scalars = frozenset(position for position in cotangents if traced.graph.values[position].ndim)
    has_loss = len(not_scalars) < len(cotangents)
    return not_scalars if has_loss else frozenset()
