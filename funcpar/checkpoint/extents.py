"""Reads stretches of a checkpoint's files, and names the file in which one is damaged."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from funcpar.checkpoint.open_files import opened
from funcpar.errors import FileError


class Extent(NamedTuple):
    """The stretch of a file that holds one chunk of a tensor, or one pickled value.

    In memory, the `storage_data` of a checkpoint's `Metadata` maps each `MetadataIndex` to one of these.
    """

    file: Path
    offset: int
    length: int
    checksum: int | None = None
    """The CRC-32 of the bytes, if the checkpoint has checksums."""


def indexes_of(metadata: Metadata, name: str) -> list[MetadataIndex]:
    """Returns the keys of an entry's extents: one for each chunk of a tensor, or one for another value."""
    entry = metadata.state_dict_metadata[name]
    if isinstance(entry, TensorStorageMetadata):
        return [MetadataIndex(name, chunk.offsets) for chunk in entry.chunks]
    return [MetadataIndex(name)]


def extents_of(metadata: Metadata, name: str) -> list[Extent]:
    return [metadata.storage_data[index] for index in indexes_of(metadata, name)]


def damaged(file: Path, fault: str) -> FileError:
    return FileError(f"The checkpoint file {file} {fault}. Copy it again, or load another checkpoint.")


def read_extent(extent: Extent, name: str) -> bytes:
    """Returns the extent's bytes, once they are checked. `name` is the entry that they belong to."""
    with opened(extent.file) as file:
        file.seek(extent.offset)
        data = file.read(extent.length)
    if len(data) < extent.length:
        raise damaged(extent.file, f"is truncated: it ends before {name!r} does")
    if extent.checksum is not None and zlib.crc32(data) != extent.checksum:
        raise damaged(extent.file, f"is corrupted: {name!r} does not match its checksum")
    return data


def check_file_sizes(metadata: Metadata) -> None:
    """Raises for a missing or truncated file at once, whichever rank would have read it."""
    sizes: dict[Path, int] = {}
    for index, extent in metadata.storage_data.items():
        if extent.file not in sizes:
            with opened(extent.file) as file:
                sizes[extent.file] = os.fstat(file.fileno()).st_size
        if extent.offset + extent.length > sizes[extent.file]:
            raise damaged(extent.file, f"is truncated: it ends before {index.fqn!r} does")


@contextlib.contextmanager
def explaining_unpickling(file: Path, name: str) -> Iterator[None]:
    """Turns a failure of `torch.load(weights_only=True)` in the block into a `FileError`."""
    try:
        yield
    except (FileError, MemoryError):
        raise
    except Exception as error:
        raise FileError(
            f"{name!r} in {file} is corrupted, or is a pickled object, which could run code and is never "
            "loaded. Leave it out of `like`, or load another checkpoint."
        ) from error
