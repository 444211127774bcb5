"""Layouts: which piece of a tensor each rank holds, and the arithmetic on them.

A mesh axis is replicated, splits one dimension, or holds partial values. Axes are numbered, and `grid` is
the tuple of their sizes. Axes of size 1 never appear in a layout.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

Grid = tuple[int, ...]
Coordinate = tuple[int, ...]
Shape = tuple[int, ...]


class Split(NamedTuple):
    """Views what the splits before it left of a dimension as `(outer, n, inner)` and chunks `n`."""

    axis: int
    outer: int = 1
    inner: int = 1


Splits = tuple[Split, ...]


class Layout(NamedTuple):
    """The splits of each dimension, in order, and the axes over which `monoid` has yet to be applied.

    Build one with `make_layout`, so that layouts which give the same pieces are equal.
    """

    dims: tuple[Splits, ...]
    partial: tuple[int, ...] = ()
    monoid: str | None = None

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(split.axis for splits in self.dims for split in splits)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(self.dims)

    def with_partial(self, axes: Iterable[int], monoid: str | None) -> "Layout":
        axes = tuple(sorted(axes))
        return Layout(self.dims, axes, monoid if axes else None)

    def reduced(self) -> "Layout":
        return Layout(self.dims)

    def __str__(self) -> str:
        """`S0R`: rows split over axis 0. `S01`: over both. `S0[3,1]`: strided. `(P1)`: partial over 1."""

        def dimension(splits: Splits) -> str:
            marks = (f"{s.axis}" + (f"[{s.outer},{s.inner}]" if s[1:] != (1, 1) else "") for s in splits)
            return "S" + "".join(marks) if splits else "R"

        text = "".join(map(dimension, self.dims)) or "R"
        return f"{text}(P{''.join(map(str, self.partial))})" if self.partial else text


def replicated(ndim: int) -> Layout:
    return Layout(((),) * ndim)


def coordinates(grid: Grid) -> list[Coordinate]:
    """Every rank's coordinate, in rank order."""
    return list(itertools.product(*map(range, grid)))


def chunk(n: int, parts: int, index: int) -> tuple[int, int]:
    """The start and the length of one of `torch.chunk`'s pieces; the last ones are short or empty."""
    step = -(-n // parts)
    start = min(index * step, n)
    return start, min(step, n - start)


def chunk_lengths(length: int, split: Split, grid: Grid) -> list[int]:
    """How much of a dimension of this length each coordinate of the split's axis gets."""
    block, parts = split.outer * split.inner, grid[split.axis]
    return [chunk(length // block, parts, index)[1] * block for index in range(parts)]


class EqualShares(NamedTuple):
    """Consecutive ranks whose shares of a flat buffer have one length, so that one op serves them all."""

    first: int
    ranks: int
    length: int
    start: int
    """Where in the buffer the first one's share begins."""

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of these shares, with a row for each rank."""
        return flat.narrow(0, self.start, self.ranks * self.length).view(self.ranks, self.length)


@functools.lru_cache(maxsize=1 << 12)
def equal_shares(lengths: tuple[int, ...]) -> tuple[EqualShares, ...]:
    """Groups each rank's length. However many ranks there are, a split leaves at most three groups."""
    groups, first, start = [], 0, 0
    for length, equal in itertools.groupby(lengths):
        groups.append(EqualShares(first, ranks := len(list(equal)), length, start))
        first, start = first + ranks, start + ranks * length
    return tuple(groups)


def _lengths(size: int, splits: Splits, grid: Grid) -> Iterator[set[int]]:
    """The lengths that ranks hold before each split."""
    lengths = {size}
    for split in splits:
        yield lengths
        lengths = {piece for length in lengths for piece in chunk_lengths(length, split, grid)}


def fits(size: int, splits: Splits, grid: Grid) -> bool:
    """Whether each split's `outer * inner` divides every piece that it meets."""
    steps = zip(splits, _lengths(size, splits, grid))
    return all(length % (split.outer * split.inner) == 0 for split, lengths in steps for length in lengths)


def _divides(lengths: set[int], split: Split, grid: Grid) -> bool:
    return all(length % (split.outer * split.inner * grid[split.axis]) == 0 for length in lengths)


def is_even(size: int, splits: Splits, grid: Grid) -> bool:
    return all(_divides(lengths, s, grid) for s, lengths in zip(splits, _lengths(size, splits, grid)))


def _simplest(lengths: set[int], split: Split, grid: Grid) -> Split:
    """The split with the smallest `outer` and `inner` that cuts these lengths in the same places."""
    if lengths - {0} == {split.outer * split.inner}:
        return Split(split.axis, 1, split.outer * split.inner)
    if split.inner == 1 or _divides(lengths, split, grid):
        return split._replace(inner=1)
    wanted = {length: chunk_lengths(length, split, grid) for length in lengths}
    block = math.gcd(*itertools.chain(*wanted.values())) // split.outer
    trials = (split._replace(inner=inner) for inner in range(1, block + 1) if block % inner == 0)
    return next(t for t in trials if all(chunk_lengths(n, t, grid) == wanted[n] for n in lengths))


def _swap_coarser(first: Split, second: Split, grid: Grid) -> Splits | None:
    """The same pieces with `second` applied first, if it evenly divides `first`'s outer part."""
    if second.inner == 1 and first.outer % (second.outer * grid[second.axis]) == 0:
        return second, first._replace(outer=first.outer // grid[second.axis])
    return None


def _swap_finer(lengths: set[int], first: Split, second: Split, grid: Grid) -> Splits | None:
    """The same pieces with `second` applied first, if it cuts within each of `first`'s even chunks."""
    if _divides(lengths, first, grid) and second.outer % first.outer == 0:
        return second._replace(outer=second.outer * grid[first.axis]), first._replace(inner=1)
    return None


@functools.lru_cache(maxsize=1 << 16)
def canonical(size: int, splits: Splits, grid: Grid) -> Splits:
    """The one spelling of these pieces: the smallest factors, and the coarser of two splits first."""
    splits = tuple(split for split in splits if grid[split.axis] > 1 and size > 0)
    splits = tuple(_simplest(lengths, s, grid) for s, lengths in zip(splits, _lengths(size, splits, grid)))
    for at in range(len(splits) - 1):
        if swapped := _swap_coarser(splits[at], splits[at + 1], grid):
            return canonical(size, splits[:at] + swapped + splits[at + 2 :], grid)
    return splits


def make_layout(
    shape: Shape, dims: Iterable[Splits], grid: Grid, partial: Iterable[int] = (), monoid: str | None = None
) -> Layout:
    splits = tuple(canonical(size, splits, grid) for size, splits in zip(shape, dims, strict=True))
    return Layout(splits).with_partial(partial, monoid)


def nest(size: int, cuts: Sequence[Split], grid: Grid) -> Splits | None:
    """Splits that each view the whole dimension, restated so that each views what the last one left.

    Cuts with the same `outer` nest in the order given. None if the pieces are no layout.
    """
    splits: list[Split] = []
    ordered = sorted(cuts, key=lambda cut: cut.outer)
    for at, cut in enumerate(ordered):
        coarser = [earlier for earlier in ordered[:at] if earlier.outer < cut.outer]
        outer, rest = divmod(cut.outer, math.prod(grid[earlier.axis] for earlier in coarser))
        before = tuple(splits[: len(coarser)])
        if rest or not is_even(size, before, grid):
            return None
        if before and outer % before[-1].outer:
            return None
        splits.append(cut._replace(outer=outer))
    return tuple(splits) if fits(size, tuple(splits), grid) else None


@functools.lru_cache(maxsize=1 << 16)
def peel(shape: Shape, layout: Layout, axis: int, grid: Grid) -> tuple[Layout, int, Split] | None:
    """`(rest, dim, split)` such that `layout` is `rest` with `split` applied last to `dim`.

    None if the axis splits nothing, or if its split cannot be moved behind the ones that follow it.
    """
    for dim, (size, splits) in enumerate(zip(shape, layout.dims)):
        axes = [split.axis for split in splits]
        if axis not in axes:
            continue
        for at in range(axes.index(axis), len(splits) - 1):
            lengths = list(_lengths(size, splits, grid))[at]
            pair = splits[at], splits[at + 1]
            swapped = _swap_finer(lengths, *pair, grid) or _swap_coarser(*pair, grid)
            if swapped is None:
                return None
            splits = splits[:at] + swapped + splits[at + 2 :]
        rest = (*layout.dims[:dim], canonical(size, splits[:-1], grid), *layout.dims[dim + 1 :])
        return layout._replace(dims=rest), dim, splits[-1]
    return None


@functools.lru_cache(maxsize=1 << 16)
def local_shape(shape: Shape, layout: Layout, grid: Grid, coordinate: Coordinate | None = None) -> Shape:
    """The shape of one rank's piece; by default rank 0's, which is the largest."""
    lengths = list(shape)
    for dim, splits in enumerate(layout.dims):
        for split in splits:
            index = coordinate[split.axis] if coordinate else 0
            lengths[dim] = chunk_lengths(lengths[dim], split, grid)[index]
    return tuple(lengths)


def narrow(x: torch.Tensor, dim: int, split: Split, grid: Grid, index: int) -> torch.Tensor:
    """What coordinate `index` of the split's axis takes of `x`. Every piece is defined by this function."""
    n = x.shape[dim] // (split.outer * split.inner)
    start, length = chunk(n, grid[split.axis], index)
    if split.outer == 1:
        return x.narrow(dim, start * split.inner, length * split.inner)
    rows = x.unflatten(dim, (split.outer, n * split.inner))
    return rows.narrow(dim + 1, start * split.inner, length * split.inner).flatten(dim, dim + 1)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: -(strides[dim] or math.inf))


def conform(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """`x` without gaps, and with its dimensions in the order in memory that these strides have.

    Capture drops a `.contiguous()` that had nothing to do, and some kernels trust their operands' strides.
    """
    if x.stride() == tuple(strides) and x.is_contiguous():  # a slice keeps its strides, and has gaps
        return x
    order = memory_order(strides)
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def assemble(pieces: Mapping[Coordinate, torch.Tensor], layout: Layout, grid: Grid) -> torch.Tensor:
    """The whole tensor from its pieces. Of replicas, it reads the one at coordinate 0."""

    def joined(coordinate: Coordinate, places: list[tuple[int, Split]]) -> torch.Tensor:
        if not places:
            return pieces[coordinate]
        (dim, (axis, outer, _)), *rest = places
        parts = [joined((*coordinate[:axis], i, *coordinate[axis + 1 :]), rest) for i in range(grid[axis])]
        rows = [part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts]
        return torch.cat(rows, dim + 1).flatten(dim, dim + 1)

    return joined(
        (0,) * len(grid), [(dim, split) for dim, splits in enumerate(layout.dims) for split in splits]
    )


class Piece(NamedTuple):
    """One rank's share of a tensor."""

    whole: Shape
    layout: Layout
    grid: Grid
    coordinate: Coordinate

    @property
    def shape(self) -> Shape:
        return local_shape(*self)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        """This piece of the whole tensor `x`, as a view where possible."""
        for dim, splits in enumerate(self.layout.dims):
            for split in splits:
                x = narrow(x, dim, split, self.grid, self.coordinate[split.axis])
        return x

    def indices(self, dim: int, device: torch.device | None = None) -> torch.Tensor:
        """The global index of each local position along `dim`, in increasing order."""
        line = Piece((self.whole[dim],), Layout((self.layout.dims[dim],)), self.grid, self.coordinate)
        return line.take(torch.arange(self.whole[dim], device=device))

    def locate(self, dim: int, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The local positions of global indices along `dim`, and which of them this rank holds.

        Another rank's index becomes position 0. An index outside the whole dimension stays outside the
        piece, so that the local op refuses it as the whole op would.
        """
        length = self.whole[dim]
        valid = (index >= 0) & (index < length)
        held, position = valid, index
        for split in self.layout.dims[dim]:
            n = length // (split.outer * split.inner)
            start, count = chunk(n, self.grid[split.axis], self.coordinate[split.axis])
            row, taken = max(n * split.inner, 1), count * split.inner
            offset = position % row - start * split.inner
            held = held & (offset >= 0) & (offset < taken)
            position, length = position // row * taken + offset, split.outer * taken
        return torch.where(valid, position * held, length), held


def stride_factors(size: int, splits: Splits, grid: Grid) -> dict[int, int] | None:
    """Each axis's `split_factor` in a DTensor's placements; None if DTensor cannot state these pieces.

    It has no `inner`, applies the axes in the mesh's order, and misreads two strided axes on one dimension.
    """
    if any(split.inner > 1 for split in splits):
        return None
    if len(splits) == 1:
        return {splits[0].axis: splits[0].outer}
    factors = {
        split.axis: math.prod(grid[earlier.axis] for earlier in splits[:at] if earlier.axis > split.axis)
        for at, split in enumerate(splits)
    }
    strided = sum(factor > 1 for factor in factors.values())
    if (
        any(split.outer > 1 for split in splits)
        or strided > 1
        or (strided and not is_even(size, splits, grid))
    ):
        return None
    return factors


@functools.lru_cache(maxsize=1 << 14)
def storable(shape: Shape, layout: Layout, grid: Grid) -> Layout:
    """The layout itself if a DTensor can hold it. Otherwise its awkward dimensions are split plainly."""
    dims = [
        splits
        if stride_factors(size, splits, grid) is not None
        else tuple(Split(s.axis) for s in sorted(splits))
        for size, splits in zip(shape, layout.dims)
    ]
    strided = [len(splits) for splits in dims if splits != tuple(Split(s.axis) for s in sorted(splits))]
    if len(strided) > 1 and max(strided) > 1:  # DTensor reads `split_factor` one way for the whole tensor
        dims = [
            tuple(Split(s.axis) for s in sorted(splits)) if len(splits) > 1 else splits for splits in dims
        ]
    return make_layout(shape, dims, grid)
