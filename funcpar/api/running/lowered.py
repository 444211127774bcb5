"""`Lowered`: one of a plan's timelines as a program that runs, at any size that the plan serves."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from funcpar.api.planning.planned import Planned
from funcpar.api.running.sparse import check_sparse_values
from funcpar.core.layout import Coordinate
from funcpar.core.symbols import Expression
from funcpar.core.turns import time_axis
from funcpar.ir.sizes import Resized, SplitDimension
from funcpar.ir.timeline import Timeline
from funcpar.lower import SizeTable, Stretch, compiled, lower, streamlined, stretches_of
from funcpar.runtime import Pieces, Program, Ranks
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.ranks import nothing

SizedProgram = Callable[..., list[Pieces]]
"""A `Program` that needs no tables, since it is for the sizes of one call."""


class _Loaded(NamedTuple):
    """A program for the ranks of this process, and each rank's table if it has one."""

    program: Program
    tables: list[SizeTable]


class _Run(NamedTuple):
    """One run of a stretch's program, with each rank's table for the call's sizes and for the turn."""

    program: Program
    tables: list[list[Any]]


class Lowered:
    """Lowers a timeline for the ranks of this process, and loads it into their runtime."""

    def __init__(self, planned: Planned, ranks: Ranks, timeline: Timeline) -> None:
        check_sparse_values(timeline.tasks, planned.query.function.mesh.is_simulated)
        self._planned = planned
        self._rank_count = len(ranks.coordinates)
        self._timeline = timeline
        is_compiled = planned.query.function.options.compile
        self._stretches = [
            _LoweredStretch(timeline, each, ranks, is_compiled) for each in stretches_of(timeline)
        ]
        self._by_sizes = weakref.WeakKeyDictionary[Resized, SizedProgram]()

    def at(self, resized: Resized) -> SizedProgram:
        """The program for a call's sizes. Every rank must make the first call at the same point, since it
        may make process groups."""
        if resized not in self._by_sizes:
            self._by_sizes[resized] = self._program_at(resized)
        return self._by_sizes[resized]

    def _program_at(self, resized: Resized) -> SizedProgram:
        planned, timeline = self._planned, self._timeline
        stretches = [each.stretch for each in self._stretches]
        runs = [each.runs_at(resized) for each in self._stretches]

        host_bytes = 0
        if planned.query.device == "cpu":
            # The timeline may be half of the plan's, but only the whole one has a peak at other sizes.
            peak = planned.peak_bytes(resized) if resized.values.has_symbols else timeline.ledger.peak.bytes
            host_bytes = peak * self._rank_count

        def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
            with reusing_buffers(host_bytes):
                if len(stretches) > 1:
                    return _run_with_loops(stretches, runs, inputs, timeline.tasks.outputs, on_commit)
                ((program, tables),) = runs[0]
                return program(inputs, on_commit, tables)

        return run


def _run_with_loops(
    stretches: Sequence[Stretch],
    runs: Sequence[list[_Run]],
    inputs: list[Pieces],
    outputs: Sequence[int],
    on_commit: Callable[[], None],
) -> list[Pieces]:
    """Runs the stretches in order. It lets go of each tensor before the last program that needs it starts."""
    held = dict(enumerate(inputs))
    inputs.clear()
    last_needed = {tensor: number for number, stretch in enumerate(stretches) for tensor in stretch.inputs}
    last_needed.update(dict.fromkeys(outputs, len(stretches)))
    for number, stretch in enumerate(stretches):
        given = [held[tensor] for tensor in stretch.inputs]
        held = {tensor: pieces for tensor, pieces in held.items() if last_needed.get(tensor, -1) > number}
        for program, tables in runs[number]:
            # A program empties its list, and a loop needs it again.
            held.update(
                zip(stretch.outputs, program(list(given) if stretch.is_loop else given, on_commit, tables))
            )
    return [held[tensor] for tensor in outputs]


class _LoweredStretch:
    """Holds the programs of one stretch of a timeline. Mostly there is just one.

    A rank skips the ops on a dimension of which it holds nothing, so each set of such dimensions needs
    another. So does a loop's last slice, if it is shorter than the rest and its length is not symbolic.
    """

    def __init__(self, timeline: Timeline, stretch: Stretch, ranks: Ranks, is_compiled: bool) -> None:
        self.stretch = stretch
        self._timeline, self._ranks, self._is_compiled = timeline, ranks, is_compiled
        self._grid = timeline.tasks.settings.grid
        self._loaded: dict[Hashable, _Loaded] = {}
        tasks, axis = timeline.tasks, time_axis(self._grid)
        actions = stretch.actions if stretch.is_loop else []
        tensors = {
            tensor for action in actions for task in action.tasks for tensor in task.reads + task.writes
        }
        self._sliced = list(
            {
                SplitDimension(size, splits)
                for tensor in tensors
                for size, splits in zip(tasks.meta(tensor).template, tasks.slots[tensor].layout.dims)
                if any(split.axis == axis for split in splits)
            }
        )
        """The dimensions whose lengths may differ between turns."""

    def runs_at(self, resized: Resized) -> list[_Run]:
        """Returns a stretch's one run, or for a loop, a run for each turn whose slice is not empty."""
        runs = []
        for turn in range(self._grid[-1] if self.stretch.is_loop else 1):
            fullest = (0,) * (len(self._grid) - 1) + (turn,)
            if turn > 0 and not any(resized.length(dimension, fullest) for dimension in self._sliced):
                break
            coordinates = [(*each, turn)[: len(self._grid)] for each in self._ranks.coordinates]
            key = tuple(self._fixed_lengths(resized, each) for each in coordinates)
            if key not in self._loaded:
                self._loaded[key] = self._load(resized, coordinates)
            program, tables = self._loaded[key]
            runs.append(_Run(program, [table.at(resized, each) for table, each in zip(tables, coordinates)]))
        return runs

    def _fixed_lengths(self, resized: Resized, coordinate: Coordinate) -> Hashable:
        """Returns all that a rank's program assumes of the lengths of its pieces."""
        lengths = [
            resized.length(each, coordinate) for each in self._sliced if type(each.size) is not Expression
        ]
        return resized.empty_dimensions(coordinate), tuple(lengths)

    def _load(self, resized: Resized, coordinates: Sequence[Coordinate]) -> _Loaded:
        graphs, tables = [], []
        for coordinate in coordinates:
            table = None
            if resized.values.has_symbols or self.stretch.is_loop:
                table = SizeTable(resized, self._grid, coordinate)
                tables.append(table)
            graph = lower(self._timeline, self.stretch, coordinate, self._is_compiled, table)
            graphs.append(compiled(graph) if self._is_compiled else streamlined(graph))
        return _Loaded(self._ranks.load(graphs), tables)
