"""Writes a checkpoint beside the old one, and replaces that in one step.

The `FileSystemWriter` of `torch.distributed.checkpoint` is not used. It writes over the old data files, and
removes the old `.metadata` before the new one is in place, so a save that fails loses both checkpoints. It
records no checksums. And it keeps a host copy of data from every tensor until its file is closed.
"""

import dataclasses
import io
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from funcpar.checkpoint.extents import Extent, check_file_sizes, extents_of
from funcpar.checkpoint.format.folder import commit, data_file, writing
from funcpar.checkpoint.format.manifest import Manifest, manifest_text
from funcpar.checkpoint.format.metadata import pickle_metadata
from funcpar.errors import FileError


class AtomicWriter(StorageWriter):
    """Writes one data file for each rank. Nothing that a load can see changes before `finish`.

    The coordinator must hold the folder, with `folder.claimed`, from before the first write to the end.

    Args:
        save_id: The start of this save's file names, which must be the same on every rank.
        outline: The saved tree as JSON, for the manifest.
        ties: For the name of a tensor that is tied to an earlier one, the name of that one. Its chunks are
            written once, and listed under both names.
    """

    def __init__(self, folder: Path, save_id: str, outline: Any, ties: dict[str, str]) -> None:
        self.folder = folder
        self._save_id = save_id
        self._outline = outline
        self._ties = ties

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return os.path.isdir(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        if checkpoint_id:
            self.folder = Path(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs["rank"]

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(save_id=self._save_id)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        path = data_file(self.folder, self._save_id, self._rank)
        written: dict[MetadataIndex, Extent] = {}
        results = []
        with writing(path) as file:
            for item in plan.items:
                name = item.index.fqn
                original = MetadataIndex(self._ties.get(name, name), item.index.offset)
                if original not in written:
                    written[original] = _append(file, path, planner.resolve_data(item))
                extent = written[original]
                results.append(WriteResult(item.index, extent.length, extent))
        finished: Future[list[WriteResult]] = Future()
        finished.set_result(results)
        return finished

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        extents: dict[MetadataIndex, Extent] = {}
        for results_of_rank in results:
            for result in results_of_rank:
                extents.setdefault(result.index, result.storage_data)  # the lowest rank's copy counts
        metadata = dataclasses.replace(metadata, storage_data=extents, storage_meta=self.storage_meta())
        try:
            check_file_sizes(metadata)
        except FileError as error:
            raise FileError(
                "Rank 0 does not see what another rank wrote, so nothing was saved. Save to a file system "
                f"that all ranks share. ({error})"
            ) from error

        pickled = pickle_metadata(metadata)
        checksums = []
        for name in metadata.state_dict_metadata:
            checksums.append([extent.checksum for extent in extents_of(metadata, name)])
        manifest = Manifest(self._outline, zlib.crc32(pickled), checksums)
        commit(self.folder, self._save_id, pickled, manifest_text(manifest))


def _append(file: BinaryIO, path: Path, data: Tensor | io.BytesIO) -> Extent:
    if isinstance(data, Tensor):
        buffer = io.BytesIO()
        torch.save(data, buffer)
    else:
        buffer = data
    contents, offset = buffer.getbuffer(), file.tell()
    file.write(contents)
    return Extent(path, offset, len(contents), zlib.crc32(contents))
