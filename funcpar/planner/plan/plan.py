"""Defines `Plan`, and its file, which is plain JSON. docs/planning.md describes the format."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from torch.export import ExportedProgram

from funcpar.core.files import PathLike, as_path, read_file, write_file
from funcpar.core.hardware import Hardware
from funcpar.errors import FileError
from funcpar.ir.schedule import SavedSchedule, Schedule
from funcpar.ir.timeline import Timeline
from funcpar.planner.plan.encoding import (
    Body,
    read_events,
    read_saved_schedule,
    read_spec_tree,
    read_tensors,
    write_events,
    write_saved_schedule,
    write_spec_tree,
    write_tensors,
)
from funcpar.planner.plan.events import CallEvents, Collective
from funcpar.planner.plan.tensors import PlannedTensor

FILE_VERSION = 2
MAX_FILE_BYTES = 256 << 20
_IMPLIED_BY_VERSION_1: dict[str, Any] = {
    "capture": 1,
    "reduce_dtype": None,
    "slicing": None,
    "loops": [],
    "attention": "",
    "advice": "",
}


class PlanReports(NamedTuple):
    """The functions that show a plan. They are in `funcpar.report`, which is built on the planner."""

    text: Callable[["Plan"], str]
    page: Callable[["Plan"], str]
    framed_page: Callable[["Plan"], str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """How one function runs on one mesh, for arguments of given shapes. `print` it."""

    in_specs: tuple[Any, ...]
    """A `P` for every tensor, in the structure of the positional arguments."""
    out_specs: Any
    """A `P` for every tensor, in the structure of the result."""
    program: ExportedProgram | None = None
    """The graph that was planned. None for a loaded plan: to get it, call
    `shard(..., plan=plan).plan(*args)`."""
    time: float
    """Predicted seconds per call."""
    peak_memory: int
    """Predicted bytes on the fullest device, the arguments included."""
    fallbacks: tuple[str, ...]
    """The ops that run replicated because no rule covers them."""
    advice: str
    """What to try if the mesh straddles a slow link, or if devices add next to nothing. Otherwise empty."""

    # The fields below are for funcpar's own stages and reports.
    title: str  # the function's name
    attention: str  # a phrase on its split along the sequence and on its masks, if there is cause
    axes: Mapping[str, int]  # the size of each of the mesh's axes
    arguments: tuple[PlannedTensor, ...]
    results: tuple[PlannedTensor, ...]
    closed_over: tuple[PlannedTensor, ...]  # only those that a module reads
    saved_schedule: SavedSchedule  # all that a rank needs to follow the plan
    kernel_counts: tuple[tuple[str, int], ...]  # the items of `kernels`
    recomputation_time: float  # the part of `time` that is spent on running forward ops again
    events: CallEvents
    timeline: Timeline | None = None  # a plan from a file has none

    reports: ClassVar[PlanReports]  # `api/supplied_methods.py` sets this

    @property
    def kernels(self) -> Mapping[str, int]:
        """The number of forward uses of each fused op."""
        return dict(self.kernel_counts)

    @property
    def microbatches(self) -> int:
        """How many slices its loops go through, one after another. It is 1 if the plan has no loop."""
        return self.schedule.slicing.turns if self.schedule.slicing else 1

    @property
    def gap(self) -> float:
        """`(cost - lower bound) / cost` of the search; 0.0 proves the plan optimal for the cost model, the
        chosen recomputation and the search's guess about overlap."""
        return self.schedule.gap

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """In program order. Small ones that share a bucket count as one, and one in a loop is listed once."""
        return tuple(Collective(event.kind, event.axes, event.bytes) for event in self.events.collectives)

    @property
    def schedule(self) -> Schedule:
        return self.saved_schedule.schedule

    @property
    def hardware(self) -> Hardware:
        return self.saved_schedule.hardware

    @property
    def memory_limit(self) -> int:
        return self.saved_schedule.memory_limit

    def save(self, path: PathLike) -> None:
        """Writes the plan as versioned JSON, for `load_plan`."""
        body = _write_body(self)
        write_file(path, "plan", FILE_VERSION, {"checksum": _checksum(body), **body})

    def html(self, path: PathLike) -> None:
        """Writes one web page that shows the layouts, the timeline, the memory and each collective's cause.
        It needs no other file and no network. In a notebook, a plan shows itself as this page."""
        try:
            as_path(path).write_text(Plan.reports.page(self), encoding="utf-8")
        except FileError:
            raise
        except OSError as error:
            raise FileError(
                f"Cannot write the page {path}: {error.strerror}. Choose another path."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        """A plan is pickled with what its file would hold, since PyTorch's ops cannot be pickled."""
        return vars(self) | {"program": None, "timeline": None}

    def __copy__(self) -> "Plan":
        return self  # it is frozen, and a copy made from `__getstate__` would lose its program

    def __deepcopy__(self, memo: Any) -> "Plan":
        """Copies the public fields that can be edited. The program's constants are the user's own tensors,
        such as a model's weights, so the copy refers to the same ones."""
        constants = self.program.constants.values() if self.program else ()
        return replace(
            self,
            in_specs=copy.deepcopy(self.in_specs, memo),
            out_specs=copy.deepcopy(self.out_specs, memo),
            program=copy.deepcopy(self.program, {id(tensor): tensor for tensor in constants}),
        )

    def _repr_html_(self) -> str:
        return Plan.reports.framed_page(self)

    def __str__(self) -> str:
        return Plan.reports.text(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.title}: {len(self.collectives)} collectives>"


def load_plan(path: PathLike) -> Plan:
    """A plan that `Plan.save` wrote. Pass it to `shard(..., plan=plan)` to skip the search."""
    body = read_file(path, "plan", FILE_VERSION, MAX_FILE_BYTES)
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


def _write_body(plan: Plan) -> Body:
    return {
        "title": plan.title,
        "mesh": list(plan.axes.items()),
        "time": plan.time,
        "peak_memory": plan.peak_memory,
        "recomputation_time": plan.recomputation_time,
        "kernels": plan.kernels,
        "fallbacks": plan.fallbacks,
        "attention": plan.attention,
        "advice": plan.advice,
        **write_events(plan.events),
        "arguments": write_tensors(plan.arguments),
        "results": write_tensors(plan.results),
        "closed_over": write_tensors(plan.closed_over),
        "in_specs": write_spec_tree(plan.in_specs),
        "out_specs": write_spec_tree(plan.out_specs),
        **write_saved_schedule(plan.saved_schedule),
    }


def _read_body(body: Body) -> Plan:
    return Plan(
        title=body["title"],
        axes=dict(body["mesh"]),
        time=body["time"],
        peak_memory=body["peak_memory"],
        recomputation_time=body["recomputation_time"],
        kernel_counts=tuple(body["kernels"].items()),
        fallbacks=tuple(body["fallbacks"]),
        attention=body["attention"],
        advice=body["advice"],
        events=read_events(body),
        arguments=read_tensors(body["arguments"]),
        results=read_tensors(body["results"]),
        closed_over=read_tensors(body["closed_over"]),
        in_specs=read_spec_tree(body["in_specs"]),
        out_specs=read_spec_tree(body["out_specs"]),
        saved_schedule=read_saved_schedule(body),
    )
