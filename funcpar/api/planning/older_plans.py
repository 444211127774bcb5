"""Takes a plan from another revision of capture, whose graph may differ although its function does not.

The graph's fingerprint then proves nothing, so the plan's function is told from another by the shapes and the
lines of source that the plan records. The layouts of its arguments and results are kept, and the rest is
searched again.
"""

import contextlib
import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from funcpar.api.planning.default_limit import default_limit, with_default_room
from funcpar.api.planning.query import PlanQuery
from funcpar.api.planning.search import search_schedule, verify_schedule
from funcpar.api.warning import warn_at_callers_line
from funcpar.core.hardware import default_hardware
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Graph, Node
from funcpar.ir.signature import OutputRole
from funcpar.planner.plan import Plan
from funcpar.planner.plan.causes import op_name, site_of
from funcpar.planner.plan.events import RESHARD, CodeSite

_COPIES = ("_to_copy", "clone")
"""Ops that come and go with devices, strides and autocast, and so say nothing of the function."""


def sign_of_another_function(plan: Plan, query: PlanQuery) -> str | None:
    """A phrase that says why the plan cannot be for the query's function, or None if it may be."""
    signature, graph = query.signature, query.traced.graph
    result_counts = len(signature.returned), len(signature.results)  # funcpar 0.1 had no stored tensors
    if len(plan.arguments) != len(signature.arguments) or len(plan.results) not in result_counts:
        return "the number of its arguments or results differs"
    for argument, planned in zip(signature.arguments, plan.arguments):
        meta = graph.values[argument.position]
        if not planned.has_type_of(meta):
            return f"{argument.name} is {meta}, but was {planned.type_text}"
    # A result's dtype may differ, since funcpar 0.1 ignored CUDA's autocast on a machine without a GPU.
    for result, planned in zip(signature.results, plan.results):
        meta = graph.values[graph.outputs[result.position]]
        if planned.shape != meta.shape:
            return f"{result.name} is {meta}, but was {planned.type_text}"

    stores = any(each.role in (OutputRole.STORED, OutputRole.STORED_BY_HOOK) for each in signature.outputs)
    if stores or query.traced.captured.grad_flags:  # these add outputs that funcpar 0.1 did not have
        returned = [graph.outputs[each.position] for each in signature.returned]
        return _sign_of_other_code(plan, query, _nodes_for(graph, returned))
    if len(plan.schedule.outputs) != len(graph.outputs):
        return "what requires gradients, or what the function changes in place, differs"
    return _sign_of_other_code(plan, query, graph.nodes)


def _nodes_for(graph: Graph, values: Iterable[int]) -> list[Node]:
    """The nodes that these values depend on, the last first."""
    needed = set(values)
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.operands)
            nodes.append(node)
    return nodes


def _sign_of_other_code(plan: Plan, query: PlanQuery, nodes: Iterable[Node]) -> str | None:
    """Looks for a line of source behind these nodes that the plan's function did not have. A new revision of
    capture may change or drop the ops that a line becomes, but it does not add lines."""
    cached_site_of = functools.cache(site_of)
    computing = [node for node in nodes if node.results and not node.is_view]
    ops_now = _ops_by_line((cached_site_of(node.origin), op_name(node)) for node in computing)
    ops_then = _ops_by_line(
        (op.site, op.name) for op in plan.events.ops if op.name != RESHARD and op.phase != RECOMPUTE
    )
    title = query.function.title
    if title != plan.title and ops_now.keys().isdisjoint(ops_then):
        return f"it was made for {plan.title}, which shares no line with {title}"

    # Fused ops and attention are capture's own choice, so there even a reworded line may have new ops.
    captures_choices = {op_name(node) for node in computing if node.call.op.namespace == "funcpar"}
    captures_choices |= {name for name in map(op_name, computing) if "attention" in name}
    # If capture gives the same ops as it did then, only a change of the code explains the new fingerprint.
    has_same_ops = sum(ops_now.values(), Counter[str]()) == sum(ops_then.values(), Counter[str]())
    both_on_cpu = query.device == "cpu" and plan.saved_schedule.device == "cpu"
    code_has_changed = has_same_ops and both_on_cpu and not captures_choices
    for line, ops in ops_now.items():
        is_new = line not in ops_then and captures_choices.isdisjoint(ops)
        if is_new and (code_has_changed or ops not in ops_then.values()):
            return f"the function did not have {line}"
    return None


def _ops_by_line(ops: Iterable[tuple[CodeSite, str]]) -> dict[str, Counter[str]]:
    """Counts the ops of each line. A line goes by its text, which stays when it moves, or else its number."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for site, name in ops:
        if name not in _COPIES:
            line = f"the line `{site.code}`" if site.code else f"these ops on line {site.line}"
            counts[line][name] += 1
    return dict(counts)


def carried_over(plan: Plan, query: PlanQuery, trained: Collection[int] | None) -> PlanQuery:
    """The query with a schedule: the plan's own if that still serves, and otherwise a new one.

    Args:
        query: A query that keeps the plan's layouts for its arguments and results.
        trained: If the function is a module's, the positions of the inputs that an optimizer trains.
    """
    graph, stored_limit = query.traced.graph, plan.memory_limit
    # A gradient that is now summed in a wider dtype is better summed at another point than the plan's.
    has_wider_sums = any(meta.sum_dtype for meta in graph.values)
    may_follow = plan.saved_schedule.fingerprint == graph.fingerprint and not has_wider_sums

    errors = []
    for attempt in _under_each_limit(plan, query, trained):
        if may_follow:
            with contextlib.suppress(PlanError):
                return dataclasses.replace(
                    attempt, given_schedule=verify_schedule(attempt, plan.saved_schedule)
                )
        try:
            schedule = search_schedule(attempt)
        except PlanError as error:
            errors.append(error)
            continue
        if errors and schedule.memory_limit > stored_limit:
            warn_at_callers_line(
                f"The plan is from another release, and its layouts no longer fit in its memory limit of "
                f"{show_bytes(stored_limit)}. It now has {show_bytes(schedule.memory_limit)}. To choose, "
                "pass memory_limit."
            )
        return dataclasses.replace(attempt, given_schedule=schedule)
    raise errors[-1]


def _under_each_limit(plan: Plan, query: PlanQuery, trained: Collection[int] | None) -> Iterator[PlanQuery]:
    """Yields the query under each memory limit that is worth trying, the best first."""
    if query.function.options.memory_limit:
        yield query
        return
    request, device = query.request, query.traced.target.planned_for

    def limited_to(limit: int) -> PlanQuery:
        return dataclasses.replace(query, request=dataclasses.replace(request, memory_limit=limit))

    stored_limit = plan.memory_limit
    default = default_limit(request.hardware, request.grid, device)
    if stored_limit == plan.hardware.memory:  # the default of funcpar 0.1, which left no room
        yield with_default_room(limited_to(default), trained)
    yield limited_to(stored_limit)

    # Unless the mesh names its hardware, the request has the plan's, and this machine may have more memory.
    hardware_here = query.function.mesh.given_hardware or default_hardware(device)
    largest = max(default, default_limit(hardware_here, request.grid, device))
    if largest > stored_limit:
        yield limited_to(largest)
