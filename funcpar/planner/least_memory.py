"""Searches for the schedule that needs the least memory, and says why nothing fits if even that does not."""

from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Node
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.schedule import Schedule
from funcpar.planner.plan.causes import op_name, site_of
from funcpar.planner.plan.events import show_obstacle
from funcpar.planner.request import Request
from funcpar.planner.solutions import Solution, VariantSolver
from funcpar.planner.variants import Variants


class NoPlanFitsError(PlanError):
    """Says that no schedule fits in the memory limit. It carries the one that came nearest, and its peak."""

    schedule: Schedule
    peak: int


def search_for_least_memory(request: Request, variants: Variants, solver: VariantSolver) -> Schedule:
    """Solves the variants that should need the least memory, and raises if even those do not fit.

    The solver may miss the least peak under one limit and find it under another, so two more are tried: the
    variant's ideal peak, and one byte. Neither depends on the request's limit, so a caller who raises that to
    the peak that the error names gets the same answer again.
    """
    for variant in variants.leanest():
        for limit in (variant.request.memory_limit, variant.ideal_peak, 1):
            solution = solver.solve(variant.limited_to(limit))
            if solution.needed_bytes <= variant.request.memory_limit:
                return solution.schedule
    smallest = solver.smallest()
    error = NoPlanFitsError(_nothing_fits(request, smallest, variants.obstacle()))
    error.schedule, error.peak = smallest.schedule, smallest.peak.bytes
    raise error


def _nothing_fits(request: Request, smallest: Solution, obstacle: Node | None) -> str:
    """Returns the error message that names the smallest peak, its largest tensors, and the remedies."""
    graph, peak = smallest.graph, smallest.peak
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
