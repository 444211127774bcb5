"""Makes one global value of the pieces that real ranks hold."""

import torch
from torch import Tensor

from funcpar.errors import RankError
from funcpar.layout import Layout, Piece, Shape, Split, assemble, coordinates, local_shape, storable
from funcpar.mesh import Mesh
from funcpar.rules.notation import Meta
from funcpar.rules.reshard import Exchange
from funcpar.runtime.agreement import checksum
from funcpar.runtime.collectives import BY_DEVICE
from funcpar.runtime.distributed import RealRanks, real_ranks
from funcpar.runtime.dtensors import to_dtensor
from funcpar.spec import P, resolve, splits_of
from funcpar.transfer import to_device

Held = tuple[Shape, torch.dtype, int]
"""One rank's piece: its shape, its dtype, and its checksum if it has replicas."""


def from_pieces(leaves: list[tuple[str, Tensor, P]] | Exception, mesh: Mesh) -> list[Tensor]:
    """Takes each piece with its name and spec, or the error that this rank met in finding them."""
    ranks = real_ranks(mesh)
    ranks.agreement.raise_together(leaves if isinstance(leaves, Exception) else None)
    assert not isinstance(leaves, Exception)
    mine = {}
    for name, x, spec in leaves:
        named = {split.axis for splits in splits_of(spec, x.ndim, mesh._names, name) for split in splits}
        has_replicas = any(size > 1 and axis not in named for axis, size in enumerate(mesh._grid))
        mine[name, repr(spec), x.ndim] = (tuple(x.shape), x.dtype, checksum(x) if has_replicas else 0)
    everyone = ranks.agreement.share(mine)
    if any(list(theirs) != list(mine) for theirs in everyone):
        raise RankError("The ranks gave from_local different trees or specs. Give each the same structure.")
    with torch.no_grad():
        return [
            _global_value(ranks, mesh, *leaf, [theirs[key] for theirs in everyone])
            for key, leaf in zip(mine, leaves)
        ]


def _global_value(ranks: RealRanks, mesh: Mesh, name: str, x: Tensor, spec: P, held: list[Held]) -> Tensor:
    grid, x = ranks.grid, to_device(x.detach(), mesh.device)
    dims = splits_of(spec, x.ndim, mesh._names, name)
    pieces = dict(zip(coordinates(grid), held))
    shape = tuple(_length(name, spec, dim, splits, pieces) for dim, splits in enumerate(dims))
    named = {split.axis for splits in dims for split in splits}
    for coordinate, (_, dtype, content) in pieces.items():
        first = tuple(i if axis in named else 0 for axis, i in enumerate(coordinate))
        if dtype != held[0][1] or content != pieces[first][2]:
            raise RankError(
                f"{name} is {spec}, but the pieces differ in dtype, or between ranks that should hold "
                "replicas. Load data by the coordinates of the axes that the spec names."
            )
    layout = resolve(spec, shape, mesh._names, grid, name).layout
    stored, meta = storable(shape, layout, grid), Meta(shape, x.dtype, x.device)
    if all(piece[0] == local_shape(shape, layout, grid, coordinate) for coordinate, piece in pieces.items()):
        x = ranks.reshard(meta, layout, stored)(x)
    elif any(split.outer * split.inner > 1 for splits in dims for split in splits):
        raise RankError(
            f"{name} is {spec}, but the pieces do not have torch.chunk's sizes, as Strided needs."
        )
    else:  # pieces of any other sizes are joined, and split again
        counts = tuple(torch.Size(piece[0]).numel() for piece in held)
        call = Exchange("all_gather", tuple(range(len(grid))), receive=counts)
        flat = BY_DEVICE[x.device.type][call.kind](
            call, x.contiguous().view(-1), ranks.group(call.axes, x.device.type)
        )()
        parts = {at: part.view(piece[0]) for (at, piece), part in zip(pieces.items(), flat.split(counts))}
        x = Piece(shape, stored, grid, ranks.coordinates[0]).take(assemble(parts, Layout(tuple(dims)), grid))
    return to_dtensor(x, shape, stored, ranks.device_mesh) if shape else x


def _length(
    name: str, spec: P, dim: int, splits: tuple[Split, ...], pieces: dict[tuple[int, ...], Held]
) -> int:
    """A dimension's global length: the sum over the axes that split it, which no other axis may affect."""
    lengths: dict[tuple[int, ...], int] = {}
    for coordinate, (shape, _, _) in pieces.items():
        if lengths.setdefault(tuple(coordinate[split.axis] for split in splits), shape[dim]) != shape[dim]:
            raise RankError(
                f"{name} is {spec}, but the ranks' pieces differ in the length of dimension {dim}, which "
                "the spec does not explain. Pad them to one length, or split that dimension."
            )
    return sum(lengths.values())
