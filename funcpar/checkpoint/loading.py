"""Runs the steps of a load on all ranks: open the checkpoint, match it with `like`, and read.

`torch.distributed.checkpoint.load` would call the same planner and reader, but it joins the steps with
collectives of its own, so a rank that made another call would hang the others. It also fills the caller's
tensors in place, and cannot start again when another process replaces the checkpoint.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from funcpar.checkpoint.extents import extents_of
from funcpar.checkpoint.format.folder import is_checkpoint, was_committed
from funcpar.checkpoint.format.metadata import METADATA
from funcpar.checkpoint.format.reader import open_checkpoint
from funcpar.checkpoint.importers import IMPORTERS
from funcpar.checkpoint.load_planner import read_into
from funcpar.checkpoint.matching import Matcher
from funcpar.checkpoint.open_files import keeping_files_open
from funcpar.checkpoint.optimizers import parameters_of
from funcpar.checkpoint.pieces import allocate_like, local_piece, tie_key
from funcpar.checkpoint.reader import SavedTensor, SavedTree
from funcpar.checkpoint.trees import has_leaf, items_of, leaves_of, state_of, with_items
from funcpar.checkpoint.world import World
from funcpar.core.files import PathLike, as_path
from funcpar.errors import FileError, MissingFileError, RankError
from funcpar.runtime.interrupts import interruptible

T = TypeVar("T")

_MAX_ATTEMPTS = 100


class _CheckpointReplaced(Exception):
    """Another process has saved over the checkpoint during a load. All ranks raise this at the same point."""


def load_tree(path: PathLike, like: Any) -> Any:
    """Implements `funcpar.load`."""
    like = _with_state_dicts(like)
    is_distributed = _has_dtensors(like)
    world = World("calling funcpar.load", alone=not is_distributed)
    with world.whole_call():
        location = as_path(path)
        for _ in range(_MAX_ATTEMPTS):
            with keeping_files_open(), contextlib.suppress(_CheckpointReplaced):
                return _attempt_load(world, location, like, is_distributed)
        raise FileError(
            f"Another process replaced the checkpoint {path} {_MAX_ATTEMPTS} times while it was being "
            "loaded. Save less often, or to a new path each time."
        )


def _attempt_load(world: World, path: Path, like: Any, is_distributed: bool) -> Any:
    """Loads the checkpoint that is at `path` now, or raises `_CheckpointReplaced` if a save prevents that."""
    metadata_at_start = _metadata_bytes(path)

    def was_replaced() -> bool:
        return _metadata_bytes(path) != metadata_at_start

    def on_all_ranks(step: Callable[[], T]) -> T:
        must_restart = False
        with world.step():
            try:
                with interruptible():
                    result = step()
            except FileError:
                if not was_replaced():
                    raise
                must_restart = True
        if any(world.share(must_restart)):
            raise _CheckpointReplaced
        return result

    def open_and_match() -> SavedTree:
        saved = _open(path, like)
        # A dry run finds any mismatch before the long work of reading.
        Matcher(path, _check_without_reading, is_distributed).match(saved.tree, like)
        return saved

    def read() -> Any:
        read_tensor = functools.partial(_read_once, {})
        with _missing_files_as_damage(path):
            return Matcher(path, read_tensor, is_distributed).match(saved.tree, like)

    saved = on_all_ranks(open_and_match)
    if len(set(world.share(saved.fingerprint))) > 1:
        if any(world.share(was_replaced())):
            raise _CheckpointReplaced
        raise RankError(f"The ranks see different checkpoints at {path}. Give all the same path and files.")
    return on_all_ranks(read)


def _open(path: Path, like: Any) -> SavedTree:
    """Opens whichever kind of checkpoint is at `path`."""
    try:
        file_names = [] if path.is_file() else os.listdir(path)
    except FileNotFoundError:
        raise MissingFileError(
            f"There is no checkpoint at {path}. Check the path. For a model on the Hugging Face Hub, pass "
            "what huggingface_hub.snapshot_download returns."
        ) from None
    except OSError as error:
        raise FileError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from error
    with _missing_files_as_damage(path):
        if is_checkpoint(file_names) and was_committed(file_names):
            return open_checkpoint(path)
        for importer in IMPORTERS:
            if (saved := importer(path, like)) is not None:
                return saved
        if (path / METADATA).is_file():  # its data files are gone, or have unusual names
            return open_checkpoint(path)
    raise MissingFileError(
        f"{path} holds no finished checkpoint: it has neither {METADATA} nor a .safetensors file. Check the "
        "path. Files of torch.save are read with torch.load."
    )


def _check_without_reading(saved: SavedTensor, like: Tensor | None, label: str) -> Tensor:
    if like is None:
        return torch.empty(saved.shape, device="meta")
    local_piece(like, label)  # raises for a tensor that cannot be loaded into
    return like


def _read_once(
    already_read: dict[Hashable, Tensor], saved: SavedTensor, like: Tensor | None, _: str
) -> Tensor:
    """Reads a tensor. Those that are tied in the checkpoint, and in `like` too, come back as one."""
    extents = tuple(extents_of(saved.reader.metadata, saved.name))
    key = extents or saved.name, saved.shape, None if like is None else tie_key(like)
    if key not in already_read:
        if like is None:
            like = torch.empty(saved.shape, dtype=saved.dtype, device="meta")
        already_read[key] = allocate_like(like)
        read_into(already_read[key], saved)
    return already_read[key]


def _metadata_bytes(path: Path) -> bytes | None:
    """Returns the contents of `.metadata`, which change at the moment when a save takes effect."""
    try:
        return (path / METADATA).read_bytes()
    except OSError:
        return None


@contextlib.contextmanager
def _missing_files_as_damage(path: Path) -> Iterator[None]:
    """Turns a `FileNotFoundError` in the block into an error that says that the checkpoint is incomplete.

    A script that starts afresh on the former would save over the files that are left.
    """
    try:
        yield
    except MissingFileError as error:
        raise FileError(f"The checkpoint {path} is incomplete. {error}") from error


def _with_state_dicts(like: Any) -> Any:
    """Replaces modules and the like by their state dicts. Optimizers stay, since theirs may be empty yet."""
    if not isinstance(like, Optimizer):
        like = state_of(like)
    items = items_of(like)
    if not items:
        return like
    new_items = {key: _with_state_dicts(item) for key, item in items.items()}
    if all(new_items[key] is item for key, item in items.items()):
        return like
    return with_items(like, new_items)


def _has_dtensors(like: Any) -> bool:
    for _, leaf in leaves_of(like):
        if has_leaf(parameters_of(leaf) if isinstance(leaf, Optimizer) else leaf, DTensor):
            return True
    return False
