"""The table of reshards, the only source of collectives, and the cheapest route between two layouts.

A step changes the placement of one axis (an all-reduce, of several). Its row says what it costs, and gives
its code: a local function before the collective and one after it. Collectives move flat buffers.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from funcpar.core.hardware import Hardware
from funcpar.core.layout import (
    Coordinate,
    EqualShares,
    Grid,
    Layout,
    Shape,
    Split,
    chunk_lengths,
    equal_shares,
    local_shape,
    narrow,
    peel,
)
from funcpar.core.meta import Meta
from funcpar.core.monoids import MONOIDS
from funcpar.rules.widening import piece_dtype

Place = tuple[int, Split]
"""A dimension, and the split that is applied to it last."""


class Step(NamedTuple):
    kind: str
    axes: tuple[int, ...]
    source: Layout
    target: Layout
    joins: Place | None = None
    splits: Place | None = None


class Exchange(NamedTuple):
    """One rank's side of a collective: how many elements it sends to and gets from each rank of its group."""

    kind: str
    axes: tuple[int, ...]
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()


Local = Callable[[torch.Tensor], torch.Tensor]


class Code(NamedTuple):
    before: Local
    exchange: Exchange | None = None
    after: Local | None = None


class _At(NamedTuple):
    """A step as one rank sees it."""

    step: Step
    grid: Grid
    position: int
    source: Shape
    target: Shape
    dtype: torch.dtype
    """That of the piece after the step."""

    def counts(self, shape: Shape, place: Place | None) -> tuple[int, ...]:
        """The number of elements in each rank's share of a tensor of this shape."""
        assert place is not None
        dim, split = place
        others = math.prod(shape[:dim] + shape[dim + 1 :])
        return tuple(others * length for length in chunk_lengths(shape[dim], split, self.grid))

    def packer(self) -> Local:
        """The function that lays each rank's share of a piece after the one before."""
        assert self.step.splits is not None
        dim, split = self.step.splits
        rows = math.prod(self.source[:dim]) * split.outer
        if rows <= 1:
            return flatten
        groups = equal_shares(self.counts(self.source, self.step.splits))

        def pack(x: torch.Tensor) -> torch.Tensor:
            packed, matrix = x.new_empty(x.numel()), x.reshape(rows, x.numel() // rows)
            for shares in groups:
                columns = _columns(matrix, shares)
                shares.of(packed).view(columns.shape).copy_(columns)
            return packed

        return pack

    def unpacker(self) -> Local:
        """The inverse of `packer`'s function, for the dimension that the step joins."""
        assert self.step.joins is not None
        dim, split = self.step.joins
        rows = math.prod(self.target[:dim]) * split.outer
        if rows <= 1:
            return self.shaped
        groups = equal_shares(self.counts(self.target, self.step.joins))

        def unpack(flat: torch.Tensor) -> torch.Tensor:
            matrix = flat.new_empty(rows, flat.numel() // rows)
            for shares in groups:
                columns = _columns(matrix, shares)
                columns.copy_(shares.of(flat).view(columns.shape))
            return matrix.view(self.target)

        return unpack

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.target)


def _columns(matrix: torch.Tensor, shares: EqualShares) -> torch.Tensor:
    """A view of the columns that make up these ranks' shares, as (rank, row, column)."""
    rows = len(matrix)
    width = shares.length // rows
    columns = matrix.narrow(1, shares.start // rows, shares.ranks * width)
    return columns.unflatten(1, (shares.ranks, width)).transpose(0, 1)


def flatten(x: torch.Tensor) -> torch.Tensor:
    return x.resolve_conj().resolve_neg().contiguous().view(-1)


def sums_by_gathering(size: int, ranks: int) -> bool:
    """Whether gloo's all-reduce of this many bytes is quicker as one round of messages and a local sum."""
    return size * ranks <= 2 << 20


def _slice(at: _At) -> Code:
    assert at.step.splits is not None
    dim, split = at.step.splits
    return Code(lambda x: narrow(x, dim, split, at.grid, at.position))


def _keep_on_first(at: _At) -> Code:
    return Code((lambda x: torch.zeros_like(x, dtype=at.dtype)) if at.position else lambda x: x.to(at.dtype))


def _all_gather(at: _At) -> Code:
    receive = at.counts(at.target, at.step.joins)
    return Code(flatten, Exchange("all_gather", at.step.axes, receive=receive), at.unpacker())


def _all_to_all(at: _At) -> Code:
    counts = at.counts(at.source, at.step.splits), at.counts(at.target, at.step.joins)
    return Code(at.packer(), Exchange("all_to_all", at.step.axes, *counts), at.unpacker())


def _reduce_scatter(at: _At) -> Code:
    send = at.counts(at.source, at.step.splits)
    return Code(at.packer(), Exchange("reduce_scatter", at.step.axes, send), at.shaped)


def _all_reduce(at: _At) -> Code:
    return Code(flatten, Exchange("all_reduce", at.step.axes), at.shaped)


def _gather_and_fold(at: _At) -> Code:
    """Backends have no log-sum-exp or moments, lack some dtypes, and lose NaN in max and min."""
    assert at.step.source.monoid is not None
    ranks, fold = math.prod(at.grid[axis] for axis in at.step.axes), MONOIDS[at.step.source.monoid].fold
    exchange = Exchange("all_gather", at.step.axes, receive=(math.prod(at.source),) * ranks)
    return Code(flatten, exchange, lambda flat: fold(flat.view(ranks, *at.target)))


class Reshard(NamedTuple):
    collective: str | None
    sent: Callable[[int], float]
    """What a device sends in a group of this size, as a share of the larger of its input and output."""
    code: Callable[[_At], Code]


RESHARDS = {
    "slice": Reshard(None, lambda n: 0, _slice),  # replicated to split
    "keep_on_first": Reshard(None, lambda n: 0, _keep_on_first),  # replicated to partial sum
    "all_gather": Reshard("all_gather", lambda n: (n - 1) / n, _all_gather),  # split to replicated
    "all_to_all": Reshard("all_to_all", lambda n: (n - 1) / n, _all_to_all),  # split to another dimension's
    "reduce_scatter": Reshard(
        "reduce_scatter", lambda n: (n - 1) / n, _reduce_scatter
    ),  # partial sum to split
    "all_reduce": Reshard("all_reduce", lambda n: 2 * (n - 1) / n, _all_reduce),  # partial sum to replicated
    "fold": Reshard("all_reduce", lambda n: n - 1, _gather_and_fold),  # any partial value to replicated
}

_BACKENDS_SUM = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def step_code(step: Step, meta: Meta, grid: Grid, coordinate: Coordinate) -> Code:
    shapes = (local_shape(meta.shape, layout, grid, coordinate) for layout in (step.source, step.target))
    source, target = shapes
    at = _At(step, grid, coordinate[step.axes[0]], source, target, piece_dtype(meta, step.target))
    return RESHARDS[step.kind].code(at)


class StepDtypes(NamedTuple):
    """The dtypes of a piece before a step, in its collective, and after it."""

    source: torch.dtype
    sent: torch.dtype
    target: torch.dtype

    @property
    def casts(self) -> bool:
        return not self.source == self.sent == self.target


def step_dtypes(step: Step, meta: Meta) -> StepDtypes:
    source, target = piece_dtype(meta, step.source), piece_dtype(meta, step.target)
    if RESHARDS[step.kind].collective is None:
        return StepDtypes(source, target, target)
    sums = step.source.monoid == "sum" and step.source.partial != step.target.partial
    return StepDtypes(source, meta.sum_dtype if sums and meta.sum_dtype else source, target)


def local_bytes(meta: Meta, layout: Layout, grid: Grid) -> int:
    return math.prod(local_shape(meta.shape, layout, grid)) * piece_dtype(meta, layout).itemsize


def sent_bytes(step: Step, meta: Meta, grid: Grid) -> tuple[int, int]:
    """The fullest device's input and output, in the dtype of the collective."""
    itemsize = step_dtypes(step, meta).sent.itemsize
    source, target = (math.prod(local_shape(meta.shape, x, grid)) for x in (step.source, step.target))
    return source * itemsize, target * itemsize


def step_bytes(step: Step, meta: Meta, grid: Grid) -> int:
    """The larger of the fullest device's input and output."""
    return max(sent_bytes(step, meta, grid))


def step_time(step: Step, meta: Meta, grid: Grid, hardware: Hardware) -> float:
    (read, written), dtypes = sent_bytes(step, meta, grid), step_dtypes(step, meta)
    time = _time(step.kind, step.axes, read, written, grid, hardware)
    if dtypes.source != dtypes.sent and RESHARDS[step.kind].collective:
        time += hardware.op_time(0, local_bytes(meta, step.source, grid) + read, torch.uint8)
    if dtypes.sent != dtypes.target:
        time += hardware.op_time(0, written + local_bytes(meta, step.target, grid), torch.uint8)
    return time


def _time(kind: str, axes: tuple[int, ...], read: int, written: int, grid: Grid, hardware: Hardware) -> float:
    """A step writes its result once, and a collective adds its time on the link."""
    row, time = RESHARDS[kind], hardware.op_time(0, written, torch.uint8)
    if row.collective:
        sent = row.sent(math.prod(grid[axis] for axis in axes)) * max(read, written)
        time += hardware.collective_time(sent, grid, axes, row.collective)
    return time


class Routes:
    """The cheapest sequence of steps between any two of some layouts of one tensor.

    `price` turns a step's seconds into its cost. Only a sum can be made partial, so the cost of reaching
    another monoid's partial value is infinite.
    """

    def __init__(
        self,
        meta: Meta,
        layouts: Iterable[Layout],
        grid: Grid,
        hardware: Hardware,
        price: Callable[[Step, float], float] = lambda step, time: time,
    ) -> None:
        from scipy.sparse import csgraph, csr_matrix  # here, to keep `import funcpar` quick

        ends = list(dict.fromkeys(layouts))
        stops = _stopovers(meta.shape, ends, grid)
        self._index = {layout: i for i, layout in enumerate(stops)}
        steps = _steps(meta, stops, grid)
        self._steps = {(self._index[step.source], self._index[step.target]): step for step in steps}
        sizes = [local_bytes(meta, layout, grid) for layout in stops]
        time = functools.cache(functools.partial(_time, grid=grid, hardware=hardware))
        if meta.sum_dtype or meta.dtype == torch.float16:  # some steps cast
            times = [price(s, step_time(s, meta, grid, hardware)) for s in self._steps.values()]
        else:
            times = [price(s, time(s.kind, s.axes, sizes[a], sizes[b])) for (a, b), s in self._steps.items()]
        pairs = np.array(list(self._steps), dtype=np.int32).reshape(-1, 2)
        graph = csr_matrix((times, (pairs[:, 0], pairs[:, 1])), shape=(len(stops), len(stops)))
        self._costs, self._previous = csgraph.dijkstra(
            graph, indices=range(len(ends)), return_predecessors=True
        )

    def costs(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        return self._costs[np.ix_([self._index[x] for x in sources], [self._index[x] for x in targets])]

    def steps(self, source: Layout, target: Layout) -> tuple[Step, ...]:
        start, at = self._index[source], self._index[target]
        route: list[Step] = []
        while at != start:
            route.append(self._steps[self._previous[start, at], at])
            at = self._index[route[-1].source]
        return tuple(reversed(route))


def route(meta: Meta, source: Layout, target: Layout, grid: Grid, hardware: Hardware) -> tuple[Step, ...]:
    return () if source == target else Routes(meta, [source, target], grid, hardware).steps(source, target)


def is_step(step: Step, meta: Meta, grid: Grid) -> bool:
    return step in _steps(meta, _stopovers(meta.shape, list({step.source, step.target}), grid), grid)


def _stopovers(shape: Shape, ends: list[Layout], grid: Grid) -> list[Layout]:
    """The ends, then all that is left of them as axes are undone, each with the sums still to be taken."""
    summed = {axis for layout in ends if layout.monoid == "sum" for axis in layout.partial}
    stops, seen = list(ends), set(ends)
    for layout in stops:
        nearer = [layout.with_partial(set(layout.partial) - {axis}, layout.monoid) for axis in layout.partial]
        for axis in layout.split_axes:
            if peeled := peel(shape, layout, axis, grid):
                nearer.append(peeled[0])
                if axis in summed and layout.monoid in (None, "sum"):
                    nearer.append(peeled[0].with_partial((*layout.partial, axis), "sum"))
        for other in nearer:
            if other not in seen:
                seen.add(other)
                stops.append(other)
    return stops


def _steps(meta: Meta, stops: list[Layout], grid: Grid) -> Iterator[Step]:
    pieces: dict[tuple[Layout, int], list[tuple[Layout, Place]]] = defaultdict(list)
    for layout in stops:
        for axis in layout.split_axes:
            if peeled := peel(meta.shape, layout, axis, grid):
                pieces[peeled[0], axis].append((layout, peeled[1:]))

    for (whole, axis), options in pieces.items():
        for layout, place in options:
            yield Step("slice", (axis,), whole, layout, splits=place)
            yield Step("all_gather", (axis,), layout, whole, joins=place)
        for (source, joins), (target, splits) in itertools.permutations(options, 2):
            if joins[0] != splits[0]:
                yield Step("all_to_all", (axis,), source, target, joins, splits)

    for layout in stops:
        native = layout.monoid == "sum" and meta.dtype in _BACKENDS_SUM
        for count in range(1, len(layout.partial) + 1):
            for axes in itertools.combinations(layout.partial, count):
                reduced = layout.with_partial(set(layout.partial) - set(axes), layout.monoid)
                yield Step("all_reduce" if native else "fold", axes, layout, reduced)
                if count == 1 and layout.monoid == "sum":
                    yield Step("keep_on_first", axes, reduced, layout)
                if count == 1 and native:
                    for target, place in pieces.get((reduced, axes[0]), ()):
                        yield Step("reduce_scatter", axes, layout, target, splits=place)
