"""The search: tries recomputing more and more, and solves the choice problem of each graph that might fit."""

import dataclasses
import math
from typing import NamedTuple

from funcpar.core.progress import report
from funcpar.core.units import show_bytes
from funcpar.errors import PlanError
from funcpar.ir.graph import RECOMPUTE, Graph
from funcpar.ir.passes import with_recomputation
from funcpar.ir.schedule import Schedule
from funcpar.ir.timeline import Peak, Setting, find_peak
from funcpar.planner.choices import Choices
from funcpar.planner.memory import peak_if_divided, reserved_bytes
from funcpar.planner.menus import Shared
from funcpar.planner.recompute import ladder
from funcpar.planner.request import Request
from funcpar.planner.solver import solve
from funcpar.planner.writer import write_schedule

_FEW_OPS = 1000
_TIGHTENINGS = 3
_BARELY = 0.95
"""Recomputation that leaves less room than this for gathered copies is not worth a large search."""
_PRESSED = 0.8
"""A plan that fills this share of the limit may be paying for it, so recomputing more is worth a try."""
_WORTH_TRYING = 0.02
"""But only if this share of its time is spent on more than computing."""


class NoPlanFitsError(PlanError):
    """It carries the schedule that came nearest to the limit, and that schedule's peak."""

    schedule: Schedule
    peak: int


class _Found(NamedTuple):
    graph: Graph
    schedule: Schedule
    peak: Peak
    needed: int
    """The peak, and the caller's copies of inputs and outputs."""
    computing: float
    """The sum of each op's quickest strategy."""


def search(request: Request) -> Schedule:
    limit, shared, ranks = request.memory_limit, Shared(), math.prod(request.grid)
    # The limit is ignored at first where it is sure not to bind, or where finding out costs little.
    if peak_if_divided(request, ranks if len(request.graph.nodes) <= _FEW_OPS else 1) <= limit:
        found = _solve(dataclasses.replace(request, memory_limit=math.inf), shared)
        if found.needed <= limit:
            return found.schedule

    best: _Found | None = None
    failed: list[_Found] = []
    leanest: tuple[float, Request, frozenset[int]] = math.inf, request, frozenset()
    overhead = 0.0  # what the last failure needed beyond a perfect division
    for rung, recomputed in enumerate(ladder(request)):
        variant = dataclasses.replace(request, graph=with_recomputation(request.graph, recomputed))
        room = limit * (_BARELY if rung and len(request.graph.nodes) > _FEW_OPS else 1)
        ideal = peak_if_divided(variant, ranks)
        leanest = min(leanest, (ideal, variant, recomputed), key=lambda each: each[0])
        if ideal + overhead > room:
            continue
        found = _solve(variant, shared, recomputed)
        if found.needed > limit:
            failed.append(found)
            overhead = (found.needed - ideal) / 2
            continue
        if best and best.schedule.cost <= found.schedule.cost:
            break
        best = found
        if found.needed < _PRESSED * limit or found.computing > (1 - _WORTH_TRYING) * found.schedule.cost:
            break
    if best:
        return best.schedule
    # The last try is the same under every limit, so the peak that its error names can be asked for.
    _, variant, recomputed = leanest
    for last in dict.fromkeys([limit, 1]):
        failed.append(_solve(dataclasses.replace(variant, memory_limit=last), shared, recomputed))
        if failed[-1].needed <= limit:
            break
    smallest = min(failed, key=lambda found: found.needed)
    if smallest.needed <= limit:
        return smallest.schedule
    error = NoPlanFitsError(_nothing_fits(request, smallest))
    error.schedule, error.peak = smallest.schedule, smallest.peak.bytes
    raise error


def _solve(request: Request, shared: Shared, recomputed: frozenset[int] = frozenset()) -> _Found:
    """The holds only approximate the schedule's memory. Where that is over the limit, the solver gets
    less."""
    report(f"listing the strategies of {len(request.graph.nodes):,} ops")
    choices = Choices(request, shared)
    problem, bound = choices.problem, 0.0
    computing = sum(menu.quickest for _, menu in choices.ops)
    for attempt in range(_TIGHTENINGS + 1):
        answer = solve(problem, lambda done: report(f"searching, {done:.0%}"))
        bound = bound if attempt else answer.bound  # the later ones are for lower limits
        schedule = write_schedule(choices, answer._replace(bound=bound))._replace(
            recomputed=tuple(sorted(recomputed)), donated=request.donated
        )
        peak = find_peak(
            schedule, request.graph, Setting(request.grid, request.hardware, pauses=request.pauses)
        )
        needed = peak.bytes + reserved_bytes(request, schedule)
        if needed <= request.memory_limit or answer.peak > problem.limit:
            break
        lower = answer.peak - (needed - request.memory_limit) * 2**attempt
        problem = dataclasses.replace(problem, limit=max(lower, 0) if attempt < _TIGHTENINGS - 1 else 0)
    return _Found(request.graph, schedule, peak, needed, computing)


def _nothing_fits(request: Request, smallest: _Found) -> str:
    graph, peak = smallest.graph, smallest.peak
    replaces = any(output.like is not None for output in request.outputs)
    should_donate = replaces and request.may_donate and not request.donated
    makers = {value: node for node in graph.nodes for value in node.results}

    def describe(value: int) -> str:
        if value < graph.inputs:
            name = request.names[value] if request.names else f"input {value}"
        else:
            phase = "recomputation" if makers[value].phase == RECOMPUTE else makers[value].phase
            name = f"the result of {makers[value].call.op} in {phase}"
        return f"{name}, {graph.values[value]}"

    largest = "".join(
        f"\n  {show_bytes(size):>9}  {describe(value)}"
        for size, value in sorted(peak.buffers, reverse=True)[:6]
    )
    arguments = sum(size for size, value in peak.buffers if value < graph.inputs)
    beside = ""
    if reserved := smallest.needed - peak.bytes:
        beside = (
            f", less the {show_bytes(reserved)} that the default leaves for the optimizer's state and for "
            "the last call's gradients and results"
        )
    return (
        f"No plan fits in the memory limit of {show_bytes(request.memory_limit)} for each device{beside}. "
        f"The smallest peak found is {show_bytes(peak.bytes)} ({peak.bytes} bytes), of which the arguments "
        f"take {show_bytes(arguments)}. Its largest tensors, with their bytes on one device:{largest}\nRaise "
        "memory_limit, use more devices, a smaller batch or a narrower dtype, or pin fewer layouts"
        + (", and donate the arguments that the step replaces (donate_argnums)." if should_donate else ".")
    )
