"""Manages a checkpoint's folder, and the order of writes that keeps it whole.

Every file of a save has that save's id in its name, so it overwrites nothing. Renaming `.metadata` into place
is the one step that switches from the old checkpoint to the new. Only then are the old files removed.
"""

import contextlib
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from funcpar.checkpoint.format.metadata import METADATA, file_names_in, recorded_save_id, unpickle_metadata
from funcpar.errors import FileError

_FUNCPAR_FILE = re.compile(r"(funcpar-[0-9a-f]{16})(-\d+\.distcp|\.json|\.tmp)")
_DCP_FILE = re.compile(r"__\d+_\d+\.distcp")
_CLUTTER = {"lost+found", ".DS_Store", ".gitignore", ".gitkeep"}
"""A folder that holds only these files counts as empty."""


def new_save_id() -> str:
    return f"funcpar-{uuid.uuid4().hex[-16:]}"


def save_id_of(file_name: str) -> str | None:
    """Returns the id of the save that wrote this file, or None if `funcpar.save` did not write it."""
    match = _FUNCPAR_FILE.fullmatch(file_name)
    return match[1] if match else None


def data_file(folder: Path, save_id: str, rank: int) -> Path:
    return folder / f"{save_id}-{rank}.distcp"


def manifest_file(folder: Path, save_id: str) -> Path:
    return folder / f"{save_id}.json"


def is_checkpoint(names: list[str]) -> bool:
    """Returns whether a folder with these files holds a checkpoint, or what is left of one."""
    return any(save_id_of(name) or _DCP_FILE.fullmatch(name) for name in names)


def was_committed(names: list[str]) -> bool:
    """Returns whether a save ever finished in a folder with these files, even if `.metadata` was lost since.

    A save writes a draft of `.metadata`, then its manifest, and then renames the draft. So a manifest without
    a draft is that of a finished save.
    """
    manifests = (name for name in names if save_id_of(name) and name.endswith(".json"))
    return METADATA in names or any(f"{save_id_of(name)}.tmp" not in names for name in manifests)


@contextlib.contextmanager
def _explaining_writes(path: Path) -> Iterator[None]:
    """Turns the system's errors in the block into a `FileError` about this path."""
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. An earlier checkpoint there is unchanged. "
            "Make room for a second one, or choose another path that all ranks can write to."
        ) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Opens a new file, whose contents are on the disk once the block ends."""
    with _explaining_writes(path), path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks the folder for one save. Before and after it, removes the files of old and of failed saves."""
    with _explaining_writes(folder):
        if folder.exists() and not folder.is_dir():
            raise FileError(f"{folder} is a file, but a checkpoint is a folder. Choose another path.")
        folder.mkdir(parents=True, exist_ok=True)
        names = sorted(set(os.listdir(folder)) - _CLUTTER)
    if names and not is_checkpoint(names):
        raise FileError(
            f"{folder} holds {names[0]!r} and is no checkpoint, so it is left alone. Save to a new or empty "
            f"folder, such as {folder / 'checkpoint'}."
        )
    with _locked(folder):
        _remove_unused_files(folder)
        try:
            yield
        finally:
            _remove_unused_files(folder)


@contextlib.contextmanager
def _folder_descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps out a second job, which would remove this one's files. The lock ends with its process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _folder_descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"Another process is saving to {folder}. Give each job its own path.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def _remove_unused_files(folder: Path) -> None:
    """Removes the files of every save but the one that `.metadata` names. If that is damaged, all stay."""
    with contextlib.suppress(OSError, FileError):
        # In this order a manifest is removed before its draft, as `was_committed` needs.
        names = sorted(os.listdir(folder))
        ids_in_use = set()
        if METADATA in names:
            metadata = unpickle_metadata((folder / METADATA).read_bytes(), folder)
            ids_in_use = {recorded_save_id(metadata), *map(save_id_of, file_names_in(metadata))}
        was_saved_by_funcpar = any(save_id and save_id.startswith("funcpar-") for save_id in ids_in_use)
        for name in names:
            save_id = save_id_of(name)
            is_of_another_save = save_id is not None and save_id not in ids_in_use
            if is_of_another_save or (was_saved_by_funcpar and _DCP_FILE.fullmatch(name)):
                (folder / name).unlink()


def _sync(folder: Path) -> None:
    """Writes the folder's list of files to the disk, on the file systems that can."""
    with contextlib.suppress(OSError), _folder_descriptor(folder) as descriptor:
        os.fsync(descriptor)


def commit(folder: Path, save_id: str, metadata: bytes, manifest: str) -> None:
    """Makes a save, whose data files are written, the folder's checkpoint."""
    draft = folder / f"{save_id}.tmp"
    with writing(draft) as file:
        file.write(metadata)
    with writing(manifest_file(folder, save_id)) as file:
        file.write(manifest.encode())
    _sync(folder)
    with _explaining_writes(folder / METADATA):
        draft.replace(folder / METADATA)
    _sync(folder)
    _sync(folder.parent)
