"""Prepares the JSON that a plan's page draws from. `page.js` reads it, and fixes the order of each list.

Repeats are folded, and each repeated item is stated once, so that a large model's page stays small.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from funcpar.core.links import within_node
from funcpar.core.meta import show_type
from funcpar.core.numbering import Numbering
from funcpar.core.spec import splits_of
from funcpar.planner.plan import Plan
from funcpar.planner.plan.events import CallEvents, Cause, CodeSite, CollectiveEvent
from funcpar.planner.plan.tensors import PlannedTensor
from funcpar.report.folding import (
    NamedTree,
    Tree,
    TreeLeaf,
    blocks_of,
    fold_tree,
    folds_of,
    joint_names,
    trees_of,
)
from funcpar.report.pieces import runs_of
from funcpar.report.text import describe_gap, describe_loops


def page_data(plan: Plan) -> dict[str, Any]:
    """Returns all that the page shows. Its times are whole nanoseconds."""
    grid = tuple(plan.axes.values())
    axes = [
        [name, size, within_node(plan.hardware, grid, (axis,))]
        for axis, (name, size) in enumerate(plan.axes.items())
    ]
    shown: dict[str, Tree] = {}
    return {
        "title": plan.title,
        "hardware": plan.hardware.name,
        "basis": plan.hardware.basis,
        "advice": plan.advice,
        "axes": axes,
        "time": _nanoseconds(plan.time),
        "recomputation": _nanoseconds(plan.recomputation_time),
        "loopsText": describe_loops(plan.events.loops) if plan.events.loops else "",
        "peak": plan.peak_memory,
        "limit": plan.memory_limit,
        "nearness": describe_gap(plan.gap),
        "kernels": list(plan.kernels.items()),
        "fallbacks": plan.fallbacks,
        "arguments": _trees(plan.arguments + plan.closed_over, plan.axes, shown),
        "results": _trees(plan.results, plan.axes, shown),
        **_events(plan.events),
    }


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _events(events: CallEvents) -> dict[str, Any]:
    shorten = _module_shortener(events)
    sites, ops, causes, lines = Numbering(), Numbering(), Numbering(), Numbering()
    work: list[int] = []  # four numbers for each op
    previous_end = 0
    for op in events.ops:
        start, end = _nanoseconds(op.start), _nanoseconds(op.end)
        work += [start - previous_end, end - start, ops[op.name, op.phase], sites[op.site]]
        previous_end = end

    rows, row_numbers = _table_of_causes(events, shorten)
    transfers = []
    for event in events.collectives:
        carried = [
            [cause.tensor, causes[_details(cause)], sites[cause.site], row_numbers[_row_key(event, cause)]]
            for cause in event.causes
        ]
        times = map(_nanoseconds, (event.start, event.end, event.wait))
        transfers.append([event.kind, event.axes, event.bytes, event.phase, *times, carried])

    blocks = blocks_of(shorten(site.module) for site in sites)
    site_rows = []
    for site in sites:
        module = shorten(site.module)
        site_rows.append([module, blocks.get(module, ""), lines[_source_line(site)]])
    return {
        "work": work,
        "ops": list(ops),
        "sites": site_rows,
        "lines": list(lines),
        "transfers": transfers,
        "causes": list(causes),
        "rows": rows,
        "memory": _differences([(_nanoseconds(time), size) for time, size in events.memory]),
        "atPeak": events.at_peak,
        "loops": [[_nanoseconds(loop.start), _nanoseconds(loop.end), loop.turns] for loop in events.loops],
        "folds": [
            [_nanoseconds(fold.start), _nanoseconds(fold.end), shorten(fold.label), fold.short_label]
            for fold in folds_of(events)
        ],
    }


def _details(cause: Cause) -> tuple[str, str, str, int, str]:
    """Returns what the causes in repeated blocks have in common."""
    return cause.shape, cause.source, cause.target, cause.bytes, cause.reason


def _source_line(site: CodeSite) -> tuple[str, str, int, str]:
    """Returns what the sites in repeated blocks have in common."""
    return site.type, site.file, site.line, site.code


def _differences(points: Sequence[tuple[int, int]]) -> list[int]:
    """Returns each point's step from the one before, in one flat list. Steps take fewer digits."""
    steps = []
    for (time, size), (next_time, next_size) in itertools.pairwise([(0, 0), *points]):
        steps += [next_time - time, next_size - size]
    return steps


def _module_shortener(events: CallEvents) -> Callable[[str], str]:
    """Returns a function that drops the model's class from modules' paths, if one model holds them all."""
    roots = {op.site.module.partition(".")[0] for op in events.ops} - {""}
    root = roots.pop() if len(roots) == 1 else ""
    is_class_name = root[:1].isupper()
    return lambda module: module.removeprefix(f"{root}.") if is_class_name else module


def _row_key(event: CollectiveEvent, cause: Cause) -> Hashable:
    """Returns a key that is equal for causes that differ only in the numbers in their names."""
    without_numbers = re.sub("[0-9]+", "", f"{cause.site.module} {cause.tensor}")
    return event.kind, event.axes, event.phase, without_numbers, _details(cause), _source_line(cause.site)


def _table_of_causes(
    events: CallEvents, shorten: Callable[[str], str]
) -> tuple[list[Any], dict[Hashable, int]]:
    """Returns the table's rows, and the number of the row for each `_row_key`."""
    causes: dict[Hashable, list[Cause]] = defaultdict(list)
    times: dict[Hashable, float] = defaultdict(float)
    waits: dict[Hashable, float] = defaultdict(float)
    for event in events.collectives:
        turns = events.turns_of(event)
        total_bytes = sum(cause.bytes for cause in event.causes)
        for cause in event.causes:  # a bucket's time is shared out by bytes
            share = cause.bytes / total_bytes if total_bytes else 1 / len(event.causes)
            key = _row_key(event, cause)
            causes[key].append(cause)
            times[key] += turns * share * (event.end - event.start)
            waits[key] += turns * share * event.wait
    rows = []
    for key, group in causes.items():
        # The module and the tensor mostly hold the same numbers, so each is folded for itself.
        modules = joint_names(shorten(cause.site.module) for cause in group)
        tensors = joint_names(cause.tensor for cause in group)
        rows.append([modules, tensors, _nanoseconds(times[key]), _nanoseconds(waits[key])])
    return rows, {key: number for number, key in enumerate(causes)}


def _trees(tensors: Sequence[PlannedTensor], axes: Mapping[str, int], shown: dict[str, Tree]) -> list[Any]:
    """Describes each dict of tensors by their pictures, or by the name of an earlier dict that is equal.

    Tensors outside such dicts make up one more, which has no name.
    """
    trees = []
    single_tensors: Tree = {}
    for named in trees_of(tensors, shown):
        if len(named.tree) > 1:
            trees.append(named)
        else:
            single_tensors.update((named.root + key, tensor) for key, tensor in named.tree.items())
    if single_tensors:
        trees.append(NamedTree("", single_tensors, same_as=""))
    described = []
    for root, tree, same_as in trees:
        folded = [] if same_as else fold_tree(tree)
        pictures = [_picture(key, count, tensor, axes) for key, tensor, count in folded]
        described.append({"root": root, "like": same_as, "count": len(tree), "tensors": pictures})
    return described


def _picture(name: str, count: int, tensor: TreeLeaf, axes: Mapping[str, int]) -> dict[str, Any]:
    """Returns what the page needs to draw how `count` tensors like this one are split."""
    shape, dtype, spec = tensor
    grid = tuple(axes.values())
    dims = splits_of(spec, len(shape), list(axes), "A plan's spec")
    dims = [tuple(split for split in splits if grid[split.axis] > 1) for splits in dims]
    return {
        "name": name,
        "count": count,
        "shape": show_type(dtype, shape),
        "bytes": math.prod(shape) * dtype.itemsize,
        "spec": repr(spec) if any(dims) else "replicated",
        "dims": [
            {"size": size, "splits": splits, "runs": runs_of(size, splits, grid)}
            for size, splits in zip(shape, dims)
        ],
    }
