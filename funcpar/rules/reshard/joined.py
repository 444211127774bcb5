"""Builds the code of an all-gather or a reduce-scatter that spans several mesh axes in one collective.

Before such a gather, and after such a scatter, the ranks of a group hold the parts of one larger piece.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

from funcpar.core.layout import Grid, Layout, Piece, Shape, Split, assemble, peel
from funcpar.rules.reshard.code import Code, StepOnRank, Transfer, flatten
from funcpar.rules.reshard.step import ReshardStep


def layout_within_group(step: ReshardStep, shape: Shape, grid: Grid) -> Layout | None:
    """Returns how the step's axes split the larger piece into parts, or None if no layout can say that."""
    finer = step.source if step.axes[0] in step.source.split_axes else step.target
    # Undoing the last axis first gives plain splits in the ranks' order, wherever that is possible.
    for order in itertools.permutations(reversed(step.axes)):
        layout = finer
        dims: list[tuple[Split, ...]] = [()] * len(shape)
        for axis in order:
            peeled = peel(shape, layout, axis, grid)
            if peeled is None:
                break
            layout, dim, split = peeled
            dims[dim] = (split, *dims[dim])
        else:
            return Layout(tuple(dims))
    return None


def in_rank_order(step: ReshardStep, shape: Shape, grid: Grid) -> bool:
    """Returns whether the ranks' parts lie one after another in the larger piece, and so need no copy."""
    layout = layout_within_group(step, shape, grid)
    if layout is None:
        return False
    first_dim = layout.dims[0]
    is_unstrided = all(split.outer == 1 for split in first_dim)
    return is_unstrided and tuple(split.axis for split in first_dim) == step.axes


def all_gather(local: StepOnRank) -> Code:
    parts = _GroupParts(local, local.target_shape)
    transfer = Transfer("all_gather", local.step.axes, receive=parts.counts)
    if in_rank_order(local.step, local.whole_shape, local.grid):
        return Code(flatten, transfer, local.as_target)
    return Code(flatten, transfer, parts.unpack)


def reduce_scatter(local: StepOnRank) -> Code:
    parts = _GroupParts(local, local.source_shape)
    transfer = Transfer("reduce_scatter", local.step.axes, send=parts.counts)
    if in_rank_order(local.step, local.whole_shape, local.grid):
        return Code(flatten, transfer, local.as_target)
    return Code(parts.pack, transfer, local.as_target)


class _GroupParts:
    """Converts between the larger piece, of shape `shape`, and a buffer of its parts in the ranks' order."""

    def __init__(self, local: StepOnRank, shape: Shape) -> None:
        step, grid = local.step, local.grid
        layout = layout_within_group(step, local.whole_shape, grid)
        assert layout is not None
        self._layout, self._shape, self._grid = layout, shape, grid
        positions = [range(size if axis in step.axes else 1) for axis, size in enumerate(grid)]
        self._parts = [Piece(shape, layout, grid, coordinate) for coordinate in itertools.product(*positions)]
        self.counts = tuple(math.prod(part.shape) for part in self._parts)

    @functools.cached_property
    def _is_regular(self) -> bool:
        """Whether the splits are even and not strided, so that one copy can move all the parts."""
        is_strided = any(split.outer > 1 for splits in self._layout.dims for split in splits)
        return not is_strided and len({part.shape for part in self._parts}) == 1

    def pack(self, piece: Tensor) -> Tensor:
        if self._is_regular:
            return self._by_rank(piece).clone(memory_format=torch.contiguous_format).view(-1)
        packed = piece.new_empty(piece.numel())
        for part, stretch in zip(self._parts, packed.split(self.counts)):
            stretch.view(part.shape).copy_(part.take(piece))
        return packed

    def unpack(self, flat: Tensor) -> Tensor:
        if self._is_regular:
            piece = flat.new_empty(self._shape)
            by_rank = self._by_rank(piece)
            by_rank.copy_(flat.view(by_rank.shape))
            return piece
        stretches = torch.split(flat, list(self.counts))
        received = {part.coordinate: each.view(part.shape) for part, each in zip(self._parts, stretches)}
        return assemble(received, self._layout, self._grid)

    def _by_rank(self, piece: Tensor) -> Tensor:
        """Returns a view of the larger piece with one leading dimension for each axis that splits it."""
        sizes: list[int] = []
        dim_of_axis: dict[int, int] = {}
        dims_of_part: list[int] = []
        for length, splits in zip(piece.shape, self._layout.dims):
            for split in splits:
                dim_of_axis[split.axis] = len(sizes)
                sizes.append(self._grid[split.axis])
                length //= self._grid[split.axis]
            dims_of_part.append(len(sizes))
            sizes.append(length)
        leading = [dim_of_axis[axis] for axis in sorted(dim_of_axis)]
        return piece.view(sizes).permute(*leading, *dims_of_part)
