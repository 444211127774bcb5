"""Opens a folder that `funcpar.save` wrote, or that `torch.distributed.checkpoint` (DCP) did."""

import io
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from funcpar.checkpoint.extents import (
    check_file_sizes,
    damaged,
    explaining_unpickling,
    indexes_of,
    read_extent,
)
from funcpar.checkpoint.format.folder import manifest_file, save_id_of
from funcpar.checkpoint.format.manifest import Manifest, read_manifest
from funcpar.checkpoint.format.metadata import METADATA, file_names_in, recorded_save_id, unpickle_metadata
from funcpar.checkpoint.format.names import unflatten
from funcpar.checkpoint.format.outline import decode
from funcpar.checkpoint.reader import ExtentReader, SavedTensor, SavedTree, saved_entries
from funcpar.core.files import reading


def open_checkpoint(folder: Path) -> SavedTree:
    """Returns the saved tree, from the manifest's outline, or without one from the entries' paths."""
    reader = CheckpointReader(folder)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    entries = saved_entries(reader)
    if reader.manifest is not None:
        tensors = [entry for entry in entries.values() if isinstance(entry, SavedTensor)]
        tree = decode(reader.manifest.outline, lambda number: tensors[number])
    else:
        try:
            tree = unflatten(entries, metadata.planner_data)
        except (AttributeError, TypeError, ValueError) as error:
            raise damaged(folder / METADATA, "is corrupted: its names form no tree") from error
    return SavedTree(tree, reader.metadata_checksum)


class CheckpointReader(ExtentReader):
    """Reads a checkpoint's folder. It runs no code from it, and checks the checksums if there are any."""

    manifest: Manifest | None = None
    """The folder's manifest, which `read_metadata` sets. A folder that DCP's own `save` wrote has none."""
    metadata_checksum = 0

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with reading(self.path / METADATA, "checkpoint") as file:
            pickled = file.read()
        metadata = unpickle_metadata(pickled, self.path)
        self.metadata_checksum = zlib.crc32(pickled)
        save_id = _funcpar_save_id(metadata)
        self.manifest = None if save_id is None else read_manifest(manifest_file(self.path, save_id))
        if self.manifest is not None and self.manifest.metadata_checksum != self.metadata_checksum:
            raise damaged(self.path / METADATA, "is corrupted: it does not match its checksum")
        check_file_sizes(metadata)
        if self.manifest is not None:
            _add_checksums(metadata, self.manifest)
        return metadata

    def decode_chunk(
        self, data: bytes, index: MetadataIndex, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        file = self.metadata.storage_data[index].file
        with explaining_unpickling(file, index.fqn):
            chunk = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if not isinstance(chunk, Tensor) or chunk.shape != shape or chunk.dtype != dtype:
            raise damaged(file, f"is corrupted: it holds something else in place of {index.fqn!r}")
        return chunk.detach()


def _funcpar_save_id(metadata: Metadata) -> str | None:
    """Returns the id of the `funcpar.save` that wrote this table, or None if something else wrote it.

    The data files' names come first, so that damage to the recorded id cannot switch off the checksums.
    """
    for file_name in [*file_names_in(metadata), f"{recorded_save_id(metadata)}.json"]:
        if save_id := save_id_of(file_name):
            return save_id
    return None


def _add_checksums(metadata: Metadata, manifest: Manifest) -> None:
    """Gives each extent its checksum, and checks the pickled values at once.

    A load takes Python values from the outline, and only DCP's tools use the pickles. Damage to them would
    otherwise go unnoticed.
    """
    entries = metadata.state_dict_metadata
    for (name, entry), checksums in zip(entries.items(), manifest.chunk_checksums, strict=True):
        for index, checksum in zip(indexes_of(metadata, name), checksums, strict=True):
            extent = metadata.storage_data[index]._replace(checksum=checksum)
            metadata.storage_data[index] = extent
            if not isinstance(entry, TensorStorageMetadata):
                read_extent(extent, name)
