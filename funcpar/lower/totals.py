"""The functions with which a rank makes a loop's totals, and puts each turn's slice or term into them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcpar.core.layout import Coordinate, Grid, chunk
from funcpar.core.meta import Meta
from funcpar.core.monoids import MONOIDS, identity
from funcpar.rules.reshard import ReshardStep

AddToTotal = Callable[[Tensor, Tensor], object]
"""Takes a rank's piece of a total, which it changes in place, and its piece of the turn's value."""


def allocator(meta: Meta, order: list[int], monoid: str | None) -> Callable[[Sequence[int]], Tensor]:
    """Returns the function that makes a piece of a total, with its dimensions in this order in memory."""

    def new_total(shape: Sequence[int]) -> Tensor:
        total = torch.empty_permuted(shape, order, dtype=meta.dtype, device=meta.device)
        return total.fill_(identity(monoid, meta.dtype)) if monoid else total

    return new_total


def accumulator(monoid: str | None) -> AddToTotal:
    """Returns the function that combines a turn's term with the total. Without a monoid, turns are alike."""

    def accumulate(total: Tensor, term: Tensor) -> Tensor:
        if monoid == "sum":
            return total.add_(term)
        return total.copy_(
            MONOIDS[monoid].fold(torch.stack([total, term.to(total.dtype)])) if monoid else term
        )

    return accumulate


def collector(step: ReshardStep, meta: Meta, grid: Grid, coordinate: Coordinate) -> AddToTotal:
    """Returns the function that writes a turn's slice to where `step` would take it from the total."""
    assert step.splits is not None
    dim, (axis, outer, inner) = step.splits

    def collect(total: Tensor, piece: Tensor) -> Tensor:
        n = total.shape[dim] // (outer * inner)
        start, length = chunk(n, grid[axis], coordinate[axis])
        place = total.unflatten(dim, (outer, n * inner)).narrow(dim + 1, start * inner, length * inner)
        return place.copy_(piece.unflatten(dim, (outer, length * inner)))

    return collect
