"""Keeps a checkpoint's files open during a load.

A save in another process removes the old files once it has finished, but an open file can still be read.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from funcpar.core.files import explaining_reads, reading

_MOST_OPEN = 200
"""How many files stay open; further ones are opened for each read. Some systems allow a process only 256."""

_open_files: ContextVar[dict[Path, BinaryIO] | None] = ContextVar("open_files", default=None)


@contextlib.contextmanager
def keeping_files_open() -> Iterator[None]:
    """Keeps each file that `opened` opens within the block open until the block ends."""
    files: dict[Path, BinaryIO] = {}
    token = _open_files.set(files)
    try:
        yield
    finally:
        _open_files.reset(token)
        for file in files.values():
            file.close()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens a checkpoint file for reading. It may be open already, so the caller must seek."""
    files = _open_files.get()
    if files is None or (path not in files and len(files) >= _MOST_OPEN):
        with reading(path, "checkpoint") as file:
            yield file
        return
    with explaining_reads(path, "checkpoint"):
        if path not in files:
            files[path] = path.open("rb")
        yield files[path]
