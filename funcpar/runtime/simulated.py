"""The simulated mesh: every rank's program in this process, in lockstep, with collectives on lists."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from funcpar._torch.memory import without_base
from funcpar.core.layout import Coordinate, Grid, Layout, Piece, assemble, coordinates
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.errors import ArgumentError
from funcpar.ir.schedule import SavedSchedule
from funcpar.rules.reshard import Exchange
from funcpar.runtime.ranks import CallHeader, Key, Pieces, Program, T, is_dtensor, nothing


def _total(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)


def _shares(calls: Sequence[Exchange], flats: Sequence[Tensor]) -> "zip[tuple[Tensor, ...]]":
    """What each rank of a group is sent."""
    return zip(*(flat.split(call.send) for call, flat in zip(calls, flats)))


def _copies(x: Tensor, count: int) -> list[Tensor]:
    """Programs write in place, so no two ranks may share a result."""
    return [x, *(x.clone() for _ in range(count - 1))]


_COLLECTIVES: dict[str, Callable[[Sequence[Exchange], Sequence[Tensor]], list[Tensor]]] = {
    "all_reduce": lambda calls, flats: [x.copy_(y) for y in [_total(flats)] for x in flats],
    "all_gather": lambda calls, flats: _copies(torch.cat(list(flats)), len(flats)),
    "reduce_scatter": lambda calls, flats: [_total(parts) for parts in _shares(calls, flats)],
    "all_to_all": lambda calls, flats: [torch.cat(parts) for parts in _shares(calls, flats)],
}


@dataclass(frozen=True)
class SimulatedRanks:
    _grid: Grid
    call_number = 0

    @functools.cached_property
    def coordinates(self) -> list[Coordinate]:
        return coordinates(self._grid)

    def settle(self) -> None:
        pass

    def agree(
        self, header: CallHeader | Exception, search: Callable[[], SavedSchedule]
    ) -> tuple[Key, SavedSchedule | None]:
        if isinstance(header, Exception):
            raise header
        return header.key, None if header.agreed else search()

    def call(
        self,
        header: CallHeader | Exception,
        search: Callable[[], SavedSchedule],
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        return run(*self.agree(header, search))

    def load(self, programs: list[fx.Graph]) -> Program:
        if len(programs) > 1:
            return functools.partial(self._run, [_with_last_uses(program) for program in programs])
        forward = fx.GraphModule(torch.nn.Module(), programs[0]).forward

        def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
            box = [pieces[0] for pieces in inputs]
            inputs.clear()
            return [[x] for x in forward(SimpleNamespace(commit=on_commit), box)]

        return run

    def _run(
        self,
        programs: list[list[tuple[fx.Node, list[fx.Node]]]],
        inputs: list[Pieces],
        on_commit: Callable[[], None] = nothing,
    ) -> list[Pieces]:
        running = [_evaluate(steps, [x[rank] for x in inputs]) for rank, steps in enumerate(programs)]
        inputs.clear()
        replies: list[Any] = [None] * len(running)
        while True:
            calls, flats = zip(*(program.send(reply) for program, reply in zip(running, replies)))
            if calls[0] == "output":
                return [list(pieces) for pieces in zip(*flats)]
            if calls[0] == "commit":
                on_commit()
                continue
            groups = defaultdict(list)
            for rank, coordinate in enumerate(self.coordinates):
                groups[tuple(i for axis, i in enumerate(coordinate) if axis not in calls[0].axes)].append(
                    rank
                )
            for group in groups.values():
                results = _COLLECTIVES[calls[0].kind]([calls[r] for r in group], [flats[r] for r in group])
                for rank, result in zip(group, results):
                    replies[rank] = result

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        if is_dtensor(x):
            raise ArgumentError(
                "A simulated mesh takes whole tensors, not DTensors. Call funcpar.gather first."
            )
        if layout.is_replicated and x.device == meta.device:
            return lambda x: [x] * len(self.coordinates)
        pieces = [Piece(meta.shape, layout, self._grid, coordinate) for coordinate in self.coordinates]
        return lambda x: [piece.take(moved) for moved in [to_device(x, meta.device)] for piece in pieces]

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        if layout.is_replicated:
            return lambda pieces: without_base(pieces[0])
        return lambda pieces: without_base(assemble(dict(zip(self.coordinates, pieces)), layout, self._grid))

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        target.copy_(self.joiner(meta, layout)(pieces))


def _with_last_uses(program: fx.Graph) -> list[tuple[fx.Node, list[fx.Node]]]:
    """Each node, with the values that are dead after it."""
    last = {used: node for node in program.nodes for used in itertools.chain([node], node.all_input_nodes)}
    dead = defaultdict(list)
    for used, node in last.items():
        dead[node].append(used)
    return [(node, dead[node]) for node in program.nodes]


def _evaluate(steps: list[tuple[fx.Node, list[fx.Node]]], inputs: list[Any]) -> Generator[Any, Any, None]:
    """Runs one rank's program, and yields where the ranks meet. A collective reads its buffer only when it is
    awaited, the latest that a real one may."""
    values: dict[fx.Node, Any] = {}
    for node, dead in steps:
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
        if node.op == "placeholder":
            values[node] = None
        elif node.op == "output":
            yield "output", args[0]
        elif node.target == "pop":
            values[node] = inputs.pop()
        elif node.target == "start":
            values[node] = Exchange(*args[1]), args[2]
        elif node.target == "wait":
            values[node] = yield args[1]
        elif node.target == "commit":
            values[node] = yield "commit", None
        else:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        for used in dead:
            del values[used]
