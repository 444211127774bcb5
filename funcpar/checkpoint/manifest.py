"""The manifest: what `.metadata` cannot say. It holds the version, the tree's outline and the checksums."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

from funcpar.checkpoint.folder import manifest_file, save_id_of
from funcpar.checkpoint.metadata import METADATA, Contents, extents_of, unpickled
from funcpar.checkpoint.open_files import opened
from funcpar.checkpoint.outline import decode
from funcpar.checkpoint.stored import Extent, Stored, damaged, read_extent
from funcpar.core.files import file_text, read_file, reading

VERSION = 1
_LIMIT = 1 << 31


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body).encode())


def manifest_text(contents: Contents, metadata: bytes, outline: Any) -> str:
    """The outline numbers the tensors in the order of `contents`."""
    checksums = [[extent.checksum for extent in extents_of(entry)] for entry in contents.entries.values()]
    body = {"tree": outline, "metadata": zlib.crc32(metadata), "chunks": checksums}
    return file_text("checkpoint", VERSION, {**body, "checksum": _checksum(body)})


def read_checkpoint(folder: Path) -> tuple[Any, int]:
    """The saved tree, with a `Stored` for each tensor, and a number that tells one save from another."""
    with reading(folder / METADATA, "checkpoint") as file:
        metadata = file.read()
    contents, mark = unpickled(metadata, folder), zlib.crc32(metadata)
    save_id = next(filter(None, map(save_id_of, [*contents.file_names, f"{contents.save_id}.json"])), None)
    if save_id is None:
        check_lengths(contents)
        return _nested(contents, folder), mark

    path = manifest_file(folder, save_id)
    body = read_file(path, "checkpoint", VERSION, _LIMIT)
    if body.pop("checksum", None) != _checksum(body):
        raise damaged(path, "is corrupted: it does not match its checksum")
    if body["metadata"] != mark:
        raise damaged(folder / METADATA, "is corrupted: it does not match its checksum")
    check_lengths(contents)
    tensors = []
    for (name, entry), checksums in zip(contents.entries.items(), body["chunks"], strict=True):
        if isinstance(entry, Extent):  # only PyTorch's tools use it, but damage should not go unnoticed
            read_extent(entry._replace(checksum=checksums[0]), name)
        else:
            pairs = zip(entry.chunks, checksums, strict=True)
            chunks = tuple((box, extent._replace(checksum=checksum)) for (box, extent), checksum in pairs)
            tensors.append(dataclasses.replace(entry, chunks=chunks))
    return decode(body["tree"], tensors.__getitem__), mark


def check_lengths(contents: Contents) -> None:
    """Finds a missing or truncated file at once, whichever rank would have read it."""
    sizes: dict[Path, int] = {}
    for name, entry in contents.entries.items():
        for path, offset, length, _ in extents_of(entry):
            if path not in sizes:
                with opened(path) as file:
                    sizes[path] = os.fstat(file.fileno()).st_size
            if offset + length > sizes[path]:
                raise damaged(path, f"is truncated: it ends before {name!r} does")


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A Python value that PyTorch's own `save` wrote. It is read only if it is asked for."""

    name: str
    extent: Extent


def _nested(contents: Contents, folder: Path) -> Any:
    """The tree of a checkpoint that has no manifest. Its steps are strings in dicts and integers in lists."""

    def closed(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and all(isinstance(step, int) for step in node):
            return [closed(node.get(at, {})) for at in range(max(node) + 1)]
        return {step: closed(item) for step, item in node.items()}

    root: dict[Any, Any] = {}
    try:
        for name, entry in contents.entries.items():
            *above, last = contents.steps.get(name, (name,))
            node = root
            for step in above:
                node = node.setdefault(step, {})
            node[last] = entry if isinstance(entry, Stored) else Pickled(name, entry)
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(folder / METADATA, "is corrupted: its names form no tree") from error
    return closed(root)
