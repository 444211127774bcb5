"""Reads a checkpoint. Each rank reads its own pieces from the files, so no tensor passes between ranks."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from funcpar.checkpoint import huggingface
from funcpar.checkpoint.folder import is_checkpoint, was_committed
from funcpar.checkpoint.manifest import read_checkpoint
from funcpar.checkpoint.matching import Matcher
from funcpar.checkpoint.metadata import METADATA
from funcpar.checkpoint.open_files import keeping_files_open
from funcpar.checkpoint.optimizers import parameters_of
from funcpar.checkpoint.pieces import empty_piece, held, identity, placed_like
from funcpar.checkpoint.stored import Stored, read_into
from funcpar.checkpoint.trees import holds, items_of, leaves_of, rebuilt, state_of
from funcpar.checkpoint.world import World
from funcpar.core.files import PathLike, as_path
from funcpar.errors import FileError, MissingFileError, RankError
from funcpar.runtime.interrupts import interruptible

T = TypeVar("T")

_ATTEMPTS = 100


def load_tree(path: PathLike, like: Any) -> Any:
    like = _with_state_dicts(like)
    distributed = any(
        holds(parameters_of(leaf) if isinstance(leaf, Optimizer) else leaf, DTensor)
        for _, leaf in leaves_of(like)
    )
    world = World("calling funcpar.load", alone=not distributed)
    with world.call():
        location = as_path(path)
        for _ in range(_ATTEMPTS):
            before = _current_save(location)
            with keeping_files_open():
                try:
                    return _attempt(world, location, like, distributed, before)
                except _Replaced:
                    continue
        raise FileError(
            f"Another process replaced the checkpoint {path} {_ATTEMPTS} times while it was being loaded. "
            "Save less often, or to a new path each time."
        )


class _Replaced(Exception):
    """A save has spoiled an attempt to load. Every rank raises this at the same point."""


def _attempt(world: World, location: Path, like: Any, distributed: bool, before: bytes | None) -> Any:
    """Loads the checkpoint whose `.metadata` was `before`, or a later one."""

    def on_all_ranks(step: Callable[[], T]) -> T:
        spoiled = False
        with world.together():
            try:
                with interruptible():
                    result = step()
            except FileError:
                if _current_save(location) == before:
                    raise
                spoiled = True
        if any(world.share(spoiled)):
            raise _Replaced
        return result

    def find() -> tuple[Any, Hashable]:
        saved, mark = _open(location, like)
        Matcher(location, _rehearse, distributed).result(saved, like)  # finds a mismatch before the long part
        return saved, mark

    def read() -> Any:
        with _as_incomplete(location):
            return Matcher(location, _Reader(), distributed).result(saved, like)

    saved, mark = on_all_ranks(find)
    if len(set(world.share(mark))) > 1:
        if any(world.share(_current_save(location) != before)):
            raise _Replaced
        raise RankError(
            f"The ranks see different checkpoints at {location}. Give all the same path and files."
        )
    return on_all_ranks(read)


def _current_save(location: Path) -> bytes | None:
    """What changes when a save at this path switches over."""
    try:
        return (location / METADATA).read_bytes()
    except OSError:
        return None


@contextlib.contextmanager
def _as_incomplete(path: Path) -> Iterator[None]:
    """A script that starts afresh on FileNotFoundError would save over the rest of the checkpoint."""
    try:
        yield
    except MissingFileError as error:
        raise FileError(f"The checkpoint {path} is incomplete. {error}") from error


def _with_state_dicts(like: Any) -> Any:
    """An optimizer stays, since its state dict may still be empty."""
    like = like if isinstance(like, Optimizer) else state_of(like)
    if not (items := items_of(like)):
        return like
    new = {key: _with_state_dicts(item) for key, item in items.items()}
    return like if all(new[key] is item for key, item in items.items()) else rebuilt(like, new)


def _open(path: Path, like: Any) -> tuple[Any, Hashable]:
    """The saved tree, and what tells it from another checkpoint's."""
    try:
        names = None if path.is_file() else os.listdir(path)
    except FileNotFoundError:
        raise MissingFileError(
            f"There is no checkpoint at {path}. Check the path. For a model on the Hugging Face Hub, pass "
            "what huggingface_hub.snapshot_download returns."
        ) from None
    except OSError as error:
        raise FileError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from error
    with _as_incomplete(path):
        if names is not None and is_checkpoint(names) and was_committed(names):
            return read_checkpoint(path)
        if files := [path] if names is None else huggingface.files_in(path):
            tensors, notes = huggingface.read_headers(files)
            saved = huggingface.arranged(tensors, notes, like, path) if holds(like, Tensor) else tensors
            return saved, tuple(file.stat().st_size for file in files)
        if (path / METADATA).is_file():
            return read_checkpoint(path)
    raise MissingFileError(
        f"{path} holds no finished checkpoint: it has neither {METADATA} nor a .safetensors file. Check the "
        "path. Files of torch.save are read with torch.load."
    )


def _rehearse(stored: Stored, like: Tensor | None, label: str) -> Tensor:
    if like is None:
        return torch.empty(stored.shape, device="meta")
    held(like, label)
    return like


class _Reader:
    """Tensors that are tied in the checkpoint, and in `like` too, come back as one."""

    def __init__(self) -> None:
        self._read: dict[Hashable, Tensor] = {}

    def __call__(self, stored: Stored, like: Tensor | None, label: str) -> Tensor:
        key = stored.chunks or stored.name, None if like is None else identity(like)
        if key not in self._read:
            like = torch.empty(stored.shape, dtype=stored.dtype, device="meta") if like is None else like
            piece = empty_piece(like)
            read_into(piece, held(like, label).runs, stored)
            self._read[key] = placed_like(piece, like)
        return self._read[key]
