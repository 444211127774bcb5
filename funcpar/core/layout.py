"""Defines layouts, which say what piece of a tensor each rank holds, and the arithmetic on them.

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
"""The size of each axis of a mesh."""
Coordinate = tuple[int, ...]
"""A rank's index along each axis of a mesh."""
Shape = tuple[int, ...]


class Split(NamedTuple):
    """One mesh axis's split of one dimension of a tensor.

    The dimension, or the piece of it that earlier splits have left, is viewed as `(outer, n, inner)`. Then
    `n` is cut as `torch.chunk` cuts it, with one chunk for each coordinate of the axis.
    """

    axis: int
    outer: int = 1
    inner: int = 1


Splits = tuple[Split, ...]


class Layout(NamedTuple):
    """How a tensor is spread over a mesh. It is replicated over every axis that is not named here.

    Build one with `make_layout`, so that layouts which give the same pieces are equal.
    """

    dims: tuple[Splits, ...]
    """The splits of each dimension, in the order in which they are applied."""
    partial: tuple[int, ...] = ()
    """The axes over which the ranks' values have yet to be combined."""
    monoid: str | None = None
    """How they combine, such as "sum". It is None if nothing is partial."""

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(split.axis for splits in self.dims for split in splits)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(self.dims)

    def with_partial(self, axes: Iterable[int], monoid: str | None) -> "Layout":
        """Returns the layout with the same splits that is partial over just these axes."""
        axes = tuple(sorted(axes))
        return Layout(self.dims, axes, monoid if axes else None)

    def reduced(self) -> "Layout":
        """Returns the layout once its partial values have been combined."""
        return Layout(self.dims)

    def __str__(self) -> str:
        """Returns a mark for each dimension: `R` if it is whole, and `S` with the axes that split it.

        So `S0R` has its rows split over axis 0, and `S01` is split over two axes. `S0[3,1]` gives a split's
        `outer` and `inner`. A final `(P1)` means partial over axis 1.
        """

        def dimension(splits: Splits) -> str:
            text = "S" if splits else "R"
            for split in splits:
                text += str(split.axis)
                if (split.outer, split.inner) != (1, 1):
                    text += f"[{split.outer},{split.inner}]"
            return text

        text = "".join(map(dimension, self.dims)) or "R"
        return f"{text}(P{''.join(map(str, self.partial))})" if self.partial else text


def replicated(ndim: int) -> Layout:
    """Returns the layout in which every rank holds the whole tensor."""
    return Layout(((),) * ndim)


def coordinates(grid: Grid) -> list[Coordinate]:
    """Returns every rank's coordinate, in the order of the ranks."""
    return list(itertools.product(*map(range, grid)))


def chunk(n: int, parts: int, index: int) -> tuple[int, int]:
    """Returns the start and length of one piece, if `torch.chunk` cuts `n` into so many parts.

    The last pieces may be short or empty.
    """
    step = (n + parts - 1) // parts
    start = min(index * step, n)
    return start, min(step, n - start)


def chunk_lengths(length: int, split: Split, grid: Grid) -> list[int]:
    """Returns how much of a dimension of this length each coordinate of the split's axis gets."""
    block, parts = split.outer * split.inner, grid[split.axis]
    return [chunk(length // block, parts, index)[1] * block for index in range(parts)]


def _distinct_lengths(length: int, split: Split, grid: Grid) -> set[int]:
    """Returns the set of `chunk_lengths`, in a time that does not grow with the size of the axis."""
    block, parts = split.outer * split.inner, grid[split.axis]
    n = length // block
    _, step = chunk(n, parts, 0)
    first_short = min(n // max(step, 1), parts - 1)
    return {chunk(n, parts, index)[1] * block for index in (0, first_short, parts - 1)}


class EqualShares(NamedTuple):
    """Consecutive ranks whose shares of a flat buffer have the same length, so that one op can copy them
    all."""

    first: int
    """The first of the ranks."""
    ranks: int
    """The number of ranks."""
    length: int
    start: int
    """Where in the buffer the first rank's share begins."""

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns a view of these shares of the buffer, with a row for each rank."""
        return flat.narrow(0, self.start, self.ranks * self.length).view(self.ranks, self.length)


@functools.lru_cache(maxsize=1 << 12)
def equal_shares(lengths: tuple[int, ...]) -> tuple[EqualShares, ...]:
    """Groups ranks by the lengths of their shares. A split leaves at most three groups on any mesh."""
    groups, first, start = [], 0, 0
    for length, equal in itertools.groupby(lengths):
        ranks = len(list(equal))
        groups.append(EqualShares(first, ranks, length, start))
        first += ranks
        start += ranks * length
    return tuple(groups)


def _lengths_before(size: int, splits: Splits, grid: Grid) -> Iterator[set[int]]:
    """Yields, for each split of a dimension, the lengths that ranks hold before it is applied."""
    lengths = {size}
    for split in splits:
        yield lengths
        lengths = {piece for length in lengths for piece in _distinct_lengths(length, split, grid)}


def fits(size: int, splits: Splits, grid: Grid) -> bool:
    """Says whether each split's `outer * inner` divides the length of every piece that it is applied to."""
    steps = zip(splits, _lengths_before(size, splits, grid))
    return all(length % (split.outer * split.inner) == 0 for split, lengths in steps for length in lengths)


def _divides(lengths: set[int], split: Split, grid: Grid) -> bool:
    """Says whether the split cuts each of these lengths into equal pieces."""
    return all(length % (split.outer * split.inner * grid[split.axis]) == 0 for length in lengths)


def is_even(size: int, splits: Splits, grid: Grid) -> bool:
    """Says whether the splits leave every rank the same length of a dimension of this size."""
    return all(_divides(lengths, s, grid) for s, lengths in zip(splits, _lengths_before(size, splits, grid)))


def _simplest(lengths: set[int], split: Split, grid: Grid) -> Split:
    """Returns the split with the smallest `outer` and `inner` that cuts these lengths in the same places."""
    if lengths - {0} == {split.outer * split.inner}:
        return Split(split.axis, 1, split.outer * split.inner)
    if split.inner == 1 or _divides(lengths, split, grid):
        return split._replace(inner=1)
    wanted = {length: _distinct_lengths(length, split, grid) for length in lengths}
    block = math.gcd(*itertools.chain(*wanted.values())) // split.outer

    def cuts_alike(candidate: Split) -> bool:
        return all(_distinct_lengths(length, candidate, grid) == wanted[length] for length in lengths)

    candidates = (split._replace(inner=inner) for inner in range(1, block + 1) if block % inner == 0)
    return next(filter(cuts_alike, candidates))


def _swap_coarser(first: Split, second: Split, grid: Grid) -> Splits | None:
    """Restates two splits with `second` applied first, if it evenly divides `first`'s outer part."""
    if second.inner == 1 and first.outer % (second.outer * grid[second.axis]) == 0:
        return second, first._replace(outer=first.outer // grid[second.axis])
    return None


def _swap_finer(lengths: set[int], first: Split, second: Split, grid: Grid) -> Splits | None:
    """Restates two splits with `second` applied first, if it cuts within each of `first`'s even chunks."""
    if _divides(lengths, first, grid) and second.outer % first.outer == 0:
        return second._replace(outer=second.outer * grid[first.axis]), first._replace(inner=1)
    return None


@functools.lru_cache(maxsize=1 << 16)
def canonical(size: int, splits: Splits, grid: Grid) -> Splits:
    """Returns the standard form of a dimension's splits, so that splits with the same pieces are equal.

    It has the smallest `outer` and `inner`, and the coarser of two splits first.
    """
    splits = tuple(split for split in splits if grid[split.axis] > 1 and size > 0)
    splits = tuple(
        _simplest(lengths, s, grid) for s, lengths in zip(splits, _lengths_before(size, splits, grid))
    )
    for position in range(len(splits) - 1):
        if swapped := _swap_coarser(splits[position], splits[position + 1], grid):
            return canonical(size, splits[:position] + swapped + splits[position + 2 :], grid)
    return splits


def make_layout(
    shape: Shape, dims: Iterable[Splits], grid: Grid, partial: Iterable[int] = (), monoid: str | None = None
) -> Layout:
    """Returns the layout of a tensor whose dimensions have these splits, in its standard form."""
    splits = tuple(canonical(size, splits, grid) for size, splits in zip(shape, dims, strict=True))
    return Layout(splits).with_partial(partial, monoid)


def nest(size: int, cuts: Sequence[Split], grid: Grid) -> Splits | None:
    """Restates splits that each view the whole dimension, so that each views what the one before it left.

    Splits with the same `outer` are applied in the order given. Returns None if no layout has these pieces.
    """
    splits: list[Split] = []
    ordered = sorted(cuts, key=lambda cut: cut.outer)
    for position, cut in enumerate(ordered):
        coarser = [earlier for earlier in ordered[:position] if earlier.outer < cut.outer]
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
    """Takes one axis's split out of a layout.

    Returns `(rest, dim, split)`, such that `layout` is `rest` with `split` applied last to `dim`. Returns
    None if the axis splits nothing, or if its split cannot be moved behind the ones that follow it.
    """
    for dim, (size, splits) in enumerate(zip(shape, layout.dims)):
        axes = [split.axis for split in splits]
        if axis not in axes:
            continue
        for position in range(axes.index(axis), len(splits) - 1):
            lengths = list(_lengths_before(size, splits, grid))[position]
            pair = splits[position], splits[position + 1]
            swapped = _swap_finer(lengths, *pair, grid) or _swap_coarser(*pair, grid)
            if swapped is None:
                return None
            splits = splits[:position] + swapped + splits[position + 2 :]
        rest = (*layout.dims[:dim], canonical(size, splits[:-1], grid), *layout.dims[dim + 1 :])
        return layout._replace(dims=rest), dim, splits[-1]
    return None


@functools.lru_cache(maxsize=1 << 16)
def local_shape(shape: Shape, layout: Layout, grid: Grid, coordinate: Coordinate | None = None) -> Shape:
    """Returns the shape of one rank's piece. The default is rank 0's, which is the largest."""
    lengths = list(shape)
    for dim, splits in enumerate(layout.dims):
        for split in splits:
            index, block = coordinate[split.axis] if coordinate else 0, split.outer * split.inner
            _, blocks = chunk(lengths[dim] // block, grid[split.axis], index)
            lengths[dim] = blocks * block
    return tuple(lengths)


def narrow(x: torch.Tensor, dim: int, split: Split, grid: Grid, index: int) -> torch.Tensor:
    """Returns the part of `x` that coordinate `index` of the split's axis takes. This defines every piece."""
    n = x.shape[dim] // (split.outer * split.inner)
    start, length = chunk(n, grid[split.axis], index)
    if split.outer == 1:
        return x.narrow(dim, start * split.inner, length * split.inner)
    rows = x.unflatten(dim, (split.outer, n * split.inner))
    return rows.narrow(dim + 1, start * split.inner, length * split.inner).flatten(dim, dim + 1)


def memory_order(strides: Sequence[int]) -> list[int]:
    """Returns the dimensions, from the outermost in memory to the innermost. Expanded ones come first."""
    return sorted(range(len(strides)), key=lambda dim: -(strides[dim] or math.inf))


def dense_order(x: torch.Tensor) -> list[int]:
    """Returns a tensor's `memory_order`. For one that is expanded or contiguous, that is its own order."""
    if x.is_contiguous() or 0 in x.stride():
        return list(range(x.ndim))
    return memory_order(x.stride())


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Returns the strides of a tensor without gaps or overlaps, with its dimensions in this order."""
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return strides


def has_dense_strides(x: torch.Tensor) -> bool:
    """Says whether a tensor's shape and its `dense_order` give its strides."""
    sizes = zip(x.shape, x.stride(), dense_strides(x.shape, dense_order(x)))
    return all(size == 1 or stride == dense for size, stride, dense in sizes)


def memory_span(x: torch.Tensor) -> int:
    """Returns how many elements of its storage lie from a tensor's first element to its last, gaps too."""
    if x.is_contiguous():  # every empty tensor is
        return x.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))


def conform(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns `x` without gaps, and with its dimensions in the order in memory that these strides have.

    Capture drops a `.contiguous()` that had nothing to do, yet some kernels rely on their operands' strides.
    """
    if x.stride() == tuple(strides) and x.is_contiguous():  # a slice keeps its strides, and has gaps
        return x
    return dense_in_order(x, memory_order(strides))


def dense_in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Returns `x` without gaps, and with its dimensions in this order in memory."""
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def assemble(pieces: Mapping[Coordinate, torch.Tensor], layout: Layout, grid: Grid) -> torch.Tensor:
    """Joins the ranks' pieces into the whole tensor. Of replicas, it reads the one at coordinate 0."""

    def joined(coordinate: Coordinate, remaining: list[tuple[int, Split]]) -> torch.Tensor:
        if not remaining:
            return pieces[coordinate]
        (dim, split), *rest = remaining
        axis, outer = split.axis, split.outer
        parts = [joined((*coordinate[:axis], i, *coordinate[axis + 1 :]), rest) for i in range(grid[axis])]
        rows = [part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts]
        return torch.cat(rows, dim + 1).flatten(dim, dim + 1)

    every_split = [(dim, split) for dim, splits in enumerate(layout.dims) for split in splits]
    return joined((0,) * len(grid), every_split)


class Piece(NamedTuple):
    """Describes the part of a tensor that one rank holds."""

    whole: Shape
    """The shape of the whole tensor."""
    layout: Layout
    grid: Grid
    coordinate: Coordinate

    @property
    def shape(self) -> Shape:
        return local_shape(*self)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        """Returns this piece of the whole tensor `x`, as a view where possible."""
        for dim, splits in enumerate(self.layout.dims):
            for split in splits:
                x = narrow(x, dim, split, self.grid, self.coordinate[split.axis])
        return x

    def indices(self, dim: int, device: torch.device | None = None) -> torch.Tensor:
        """Returns the global index of each local position along `dim`, in increasing order."""
        line = Piece((self.whole[dim],), Layout((self.layout.dims[dim],)), self.grid, self.coordinate)
        return line.take(torch.arange(self.whole[dim], device=device))

    def locate(self, dim: int, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the local positions of global indices along `dim`, and a mask of those in this piece.

        Another rank's index becomes position 0. An index outside the whole dimension becomes the piece's
        length, so that the local op refuses it as the whole op would.
        """
        length = self.whole[dim]
        valid = (index >= 0) & (index < length)
        is_local, position = valid, index
        for split in self.layout.dims[dim]:
            n = length // (split.outer * split.inner)
            start, count = chunk(n, self.grid[split.axis], self.coordinate[split.axis])
            stripe, local_stripe = max(n * split.inner, 1), count * split.inner
            offset = position % stripe - start * split.inner
            is_local = is_local & (offset >= 0) & (offset < local_stripe)
            position, length = position // stripe * local_stripe + offset, split.outer * local_stripe
        # Multiplying by the mask zeroes the others' positions in one kernel, where `torch.where` takes two.
        return torch.where(valid, position * is_local, length), is_local


def stride_factors(size: int, splits: Splits, grid: Grid) -> dict[int, int] | None:
    """Returns each axis's `split_factor` in a DTensor's placements, or None if those cannot state the splits.

    DTensor has no `inner`, applies the axes in the mesh's order, and misreads two strided axes on one
    dimension.
    """
    if any(split.inner > 1 for split in splits):
        return None
    if len(splits) == 1:
        return {splits[0].axis: splits[0].outer}
    if any(split.outer > 1 for split in splits):
        return None
    factors = {}
    for position, split in enumerate(splits):
        out_of_order = [earlier.axis for earlier in splits[:position] if earlier.axis > split.axis]
        factors[split.axis] = math.prod(grid[axis] for axis in out_of_order)
    strided = [axis for axis, factor in factors.items() if factor > 1]
    if len(strided) > 1 or (strided and not is_even(size, splits, grid)):
        return None
    return factors


@functools.lru_cache(maxsize=1 << 14)
def storable(shape: Shape, layout: Layout, grid: Grid) -> Layout:
    """Returns the nearest layout that a DTensor can hold.

    A dimension whose splits DTensor cannot state is split plainly over the same axes, in the mesh's order.
    """

    def plain(splits: Splits) -> Splits:
        return tuple(Split(split.axis) for split in sorted(splits))

    dims = []
    for size, splits in zip(shape, layout.dims):
        dims.append(plain(splits) if stride_factors(size, splits, grid) is None else splits)
    strided = [splits for splits in dims if splits != plain(splits)]
    # DTensor reads `split_factor` one way for the whole tensor.
    if len(strided) > 1 and any(len(splits) > 1 for splits in strided):
        dims = [plain(splits) if len(splits) > 1 else splits for splits in dims]
    return make_layout(shape, dims, grid)
