"""One entry of the plan cache: a graph, the layouts that its arguments bring, and its plan.

Traces that give the same graph share an entry. Its `captured` is the first one's.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from funcpar.api.autograd.passes import Passes
from funcpar.api.options import Options
from funcpar.api.planning.boundary import Boundary
from funcpar.api.planning.sparse import check_sparse_values
from funcpar.core.layout import Layout
from funcpar.core.progress import showing_progress
from funcpar.core.spec import Pin
from funcpar.ir.graph import Graph
from funcpar.ir.schedule import SavedSchedule, Schedule
from funcpar.ir.timeline import Timeline
from funcpar.lower import compiled, lower, with_bindings, with_lists
from funcpar.report.plan import Plan
from funcpar.runtime import Pieces, Program, Ranks
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.ranks import nothing


class Entry:
    def __init__(
        self,
        boundary: Boundary,
        pins: list[Pin | None],
        brought: Sequence[Layout | None],
        title: str,
        given: SavedSchedule | None,
        options: Options,
    ) -> None:
        self._given, self.options = given, options
        self.boundary, self.captured, self.pins, self._title = boundary, boundary.captured, pins, title
        self._brought = brought
        self._plan: Plan | None = None
        self._loaded: tuple[Any, Program] | None = None
        self._passes: tuple[Any, Passes] | None = None
        self.proven: Program | None = None
        """The program, once it has run to its end."""
        self.agreed = 0
        """Stands for the schedule once all ranks hold it."""

    def takes(self, brought: Sequence[Layout | None]) -> bool:
        """A plan also serves arguments that arrive in the layouts it chose, as its own results do."""
        if brought == self._brought or self._plan is None:
            return brought == self._brought
        chosen = [slot.layout for slot in self.schedule.inputs]
        del chosen[len(self.captured.hidden) : self.captured.first_argument]
        return all(now in (then, planned) for now, then, planned in zip(brought, self._brought, chosen))

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            with showing_progress(self._title):
                self._plan = self.boundary.plan(self._given or self.boundary.search(), self._title)
        return self._plan

    @property
    def schedule(self) -> Schedule:
        return self.plan._schedule

    @property
    def graph(self) -> Graph:
        """The one that the schedule refers to."""
        return self.timeline.tasks.graph

    @property
    def timeline(self) -> Timeline:
        assert self.plan._timeline is not None
        return self.plan._timeline

    def adopt(self, recipe: SavedSchedule) -> None:
        if self._plan is None or self._plan._recipe != recipe:
            self._plan, self._loaded, self._passes = self.boundary.plan(recipe, self._title), None, None
            self.__dict__.pop("first_outputs", None)
        self.agreed = int(hashlib.sha256(repr(recipe).encode()).hexdigest()[:15], 16) or 1

    @cached_property
    def fingerprint(self) -> str:
        boundary, captured = self.boundary, self.captured
        return captured.graph.fingerprint + repr(
            (
                boundary.arguments,
                boundary.results,
                captured.mutated,
                boundary.request.donated,
                captured.reduce_dtype,
            )
        )

    def program(self, ranks: Ranks) -> Program:
        if self._loaded is None or self._loaded[0] != ranks:
            self._loaded = ranks, self.load(ranks, self.timeline)
        return self._loaded[1]

    def passes(self, ranks: Ranks) -> Passes:
        """In place of `program`, if there is a backward pass."""
        if self._passes is None or self._passes[0] != ranks:
            self._passes = ranks, Passes(ranks, self.captured, self.schedule, self.timeline, self.load)
        return self._passes[1]

    def load(self, ranks: Ranks, timeline: Timeline) -> Program:
        """Makes any timeline over this entry's graph runnable. Every rank must load it at the same point."""
        check_sparse_values(timeline.tasks, self.boundary.mesh.is_simulated)
        graphs = [lower(timeline, at, self.options.compile) for at in ranks.coordinates]
        if self.options.compile:
            program = ranks.load([compiled(graph) for graph in graphs])
        else:
            program = ranks.load([with_bindings(with_lists(graph)) for graph in graphs])
        on_host = timeline.ledger.peak.bytes * len(graphs) * (self.boundary.device == "cpu")

        def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
            with reusing_buffers(on_host):
                return program(inputs, on_commit)

        return run

    @cached_property
    def first_outputs(self) -> list[int]:
        """For each of the result's tensors, the first that is the same one."""
        first: dict[Any, int] = {}
        slots = self.schedule.outputs[self.captured.results]
        return [first.setdefault(slot, at) for at, slot in enumerate(slots)]

    @cached_property
    def input_names(self) -> list[str]:
        closed = [
            f"A tensor of shape {list(x.shape)} that the function closes over (number {i})"
            for i, x in enumerate(self.captured.hidden)
        ]
        return closed + [f"Argument '{name}'" for name, _ in self.boundary.arguments]
