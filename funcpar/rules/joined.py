"""One all-gather or reduce-scatter over several axes, in place of one over each."""

import itertools
import math

import torch
from torch import Tensor

from funcpar.core.layout import Coordinate, Grid, Layout, Piece, Shape, Split, assemble, local_shape, peel
from funcpar.core.meta import Meta
from funcpar.rules.reshard import Code, Exchange, Step, flatten

JOINABLE = ("all_gather", "reduce_scatter")


def join(first: Step, second: Step, shape: Shape, grid: Grid) -> Step | None:
    """The step that does the work of these two, if there is one."""
    if first.kind != second.kind or first.kind not in JOINABLE:
        return None
    step = Step(first.kind, tuple(sorted(first.axes + second.axes)), first.source, second.target)
    return None if _within(step, shape, grid) is None else step


def is_joined(step: Step) -> bool:
    return step.kind in JOINABLE and len(step.axes) > 1


def _within(step: Step, shape: Shape, grid: Grid) -> Layout | None:
    """How the step's axes split the larger piece into the smaller ones."""
    for order in itertools.permutations(step.axes):
        layout = step.source if step.kind == "all_gather" else step.target
        dims: list[tuple[Split, ...]] = [()] * len(shape)
        for axis in order:
            if (peeled := peel(shape, layout, axis, grid)) is None:
                break
            layout, dim, split = peeled
            dims[dim] = (split, *dims[dim])
        else:
            return Layout(tuple(dims))
    return None


def in_rank_order(step: Step, shape: Shape, grid: Grid) -> bool:
    """Whether the ranks' pieces lie one after the other in the larger piece, and so need no copy."""
    within = _within(step, shape, grid)
    return within is not None and [split[:2] for split in within.dims[0]] == [(a, 1) for a in step.axes]


def _by_rank(x: Tensor, layout: Layout, grid: Grid) -> Tensor:
    """A view of `x` with a leading dimension for each axis that splits it, so that one copy moves all pieces.

    The splits must be even, and not strided.
    """
    sizes: list[int] = []
    of_axis, of_piece = {}, []
    for length, splits in zip(x.shape, layout.dims):
        for split in splits:
            of_axis[split.axis] = len(sizes)
            sizes.append(grid[split.axis])
            length //= grid[split.axis]
        of_piece.append(len(sizes))
        sizes.append(length)
    return x.view(sizes).permute(*(of_axis[axis] for axis in sorted(of_axis)), *of_piece)


def joined_code(step: Step, meta: Meta, grid: Grid, coordinate: Coordinate) -> Code:
    within, ordered = _within(step, meta.shape, grid), in_rank_order(step, meta.shape, grid)
    assert within is not None
    source, target = (local_shape(meta.shape, x, grid, coordinate) for x in (step.source, step.target))
    members = itertools.product(*(range(size if axis in step.axes else 1) for axis, size in enumerate(grid)))
    pieces = [Piece(target if step.kind == "all_gather" else source, within, grid, at) for at in members]
    counts = tuple(math.prod(piece.shape) for piece in pieces)

    is_strided = any(split.outer > 1 for splits in within.dims for split in splits)
    is_regular = not is_strided and len({piece.shape for piece in pieces}) == 1

    def pack(x: Tensor) -> Tensor:
        if is_regular:
            return _by_rank(x, within, grid).clone(memory_format=torch.contiguous_format).view(-1)
        packed = x.new_empty(x.numel())
        for piece, slot in zip(pieces, packed.split(counts)):
            slot.view(piece.shape).copy_(piece.take(x))
        return packed

    def unpack(flat: Tensor) -> Tensor:
        if is_regular:
            stacked = _by_rank(whole := flat.new_empty(target), within, grid)
            stacked.copy_(flat.view(stacked.shape))
            return whole
        parts = {p.coordinate: part.view(p.shape) for p, part in zip(pieces, torch.split(flat, list(counts)))}
        return assemble(parts, within, grid)

    def shaped(flat: Tensor) -> Tensor:
        return flat.view(target)

    if step.kind == "all_gather":
        return Code(flatten, Exchange(step.kind, step.axes, receive=counts), shaped if ordered else unpack)
    return Code(flatten if ordered else pack, Exchange(step.kind, step.axes, send=counts), shaped)
