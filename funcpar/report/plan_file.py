"""Plan files, version 2: a plan's fields as plain JSON. docs/planning.md describes the format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from funcpar._torch.pytree import tree_flatten_with_path
from funcpar.core.files import PathLike, read_file, write_file
from funcpar.core.hardware import Hardware
from funcpar.core.layout import Layout, Split
from funcpar.core.spec import P
from funcpar.errors import FileError
from funcpar.ir.gradient_sums import REDUCE_DTYPES
from funcpar.ir.passes import BoundaryConstraint
from funcpar.ir.schedule import Move, Run, SavedSchedule, Schedule, Slot
from funcpar.ops.constraint import decode, encode
from funcpar.report.course import Cause, Course, Site, Transfer, Work
from funcpar.report.summary import Labelled, Summary
from funcpar.rules.interpreter import Strategy
from funcpar.rules.reshard import Place, Step

VERSION = 2
MAX_BYTES = 256 << 20
_DTYPE_NAMES = {None: None} | {dtype: str(dtype).removeprefix("torch.") for dtype in REDUCE_DTYPES}
_DTYPES: dict[str | None, torch.dtype | None] = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_IMPLIED_BY_VERSION_1 = {"capture": 1, "reduce_dtype": None}


def write_plan(path: PathLike, summary: Summary, recipe: SavedSchedule, specs: tuple[Any, Any]) -> None:
    layouts: dict[Layout, int] = {}

    def number(layout: Layout) -> int:
        return layouts.setdefault(layout, len(layouts))

    def instruction(each: Run | Move) -> list[Any]:
        if isinstance(each, Run):
            operands, results, splits = each.strategy
            return [
                "run",
                each.node,
                list(map(number, operands)),
                list(map(number, results)),
                [s for _, s in splits],
            ]
        kind, axes, source, target, joins, splits_off = each.step
        return [kind, each.value, each.phase, axes, number(source), number(target), joins, splits_off]

    schedule = recipe.schedule
    body = {
        "title": summary.title,
        "mesh": list(summary.axes.items()),
        "hardware": asdict(summary.hardware),
        "memory_limit": summary.memory_limit,
        "time": summary.time,
        "peak_memory": summary.peak_memory,
        "recomputation_time": summary.recomputation,
        "cost": schedule.cost,
        "bound": schedule.bound,
        "kernels": dict(summary.kernels),
        "fallbacks": summary.fallbacks,
        **_write_course(summary.course),
        "arguments": [[name, shape, encode(spec)] for name, shape, spec in summary.arguments],
        "results": [[name, shape, encode(spec)] for name, shape, spec in summary.results],
        "closed_over": [[name, shape, encode(spec)] for name, shape, spec in summary.closed_over],
        "in_specs": _write_tree(specs[0]),
        "out_specs": _write_tree(specs[1]),
        "graph": recipe.fingerprint,
        "device": recipe.device,
        "capture": recipe.revision,
        "reduce_dtype": _DTYPE_NAMES[recipe.reduce_dtype],
        "detours": recipe.detours,
        "recomputed": schedule.recomputed,
        "donated": schedule.donated,
        "inputs": [[value, number(layout)] for value, layout in schedule.inputs],
        "outputs": [[value, number(layout)] for value, layout in schedule.outputs],
        "instructions": list(map(instruction, schedule.instructions)),
        "layouts": list(layouts),
    }
    write_file(path, "plan", VERSION, {"checksum": _checksum(body), **body})


def read_plan(path: PathLike) -> tuple[Summary, SavedSchedule, tuple[Any, Any]]:
    body = read_file(path, "plan", VERSION, MAX_BYTES)
    try:
        if body.pop("checksum") == _checksum(body):
            return _read(_IMPLIED_BY_VERSION_1 | body)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, ArithmeticError):
        pass
    raise FileError(
        f"The plan file {path} is damaged, or was changed after it was saved. Save the plan again."
    )


def _checksum(body: dict[str, Any]) -> str:
    """Of the content, so that reformatting a file does no harm."""
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _read(body: dict[str, Any]) -> tuple[Summary, SavedSchedule, tuple[Any, Any]]:
    layouts = [
        Layout(tuple(tuple(Split(*split) for split in splits) for splits in dims), tuple(partial), monoid)
        for dims, partial, monoid in body["layouts"]
    ]

    def place(stored: Any) -> Place | None:
        return stored and (stored[0], Split(*stored[1]))

    def instruction(kind: str, number: int, *rest: Any) -> Run | Move:
        if kind == "run":
            operands, results = (tuple(layouts[i] for i in numbers) for numbers in rest[:2])
            return Run(number, Strategy(operands, results, tuple(("", Split(*split)) for split in rest[2])))
        phase, axes, source, target, joins, splits = rest
        return Move(
            number,
            Step(kind, tuple(axes), layouts[source], layouts[target], place(joins), place(splits)),
            phase,
        )

    inputs, outputs = (
        tuple(Slot(value, layouts[i]) for value, i in body[key]) for key in ("inputs", "outputs")
    )
    instructions = tuple(instruction(*each) for each in body["instructions"])
    recomputed, donated = tuple(body["recomputed"]), tuple(body.get("donated", ()))
    schedule = Schedule(inputs, instructions, outputs, body["cost"], body["bound"], recomputed, donated)
    arguments, results, closed_over = (
        tuple(Labelled(name, shape, decode(spec)) for name, shape, spec in body[key])
        for key in ("arguments", "results", "closed_over")
    )
    summary = Summary(
        title=body["title"],
        axes=dict(body["mesh"]),
        hardware=Hardware(**body["hardware"]),
        memory_limit=body["memory_limit"],
        time=body["time"],
        peak_memory=body["peak_memory"],
        recomputation=body["recomputation_time"],
        gap=schedule.gap,
        kernels=body["kernels"],
        fallbacks=tuple(body["fallbacks"]),
        arguments=arguments,
        results=results,
        closed_over=closed_over,
        course=_read_course(body),
    )
    detours = tuple(BoundaryConstraint(*each) for each in body["detours"])
    recipe = SavedSchedule(
        body["graph"],
        body["device"],
        detours,
        schedule,
        summary.hardware,
        summary.memory_limit,
        _DTYPES[body["reduce_dtype"]],
        body["capture"],
    )
    return summary, recipe, (_read_tree(body["in_specs"]), _read_tree(body["out_specs"]))


def _write_course(course: Course) -> dict[str, Any]:
    sites: dict[Site, int] = {}

    def number(site: Site) -> int:
        return sites.setdefault(site, len(sites))

    return {
        "collectives": [
            [*each[:-1], [[*cause[:-1], number(cause.site)] for cause in each.causes]]
            for each in course.transfers
        ],
        "work": [[name, phase, number(site), start, end] for name, phase, site, start, end in course.work],
        "memory": course.memory,
        "at_peak": course.at_peak,
        "sites": list(sites),
    }


def _read_course(body: dict[str, Any]) -> Course:
    sites = [Site(*site) for site in body["sites"]]
    return Course(
        tuple(Work(name, phase, sites[site], *times) for name, phase, site, *times in body["work"]),
        tuple(
            Transfer._make(
                [kind, tuple(axes), *rest, tuple(Cause._make([*x[:-1], sites[x[-1]]]) for x in causes)]
            )
            for kind, axes, *rest, causes in body["collectives"]
        ),
        tuple((time, size) for time, size in body["memory"]),
        tuple((kind, size) for kind, size in body["at_peak"]),
    )


def _write_tree(tree: Any) -> Any:
    """Classes cannot come back without running code, so other containers become dicts and tuples."""
    if tree is None or isinstance(tree, P):
        return tree if tree is None else encode(tree)
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": list(map(_write_tree, tree))}
    items = tree.items() if isinstance(tree, Mapping) else _fields(tree)
    return {
        "dict": [[key if isinstance(key, int | str) else repr(key), _write_tree(item)] for key, item in items]
    }


def _fields(tree: Any) -> list[tuple[str, Any]]:
    children = tree_flatten_with_path(tree, lambda x: x is not tree)[0]
    return [(str(path[0]).lstrip("."), child) for path, child in children]


def _read_tree(stored: Any) -> Any:
    if stored is None or isinstance(stored, str):
        return stored and decode(stored)
    ((kind, items),) = stored.items()
    if kind == "dict":
        return {key: _read_tree(item) for key, item in items}
    return {"list": list, "tuple": tuple}[kind](map(_read_tree, items))
