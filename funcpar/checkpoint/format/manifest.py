"""Writes and reads the manifest, a JSON file with what a checkpoint's `.metadata` has no place for.

It has the format's version, the outline of the saved tree, and checksums of itself, of `.metadata` and of
every chunk.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from funcpar.checkpoint.extents import damaged
from funcpar.core.files import file_text, read_file

VERSION = 1
_MAX_BYTES = 1 << 31


class Manifest(NamedTuple):
    outline: Any
    """The tree as JSON. It numbers the tensors in the order in which `.metadata` lists them."""
    metadata_checksum: int
    chunk_checksums: list[list[int | None]]
    """The checksums of each entry's chunks, both in the order of `.metadata`."""


def manifest_text(manifest: Manifest) -> str:
    body = {
        "tree": manifest.outline,
        "metadata": manifest.metadata_checksum,
        "chunks": manifest.chunk_checksums,
    }
    return file_text("checkpoint", VERSION, {**body, "checksum": _checksum(body)})


def read_manifest(path: Path) -> Manifest:
    body = read_file(path, "checkpoint", VERSION, _MAX_BYTES)
    recorded_checksum = body.pop("checksum", None)
    if recorded_checksum != _checksum(body):
        raise damaged(path, "is corrupted: it does not match its checksum")
    return Manifest(body["tree"], body["metadata"], body["chunks"])


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body).encode())
