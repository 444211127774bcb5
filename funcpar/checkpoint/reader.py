"""Defines what a load needs for any kind of file: a storage reader, and a tree of its entries.

The `FileSystemReader` of `torch.distributed.checkpoint` (DCP) is not used. It unpickles `.metadata` freely,
which can run any code, and it checks no checksum. It also opens a file only when it comes to it, by when
another process's save may have removed it.
"""

import abc
import io
import os
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from funcpar.checkpoint.chunks import copy_into, view_of
from funcpar.checkpoint.extents import read_extent
from funcpar.core.layout import Shape


class ExtentReader(StorageReader):
    """Reads chunks from stretches of local files, one chunk at a time.

    A subclass knows one kind of file. Its `read_metadata` returns a table of contents whose `storage_data`
    maps each index to an `Extent`, and its `decode_chunk` makes a tensor of an extent's bytes.
    """

    metadata: Metadata

    def __init__(self, path: Path) -> None:
        self.path = path

    @abc.abstractmethod
    def decode_chunk(
        self, data: bytes, index: MetadataIndex, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        """Returns the chunk that these bytes hold, which must have this shape and dtype."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return os.path.exists(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        if checkpoint_id:
            self.path = Path(checkpoint_id)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self.metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # A strided piece takes several parts from one chunk, which is read once for all of them.
        items_by_chunk: dict[MetadataIndex, list[ReadItem]] = defaultdict(list)
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(self._read_bytes(item.storage_index)))
            else:
                items_by_chunk[item.storage_index].append(item)
        for index, items in items_by_chunk.items():
            self._read_chunk(index, items, planner)
        finished: Future[None] = Future()
        finished.set_result(None)
        return finished

    def _read_bytes(self, index: MetadataIndex) -> bytes:
        return read_extent(self.metadata.storage_data[index], index.fqn)

    def _read_chunk(self, index: MetadataIndex, items: list[ReadItem], planner: LoadPlanner) -> None:
        entry = self.metadata.state_dict_metadata[index.fqn]
        assert isinstance(entry, TensorStorageMetadata)
        assert index.index is not None  # DCP's read items give the chunk's position in the entry
        shape = entry.chunks[index.index].sizes
        chunk = self.decode_chunk(self._read_bytes(index), index, shape, entry.properties.dtype)
        for item in items:
            target = planner.resolve_tensor(item).detach()
            copy_into(target, view_of(chunk, item.storage_offsets, item.lengths))
            planner.commit_tensor(item, target)


@dataclass(frozen=True)
class SavedTensor:
    """A tensor in a checkpoint that has yet to be read."""

    reader: ExtentReader
    name: str
    shape: Shape
    dtype: torch.dtype
    may_change_precision: bool = False
    """Whether it may be loaded into another floating dtype. Published weights come in any precision, while a
    run that resumes in another one is a mistake."""


@dataclass(frozen=True)
class SavedPickle:
    """A Python value that DCP's own `save` pickled. It is read only if it is asked for."""

    reader: ExtentReader
    name: str


class SavedTree(NamedTuple):
    """A checkpoint that has been opened, and whose tensors have yet to be read."""

    tree: Any
    """The saved structure, whose leaves are `SavedTensor`s, `SavedPickle`s and plain Python values."""
    fingerprint: Hashable
    """Tells this checkpoint from another, so that the ranks can check that they opened the same one."""


def key_as_saved(key: Any, saved: Container[Any]) -> Any:
    """Returns the key to look up in a saved container. DCP's own `save` makes every key a string."""
    return key if key in saved else str(key)


def saved_entries(reader: ExtentReader, may_change_precision: bool = False) -> dict[str, Any]:
    """Returns a `SavedTensor` or a `SavedPickle` for each name in the metadata of a reader that is set up."""
    entries: dict[str, Any] = {}
    for name, entry in reader.metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            shape, dtype = tuple(entry.size), entry.properties.dtype
            entries[name] = SavedTensor(reader, name, shape, dtype, may_change_precision)
        else:
            entries[name] = SavedPickle(reader, name)
    return entries
