"""Writes a checkpoint.

`dcp.save` does not serve: it refuses strided pieces, writes over the old files, removes the old `.metadata`
before the new one is in place, and keeps a copy of all that it has written until it ends.
"""

import contextlib
import hashlib
import io
import itertools
import math
import warnings
import zlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar.checkpoint.boxes import Box, copy_into, cut, overlaps, whole_box
from funcpar.checkpoint.folder import claimed, commit, data_file, new_save_id, writing
from funcpar.checkpoint.manifest import check_lengths, manifest_text
from funcpar.checkpoint.metadata import Contents, Steps, flattened, pickled
from funcpar.checkpoint.outline import Keys, decode, encode
from funcpar.checkpoint.pieces import Held, held, identity
from funcpar.checkpoint.stored import Extent, Stored
from funcpar.checkpoint.trees import shown
from funcpar.checkpoint.world import World
from funcpar.core.files import PathLike, as_path
from funcpar.errors import ArgumentError, FileError, RankError
from funcpar.runtime.interrupts import interruptible


class _Tensor(NamedTuple):
    label: str
    value: Tensor
    held: Held

    def __str__(self) -> str:
        placed = f" in {self.value.placements}" if isinstance(self.value, DTensor) else ""
        return f"{self.label} as {self.value.dtype}{list(self.value.shape)}{placed}"


class _Written(NamedTuple):
    """What one rank tells the others."""

    chunks: list[tuple[int, Box, Extent]]
    """Each with its tensor's number."""
    values: dict[str, Extent]
    plain: dict[int, int]
    """The checksum of each plain tensor."""


def save_tree(tree: Any, path: PathLike) -> None:
    world = World("calling funcpar.save")
    with world.call(), contextlib.ExitStack() as stack:
        with world.together():
            folder = as_path(path).absolute()
            outline, tensors = _take_apart(tree)
            entries = flattened(decode(outline, lambda number: tensors[number].value))
            ties = _firsts([identity(x.value) for x in tensors])
        save_id, ties = _agree(world, folder, tensors, ties)
        world.check_pieces([(x.label, x.value) for x in tensors if isinstance(x.value, DTensor)])
        with world.together():
            if world.rank == 0:
                stack.enter_context(claimed(folder))
        own = data_file(folder, save_id, world.rank)
        with world.together(), writing(own) as file, interruptible():
            written = _write(file, own, world.rank, tensors, ties, entries)
        shares = world.share(written)
        with world.together():
            if world.rank == 0:
                contents = _contents(save_id, tensors, ties, entries, shares)
                _check_visible(contents)
                metadata = pickled(contents)
                commit(folder, save_id, metadata, manifest_text(contents, metadata, outline))
                stack.close()
    _warn_of_differences(tensors, shares)


def _take_apart(tree: Any) -> tuple[Any, list[_Tensor]]:
    tensors: list[_Tensor] = []

    def number(x: Tensor, path: Keys) -> int:
        label = shown("tree", path)
        tensors.append(_Tensor(label, x, piece := held(x, label)))
        storage = piece.local.untyped_storage()
        if storage.device.type == "meta" or (piece.local.numel() and not storage.nbytes()):
            raise ArgumentError(
                f"{label} has no data: it is a meta tensor, or its memory was freed. Initialise or load it "
                "first."
            )
        return len(tensors) - 1

    try:
        return encode(tree, number), tensors
    except RecursionError:
        raise ArgumentError("The tree holds itself, or is nested too deeply. Save its parts.") from None


def _firsts(keys: list[Hashable]) -> list[int]:
    """For each key, the position of the first that equals it."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, at) for at, key in enumerate(keys)]


def _agree(world: World, folder: Path, tensors: list[_Tensor], ties: list[int]) -> tuple[str, list[int]]:
    """Rank 0's id for this save, and the ties that hold on every rank."""
    call = [f"the path {folder}", *map(str, tensors)]
    shared = world.share((hashlib.sha256(repr(call).encode()).digest(), new_save_id(), ties))
    digests, save_ids, every_ties = zip(*shared)
    if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
        calls = world.share(call if world.rank in (0, other) else [])
        pairs = itertools.zip_longest(calls[0], calls[other], fillvalue="no more tensors")
        first, second = next((a, b) for a, b in pairs if a != b)
        raise RankError(
            f"Rank 0 saves {first}, but rank {other} saves {second}. Every rank must save the same tree to "
            "the same path."
        )
    return save_ids[0], _firsts(list(zip(*every_ties)))


def _chunks(x: _Tensor) -> Iterator[tuple[Box, Tensor]]:
    for part, local in overlaps(x.held.runs, whole_box(x.value.shape)):
        for box in cut(part, x.value.itemsize):
            yield box, box.moved(part, local).of(x.held.local)


def _on_host(x: Tensor) -> Tensor:
    """A copy, since `torch.save` writes all of a view's storage."""
    return copy_into(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x)


def _write(
    file: BinaryIO,
    path: Path,
    rank: int,
    tensors: list[_Tensor],
    ties: list[int],
    entries: dict[str, tuple[Steps, Any]],
) -> _Written:
    def append(value: Any) -> Extent:
        torch.save(value, buffer := io.BytesIO())
        data, offset = buffer.getbuffer(), file.tell()
        file.write(data)
        return Extent(path, offset, len(data), zlib.crc32(data))

    written = _Written([], {}, {})
    for number, x in enumerate(tensors):
        if ties[number] != number:
            continue
        for turn, (box, view) in enumerate(_chunks(x), number):
            if isinstance(x.value, DTensor):
                if turn % x.held.replicas == x.held.replica:  # replicas take turns
                    written.chunks.append((number, box, append(_on_host(view))))
                continue
            chunk = _on_host(view)
            data = chunk.view(-1).view(torch.uint8).numpy().data
            written.plain[number] = zlib.crc32(data, written.plain.get(number, 0))
            if rank == 0:
                written.chunks.append((number, box, append(chunk)))
            del chunk, data
    if rank == 0:
        written.values.update(
            (name, append(x)) for name, (_, x) in entries.items() if not isinstance(x, Tensor)
        )
    return written


def _contents(
    save_id: str,
    tensors: list[_Tensor],
    ties: list[int],
    entries: dict[str, tuple[Steps, Any]],
    shares: list[_Written],
) -> Contents:
    chunks: list[dict[Box, Extent]] = [{} for _ in tensors]
    for number, box, extent in itertools.chain.from_iterable(share.chunks for share in shares):
        chunks[number].setdefault(box, extent)  # each copy of a sub-mesh writes its own
    for x, first in zip(tensors, ties):
        if sum(box.numel for box in chunks[first]) != math.prod(x.value.shape):
            raise RankError(f"The ranks' pieces of {x.label} do not make one tensor. Give all the same mesh.")
    stored: dict[str, Stored | Extent] = {}
    firsts = iter(ties)
    for name, (_, x) in entries.items():
        if isinstance(x, Tensor):
            stored[name] = Stored(name, tuple(x.shape), x.dtype, tuple(chunks[next(firsts)].items()))
        else:
            stored[name] = shares[0].values[name]
    return Contents(stored, {name: steps for name, (steps, _) in entries.items()}, save_id)


def _check_visible(contents: Contents) -> None:
    try:
        check_lengths(contents)
    except FileError as error:
        raise FileError(
            "Rank 0 does not see what another rank wrote, so nothing was saved. Save to a file system that "
            f"all ranks share. ({error})"
        ) from error


def _warn_of_differences(tensors: list[_Tensor], shares: list[_Written]) -> None:
    """No error, since ranks that were seeded apart rightly save rank 0's generator."""
    first = shares[0].plain
    if differing := [at for at in first if any(share.plain[at] != first[at] for share in shares)]:
        warnings.warn(
            f"{tensors[differing[0]].label} differs between ranks, and only rank 0's was saved. To keep each "
            "rank's, join them with funcpar.from_local.",
            stacklevel=4,
        )
