"""The summary of a plan for a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from funcpar.core.units import show_bytes, show_seconds
from funcpar.report.folding import Tree, fold_tree, trees_of
from funcpar.report.summary import Exchange, Labelled, Summary


def describe(plan: Summary) -> str:
    parts = f"{show_seconds(sum(exchange.time for exchange in plan.exchanges))} in collectives"
    parts += f" and {show_seconds(plan.recomputation)} in recomputation" if plan.recomputation else ""
    summary = [
        ["predicted time", f"{show_seconds(plan.time)} per call, with {parts}"],
        [
            "predicted memory",
            f"{show_bytes(plan.peak_memory)} of {show_bytes(plan.memory_limit)} on the fullest device",
        ],
        ["search", nearness(plan.gap)],
        ["fused kernels", ", ".join(f"{count} {name}" for name, count in plan.kernels.items()) or "none"],
        ["fallbacks", f"{', '.join(plan.fallbacks)} (no rule: run replicated)" if plan.fallbacks else "none"],
    ]
    mesh = ", ".join(f"{name}={size}" for name, size in plan.axes.items())
    trees: dict[str, Tree] = {}
    sections = {
        f"Plan for {plan.title} on Mesh({mesh}), {plan.hardware.name}": summary,
        "Arguments": _layouts(plan.arguments, trees),
        "Results": _layouts(plan.results, trees),
        "Collectives": _collectives(plan.exchanges),
    }
    return "\n\n".join(f"{title}\n{_table(rows)}" for title, rows in sections.items())


def _collectives(exchanges: Sequence[Exchange]) -> list[list[str]]:
    groups: dict[tuple[str, str, tuple[str, ...]], list[tuple[int, float]]] = defaultdict(list)
    for phase, (kind, axes, size), time in exchanges:
        groups[phase, kind, axes].append((size, time))
    rows = []
    for (phase, kind, axes), each in groups.items():
        size, time = map(sum, zip(*each))
        rows.append(
            [phase, f"{len(each)} x {kind}", f"over {', '.join(axes)}", show_bytes(size), show_seconds(time)]
        )
    return rows


def nearness(gap: float) -> str:
    near = f"within {gap:.2%} of " if gap >= 5e-5 else "within 0.01% of " if gap else ""
    return f"{near}optimal for the cost model"


def _layouts(tensors: Sequence[Labelled], shown: dict[str, Tree]) -> list[list[str]]:
    """One row for tensors that differ only in a layer's number, and one for a tree like one already shown."""
    rows = []
    for root, tree, twin in trees_of(tensors, shown):
        rows += [[root, "", f"as {twin}"]] if twin else []
        for key, (shape, spec), _ in () if twin else fold_tree(tree):
            rows.append([root + key, shape, repr(spec) if any(spec) else "replicated"])
    return rows


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows) or "  none"
