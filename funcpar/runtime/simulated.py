"""Simulates a mesh: runs every rank's program in this process, each up to the next collective in turn."""

import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from funcpar._torch.memory import without_base
from funcpar.core.layout import Coordinate, Grid, Layout, Piece, assemble, coordinates
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.errors import ArgumentError
from funcpar.ir.schedule import SavedSchedule
from funcpar.lower.size_table import TABLE
from funcpar.rules.reshard import Transfer
from funcpar.runtime.collectives import COLLECTIVES
from funcpar.runtime.ranks import CallHeader, FindSchedule, Key, Pieces, Program, T, is_dtensor, nothing
from funcpar.runtime.value_checks import SIMULATED_CHECKS

NodesWithFrees = list[tuple[fx.Node, list[fx.Node]]]
"""A program's nodes in order, each with the nodes whose values are not needed after it."""


class _AtCollective(NamedTuple):
    """A simulated rank waits for a collective."""

    transfer: Transfer
    buffer: Tensor


class _AtCommit:
    """A simulated rank is about to overwrite donated arguments."""


class _AtEnd(NamedTuple):
    """A simulated rank has finished its program."""

    outputs: list[Tensor]


@dataclass(frozen=True)
class SimulatedRanks:
    """Implements `Ranks`, whose methods are documented there, for all of a mesh's ranks in one process.

    Arguments and results are whole tensors. There is one host, so the ranks always agree.
    """

    _grid: Grid
    call_number = 0
    checks = SIMULATED_CHECKS

    @functools.cached_property
    def coordinates(self) -> list[Coordinate]:
        return coordinates(self._grid)

    def raise_failed_check(self) -> None:
        self.checks.raise_failure()

    def settle(self) -> None:
        pass

    def agree(self, header: CallHeader | Exception, search: FindSchedule) -> tuple[Key, SavedSchedule | None]:
        if isinstance(header, Exception):
            raise header
        return header.key, None if header.agreed else search()

    def call(
        self,
        header: CallHeader | Exception,
        search: FindSchedule,
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        self.raise_failed_check()
        return run(*self.agree(header, search))

    def load(self, programs: list[fx.Graph]) -> Program:
        if len(programs) > 1:
            return functools.partial(self._run_in_lockstep, [_with_frees(program) for program in programs])
        # A single rank has no collective to stop at, so it runs as generated code, which is faster.
        forward = fx.GraphModule(torch.nn.Module(), programs[0]).forward

        def run(
            inputs: list[Pieces], on_commit: Callable[[], None] = nothing, tables: Sequence[list[Any]] = ()
        ) -> list[Pieces]:
            local_inputs = [pieces[0] for pieces in inputs]
            inputs.clear()
            return [[output] for output in forward(SimpleNamespace(commit=on_commit), local_inputs, *tables)]

        return run

    def _run_in_lockstep(
        self,
        programs: list[NodesWithFrees],
        inputs: list[Pieces],
        on_commit: Callable[[], None] = nothing,
        tables: Sequence[list[Any]] = (),
    ) -> list[Pieces]:
        ranks = [
            _interpret(nodes, [pieces[rank] for pieces in inputs], tables[rank] if tables else None)
            for rank, nodes in enumerate(programs)
        ]
        inputs.clear()
        results: list[Any] = [None] * len(ranks)
        while True:
            # All programs have the same collectives in the same order, so all ranks stop at the same point.
            stops = [rank.send(result) for rank, result in zip(ranks, results)]
            if isinstance(stops[0], _AtEnd):
                return [list(pieces) for pieces in zip(*(stop.outputs for stop in stops))]
            if isinstance(stops[0], _AtCommit):
                on_commit()
            else:
                self._run_collective(stops, results)

    def _run_collective(self, stops: list[_AtCollective], results: list[Any]) -> None:
        """Runs the collective in each group of ranks, and puts each rank's result in `results`."""
        first = stops[0].transfer
        groups = defaultdict(list)
        for rank, coordinate in enumerate(self.coordinates):
            on_other_axes = tuple(index for axis, index in enumerate(coordinate) if axis not in first.axes)
            groups[on_other_axes].append(rank)
        collective = COLLECTIVES[first.kind].simulated
        for group in groups.values():
            transfers = [stops[rank].transfer for rank in group]
            buffers = [stops[rank].buffer for rank in group]
            for rank, result in zip(group, collective(transfers, buffers)):
                results[rank] = result

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        if is_dtensor(x):
            raise ArgumentError(
                "A simulated mesh takes whole tensors, not DTensors. Call funcpar.gather first."
            )
        if layout.is_replicated and x.device == meta.device:
            return lambda whole: [whole] * len(self.coordinates)
        pieces = [Piece(meta.shape, layout, self._grid, coordinate) for coordinate in self.coordinates]

        def split(whole: Tensor) -> Pieces:
            whole = to_device(whole, meta.device)
            return [piece.take(whole) for piece in pieces]

        return split

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        if layout.is_replicated:
            return lambda pieces: without_base(pieces[0])
        return lambda pieces: without_base(assemble(dict(zip(self.coordinates, pieces)), layout, self._grid))

    def joiner_like(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Pieces], Tensor]:
        join, device = self.joiner(meta, layout), x.device
        return join if device == meta.device else lambda pieces: join(pieces).to(device)

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        target.copy_(self.joiner(meta, layout)(pieces))


def _with_frees(program: fx.Graph) -> NodesWithFrees:
    last_user = {}
    for node in program.nodes:
        for used in (node, *node.all_input_nodes):
            last_user[used] = node
    freed_after = defaultdict(list)
    for used, node in last_user.items():
        freed_after[node].append(used)
    return [(node, freed_after[node]) for node in program.nodes]


def _interpret(
    nodes: NodesWithFrees, inputs: list[Tensor], table: list[Any] | None
) -> Generator[Any, Any, None]:
    """Runs one rank's program. It yields wherever the ranks meet, and is sent each collective's result.

    A program takes the link, on which it calls `start`, `wait` and `commit`, the list of inputs, on which it
    calls `pop`, and any table of sizes. A collective reads its buffer only at `wait`, the latest moment at
    which a real one may, so that a program that overwrites the buffer too early fails here too.
    """
    values: dict[fx.Node, Any] = {}
    for node, freed in nodes:
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
        if node.op == "placeholder":
            values[node] = table if node.target == TABLE else None
        elif node.op == "output":
            yield _AtEnd(args[0])
        elif node.target == "pop":
            values[node] = inputs.pop()
        elif node.target == "start":
            values[node] = _AtCollective(transfer=Transfer(*args[1]), buffer=args[2])
        elif node.target == "wait":
            values[node] = yield args[1]  # the value of the `start` node
        elif node.target == "commit":
            values[node] = yield _AtCommit()
        else:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        for used in freed:
            del values[used]
