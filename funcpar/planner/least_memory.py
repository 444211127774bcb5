"""Searches for the schedule that needs the least memory, and says why nothing fits if even that does not."""

from collections.abc import Iterator

from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Node
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.schedule import Schedule
from funcpar.planner.plan.causes import op_name, site_of
from funcpar.planner.plan.events import show_obstacle
from funcpar.planner.request import Request
from funcpar.planner.solutions import Solution, VariantSolver
from funcpar.planner.variants import Variant, Variants

_OTHER_VARIANTS = 6
"""How many variants beyond the leanest are tried, if the graph is small."""
_SMALLER_SHARES = (0.8, 0.9, 0.95, 0.98, 0.99)
"""The limits that are tried in turn, as shares of the smallest peak so far."""


class NoPlanFitsError(PlanError):
    """Says that no schedule fits in the memory limit. It carries the one that came nearest, and its peak."""

    schedule: Schedule
    peak: int


def lean_solution(request: Request, variants: Variants, solver: VariantSolver, tries_hard: bool) -> Solution:
    """Returns the first of ever leaner solutions that fits the limit, and raises if none does.

    The solutions do not depend on the limit. So if one fits a limit, one fits every higher limit, and a
    caller who raises the limit to the peak that the error names gets that solution.
    """
    smallest = None
    for solution in _lean_solutions(variants, solver, tries_hard):
        if solution.fits:
            return solution
        if smallest is None or solution.needed_bytes < smallest.needed_bytes:
            smallest = solution
    assert smallest
    error = NoPlanFitsError(_nothing_fits(request, smallest, variants.obstacle()))
    error.schedule, error.peak = smallest.schedule, smallest.peak.bytes
    raise error


def _lean_solutions(variants: Variants, solver: VariantSolver, tries_hard: bool) -> Iterator[Solution]:
    """Solves the variants that should need the least memory, and then presses the best one further.

    The solver may miss the least peak under one limit and find it under another, so it is given several.
    """
    solver.begin_stage(solver.budget.least_memory)
    found: list[Solution] = []

    def solved(variant: Variant, limit: float) -> Solution:
        found.append(solver.solve(variant, limit))
        return found[-1]

    def smallest() -> Solution:
        return min(found, key=lambda solution: solution.needed_bytes)

    for variant in variants.leanest():
        yield solved(variant, 1)
    for variant in variants.leanest():
        if solver.has_work_left and variant.ideal_peak < smallest().needed_bytes:
            yield solved(variant, variant.ideal_peak)
    for variant in variants.others_for_least_memory()[:_OTHER_VARIANTS] if tries_hard else []:
        if solver.has_work_left and variant.ideal_peak < smallest().needed_bytes:
            yield solved(variant, 1)
    for share in _SMALLER_SHARES if tries_hard else _SMALLER_SHARES[:1]:
        while solver.has_work_left:
            best = smallest()
            limit = int(share * best.needed_bytes)
            if limit <= best.variant.ideal_peak:
                break
            yield solved(best.variant, limit)
            if found[-1].needed_bytes > limit:
                break


def _nothing_fits(request: Request, smallest: Solution, obstacle: Node | None) -> str:
    """Returns the error message that names the smallest peak, its largest tensors, and the remedies."""
    graph, peak = smallest.variant.request.graph, smallest.peak
    makers = {value: node for node in graph.nodes for value in node.results}

    def describe(value: int) -> str:
        if value < graph.input_count:
            name = graph.signature.inputs[value].name
        else:
            maker = makers[value]
            op = "constrain" if maker.pin is not None else edge_name(maker) or maker.call.op
            name = f"the result of {op} in {'recomputation' if maker.phase == RECOMPUTE else maker.phase}"
        return f"{name}, {graph.values[value]}"

    by_size = sorted(peak.allocations, key=lambda each: (each.size, each.value), reverse=True)
    largest = "".join(f"\n  {show_bytes(each.size):>9}  {describe(each.value)}" for each in by_size[:6])
    argument_bytes = sum(each.size for each in peak.allocations if each.value < graph.input_count)
    reserve = ""
    if reserved := smallest.needed_bytes - peak.bytes:
        reserve = (
            f", less the {show_bytes(reserved)} that is kept free for the optimizer's state and for "
            "the last call's gradients and results"
        )
    advice = "Raise memory_limit, use more devices, a smaller batch or a narrower dtype, or pin fewer layouts"
    replaces_arguments = any(output.like is not None for output in request.outputs)
    if replaces_arguments and request.may_donate and not request.donated:
        advice += ", and donate the arguments that the step replaces (donate_argnums)"
    if obstacle:
        site = site_of(obstacle.origin)
        advice += f". Microbatches help little, since {show_obstacle(op_name(obstacle), site)}"
    return (
        f"No plan fits in the memory limit of {show_bytes(request.memory_limit)} for each device{reserve}. "
        f"The smallest peak found is {show_bytes(peak.bytes)} ({peak.bytes} bytes), of which the arguments "
        f"take {show_bytes(argument_bytes)}. Its largest tensors, with their bytes on one device:{largest}\n"
        f"{advice}."
    )
