"""A tensor on disk, as chunks in files, and how a rank reads its piece of one."""

import io
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.checkpoint.boxes import Box, Runs, copy_into, overlaps, whole_box
from funcpar.checkpoint.open_files import opened
from funcpar.core.layout import Shape
from funcpar.errors import FileError


class Extent(NamedTuple):
    """A stretch of a file."""

    file: Path
    offset: int
    length: int
    checksum: int | None = None


Chunks = tuple[tuple[Box, Extent], ...]


@dataclass(frozen=True)
class Stored:
    """A leaf of a checkpoint's tree. Tied tensors have equal chunks."""

    name: str
    shape: Shape
    dtype: torch.dtype
    chunks: Chunks
    raw: bool = False
    """Whether a chunk is its elements' bytes, and not what `torch.save` makes of them."""


def damaged(file: Path, fault: str) -> FileError:
    return FileError(f"The checkpoint file {file} {fault}. Copy it again, or load another checkpoint.")


def read_extent(extent: Extent, name: str) -> bytes:
    with opened(extent.file) as file:
        file.seek(extent.offset)
        data = file.read(extent.length)
    if len(data) < extent.length:
        raise damaged(extent.file, f"is truncated: it ends before {name!r} does")
    if extent.checksum is not None and zlib.crc32(data) != extent.checksum:
        raise damaged(extent.file, f"is corrupted: {name!r} does not match its checksum")
    return data


def read_value(extent: Extent, name: str) -> Any:
    data = read_extent(extent, name)
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        raise FileError(
            f"{name!r} in {extent.file} is corrupted, or is a pickled object, which could run code and is "
            "never loaded. Leave it out of `like`, or load another checkpoint."
        ) from error


def _read_chunk(stored: Stored, box: Box, extent: Extent) -> Tensor:
    if stored.raw:
        data = bytearray(read_extent(extent, stored.name))
        return torch.frombuffer(data, dtype=torch.uint8).view(stored.dtype).view(box.sizes)
    chunk = read_value(extent, stored.name)
    if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (box.sizes, stored.dtype):
        raise damaged(extent.file, f"is corrupted: it holds something else in place of {stored.name!r}")
    return chunk.detach()


def read_into(piece: Tensor, runs: Runs, stored: Stored) -> None:
    """Reads only the chunks that the piece meets, one at a time."""
    filled = 0
    for box, extent in stored.chunks:
        if parts := list(overlaps(runs, box)):
            chunk = _read_chunk(stored, box, extent)
            for part, local in parts:
                copy_into(local.of(piece), part.moved(box, whole_box(box.sizes)).of(chunk))
                filled += part.numel
            del chunk  # or it would live while the next is read
    if filled != piece.numel():
        raise FileError(f"The checkpoint holds only a part of {stored.name!r}. Load another checkpoint.")
