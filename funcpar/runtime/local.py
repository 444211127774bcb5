"""Implements `funcpar.from_local` on real ranks: makes one global value of the pieces that they hold."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from funcpar._torch.tracing import is_transformed, untransformed
from funcpar._torch.transforms import batch_dims, outside_transforms
from funcpar.core.layout import (
    Coordinate,
    Grid,
    Layout,
    Piece,
    Shape,
    Split,
    assemble,
    coordinates,
    local_shape,
    replicated,
    storable,
)
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P, resolve, splits_of
from funcpar.core.transfer import to_device
from funcpar.errors import ArgumentError, RankError
from funcpar.rules.reshard import Transfer
from funcpar.runtime.agreement import Facts, PooledFacts
from funcpar.runtime.checksums import checksum
from funcpar.runtime.collectives import start_collective
from funcpar.runtime.communicator import Communicator, communicator_of
from funcpar.runtime.origins import mark_results
from funcpar.runtime.redistribute import splitter
from funcpar.runtime.split.makers import to_dtensor

NamedPieces = list[tuple[str, Tensor, P]]
"""This rank's pieces, each with its name and its spec."""
Pads = list[complex | None]
"""The number with which to pad each piece, or None."""

_ACTIVITY = "calling from_local"
_NOT_UNDER_VMAP = (
    "vmap and jacrev cannot go through from_local. Join the pieces first, and map over the result."
)


def from_pieces(leaves: NamedPieces, pads: Pads, mesh: Mesh) -> list[Tensor]:
    """Returns the global value for each piece. Call it within `Agreement.together`.

    If the pieces have the same shapes on all ranks once they are padded, it takes one exchange. If they had
    them before, no work grows with the number of ranks.
    """
    if any(batch_dims(piece) for _, piece, _ in leaves):
        raise ArgumentError(_NOT_UNDER_VMAP)
    communicator = communicator_of(mesh)
    agreement = communicator.agreement
    call_number = agreement.exchanges
    shapes = tuple(tuple(piece.shape) for _, piece, _ in leaves)
    with outside_transforms():
        plain = [(name, untransformed(piece).detach(), spec) for name, piece, spec in leaves]
        facts = [("shapes", shapes), *_facts_to_compare(plain, mesh)]
    facts.append(("pads", tuple(map(repr, pads))))  # as text, since NaN does not equal itself
    pooled = agreement.pool(_ACTIVITY, facts)
    _check_alike(leaves, pooled)

    padded_shapes = _padded_shapes(leaves, pads, mesh, pooled["shapes"])
    shapes = padded_shapes[shapes]
    shapes_by_rank = agreement.share(shapes) if len(set(padded_shapes.values())) > 1 else [shapes]
    values = []
    for (name, piece, spec), pad, shape, piece_shapes in zip(leaves, pads, shapes, zip(*shapes_by_rank)):
        if pad is not None and piece.shape != shape:
            piece = _padded(piece, shape, pad)
        joiner = _PieceJoiner(communicator, mesh, name, spec, piece_shapes, piece.device)
        if is_transformed(piece) or piece.requires_grad or unpack_dual(piece).tangent is not None:
            values.append(_JoinOrCut.apply(piece, joiner, True))
        else:
            values.append(joiner.join(piece))
    mark_results(values, call_number)
    return values


def _padded_shapes(
    leaves: NamedPieces, pads: Pads, mesh: Mesh, distinct_shapes: set[tuple[Shape, ...]]
) -> dict[tuple[Shape, ...], tuple[Shape, ...]]:
    """Maps the shapes of any rank's pieces to the shapes that those have after padding."""
    padded = {shapes: list(shapes) for shapes in distinct_shapes}
    for number, (name, piece, spec) in enumerate(leaves):
        if pads[number] is None:
            continue
        splits_by_dim = splits_of(spec, piece.ndim, mesh.axis_names, name)
        longest = [max(lengths) for lengths in zip(*(shapes[number] for shapes in distinct_shapes))]
        for shapes in padded.values():
            lengths = zip(splits_by_dim, shapes[number], longest)
            shapes[number] = tuple(own if splits else most for splits, own, most in lengths)
    return {before: tuple(after) for before, after in padded.items()}


def _padded(piece: Tensor, shape: Shape, pad: complex) -> Tensor:
    """Fills a piece up to this shape. `F.pad` would round a large integer to a float."""
    padded = piece.new_full(shape, pad)
    padded[tuple(slice(length) for length in piece.shape)] = piece
    return padded


def _facts_to_compare(leaves: NamedPieces, mesh: Mesh) -> Facts:
    """Yields what must be the same on all ranks, and the checksums that must be the same among replicas."""
    yield "tree", tuple((name, repr(spec), piece.ndim) for name, piece, spec in leaves)
    yield "dtypes", tuple(str(piece.dtype) for _, piece, _ in leaves)
    coordinate = mesh.position()
    for number, (name, piece, spec) in enumerate(leaves):
        splits_by_dim = splits_of(spec, piece.ndim, mesh.axis_names, name)
        split_axes = {split.axis for splits in splits_by_dim for split in splits}
        has_replicas = any(size > 1 and axis not in split_axes for axis, size in enumerate(mesh.grid))
        if has_replicas:
            which_piece = tuple(coordinate[axis] for axis in sorted(split_axes))
            yield "contents", (number, which_piece, (tuple(piece.shape), checksum(piece)))


def _check_alike(leaves: NamedPieces, pooled: PooledFacts) -> None:
    if len(pooled["tree"]) > 1:
        raise RankError("The ranks gave from_local different trees or specs. Give each the same structure.")
    contents = pooled.get("contents", ())
    distinct_checksums = Counter((number, which_piece) for number, which_piece, _ in contents)
    differing = [number for (number, _), count in distinct_checksums.items() if count > 1]
    for number, dtypes in enumerate(zip(*pooled["dtypes"])):
        if len(set(dtypes)) > 1:
            differing.append(number)
    if differing:
        name, _, spec = leaves[min(differing)]
        raise RankError(
            f"{name} is {spec}, but the pieces differ in dtype, or between ranks that should hold "
            "replicas. Load data by the coordinates of the axes that the spec names."
        )
    for (name, _, spec), pads in zip(leaves, zip(*pooled["pads"])):
        if len(set(pads)) > 1:
            raise RankError(
                f"{name} is {spec}, but the ranks give different pads for it: "
                f"{' and '.join(sorted(set(pads)))}. Give every rank the same pad."
            )


class _GlobalValue(NamedTuple):
    """The shape and the layout of the value that the ranks' pieces make."""

    shape: Shape
    layout: Layout
    """The layout that the spec asks for."""
    dtensor_layout: Layout
    """The nearest layout that a DTensor can have."""
    pieces_fit: bool
    """Whether each rank's piece has the shape that `layout` gives it."""


@dataclass(frozen=True)
class _PieceJoiner:
    """Turns this rank's piece of one tensor into the global value, and a global value into such a piece."""

    communicator: Communicator
    mesh: Mesh
    name: str
    spec: P
    piece_shapes: tuple[Shape, ...]
    """The shape of each rank's piece, or a single shape if all are equal."""
    piece_device: torch.device

    def join(self, piece: Tensor) -> Tensor:
        communicator, value = self.communicator, self._global_value()
        piece = to_device(piece.detach(), self.mesh.device)
        if value.pieces_fit:
            meta = Meta(value.shape, piece.dtype, piece.device)
            piece = communicator.reshard(meta, value.layout, value.dtensor_layout)(piece)
        else:  # pieces of any other sizes are gathered, and split again
            whole = self._gather_uneven(piece)
            wanted = Piece(value.shape, value.dtensor_layout, self.mesh.grid, communicator.coordinate)
            piece = wanted.take(whole)
        if not value.shape:
            return piece
        return to_dtensor(piece, value.shape, value.dtensor_layout, communicator.device_mesh)

    def cut(self, x: Tensor) -> Tensor:
        """Returns the part of a global value that lies where this rank's piece does."""
        value = self._global_value()
        meta = Meta(value.shape, x.dtype, self.mesh.device)
        layout = value.layout if value.pieces_fit else replicated(x.ndim)
        split = splitter(x, self.communicator, meta, layout)
        (piece,) = split(x)
        if not value.pieces_fit:
            piece = self._cut_uneven(piece)
        return piece.detach().to(self.piece_device)

    def _global_value(self) -> _GlobalValue:
        return _global_value(self.name, self.spec, self.mesh.axis_names, self.mesh.grid, self.piece_shapes)

    def _splits_by_dim(self) -> Sequence[tuple[Split, ...]]:
        return splits_of(self.spec, len(self.piece_shapes[0]), self.mesh.axis_names, self.name)

    def _shapes_by_coordinate(self) -> dict[Coordinate, Shape]:
        return dict(zip(coordinates(self.mesh.grid), itertools.cycle(self.piece_shapes)))

    def _gather_uneven(self, piece: Tensor) -> Tensor:
        communicator, splits_by_dim = self.communicator, self._splits_by_dim()
        if any(split.outer * split.inner > 1 for splits in splits_by_dim for split in splits):
            raise RankError(
                f"{self.name} is {self.spec}, but the pieces do not have torch.chunk's sizes, as "
                "Strided needs."
            )
        shapes = self._shapes_by_coordinate()
        counts = tuple(math.prod(shape) for shape in shapes.values())
        transfer = Transfer("all_gather", communicator.all_axes, receive=counts)
        group = communicator.group(transfer.axes, piece.device.type)
        buffer = piece.contiguous().view(-1)
        communicator.agreement.check_in(_ACTIVITY)
        with communicator.agreement.connections.noticing_lost_ranks():
            wait = start_collective(transfer, buffer, group)
            gathered = wait()
        pieces = {}
        for (coordinate, shape), flat_piece in zip(shapes.items(), gathered.split(counts)):
            pieces[coordinate] = flat_piece.view(shape)
        return assemble(pieces, Layout(tuple(splits_by_dim)), communicator.grid)

    def _cut_uneven(self, whole: Tensor) -> Tensor:
        shapes, coordinate = self._shapes_by_coordinate(), self.communicator.coordinate
        piece = whole
        for dim, splits in enumerate(self._splits_by_dim()):
            lengths = _lengths_along(self.name, self.spec, dim, splits, shapes)
            local_position = tuple(coordinate[split.axis] for split in splits)
            start = sum(length for position, length in lengths.items() if position < local_position)
            piece = piece.narrow(dim, start, lengths[local_position])
        return piece


class _JoinOrCut(torch.autograd.Function):
    """Joins a piece or cuts one out, and does the opposite to the gradient.

    Ranks that hold replicas of a piece each get its whole gradient.
    """

    @staticmethod
    def forward(x: Tensor, joiner: _PieceJoiner, joins: bool) -> Tensor:
        with joiner.communicator.agreement.together(last_activity=None):
            return joiner.join(x) if joins else joiner.cut(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.joiner, ctx.joins = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _JoinOrCut.apply(cotangent, ctx.joiner, not ctx.joins), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _JoinOrCut.apply(tangent, ctx.joiner, ctx.joins)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, joiner: _PieceJoiner, joins: bool) -> NoReturn:
        raise ArgumentError(_NOT_UNDER_VMAP)


@functools.lru_cache(maxsize=1024)
def _global_value(
    name: str, spec: P, axis_names: tuple[str, ...], grid: Grid, piece_shapes: tuple[Shape, ...]
) -> _GlobalValue:
    """Describes the value that the pieces make. `piece_shapes` has one for each rank, or one for all."""
    splits_by_dim = splits_of(spec, len(piece_shapes[0]), axis_names, name)
    sizes = []
    if len(piece_shapes) == 1:
        # The first rank has the longest piece of any layout, so if its piece fits, all equal ones do.
        shapes = {(0,) * len(grid): piece_shapes[0]}
        for length, splits in zip(piece_shapes[0], splits_by_dim):
            sizes.append(length * math.prod(grid[split.axis] for split in splits))
    else:
        shapes = dict(zip(coordinates(grid), piece_shapes))
        for dim, splits in enumerate(splits_by_dim):
            sizes.append(sum(_lengths_along(name, spec, dim, splits, shapes).values()))
    shape = tuple(sizes)
    layout = resolve(spec, shape, axis_names, grid, name).layout
    pieces_fit = all(
        shapes[coordinate] == local_shape(shape, layout, grid, coordinate) for coordinate in shapes
    )
    return _GlobalValue(shape, layout, storable(shape, layout, grid), pieces_fit)


def _lengths_along(
    name: str, spec: P, dim: int, splits: tuple[Split, ...], shapes: dict[Coordinate, Shape]
) -> dict[tuple[int, ...], int]:
    """Returns the pieces' lengths in one dimension, by their position on the axes that split it.

    It raises if the length also varies along another axis.
    """
    lengths: dict[tuple[int, ...], int] = {}
    for coordinate, shape in shapes.items():
        position = tuple(coordinate[split.axis] for split in splits)
        if lengths.setdefault(position, shape[dim]) != shape[dim]:
            if splits:
                fix = "Ranks at the same place along the axes that split it must have the same length."
            else:
                fix = "Give from_local a pad= with a value for this tensor, or split that dimension."
            raise RankError(
                f"{name} is {spec}, but the ranks' pieces differ in the length of dimension {dim}, which "
                f"the spec does not explain. {fix}"
            )
    return lengths
