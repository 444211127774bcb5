"""Takes a plan from another revision of capture, whose graph may differ although its function does not.

The fingerprint then proves nothing, so the function is told from another by what else the plan says of it.
The layouts of its arguments and results are kept, and the rest is searched again.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch

from funcpar.api.planning.boundary import Boundary
from funcpar.api.planning.default_limit import default_limit, with_default_room
from funcpar.core.hardware import default_hardware
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Graph, Node
from funcpar.ir.schedule import SavedSchedule
from funcpar.report.causes import op_name, site_of
from funcpar.report.course import RESHARD, Site
from funcpar.report.plan import Plan

_COPIES = ("_to_copy", "clone")
"""They come and go with devices, strides and autocast, and so say nothing of the function."""


def sign_of_another_function(plan: Plan, boundary: Boundary, title: str) -> str | None:
    """What shows that the plan was not made for this call, if anything does."""
    summary, captured = plan._summary, boundary.captured
    graph = captured.graph
    returned = len(boundary.results) - len(captured.stored)
    result_counts = returned, len(boundary.results)  # funcpar 0.1 lost the tensors that a function stores
    if len(summary.arguments) != len(boundary.arguments) or len(summary.results) not in result_counts:
        return "the number of its arguments or results differs"
    for (name, _), meta, then in zip(boundary.arguments, graph.values[captured.arguments], summary.arguments):
        if str(meta) != then.shape:
            return f"{name} is {meta}, but was {then.shape}"
    # A result's dtype may differ, since funcpar 0.1 ignored CUDA's autocast on a machine without a GPU.
    for (name, _), value, then in zip(boundary.results, graph.outputs[captured.results], summary.results):
        if not then.shape.endswith(str(list(graph.values[value].shape))):
            return f"{name} is {graph.values[value]}, but was {then.shape}"
    if captured.stored or captured.state.stored_in_backward or captured.grad_flags:  # they add outputs
        nodes = _nodes_for(graph, graph.outputs[captured.results][:returned])
        return _sign_of_other_code(plan, nodes, boundary.device, title)
    if len(plan._schedule.outputs) != len(graph.outputs):
        return "what requires gradients, or what the function changes in place, differs"
    return _sign_of_other_code(plan, graph.nodes, boundary.device, title)


def _nodes_for(graph: Graph, values: Iterable[int]) -> list[Node]:
    """The nodes that these values depend on, the last first."""
    needed, nodes = set(values), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.operands)
            nodes.append(node)
    return nodes


def _sign_of_other_code(plan: Plan, nodes: Iterable[Node], device: str, title: str) -> str | None:
    """Capture may change the ops that a line of source becomes, or drop them. It does not add lines."""
    sites = functools.cache(site_of)
    computing = [node for node in nodes if node.results and not node.is_view]
    now = _ops_by_line((sites(node.origin), op_name(node)) for node in computing)
    then = _ops_by_line(
        (work.site, work.name)
        for work in plan._summary.course.work
        if work.name != RESHARD and work.phase != RECOMPUTE
    )
    if title != plan._summary.title and now.keys().isdisjoint(then):
        return f"it was made for {plan._summary.title}, which shares no line with {title}"

    # Where the op is capture's own choice, even a line that was only reworded may have other ops.
    chosen = {op_name(node) for node in computing if node.call.op.namespace == "funcpar"}
    chosen |= {name for name in map(op_name, computing) if "attention" in name}
    new_lines = [line for line, ops in now.items() if line not in then and chosen.isdisjoint(ops)]
    same_ops = sum(now.values(), Counter[str]()) == sum(then.values(), Counter[str]())
    # If capture gives the same ops as then, it is a new line that has changed the fingerprint.
    must_be_the_code = same_ops and not chosen and device == plan._recipe.device == "cpu"
    for line in new_lines:
        if must_be_the_code or now[line] not in then.values():
            return f"the function did not have {line}"
    return None


def _ops_by_line(ops: Iterable[tuple[Site, str]]) -> dict[str, Counter[str]]:
    """A line goes by its text, which stays the same when it moves, or else by its number."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for site, name in ops:
        if name not in _COPIES:
            found[f"the line `{site.code}`" if site.code else f"these ops on line {site.line}"][name] += 1
    return dict(found)


def carried_over(
    plan: Plan, boundary: Boundary, has_limit: bool, device: torch.device, trained: Collection[int] | None
) -> tuple[Boundary, SavedSchedule]:
    """The plan's own schedule if that still serves, and otherwise a new one with the boundary's layouts.

    Args:
        has_limit: Whether the caller gave the boundary's memory limit, so that no other may be tried.
        trained: The inputs that an optimizer outside the plan trains, if the function is a module's.
    """
    graph, stored = boundary.captured.graph, plan._summary.memory_limit
    # Sums that have since become wider are better completed elsewhere.
    may_follow = plan._recipe.fingerprint == graph.fingerprint and not any(x.sum_dtype for x in graph.values)
    errors = []
    for attempt in [boundary] if has_limit else _under_each_limit(plan, boundary, device, trained):
        if may_follow:
            with contextlib.suppress(PlanError):
                return attempt, attempt.verify(plan._recipe)
        try:
            recipe = attempt.search()
        except PlanError as error:
            errors.append(error)
            continue
        if errors and recipe.memory_limit > stored:
            warnings.warn(
                f"The plan is from another release, and its layouts no longer fit in its memory limit of "
                f"{show_bytes(stored)}. It now has {show_bytes(recipe.memory_limit)}. To choose, pass "
                "memory_limit.",
                stacklevel=7,
            )
        return attempt, recipe
    raise errors[-1]


def _under_each_limit(
    plan: Plan, boundary: Boundary, device: torch.device, trained: Collection[int] | None
) -> Iterator[Boundary]:
    """The boundary under each memory limit that is worth trying, the best first."""
    request, stored = boundary.request, plan._summary.memory_limit

    def limited_to(limit: int) -> Boundary:
        return dataclasses.replace(boundary, request=dataclasses.replace(request, memory_limit=limit))

    default = default_limit(request.hardware, request.grid, device)
    if stored == plan._summary.hardware.memory:  # the default of funcpar 0.1, which left no room
        yield with_default_room(limited_to(default), device, trained)
    yield limited_to(stored)
    # Unless the mesh names its hardware, that is the plan's, and this machine may have more memory.
    here = default_limit(boundary.mesh.given_hardware or default_hardware(device), request.grid, device)
    if max(default, here) > stored:
        yield limited_to(max(default, here))
