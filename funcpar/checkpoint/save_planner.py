"""Decides which rank writes which chunk of each tensor, and builds the checkpoint's table of contents.

The `DefaultSavePlanner` of `torch.distributed.checkpoint` (DCP) is not used. It refuses strided pieces and
writes each piece in one go, whatever its size. It may take a plain tensor from any rank, where a save
promises rank 0's. And it has every replica list every piece for the coordinator to strike out, which grows
with the number of ranks.
"""

import dataclasses
import io
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.tensor import DTensor

from funcpar.checkpoint.chunks import copy_into, cut, view_of
from funcpar.checkpoint.pieces import LocalPiece, local_piece
from funcpar.checkpoint.trees import Keys, show_path
from funcpar.errors import RankError


class ChunkPlanner(SavePlanner):
    """Plans the save of a flat state dict in chunks of bounded size.

    The replicas of a DTensor's piece take turns to write its chunks. The coordinator writes plain tensors and
    Python values. A rank needs no other rank's plan to know its share.

    Args:
        paths: For each name, the keys that lead to it in the nested state dict that DCP's tools rebuild.
        ties: For the name of a tensor that is tied to an earlier one, the name of that one. A rank gets the
            same chunks of both, so that the writer can store them once.
    """

    def __init__(self, paths: dict[str, Keys], ties: dict[str, str]) -> None:
        self._paths = paths
        self._ties = ties
        self._views: dict[MetadataIndex, Tensor] = {}

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        self._state_dict = state_dict
        self._is_coordinator = is_coordinator

    def create_local_plan(self) -> SavePlan:
        tensors = {name: value for name, value in self._state_dict.items() if isinstance(value, Tensor)}
        numbers = {name: number for number, name in enumerate(tensors)}
        items: list[WriteItem] = []
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensor) or self._is_coordinator:
                # Another replica starts on each tensor, or the first would write all the small ones.
                first_turn = numbers[self._ties.get(name, name)]
                items += self._plan_tensor(name, tensor, first_turn)
        if self._is_coordinator:
            for name in self._state_dict:
                if name not in tensors:
                    items.append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
        return SavePlan(items)

    def _plan_tensor(self, name: str, tensor: Tensor, first_turn: int) -> list[WriteItem]:
        piece = local_piece(tensor, name)
        replica, replica_count = piece.replica()
        properties = TensorProperties(tensor.dtype)
        items = []
        for turn, (chunk, view) in enumerate(_chunks_of(piece), first_turn):
            if turn % replica_count == replica:
                index = MetadataIndex(name, chunk.offsets)
                self._views[index] = view
                description = TensorWriteData(chunk, properties, tensor.shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=description))
        return items

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Lists the entries in the state dict's order. Raises unless the chunks make up every tensor."""
        plans, planned = create_default_global_save_plan(_without_repeats(all_plans), False)
        entries: dict[str, Any] = {}
        for name, value in self._state_dict.items():
            entry = planned.state_dict_metadata.get(name)
            if isinstance(value, Tensor):
                chunks = entry.chunks if isinstance(entry, TensorStorageMetadata) else []
                if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(value.shape):
                    raise RankError(
                        f"The ranks' pieces of {show_path('tree', self._paths[name])} do not make one "
                        "tensor. Give all the same mesh."
                    )
                entry = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, chunks)
            entries[name] = entry
        return plans, Metadata(entries, planner_data=self._paths)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if write_item.type != WriteItemType.BYTE_IO:
            return _copy_to_host(self._views[write_item.index])
        buffer = io.BytesIO()
        torch.save(self._state_dict[write_item.index.fqn], buffer)
        return buffer


def checksum_in_chunks(piece: LocalPiece) -> int:
    """Returns a checksum of the piece's elements, with only one chunk on the host at a time."""
    checksum = 0
    for _, view in _chunks_of(piece):
        checksum = zlib.crc32(_copy_to_host(view).view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _chunks_of(piece: LocalPiece) -> Iterator[tuple[ChunkStorageMetadata, Tensor]]:
    """Yields each chunk of a piece, as its place in the whole tensor and a view of its data."""
    for block in piece.blocks():
        for chunk in cut(block.place, piece.data.itemsize):
            offsets_in_block = [start - origin for start, origin in zip(chunk.offsets, block.place.offsets)]
            yield chunk, view_of(block.data, offsets_in_block, chunk.sizes)


def _copy_to_host(view: Tensor) -> Tensor:
    """Copies a view to the CPU, even from the CPU, since `torch.save` writes all of a view's storage."""
    return copy_into(torch.empty(view.shape, dtype=view.dtype, device="cpu"), view)


def _without_repeats(plans: list[SavePlan]) -> list[SavePlan]:
    """Leaves each chunk to the lowest rank that has it. Every copy of a sub-mesh plans the same chunks."""
    seen: set[MetadataIndex] = set()
    unique_plans = []
    for plan in plans:
        items = [item for item in plan.items if item.index not in seen]
        seen.update(item.index for item in items)
        unique_plans.append(dataclasses.replace(plan, items=items))
    return unique_plans
