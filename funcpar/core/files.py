"""Reads and writes funcpar's versioned JSON files. Nothing in a file is ever executed."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from funcpar.core.units import show_bytes
from funcpar.errors import ArgumentTypeError, FileError, MissingFileError

PathLike = str | os.PathLike[str]


def as_path(path: Any) -> Path:
    """Returns a user's path as a `Path`, or raises if it is no path to a file."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"The path must be a string or a Path, but it is {path!r}.")
    if "://" in os.fspath(path):
        raise FileError(f"{path} is a URL, but funcpar reads and writes only files. Mount it, or copy it.")
    return Path(path).expanduser()


def file_text(kind: str, version: int, body: dict[str, Any], indent: int | None = None) -> str:
    """Returns the text of a file of this kind, such as "plan", with its format and version before the
    body."""
    whole = {"format": f"funcpar-{kind}", "version": version, **body}
    return json.dumps(whole, indent=indent, allow_nan=False) + "\n"


@contextlib.contextmanager
def reading(path: PathLike, kind: str) -> Iterator[BinaryIO]:
    """Opens a file of this kind to read bytes. The system's errors in the block become a `FileError`."""
    with explaining_reads(path, kind), as_path(path).open("rb") as file:
        yield file


@contextlib.contextmanager
def explaining_reads(path: PathLike, kind: str) -> Iterator[None]:
    """Turns the system's errors in the block into a `FileError` about this file."""
    try:
        yield
    except OSError as error:
        kind_of_error = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind_of_error(
            f"Cannot read the {kind} file {path}: {error.strerror}. Check the path."
        ) from error


def write_file(
    path: PathLike, kind: str, version: int, body: dict[str, Any], indent: int | None = None
) -> None:
    """Writes a versioned JSON file atomically: if that fails, whatever was at `path` is still there."""
    target = as_path(path).resolve()
    text = file_text(kind, version, body, indent)
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise FileError(
            f"Cannot write the {kind} file {path}: {error.strerror}. Choose another path."
        ) from error


def read_file(path: PathLike, kind: str, version: int, limit: int) -> dict[str, Any]:
    """Returns a file's fields other than its format and version."""
    _, body = read_versioned_file(path, kind, version, limit)
    return body


def read_versioned_file(path: PathLike, kind: str, version: int, limit: int) -> tuple[int, dict[str, Any]]:
    """Returns a file's version, and its fields other than that and its format.

    The file must be of this kind, of `version` or an older one, and of at most `limit` bytes.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            keys = [key for key, _ in pairs]
            raise FileError(f"The {kind} file {path} gives {max(keys, key=keys.count)!r} twice. Keep one.")
        return found

    with reading(path, kind) as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe reports a size of 0, so the length of what is read is checked too.
        data = b"" if size > limit else file.read((size or limit) + 1)
    if size > limit or len(data) > limit:
        raise FileError(
            f"{path} is over {show_bytes(limit)}, the limit for a {kind} file. Check that it is one."
        )
    try:
        body = json.loads(data, object_pairs_hook=unique)
    except FileError:
        raise
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"The {kind} file {path} is truncated or is not JSON ({error}). Mend it, or save it again."
        ) from None
    if not isinstance(body, dict) or body.pop("format", None) != f"funcpar-{kind}":
        raise FileError(f'{path} is not a {kind} file: it lacks "format": "funcpar-{kind}".')
    found = body.pop("version", None)
    if type(found) is not int or found < 1:
        raise FileError(
            f'The {kind} file {path} needs a whole "version", such as {version}, but has {found!r}.'
        )
    if found > version:
        raise FileError(
            f"The {kind} file {path} has version {found}, which is newer than {version}. Upgrade funcpar."
        )
    return found, body
