"""Writes and reads plan files, which hold a plan's fields as plain JSON. docs/planning.md has the format."""

import hashlib
import json
from collections.abc import Mapping, Sequence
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
from funcpar.ir.schedule import Instruction, Move, RunOp, SavedSchedule, Schedule, Slot
from funcpar.ops.constraint import decode, encode
from funcpar.report.course import CallEvents, Cause, CollectiveEvent, OpEvent, Site
from funcpar.report.numbering import Numbering
from funcpar.report.summary import Labelled, Summary
from funcpar.rules.interpreter import Strategy
from funcpar.rules.reshard import Place, ReshardStep

VERSION = 2
MAX_BYTES = 256 << 20
_DTYPE_NAMES = {None: None} | {dtype: str(dtype).removeprefix("torch.") for dtype in REDUCE_DTYPES}
_DTYPES: dict[str | None, torch.dtype | None] = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_IMPLIED_BY_VERSION_1 = {"capture": 1, "reduce_dtype": None}

Body = dict[str, Any]
"""The fields of a file, apart from its format, version and checksum."""


def write_plan(path: PathLike, summary: Summary, saved: SavedSchedule, specs: tuple[Any, Any]) -> None:
    """Writes a plan's summary, its schedule, and the pair of its `in_specs` and `out_specs`."""
    in_specs, out_specs = specs
    body = {
        **_write_summary(summary),
        "in_specs": _write_tree(in_specs),
        "out_specs": _write_tree(out_specs),
        "graph": saved.fingerprint,
        "device": saved.device,
        "capture": saved.revision,
        "reduce_dtype": _DTYPE_NAMES[saved.reduce_dtype],
        "detours": [[is_output, position, encode(spec)] for is_output, position, spec in saved.detours],
        **_write_schedule(saved.schedule),
    }
    write_file(path, "plan", VERSION, {"checksum": _checksum(body), **body})


def read_plan(path: PathLike) -> tuple[Summary, SavedSchedule, tuple[Any, Any]]:
    """Returns what `write_plan` was given, from a file of this version or an earlier one."""
    body = read_file(path, "plan", VERSION, MAX_BYTES)
    try:
        if body.pop("checksum") == _checksum(body):
            return _read_body(_IMPLIED_BY_VERSION_1 | body)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, ArithmeticError):
        pass
    raise FileError(
        f"The plan file {path} is damaged, or was changed after it was saved. Save the plan again."
    )


def _checksum(body: Body) -> str:
    """Hashes the content and not the text, so that reformatting a file does no harm."""
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _read_body(body: Body) -> tuple[Summary, SavedSchedule, tuple[Any, Any]]:
    schedule = _read_schedule(body)
    summary = _read_summary(body, schedule.gap)
    constraints = [
        BoundaryConstraint(is_output, position, decode(spec)) for is_output, position, spec in body["detours"]
    ]
    saved = SavedSchedule(
        fingerprint=body["graph"],
        device=body["device"],
        detours=tuple(constraints),
        schedule=schedule,
        hardware=summary.hardware,
        memory_limit=summary.memory_limit,
        reduce_dtype=_DTYPES[body["reduce_dtype"]],
        revision=body["capture"],
    )
    return summary, saved, (_read_tree(body["in_specs"]), _read_tree(body["out_specs"]))


def _write_summary(summary: Summary) -> Body:
    def write_tensors(tensors: Sequence[Labelled]) -> list[Any]:
        return [[name, shape, encode(spec)] for name, shape, spec in tensors]

    return {
        "title": summary.title,
        "mesh": list(summary.axes.items()),
        "hardware": asdict(summary.hardware),
        "memory_limit": summary.memory_limit,
        "time": summary.time,
        "peak_memory": summary.peak_memory,
        "recomputation_time": summary.recomputation,
        "kernels": dict(summary.kernels),
        "fallbacks": summary.fallbacks,
        **_write_events(summary.course),
        "arguments": write_tensors(summary.arguments),
        "results": write_tensors(summary.results),
        "closed_over": write_tensors(summary.closed_over),
    }


def _read_summary(body: Body, gap: float) -> Summary:
    def read_tensors(key: str) -> tuple[Labelled, ...]:
        return tuple(Labelled(name, shape, decode(spec)) for name, shape, spec in body[key])

    return Summary(
        title=body["title"],
        axes=dict(body["mesh"]),
        hardware=Hardware(**body["hardware"]),
        memory_limit=body["memory_limit"],
        time=body["time"],
        peak_memory=body["peak_memory"],
        recomputation=body["recomputation_time"],
        gap=gap,
        kernels=body["kernels"],
        fallbacks=tuple(body["fallbacks"]),
        arguments=read_tensors("arguments"),
        results=read_tensors("results"),
        closed_over=read_tensors("closed_over"),
        course=_read_events(body),
    )


def _write_schedule(schedule: Schedule) -> Body:
    layouts = Numbering()
    inputs = [[value, layouts[layout]] for value, layout in schedule.inputs]
    outputs = [[value, layouts[layout]] for value, layout in schedule.outputs]
    instructions = [_write_instruction(instruction, layouts) for instruction in schedule.instructions]
    return {
        "cost": schedule.cost,
        "bound": schedule.bound,
        "recomputed": schedule.recomputed,
        "donated": schedule.donated,
        "inputs": inputs,
        "outputs": outputs,
        "instructions": instructions,
        "layouts": list(layouts),
    }


def _read_schedule(body: Body) -> Schedule:
    layouts = []
    for stored_dims, partial, monoid in body["layouts"]:
        dims = [tuple(Split(*split) for split in splits) for splits in stored_dims]
        layouts.append(Layout(tuple(dims), tuple(partial), monoid))
    return Schedule(
        inputs=tuple(Slot(value, layouts[index]) for value, index in body["inputs"]),
        instructions=tuple(_read_instruction(stored, layouts) for stored in body["instructions"]),
        outputs=tuple(Slot(value, layouts[index]) for value, index in body["outputs"]),
        cost=body["cost"],
        bound=body["bound"],
        recomputed=tuple(body["recomputed"]),
        donated=tuple(body.get("donated", ())),
    )


def _write_instruction(instruction: Instruction, layouts: Numbering) -> list[Any]:
    if isinstance(instruction, RunOp):
        strategy = instruction.strategy
        operands = [layouts[layout] for layout in strategy.operands]
        results = [layouts[layout] for layout in strategy.results]
        return ["run", instruction.node, operands, results, [split for _, split in strategy.splits]]
    value, step, phase = instruction
    source, target = layouts[step.source], layouts[step.target]
    return [step.kind, value, phase, step.axes, source, target, step.joins, step.splits]


def _read_instruction(stored: Sequence[Any], layouts: Sequence[Layout]) -> Instruction:
    kind, *fields = stored
    if kind == "run":
        node, operands, results, splits = fields
        strategy = Strategy(
            tuple(layouts[index] for index in operands),
            tuple(layouts[index] for index in results),
            tuple(("", Split(*split)) for split in splits),  # factors' names are not stored
        )
        return RunOp(node, strategy)
    value, phase, axes, source, target, joins, splits = fields
    step = ReshardStep(
        kind, tuple(axes), layouts[source], layouts[target], _read_place(joins), _read_place(splits)
    )
    return Move(value, step, phase)


def _read_place(stored: Any) -> Place | None:
    if stored is None:
        return None
    dim, split = stored
    return dim, Split(*split)


def _write_events(events: CallEvents) -> Body:
    sites = Numbering()
    collectives = []
    for *fields, causes in events.transfers:
        collectives.append([*fields, [[*details, sites[site]] for *details, site in causes]])
    work = [[name, phase, sites[site], start, end] for name, phase, site, start, end in events.work]
    return {
        "collectives": collectives,
        "work": work,
        "memory": events.memory,
        "at_peak": events.at_peak,
        "sites": list(sites),
    }


def _read_events(body: Body) -> CallEvents:
    sites = [Site(*site) for site in body["sites"]]
    work = [OpEvent(name, phase, sites[site], start, end) for name, phase, site, start, end in body["work"]]
    transfers = []
    for kind, axes, size, phase, start, end, wait, stored_causes in body["collectives"]:
        causes = tuple(Cause._make([*details, sites[site]]) for *details, site in stored_causes)
        transfers.append(CollectiveEvent(kind, tuple(axes), size, phase, start, end, wait, causes))
    memory = tuple((time, size) for time, size in body["memory"])
    at_peak = tuple((name, size) for name, size in body["at_peak"])
    return CallEvents(tuple(work), tuple(transfers), memory, at_peak)


def _write_tree(tree: Any) -> Any:
    """Writes a pytree of specs. A class cannot be read back without running code, so it becomes a dict."""
    if tree is None:
        return None
    if isinstance(tree, P):
        return encode(tree)
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": [_write_tree(item) for item in tree]}
    items = []
    for key, item in tree.items() if isinstance(tree, Mapping) else _fields(tree):
        items.append([key if isinstance(key, int | str) else repr(key), _write_tree(item)])
    return {"dict": items}


def _fields(tree: Any) -> list[tuple[str, Any]]:
    """Returns the name and the value of each direct child of a pytree."""
    children, _ = tree_flatten_with_path(tree, lambda node: node is not tree)
    return [(str(path[0]).lstrip("."), child) for path, child in children]


def _read_tree(stored: Any) -> Any:
    if stored is None:
        return None
    if isinstance(stored, str):
        return decode(stored)
    ((kind, items),) = stored.items()
    if kind == "dict":
        return {key: _read_tree(item) for key, item in items}
    container = {"list": list, "tuple": tuple}[kind]
    return container(map(_read_tree, items))
