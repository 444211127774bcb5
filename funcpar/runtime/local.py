"""Makes one global value of the pieces that real ranks hold."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.errors import RankError
from funcpar.layout import Grid, Layout, Piece, Shape, Split, assemble, coordinates, local_shape, storable
from funcpar.mesh import Mesh
from funcpar.rules.notation import Meta
from funcpar.rules.reshard import Exchange
from funcpar.runtime.agreement import Facts
from funcpar.runtime.checksums import checksum
from funcpar.runtime.collectives import start_collective
from funcpar.runtime.distributed import RealRanks, real_ranks
from funcpar.runtime.dtensors import to_dtensor
from funcpar.spec import P, resolve, splits_of
from funcpar.transfer import to_device

_ACTIVITY = "calling from_local"


def from_pieces(leaves: list[tuple[str, Tensor, P]] | Exception, mesh: Mesh) -> list[Tensor]:
    """Takes each piece with its name and spec, or the error that this rank met in finding them.

    Pieces of the same shapes on all ranks take one exchange, and no work for each rank.
    """
    ranks = real_ranks(mesh)
    if isinstance(leaves, Exception):
        ranks.agreement.pool(_ACTIVITY, error=leaves)
    assert not isinstance(leaves, Exception)
    shapes = tuple(tuple(x.shape) for _, x, _ in leaves)
    pooled = ranks.agreement.pool(_ACTIVITY, [("shapes", shapes), *_described(leaves, mesh)])
    _check_alike(leaves, pooled)
    everyones = ranks.agreement.share(shapes) if len(pooled["shapes"]) > 1 else [shapes]
    with torch.no_grad():
        return [_global_value(ranks, mesh, *leaf, its) for leaf, its in zip(leaves, zip(*everyones))]


def _described(leaves: list[tuple[str, Tensor, P]], mesh: Mesh) -> Facts:
    """What must be the same on all ranks, and the checksums that must be the same among replicas."""
    yield "tree", tuple((name, repr(spec), x.ndim) for name, x, spec in leaves)
    yield "dtypes", tuple(str(x.dtype) for _, x, _ in leaves)
    coordinate = mesh._coordinate()
    for at, (name, x, spec) in enumerate(leaves):
        named = {split.axis for splits in splits_of(spec, x.ndim, mesh._names, name) for split in splits}
        if any(size > 1 and axis not in named for axis, size in enumerate(mesh._grid)):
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


def _global_value(
    ranks: RealRanks, mesh: Mesh, name: str, x: Tensor, spec: P, shapes: tuple[Shape, ...]
) -> Tensor:
    """`shapes` has one for each rank's piece, or one for all."""
    grid, x = ranks.grid, to_device(x.detach(), mesh.device)
    shape, layout, stored, fits = _joined(name, spec, mesh._names, grid, shapes)
    dims = splits_of(spec, x.ndim, mesh._names, name)
    if fits:
        x = ranks.reshard(Meta(shape, x.dtype, x.device), layout, stored)(x)
    elif any(split.outer * split.inner > 1 for splits in dims for split in splits):
        raise RankError(
            f"{name} is {spec}, but the pieces do not have torch.chunk's sizes, as Strided needs."
        )
    else:  # pieces of any other sizes are joined, and split again
        shapes = shapes * mesh.size if len(shapes) == 1 else shapes
        counts = tuple(map(math.prod, shapes))
        call = Exchange("all_gather", tuple(range(len(grid))), receive=counts)
        group = ranks.group(call.axes, x.device.type)
        with ranks.agreement.connections.noticing_lost_ranks():
            flat = start_collective(call, x.contiguous().view(-1), group)()
        parts = {at: part.view(its) for at, its, part in zip(coordinates(grid), shapes, flat.split(counts))}
        x = Piece(shape, stored, grid, ranks.coordinates[0]).take(assemble(parts, Layout(tuple(dims)), grid))
    return to_dtensor(x, shape, stored, ranks.device_mesh) if shape else x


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
        shape = tuple(_length(name, spec, dim, splits, pieces) for dim, splits in enumerate(dims))
    layout = resolve(spec, shape, names, grid, name).layout
    fits = all(piece == local_shape(shape, layout, grid, at) for at, piece in pieces.items())
    return _Joined(shape, layout, storable(shape, layout, grid), fits)


def _length(
    name: str, spec: P, dim: int, splits: tuple[Split, ...], pieces: dict[tuple[int, ...], Shape]
) -> int:
    """A dimension's global length: the sum over the axes that split it, which no other axis may affect."""
    lengths: dict[tuple[int, ...], int] = {}
    for coordinate, shape in pieces.items():
        if lengths.setdefault(tuple(coordinate[split.axis] for split in splits), shape[dim]) != shape[dim]:
            raise RankError(
                f"{name} is {spec}, but the ranks' pieces differ in the length of dimension {dim}, which "
                "the spec does not explain. Pad them to one length, or split that dimension."
            )
    return sum(lengths.values())
