"""`Lowered`: one of a plan's timelines as a program that runs, at any size that the plan serves."""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from funcpar.api.planning.planned import Planned
from funcpar.api.running.sparse import check_sparse_values
from funcpar.ir.sizes import Resized
from funcpar.ir.timeline import Timeline
from funcpar.lower import SizeTable, compiled, lower, streamlined
from funcpar.runtime import Pieces, Program, Ranks
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.ranks import nothing

SizedProgram = Callable[..., list[Pieces]]
"""A `Program` that needs no tables, since it is for the sizes of one call."""


class _Loaded(NamedTuple):
    """A program for the ranks of this process, and each rank's table if any size is symbolic."""

    program: Program
    tables: list[SizeTable]


class Lowered:
    """Lowers a timeline for the ranks of this process, and loads it into their runtime.

    A rank skips the ops on a dimension of which it holds nothing. So there is a program for each set of such
    dimensions that occurs, and mostly just one.
    """

    def __init__(self, planned: Planned, ranks: Ranks, timeline: Timeline) -> None:
        check_sparse_values(timeline.tasks, planned.query.function.mesh.is_simulated)
        self._planned = planned
        self._ranks = ranks
        self._timeline = timeline
        self._loaded: dict[Hashable, _Loaded] = {}
        self._by_sizes = weakref.WeakKeyDictionary[Resized, SizedProgram]()

    def at(self, resized: Resized) -> SizedProgram:
        """The program for a call's sizes. Every rank must make the first call at the same point, since it
        may make process groups."""
        if resized not in self._by_sizes:
            self._by_sizes[resized] = self._program_at(resized)
        return self._by_sizes[resized]

    def _program_at(self, resized: Resized) -> SizedProgram:
        planned, coordinates = self._planned, self._ranks.coordinates
        empty = tuple(map(resized.empty_dimensions, coordinates))
        if empty not in self._loaded:
            self._loaded[empty] = self._load(resized)
        program, size_tables = self._loaded[empty]
        tables = [table.at(resized) for table in size_tables]

        host_bytes = 0
        if planned.query.device == "cpu":
            peak = planned.size_range.peak_bytes(resized) if tables else self._timeline.ledger.peak.bytes
            host_bytes = peak * len(coordinates)

        def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
            with reusing_buffers(host_bytes):
                return program(inputs, on_commit, tables)

        return run

    def _load(self, resized: Resized) -> _Loaded:
        is_compiled = self._planned.query.function.options.compile
        graphs, tables = [], []
        for coordinate in self._ranks.coordinates:
            table = None
            if resized.values.has_symbols:
                table = SizeTable(resized, self._timeline.tasks.settings.grid, coordinate)
                tables.append(table)
            graph = lower(self._timeline, coordinate, is_compiled, table)
            graphs.append(compiled(graph) if is_compiled else streamlined(graph))
        return _Loaded(self._ranks.load(graphs), tables)
