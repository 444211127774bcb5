"""Makes one global value of the pieces that real ranks hold."""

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
from funcpar.rules.reshard import Exchange
from funcpar.runtime.agreement import Facts
from funcpar.runtime.checksums import checksum
from funcpar.runtime.collectives import start_collective
from funcpar.runtime.distributed import RealRanks, real_ranks
from funcpar.runtime.dtensors import to_dtensor
from funcpar.runtime.origins import mark_results

_ACTIVITY = "calling from_local"
_NOT_UNDER_VMAP = (
    "vmap and jacrev cannot go through from_local. Join the pieces first, and map over the result."
)


def from_pieces(leaves: list[tuple[str, Tensor, P]], mesh: Mesh) -> list[Tensor]:
    """Takes each piece with its name and spec. Call it within `together`.

    Pieces of the same shapes on all ranks take one exchange, and no work for each rank.
    """
    if any(batch_dims(x) for _, x, _ in leaves):
        raise ArgumentError(_NOT_UNDER_VMAP)
    ranks = real_ranks(mesh)
    agreement, call = ranks.agreement, ranks.agreement.exchanges
    shapes = tuple(tuple(x.shape) for _, x, _ in leaves)
    with outside_transforms():
        plain = [(name, untransformed(x).detach(), spec) for name, x, spec in leaves]
        facts = [("shapes", shapes), *_described(plain, mesh)]
    pooled = agreement.pool(_ACTIVITY, facts)
    _check_alike(leaves, pooled)
    everyones = agreement.share(shapes) if len(pooled["shapes"]) > 1 else [shapes]
    values = []
    for (name, x, spec), its_shapes in zip(leaves, zip(*everyones)):
        joining = _Joining(ranks, mesh, name, spec, its_shapes, x.device)
        is_tracked = is_transformed(x) or x.requires_grad or unpack_dual(x).tangent is not None
        values.append(_JoinOrCut.apply(x, joining, True) if is_tracked else joining.join(x))
    mark_results(values, call)
    return values


def _described(leaves: list[tuple[str, Tensor, P]], mesh: Mesh) -> Facts:
    """What must be the same on all ranks, and the checksums that must be the same among replicas."""
    yield "tree", tuple((name, repr(spec), x.ndim) for name, x, spec in leaves)
    yield "dtypes", tuple(str(x.dtype) for _, x, _ in leaves)
    coordinate = mesh.position()
    for at, (name, x, spec) in enumerate(leaves):
        named = {split.axis for splits in splits_of(spec, x.ndim, mesh.axis_names, name) for split in splits}
        if any(size > 1 and axis not in named for axis, size in enumerate(mesh.grid)):
            which_piece = tuple(coordinate[axis] for axis in sorted(named))
            yield "contents", (at, which_piece, checksum(x))


def _check_alike(leaves: list[tuple[str, Tensor, P]], pooled: dict[str, set[Any]]) -> None:
    if len(pooled["tree"]) > 1:
        raise RankError("The ranks gave from_local different trees or specs. Give each the same structure.")
    versions = Counter((at, which_piece) for at, which_piece, _ in pooled.get("contents", ()))
    differing = [at for (at, _), count in versions.items() if count > 1]
    differing += [at for at, dtypes in enumerate(zip(*pooled["dtypes"])) if len(set(dtypes)) > 1]
    if differing:
        name, _, spec = leaves[min(differing)]
        raise RankError(
            f"{name} is {spec}, but the pieces differ in dtype, or between ranks that should hold "
            "replicas. Load data by the coordinates of the axes that the spec names."
        )


@dataclass(frozen=True)
class _Joining:
    """The way from this rank's piece to one global value, and back."""

    ranks: RealRanks
    mesh: Mesh
    name: str
    spec: P
    shapes: tuple[Shape, ...]
    """One for each rank's piece, or one for all."""
    device: torch.device
    """The piece's."""

    def join(self, x: Tensor) -> Tensor:
        x = to_device(x.detach(), self.mesh.device)
        shape, layout, stored, fits = self._value()
        if fits:
            x = self.ranks.reshard(Meta(shape, x.dtype, x.device), layout, stored)(x)
        else:  # pieces of any other sizes are joined, and split again
            x = Piece(shape, stored, self.ranks.grid, self.ranks.coordinates[0]).take(self._gathered(x))
        return to_dtensor(x, shape, stored, self.ranks.device_mesh) if shape else x

    def cut(self, x: Tensor) -> Tensor:
        """The part of a global value that lies where this rank's piece does."""
        shape, layout, _, fits = self._value()
        meta = Meta(shape, x.dtype, self.mesh.device)
        (piece,) = self.ranks.splitter(x, meta, layout if fits else replicated(x.ndim))(x)
        if not fits:
            pieces, here = self._pieces(), self.ranks.coordinates[0]
            for dim, splits in enumerate(self._dims()):
                lengths = _lengths(self.name, self.spec, dim, splits, pieces)
                mine = tuple(here[split.axis] for split in splits)
                start = sum(length for position, length in lengths.items() if position < mine)
                piece = piece.narrow(dim, start, lengths[mine])
        return piece.detach().to(self.device)

    def _value(self) -> "_Joined":
        return _joined(self.name, self.spec, self.mesh.axis_names, self.ranks.grid, self.shapes)

    def _dims(self) -> Sequence[tuple[Split, ...]]:
        return splits_of(self.spec, len(self.shapes[0]), self.mesh.axis_names, self.name)

    def _pieces(self) -> dict[Coordinate, Shape]:
        return dict(zip(coordinates(self.ranks.grid), itertools.cycle(self.shapes)))

    def _gathered(self, x: Tensor) -> Tensor:
        ranks, dims, pieces = self.ranks, self._dims(), self._pieces()
        if any(split.outer * split.inner > 1 for splits in dims for split in splits):
            raise RankError(
                f"{self.name} is {self.spec}, but the pieces do not have torch.chunk's sizes, as "
                "Strided needs."
            )
        counts = tuple(map(math.prod, pieces.values()))
        call = Exchange("all_gather", tuple(range(len(ranks.grid))), receive=counts)
        group, sent = ranks.group(call.axes, x.device.type), x.contiguous().view(-1)
        ranks.agreement.check_in(_ACTIVITY)
        with ranks.agreement.connections.noticing_lost_ranks():
            flat = start_collective(call, sent, group)()
        parts = {at: part.view(shape) for (at, shape), part in zip(pieces.items(), flat.split(counts))}
        return assemble(parts, Layout(tuple(dims)), ranks.grid)


class _JoinOrCut(torch.autograd.Function):
    """Joins a piece or cuts one out, and does the other to the gradient. Ranks that hold replicas of a piece
    each get its whole gradient."""

    @staticmethod
    def forward(x: Tensor, joining: _Joining, joins: bool) -> Tensor:
        with joining.ranks.agreement.together(last_activity=None):
            return joining.join(x) if joins else joining.cut(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.joining, ctx.joins = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _JoinOrCut.apply(cotangent, ctx.joining, not ctx.joins), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _JoinOrCut.apply(tangent, ctx.joining, ctx.joins)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, joining: _Joining, joins: bool) -> NoReturn:
        raise ArgumentError(_NOT_UNDER_VMAP)


class _Joined(NamedTuple):
    shape: Shape
    layout: Layout
    stored: Layout
    """The nearest layout that a DTensor can have."""
    fits: bool
    """Whether each rank's piece has the shape that `layout` gives it."""


@functools.lru_cache(maxsize=1024)
def _joined(name: str, spec: P, names: tuple[str, ...], grid: Grid, shapes: tuple[Shape, ...]) -> _Joined:
    """The value that the pieces make. `shapes` has one for each rank, or one for all."""
    dims = splits_of(spec, len(shapes[0]), names, name)
    if len(shapes) == 1:
        # The first rank has the longest piece of any layout, so if its piece fits, all equal ones do.
        pieces = {(0,) * len(grid): shapes[0]}
        parts = (math.prod(grid[split.axis] for split in splits) for splits in dims)
        shape = tuple(length * count for length, count in zip(shapes[0], parts))
    else:
        pieces = dict(zip(coordinates(grid), shapes))
        lengths = (_lengths(name, spec, dim, splits, pieces) for dim, splits in enumerate(dims))
        shape = tuple(sum(each.values()) for each in lengths)
    layout = resolve(spec, shape, names, grid, name).layout
    fits = all(piece == local_shape(shape, layout, grid, at) for at, piece in pieces.items())
    return _Joined(shape, layout, storable(shape, layout, grid), fits)


def _lengths(
    name: str, spec: P, dim: int, splits: tuple[Split, ...], pieces: dict[tuple[int, ...], Shape]
) -> dict[tuple[int, ...], int]:
    """The pieces' lengths in a dimension, by position on the axes that split it. No other axis may matter."""
    lengths: dict[tuple[int, ...], int] = {}
    for coordinate, shape in pieces.items():
        if lengths.setdefault(tuple(coordinate[split.axis] for split in splits), shape[dim]) != shape[dim]:
            raise RankError(
                f"{name} is {spec}, but the ranks' pieces differ in the length of dimension {dim}, which "
                "the spec does not explain. Pad them to one length, or split that dimension."
            )
    return lengths
