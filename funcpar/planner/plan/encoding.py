"""Converts each part of a plan to plain JSON values for its file, and back.

The keys belong to the file format, so some differ from the code: "detours" are the boundary constraints,
"work" has the ops' events, "graph" is the fingerprint, and "capture" the revision.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from funcpar._torch.pytree import tree_flatten_with_path
from funcpar.core.hardware import from_stored
from funcpar.core.layout import Layout, Split
from funcpar.core.numbering import Numbering
from funcpar.core.spec import P
from funcpar.ir.gradient_sums import REDUCE_DTYPES
from funcpar.ir.loops import Slicing
from funcpar.ir.passes import BoundaryConstraint
from funcpar.ir.schedule import Instruction, Move, RunOp, SavedSchedule, Schedule, Slot
from funcpar.ops.constraint import decode, encode
from funcpar.planner.plan.events import CallEvents, Cause, CodeSite, CollectiveEvent, LoopEvent, OpEvent
from funcpar.planner.plan.tensors import PlannedTensor
from funcpar.rules.interpreter import Strategy
from funcpar.rules.reshard import Place, ReshardStep

_DTYPE_NAMES = {None: None} | {dtype: str(dtype).removeprefix("torch.") for dtype in REDUCE_DTYPES}
_DTYPES: dict[str | None, torch.dtype | None] = {name: dtype for dtype, name in _DTYPE_NAMES.items()}

Body = dict[str, Any]
"""The fields of a file, apart from its format, version and checksum."""


def write_saved_schedule(saved: SavedSchedule) -> Body:
    constraints = [[each.is_output, each.position, encode(each.spec)] for each in saved.boundary_constraints]
    return {
        "hardware": asdict(saved.hardware),
        "memory_limit": saved.memory_limit,
        "graph": saved.fingerprint,
        "device": saved.device,
        "capture": saved.revision,
        "reduce_dtype": _DTYPE_NAMES[saved.reduce_dtype],
        "detours": constraints,
        **_write_schedule(saved.schedule),
    }


def read_saved_schedule(body: Body) -> SavedSchedule:
    constraints = [
        BoundaryConstraint(is_output, position, decode(spec)) for is_output, position, spec in body["detours"]
    ]
    return SavedSchedule(
        fingerprint=body["graph"],
        device=body["device"],
        boundary_constraints=tuple(constraints),
        schedule=_read_schedule(body),
        hardware=from_stored(body["hardware"]),
        memory_limit=body["memory_limit"],
        reduce_dtype=_DTYPES[body["reduce_dtype"]],
        revision=body["capture"],
    )


def write_tensors(tensors: Sequence[PlannedTensor]) -> list[Any]:
    return [[tensor.name, tensor.type_text, encode(tensor.spec)] for tensor in tensors]


def read_tensors(stored: Sequence[Any]) -> tuple[PlannedTensor, ...]:
    tensors = []
    for name, type_text, spec in stored:
        dtype_name, bracket, sizes = type_text.partition("[")  # as in `float32[8, 16]`
        dtype = vars(torch)[dtype_name]
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{dtype_name} is no dtype.")
        tensors.append(PlannedTensor(name, tuple(json.loads(bracket + sizes)), dtype, decode(spec)))
    return tuple(tensors)


def _write_schedule(schedule: Schedule) -> Body:
    layouts = Numbering()
    inputs = [[value, layouts[layout]] for value, layout in schedule.inputs]
    outputs = [[value, layouts[layout]] for value, layout in schedule.outputs]
    instructions = [_write_instruction(instruction, layouts) for instruction in schedule.instructions]
    return {
        "cost": schedule.cost,
        "bound": schedule.lower_bound,
        "recomputed": schedule.recomputed,
        "donated": schedule.donated,
        "slicing": schedule.slicing,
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
        lower_bound=body["bound"],
        recomputed=tuple(body["recomputed"]),
        donated=tuple(body.get("donated", ())),
        slicing=_read_slicing(body["slicing"]),
    )


def _read_slicing(stored: Any) -> Slicing | None:
    if stored is None:
        return None
    turns, dims, outer, least_bytes = stored
    return Slicing(turns, tuple((value, dim) for value, dim in dims), outer, least_bytes)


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


def write_events(events: CallEvents) -> Body:
    sites = Numbering()
    collectives = []
    for *fields, causes in events.collectives:
        collectives.append([*fields, [[*details, sites[site]] for *details, site in causes]])
    ops = [[name, phase, sites[site], start, end] for name, phase, site, start, end in events.ops]
    return {
        "collectives": collectives,
        "work": ops,
        "memory": events.memory,
        "at_peak": events.at_peak,
        "loops": events.loops,
        "sites": list(sites),
    }


def read_events(body: Body) -> CallEvents:
    sites = [CodeSite(*site) for site in body["sites"]]
    ops = [OpEvent(name, phase, sites[site], start, end) for name, phase, site, start, end in body["work"]]
    collectives = []
    for kind, axes, size, phase, start, end, wait, stored_causes in body["collectives"]:
        causes = tuple(Cause._make([*details, sites[site]]) for *details, site in stored_causes)
        collectives.append(CollectiveEvent(kind, tuple(axes), size, phase, start, end, wait, causes))
    memory = tuple((time, size) for time, size in body["memory"])
    at_peak = tuple((name, size) for name, size in body["at_peak"])
    return CallEvents(
        tuple(ops), tuple(collectives), memory, at_peak, tuple(map(LoopEvent._make, body["loops"]))
    )


def write_spec_tree(tree: Any) -> Any:
    """Writes a pytree of specs. A class cannot be read back without running code, so it becomes a dict."""
    if tree is None:
        return None
    if isinstance(tree, P):
        return encode(tree)
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": [write_spec_tree(item) for item in tree]}
    items = []
    for key, item in tree.items() if isinstance(tree, Mapping) else _fields(tree):
        items.append([key if isinstance(key, int | str) else repr(key), write_spec_tree(item)])
    return {"dict": items}


def _fields(tree: Any) -> list[tuple[str, Any]]:
    """Returns the name and the value of each direct child of a pytree."""
    children, _ = tree_flatten_with_path(tree, lambda node: node is not tree)
    return [(str(path[0]).lstrip("."), child) for path, child in children]


def read_spec_tree(stored: Any) -> Any:
    if stored is None:
        return None
    if isinstance(stored, str):
        return decode(stored)
    ((kind, items),) = stored.items()
    if kind == "dict":
        return {key: read_spec_tree(item) for key, item in items}
    container = {"list": list, "tuple": tuple}[kind]
    return container(map(read_spec_tree, items))
