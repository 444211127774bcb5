"""Builds the code that one rank runs for each kind of reshard step.

Collectives move flat buffers. So a step's code is a local function that makes the buffer to send, the
collective, and a local function that turns the received buffer into the rank's new piece.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Coordinate, EqualShares, Grid, Shape, chunk_lengths, equal_shares, narrow
from funcpar.core.monoids import monoid_named
from funcpar.rules.reshard.step import Place, ReshardStep

LocalFunction = Callable[[Tensor], Tensor]


class Transfer(NamedTuple):
    """One rank's side of a collective: how many elements it sends to and gets from each rank of its group."""

    kind: str
    axes: tuple[int, ...]
    send: tuple[int, ...] = ()
    """Empty if the whole buffer goes to every rank, as in an all-gather or an all-reduce."""
    receive: tuple[int, ...] = ()
    """Empty if what arrives is summed into one buffer, as in a reduce-scatter or an all-reduce."""


class Code(NamedTuple):
    """What one rank runs for a step. A step without a collective has only `before`."""

    before: LocalFunction
    transfer: Transfer | None = None
    after: LocalFunction | None = None


class StepOnRank(NamedTuple):
    """A reshard step of one tensor, as one rank sees it."""

    step: ReshardStep
    grid: Grid
    coordinate: Coordinate
    whole_shape: Shape
    source_shape: Shape
    """The shape of this rank's piece before the step."""
    target_shape: Shape
    target_dtype: torch.dtype

    @property
    def position(self) -> int:
        """This rank's position along the step's first axis."""
        return self.coordinate[self.step.axes[0]]

    def as_target(self, flat: Tensor) -> Tensor:
        return flat.view(self.target_shape)


def flatten(tensor: Tensor) -> Tensor:
    """Returns the tensor's elements as one contiguous buffer, without a copy if they already are one."""
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1)


def stretch_count(shape: Shape, place: Place) -> int:
    """Returns how many separate stretches of a contiguous tensor make up one rank's share under a split."""
    dim, split = place
    return math.prod(shape[:dim]) * split.outer


def take_slice(local: StepOnRank) -> Code:
    assert local.step.splits is not None
    dim, split = local.step.splits
    position = local.position
    return Code(lambda piece: narrow(piece, dim, split, local.grid, position))


def keep_on_first(local: StepOnRank) -> Code:
    if local.position == 0:
        return Code(lambda piece: piece.to(local.target_dtype))
    return Code(lambda piece: torch.zeros_like(piece, dtype=local.target_dtype))


def all_gather(local: StepOnRank) -> Code:
    transfer = Transfer("all_gather", local.step.axes, receive=_receive_counts(local))
    return Code(flatten, transfer, _unpacker(local))


def all_to_all(local: StepOnRank) -> Code:
    transfer = Transfer("all_to_all", local.step.axes, _send_counts(local), _receive_counts(local))
    return Code(_packer(local), transfer, _unpacker(local))


def reduce_scatter(local: StepOnRank) -> Code:
    transfer = Transfer("reduce_scatter", local.step.axes, send=_send_counts(local))
    return Code(_packer(local), transfer, local.as_target)


def all_reduce(local: StepOnRank) -> Code:
    return Code(flatten, Transfer("all_reduce", local.step.axes), local.as_target)


def gather_and_fold(local: StepOnRank) -> Code:
    """Gathers every rank's partial value, and combines them locally.

    Backends cannot reduce by log-sum-exp or moments, lack some dtypes, and lose NaN in max and min.
    """
    step = local.step
    assert step.source.monoid is not None
    fold = monoid_named(step.source.monoid).fold
    ranks = step.ranks(local.grid)
    transfer = Transfer("all_gather", step.axes, receive=(math.prod(local.source_shape),) * ranks)
    return Code(flatten, transfer, lambda flat: fold(flat.view(ranks, *local.target_shape)))


def _send_counts(local: StepOnRank) -> tuple[int, ...]:
    assert local.step.splits is not None
    return _share_sizes(local.source_shape, local.step.splits, local.grid)


def _receive_counts(local: StepOnRank) -> tuple[int, ...]:
    assert local.step.joins is not None
    return _share_sizes(local.target_shape, local.step.joins, local.grid)


def _share_sizes(shape: Shape, place: Place, grid: Grid) -> tuple[int, ...]:
    """Returns the number of elements that a split gives each rank of a tensor of this shape."""
    dim, split = place
    other_dims = math.prod(shape[:dim] + shape[dim + 1 :])
    return tuple(other_dims * length for length in chunk_lengths(shape[dim], split, grid))


def _packer(local: StepOnRank) -> LocalFunction:
    """Returns the function that flattens a piece so that each rank's share follows the one before."""
    assert local.step.splits is not None
    rows = stretch_count(local.source_shape, local.step.splits)
    if rows <= 1:
        return flatten
    groups = equal_shares(_send_counts(local))

    def pack(piece: Tensor) -> Tensor:
        packed = piece.new_empty(piece.numel())
        matrix = piece.reshape(rows, piece.numel() // rows)
        for shares in groups:
            columns = _columns(matrix, shares)
            shares.of(packed).view(columns.shape).copy_(columns)
        return packed

    return pack


def _unpacker(local: StepOnRank) -> LocalFunction:
    """Returns the function that builds the new piece from a buffer with one rank's share after another."""
    assert local.step.joins is not None
    rows = stretch_count(local.target_shape, local.step.joins)
    if rows <= 1:
        return local.as_target
    groups = equal_shares(_receive_counts(local))

    def unpack(flat: Tensor) -> Tensor:
        matrix = flat.new_empty(rows, flat.numel() // rows)
        for shares in groups:
            columns = _columns(matrix, shares)
            columns.copy_(shares.of(flat).view(columns.shape))
        return matrix.view(local.target_shape)

    return unpack


def _columns(matrix: Tensor, shares: EqualShares) -> Tensor:
    """Returns a view of the columns that make up these ranks' shares, as (rank, row, column)."""
    rows = len(matrix)
    width = shares.length // rows
    columns = matrix.narrow(1, shares.start // rows, shares.ranks * width)
    return columns.unflatten(1, (shares.ranks, width)).transpose(0, 1)
