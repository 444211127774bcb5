"""Decides which parts of the saved chunks this rank reads, and reads one entry with that plan.

The `DefaultLoadPlanner` of `torch.distributed.checkpoint` is not used. It misreads into strided pieces, and
it unpickles Python values freely, which can run any code.
"""

import io
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from funcpar.checkpoint.chunks import view_of
from funcpar.checkpoint.extents import explaining_unpickling, extents_of
from funcpar.checkpoint.pieces import local_piece
from funcpar.checkpoint.reader import ExtentReader, SavedPickle, SavedTensor
from funcpar.errors import FileError


class PiecePlanner(LoadPlanner):
    """Plans the load of a flat state dict: tensors are filled in place, and other values are replaced.

    Each rank reads its own pieces, so a rank needs no other rank's plan, and no tensor passes between ranks.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        assert metadata is not None
        self._state_dict = state_dict
        self._metadata = metadata
        self._blocks: dict[MetadataIndex, Tensor] = {}

    def create_local_plan(self) -> LoadPlan:
        items: list[ReadItem] = []
        for name, target in self._state_dict.items():
            entry = self._metadata.state_dict_metadata[name]
            if isinstance(entry, TensorStorageMetadata):
                items += self._plan_tensor(name, target, entry)
            else:
                index, no_dims = MetadataIndex(name), torch.Size()
                items.append(ReadItem(LoadItemType.BYTE_IO, index, no_dims, index, no_dims, no_dims))
        return LoadPlan(items)

    def _plan_tensor(self, name: str, target: Tensor, entry: TensorStorageMetadata) -> list[ReadItem]:
        piece = local_piece(target, name)
        blocks = piece.blocks()
        for block in blocks:
            self._blocks[MetadataIndex(name, block.place.offsets)] = block.data
        items = create_read_items_for_chunk_list(name, entry, [block.place for block in blocks])
        if sum(math.prod(item.lengths) for item in items) != piece.data.numel():
            raise FileError(f"The checkpoint holds only a part of {name!r}. Load another checkpoint.")
        return items

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self._state_dict[read_item.dest_index.fqn] = torch.load(value, map_location="cpu", weights_only=True)

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return view_of(self._blocks[read_item.dest_index], read_item.dest_offsets, read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """Has nothing to do, since `resolve_tensor` gave a view of the target itself."""


def read_into(target: Tensor, saved: SavedTensor) -> None:
    """Fills this rank's piece of `target`. Only the chunks that overlap the piece are read."""
    _load({saved.name: target}, saved.reader)


def read_pickle(saved: SavedPickle) -> Any:
    """Returns a pickled value. Raises if it is of a type whose unpickling could run code."""
    (extent,) = extents_of(saved.reader.metadata, saved.name)
    state_dict = {saved.name: None}
    with explaining_unpickling(extent.file, saved.name):
        _load(state_dict, saved.reader)
    return state_dict[saved.name]


def _load(state_dict: dict[str, Any], reader: ExtentReader) -> None:
    planner = PiecePlanner()
    planner.set_up_planner(state_dict, reader.metadata)
    reader.read_data(planner.create_local_plan(), planner).wait()
