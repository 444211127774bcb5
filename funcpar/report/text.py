"""Writes a plan as text for a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from funcpar.core.hardware import Hardware
from funcpar.core.meta import show_type
from funcpar.core.units import show_bytes, show_seconds
from funcpar.planner.plan import Plan
from funcpar.planner.plan.events import CallEvents, CollectiveEvent, LoopEvent
from funcpar.planner.plan.tensors import PlannedTensor
from funcpar.report.folding import Tree, fold_tree, trees_of

Rows = list[list[str]]
_BASES = {
    "fitted": "fitted to published timings of single ops",
    "measured": "measured by Hardware.measure",
    "assumed": "assumed; Hardware.measure times yours",
}


def describe(plan: Plan) -> str:
    """Returns what `print(plan)` shows."""
    mesh = ", ".join(f"{name}={size}" for name, size in plan.axes.items())
    shown: dict[str, Tree] = {}
    sections = {
        f"Plan for {plan.title} on Mesh({mesh}), {plan.hardware.name}": _overview(plan),
        "Arguments": _layouts(plan.arguments, shown),
        "Results": _layouts(plan.results, shown),
        "Collectives": _collectives(plan.events),
    }
    return "\n\n".join(f"{title}\n{_table(rows)}" for title, rows in sections.items())


def describe_gap(gap: float) -> str:
    """Says how near a plan is to the best, given the gap between its cost and the search's lower bound."""
    if not gap:
        return "optimal for the cost model"
    return f"within {max(gap, 1e-4):.2%} of optimal for the cost model"


def describe_basis(hardware: Hardware) -> str:
    """Says how far the figures behind a plan's predictions can be trusted."""
    return _BASES[hardware.basis]


def describe_loops(loops: Sequence[LoopEvent]) -> str:
    """Says how many turns a plan's loops have, and why there are several loops if there are."""
    first = loops[0]
    slices = (
        f"{first.turns} slices of the largest values" if first.is_partial else f"{first.turns} microbatches"
    )
    if len(loops) == 1:
        return f"{slices}, {show_seconds(first.end - first.start)} each"
    obstacle = next((f", since {loop.obstacle}" for loop in loops if loop.obstacle), "")
    return f"{slices} in each of {len(loops)} loops{obstacle}"


def _overview(plan: Plan) -> Rows:
    events = plan.events
    seconds = sum(event.time * events.turns_of(event) for event in events.collectives)
    overheads = f"{show_seconds(seconds)} in collectives"
    if plan.recomputation_time:
        overheads += f" and {show_seconds(plan.recomputation_time)} in recomputation"
    memory = f"{show_bytes(plan.peak_memory)} of {show_bytes(plan.memory_limit)} on the fullest device"
    return [
        ["predicted time", f"{show_seconds(plan.time)} per call, with {overheads}"],
        ["predicted memory", memory],
        *([["loops", describe_loops(events.loops)]] if events.loops else []),
        *([["attention", plan.attention]] if plan.attention else []),
        ["hardware", describe_basis(plan.hardware)],
        ["search", describe_gap(plan.gap)],
        ["fused kernels", ", ".join(f"{count} {name}" for name, count in plan.kernels.items()) or "none"],
        ["fallbacks", f"{', '.join(plan.fallbacks)} (no rule: run replicated)" if plan.fallbacks else "none"],
        *([["advice", plan.advice]] if plan.advice else []),
    ]


def _collectives(events: CallEvents) -> Rows:
    """Returns one row for all the collectives of one kind, in one phase, over the same axes."""
    groups: dict[tuple[str, str, tuple[str, ...]], list[CollectiveEvent]] = defaultdict(list)
    for event in events.collectives:
        when = event.phase if events.turns_of(event) == 1 else f"{event.phase}, each turn"
        groups[when, event.kind, event.axes].append(event)
    rows = []
    for (when, kind, axes), group in groups.items():
        size = show_bytes(sum(event.bytes for event in group))
        time = show_seconds(sum(event.time for event in group))
        rows.append([when, f"{len(group)} x {kind}", f"over {', '.join(axes)}", size, time])
    return rows


def _layouts(tensors: Sequence[PlannedTensor], shown: dict[str, Tree]) -> Rows:
    """Returns one row for tensors that differ only in a layer's number, or for a tree already `shown`."""
    rows = []
    for root, tree, same_as in trees_of(tensors, shown):
        if same_as:
            rows.append([root, "", f"as {same_as}"])
            continue
        for key, (shape, dtype, spec), _ in fold_tree(tree):
            rows.append([root + key, show_type(dtype, shape), repr(spec) if any(spec) else "replicated"])
    return rows


def _table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths)]
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines) or "  none"
