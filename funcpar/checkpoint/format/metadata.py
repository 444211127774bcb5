"""Writes and reads `.metadata`, the pickled table of contents of a `torch.distributed.checkpoint` folder.

On disk, the table gives each chunk's place as PyTorch's own record. In memory it gives an `Extent`.
"""

import dataclasses
import io
import math
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from funcpar._torch.checkpoint import PICKLED_NAMES, StorageInfo
from funcpar.checkpoint.chunks import make_chunk
from funcpar.checkpoint.extents import Extent, damaged, indexes_of
from funcpar.errors import FileError

METADATA = ".metadata"
_DCP_VERSION = "1.0.0"


def recorded_save_id(metadata: Metadata) -> str | None:
    return metadata.storage_meta.save_id if metadata.storage_meta else None


def file_names_in(metadata: Metadata) -> set[str]:
    return {extent.file.name for extent in metadata.storage_data.values()}


def pickle_metadata(metadata: Metadata) -> bytes:
    places = {
        index: StorageInfo(extent.file.name, extent.offset, extent.length)
        for index, extent in metadata.storage_data.items()
    }
    return pickle.dumps(dataclasses.replace(metadata, storage_data=places, version=_DCP_VERSION), protocol=4)


def unpickle_metadata(data: bytes, folder: Path) -> Metadata:
    """Reads the table without running any code from it. Raises a `FileError` if it is damaged."""
    try:
        return _checked_copy(_RecordUnpickler(io.BytesIO(data)).load(), folder)
    except FileError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(folder / METADATA, f"is truncated or corrupted ({error})") from error


class _RecordUnpickler(pickle.Unpickler):
    """Builds PyTorch's plain records, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.partition(".")[0] == "pathlib":
            return PurePosixPath
        if name in PICKLED_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _checked_copy(unpickled: Metadata, folder: Path) -> Metadata:
    """Copies the table field by field, so that damage shows here, and not midway through a load."""
    entries = {name: _checked_entry(entry) for name, entry in unpickled.state_dict_metadata.items()}
    save_id = getattr(unpickled.storage_meta, "save_id", None)
    metadata = Metadata(
        entries,
        planner_data=dict(unpickled.planner_data or {}),
        storage_data={},
        storage_meta=StorageMeta(save_id=str(save_id) if save_id else None),
    )
    files: dict[str, Path] = {}
    for name in entries:
        for index in indexes_of(metadata, name):
            place = unpickled.storage_data[index]
            if place.transform_descriptors:
                raise FileError(
                    f"{folder} was written through {place.transform_descriptors}, which funcpar cannot "
                    "undo. Load it with torch.distributed.checkpoint."
                )
            file_name = place.relative_path
            if file_name not in files:
                if Path(file_name).name != file_name:
                    raise ValueError(f"it points to {file_name}, outside the folder")
                files[file_name] = folder / file_name
            metadata.storage_data[index] = Extent(files[file_name], int(place.offset), int(place.length))
    return metadata


def _checked_entry(entry: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    """Copies one entry, without the empty chunks that PyTorch lists for ranks that hold nothing."""
    if not isinstance(entry, TensorStorageMetadata):
        return BytesStorageMetadata()
    chunks = [make_chunk(chunk.offsets, chunk.sizes) for chunk in entry.chunks if math.prod(chunk.sizes)]
    for chunk in chunks:
        if not len(chunk.offsets) == len(chunk.sizes) == len(entry.size):
            raise ValueError("a chunk has other dimensions than its tensor")
    return TensorStorageMetadata(TensorProperties(entry.properties.dtype), torch.Size(entry.size), chunks)
