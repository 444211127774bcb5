"""Runs the steps of a save on all ranks: plan, write, and commit on rank 0.

`torch.distributed.checkpoint.save` would call the same planner and writer, but it joins the steps with
collectives of its own. A rank that made another call would then hang the others, and an error would arrive as
a `CheckpointException`, which `except Exception` misses. Here the steps are joined by the ranks' agreement.
"""

import contextlib
import hashlib
import itertools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar.checkpoint.format.folder import claimed, new_save_id
from funcpar.checkpoint.format.names import flatten
from funcpar.checkpoint.format.outline import decode, encode
from funcpar.checkpoint.format.writer import AtomicWriter
from funcpar.checkpoint.pieces import LocalPiece, piece_to_save, tie_key
from funcpar.checkpoint.save_planner import ChunkPlanner, checksum_in_chunks
from funcpar.checkpoint.trees import Keys, show_path
from funcpar.checkpoint.world import World
from funcpar.core.files import PathLike, as_path
from funcpar.core.numbering import first_positions
from funcpar.errors import ArgumentError, RankError
from funcpar.runtime.interrupts import interruptible


class _TensorToSave(NamedTuple):
    label: str
    """The tensor's place in the user's tree, for messages."""
    value: Tensor
    piece: LocalPiece

    def describe(self) -> str:
        placements = f" in {self.value.placements}" if isinstance(self.value, DTensor) else ""
        return f"{self.label} as {self.value.dtype}{list(self.value.shape)}{placements}"


def save_tree(tree: Any, path: PathLike) -> None:
    """Implements `funcpar.save`."""
    world = World("calling funcpar.save")
    with world.whole_call():
        with world.step():
            folder = as_path(path).absolute()
            outline, tensors = _take_apart(tree)
            state_dict, paths = flatten(decode(outline, lambda number: tensors[number].value))
            local_originals = first_positions([tie_key(tensor.value) for tensor in tensors])
        save_id, originals = _agree(world, folder, tensors, local_originals)
        world.check_pieces([(each.label, each.value) for each in tensors if isinstance(each.value, DTensor)])
        differing = _find_differing_plain_tensor(world, tensors, originals)

        # The state dict lists the tensors in the order in which the outline numbers them.
        names = [name for name, value in state_dict.items() if isinstance(value, Tensor)]
        ties = {name: names[original] for name, original in zip(names, originals) if names[original] != name}
        planner = ChunkPlanner(paths, ties)
        writer = AtomicWriter(folder, save_id, outline, ties)
        _write(world, state_dict, planner, writer)
    if differing is not None:
        # This is no error, since ranks that were seeded apart rightly save rank 0's generator.
        warnings.warn(
            f"{differing.label} differs between ranks, and only rank 0's was saved. To keep each rank's, "
            "join them with funcpar.from_local.",
            stacklevel=3,
        )


def _write(world: World, state_dict: dict[str, Any], planner: ChunkPlanner, writer: AtomicWriter) -> None:
    """Calls the planner and the writer as PyTorch's `save` does, but makes the global plan after writing.

    That plan would change no rank's share, so this spares sending every rank its plan back.
    """
    is_coordinator = world.rank == 0
    with contextlib.ExitStack() as claim:
        with world.step():
            if is_coordinator:
                claim.enter_context(claimed(writer.folder))
        with world.step(), interruptible():
            planner.set_up_planner(state_dict, is_coordinator=is_coordinator)
            writer.set_up_storage_writer(is_coordinator, rank=world.rank)
            plan = planner.create_local_plan()
            results = writer.write_data(plan, planner).wait()
        reports = world.gather_on_rank_0((plan, results))
        with world.step():
            if is_coordinator:
                _, metadata = planner.create_global_plan([its_plan for its_plan, _ in reports])
                writer.finish(metadata, [its_results for _, its_results in reports])
                claim.close()  # so that the old files are gone before any rank returns


def _take_apart(tree: Any) -> tuple[Any, list[_TensorToSave]]:
    """Returns the tree as JSON with a number in place of each tensor, and the tensors in that order."""
    tensors: list[_TensorToSave] = []

    def add_tensor(tensor: Tensor, path: Keys) -> int:
        label = show_path("tree", path)
        tensors.append(_TensorToSave(label, tensor, piece_to_save(tensor, label)))
        return len(tensors) - 1

    try:
        return encode(tree, add_tensor), tensors
    except RecursionError:
        raise ArgumentError("The tree holds itself, or is nested too deeply. Save its parts.") from None


def _agree(
    world: World, folder: Path, tensors: list[_TensorToSave], local_originals: list[int]
) -> tuple[str, list[int]]:
    """Raises unless all ranks save like tensors to one path.

    Returns rank 0's id for this save, and for each tensor the first that it is tied to on every rank.
    `local_originals` says the same for this rank alone.
    """
    description = [f"the path {folder}", *(tensor.describe() for tensor in tensors)]
    digest = hashlib.sha256(repr(description).encode()).digest()
    digests, save_ids, originals_by_rank = zip(*world.share((digest, new_save_id(), local_originals)))
    for rank, its_digest in enumerate(digests):
        if its_digest == digests[0]:
            continue
        descriptions = world.share(description if world.rank in (0, rank) else [])
        lines = itertools.zip_longest(descriptions[0], descriptions[rank], fillvalue="no more tensors")
        first, second = next((first, second) for first, second in lines if first != second)
        raise RankError(
            f"Rank 0 saves {first}, but rank {rank} saves {second}. Every rank must save the same tree to "
            "the same path."
        )
    return save_ids[0], first_positions(list(zip(*originals_by_rank)))


def _find_differing_plain_tensor(
    world: World, tensors: list[_TensorToSave], originals: list[int]
) -> _TensorToSave | None:
    """Returns the first plain tensor whose elements differ between the ranks, if there is one."""
    if world.size == 1:
        return None
    untied = [tensors[position] for position in sorted(set(originals))]
    plain = [tensor for tensor in untied if not isinstance(tensor.value, DTensor)]
    with world.step(), interruptible():
        checksums = [checksum_in_chunks(tensor.piece) for tensor in plain]
    for tensor, checksum_by_rank in zip(plain, zip(*world.share(checksums))):
        if len(set(checksum_by_rank)) > 1:
            return tensor
    return None
