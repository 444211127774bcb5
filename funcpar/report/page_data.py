"""All that the page shows, as JSON: folded, and with each repeated item stated once."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from funcpar.core.spec import P, splits_of
from funcpar.report.course import Course, Transfer
from funcpar.report.folding import Tree, blocks_of, fold_names, fold_tree, folds_of, trees_of
from funcpar.report.pieces import runs_of
from funcpar.report.summary import Labelled, Summary
from funcpar.report.text import nearness


class _Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def page_data(plan: Summary) -> dict[str, Any]:
    grid, shown = tuple(plan.axes.values()), dict[str, Tree]()
    return {
        "title": plan.title,
        "hardware": plan.hardware.name,
        "axes": [[*axis, plan.hardware.within_node(grid, (i,))] for i, axis in enumerate(plan.axes.items())],
        "time": _ticks(plan.time),
        "recomputation": _ticks(plan.recomputation),
        "peak": plan.peak_memory,
        "limit": plan.memory_limit,
        "nearness": nearness(plan.gap),
        "kernels": list(plan.kernels.items()),
        "fallbacks": plan.fallbacks,
        "arguments": _trees(plan.arguments + plan.closed_over, plan.axes, shown),
        "results": _trees(plan.results, plan.axes, shown),
        **_course(plan.course),
    }


def _ticks(seconds: float) -> int:
    """The page's times are whole nanoseconds."""
    return round(seconds * 1e9)


def _course(course: Course) -> dict[str, Any]:
    shorten = _without_root(course)
    sites, ops, causes, lines = (_Numbering() for _ in range(4))
    work, clock = [], 0
    for op in course.work:
        start, end = _ticks(op.start), _ticks(op.end)
        work += [start - clock, end - start, ops[op.name, op.phase], sites[op.site]]
        clock = end
    rows, row_of = _rows(course.transfers, shorten)
    transfers = []
    for each in course.transfers:
        carried = [[c.tensor, causes[c[1:-1]], sites[c.site], next(row_of)] for c in each.causes]
        times = map(_ticks, (each.start, each.end, each.wait))
        transfers.append([each.kind, each.axes, each.bytes, each.phase, *times, carried])
    blocks = blocks_of(shorten(site.module) for site in sites)
    return {
        "work": work,
        "ops": list(ops),
        "sites": [[name := shorten(site.module), blocks.get(name, ""), lines[site[1:]]] for site in sites],
        "lines": list(lines),
        "transfers": transfers,
        "causes": list(causes),
        "rows": rows,
        "memory": _changes([(_ticks(time), size) for time, size in course.memory]),
        "atPeak": course.at_peak,
        "folds": [
            [_ticks(f.start), _ticks(f.end), shorten(f.label), f.short_label] for f in folds_of(course)
        ],
    }


def _changes(points: Sequence[tuple[int, int]]) -> list[int]:
    """Differences take fewer digits."""
    return [b - a for pair in itertools.pairwise([(0, 0), *points]) for a, b in zip(*pair)]


def _without_root(course: Course) -> Callable[[str], str]:
    """If one model holds all modules, they go by their paths in it, without its class's name."""
    roots = {work.site.module.partition(".")[0] for work in course.work} - {""}
    root = roots.pop() if len(roots) == 1 else ""
    return lambda module: module.removeprefix(f"{root}.") if root[:1].isupper() else module


def _rows(transfers: Sequence[Transfer], shorten: Callable[[str], str]) -> tuple[list[Any], Iterator[int]]:
    """The table of causes, and each cause's row in turn. A bucket's time is shared out by bytes."""
    carried = [(each, cause) for each in transfers for cause in each.causes]
    totals = {id(each): sum(cause.bytes for cause in each.causes) for each in transfers}
    # The module and the tensor mostly hold the same numbers, so each is folded for itself.
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, (each, cause) in enumerate(carried):
        outline = re.sub("[0-9]+", "", f"{cause.site.module} {cause.tensor}")
        groups[each.kind, each.axes, each.phase, outline, cause[1:-1], cause.site[1:]].append(at)

    def folded(names: Iterable[str]) -> str:
        return ", ".join(name for name, _ in fold_names((name, None) for name in names))

    rows, row_of = [], [0] * len(carried)
    for number, positions in enumerate(groups.values()):
        time = waited = 0.0
        for at in positions:
            each, cause = carried[at]
            share = cause.bytes / totals[id(each)] if totals[id(each)] else 1 / len(each.causes)
            time, waited, row_of[at] = (
                time + share * (each.end - each.start),
                waited + share * each.wait,
                number,
            )
        causes = [carried[at][1] for at in positions]
        modules, tensors = folded(shorten(c.site.module) for c in causes), folded(c.tensor for c in causes)
        rows.append([modules, tensors, _ticks(time), _ticks(waited)])
    return rows, iter(row_of)


def _trees(tensors: Sequence[Labelled], axes: Mapping[str, int], shown: dict[str, Tree]) -> list[Any]:
    """Each dict of tensors with its pictures, or with the name of an earlier one that is laid out alike.
    Tensors outside such dicts make up one more, which has no name."""
    found = list(trees_of(tensors, shown))
    loose = {root + key: each for root, tree, _ in found if len(tree) == 1 for key, each in tree.items()}
    trees = []
    for root, tree, twin in [each for each in found if len(each[1]) > 1] + [("", loose, "")] * bool(loose):
        pictures = [_picture(key, count, *each, axes) for key, each, count in fold_tree({} if twin else tree)]
        trees.append({"root": root, "like": twin, "count": len(tree), "tensors": pictures})
    return trees


def _picture(name: str, count: int, meta: str, spec: P, axes: Mapping[str, int]) -> dict[str, Any]:
    dtype, _, sizes = meta.partition("[")
    grid, shape = tuple(axes.values()), json.loads(f"[{sizes}")
    dims = splits_of(spec, len(shape), list(axes), "A plan's spec")
    dims = [tuple(split for split in splits if grid[split.axis] > 1) for splits in dims]
    return {
        "name": name,
        "count": count,
        "shape": meta,
        "bytes": math.prod(shape) * getattr(torch, dtype).itemsize,
        "spec": repr(spec) if any(dims) else "replicated",
        "dims": [
            {"size": size, "splits": splits, "runs": runs_of(size, splits, grid)}
            for size, splits in zip(shape, dims)
        ],
    }
