"""Keeps a checkpoint's files open during a load. A save in another process removes them once it has switched
over, and an open file can still be read then."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from funcpar.core.files import explaining_reads, reading

_MOST_OPEN = 200
"""Below the lowest usual limit for a process, which is 256. Further files are opened for each read."""

_open_files: ContextVar[dict[Path, BinaryIO] | None] = ContextVar("open_files", default=None)


@contextlib.contextmanager
def keeping_files_open() -> Iterator[None]:
    """A file that `opened` gives in the block stays open until its end."""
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
    """The checkpoint file, at any position."""
    files = _open_files.get()
    if files is None or (path not in files and len(files) >= _MOST_OPEN):
        with reading(path, "checkpoint") as file:
            yield file
        return
    with explaining_reads(path, "checkpoint"):
        if path not in files:
            files[path] = path.open("rb")
        yield files[path]
