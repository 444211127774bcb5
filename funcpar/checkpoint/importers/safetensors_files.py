"""Reads a safetensors file, or the folder of them in which Hugging Face stores one model.

The `HuggingFaceStorageReader` of `torch.distributed.checkpoint` is not used. It reads every safetensors file
in the folder, whatever the index says, and so misses a lost one. And it maps whole files into memory, where
all that a rank has touched stays resident until the file is closed.
"""

import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from funcpar.checkpoint.chunks import cut, make_chunk
from funcpar.checkpoint.extents import Extent, damaged
from funcpar.checkpoint.reader import ExtentReader
from funcpar.core.files import reading
from funcpar.errors import FileError

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NUMBERED_FILE = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})\.safetensors")


class SafetensorsReader(ExtentReader):
    """Reads safetensors files. It lists each tensor as chunks, so that a rank reads only what it needs."""

    files: list[Path]
    """The model's files, which `read_metadata` sets. There are none in a folder without safetensors."""
    notes: dict[str, str]
    """The files' free-form metadata, in which safetensors names the tied tensors that it left out."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self.files = [self.path] if self.path.is_file() else _files_in(self.path)
        self.notes = {}
        metadata = Metadata({}, storage_data={})
        file_of: dict[str, Path] = {}
        for file in self.files:
            header, data_start = _read_header(file)
            self.notes |= header.pop("__metadata__", None) or {}
            for name, description in header.items():
                if file_of.setdefault(name, file) != file:
                    raise FileError(
                        f"Both {file_of[name]} and {file} hold {name!r}. Give the path of one file."
                    )
                _add_tensor(metadata, name, description, file, data_start)
        return metadata

    def decode_chunk(
        self, data: bytes, index: MetadataIndex, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).view(shape)


def _files_in(folder: Path) -> list[Path]:
    """Returns the files of the folder's model. A missing one is listed too, so that an error names it."""
    single_file = folder / "model.safetensors"
    if single_file.exists():
        return [single_file]
    indexes = list(folder.glob("*.safetensors.index.json"))
    if indexes:
        index = next((index for index in indexes if index.name.startswith("model.s")), indexes[0])
        return [folder / name for name in _names_in_index(index)]
    names = {file.name for file in folder.glob("*.safetensors")}
    for name in list(names):
        names.update(_numbered_series(name))
    return [folder / name for name in sorted(names)]


def _numbered_series(file_name: str) -> list[str]:
    """Returns all the names in the series of one such as `model-00001-of-00003.safetensors`."""
    match = _NUMBERED_FILE.fullmatch(file_name)
    if match is None:
        return []
    stem, number, count = match.groups()
    if int(number) == 0:  # this series does not count from 1
        return []
    return [f"{stem}-{each:0{len(number)}}-of-{count}.safetensors" for each in range(1, int(count) + 1)]


def _names_in_index(index: Path) -> list[str]:
    with reading(index, "checkpoint") as file:
        data = file.read()
    try:
        names = sorted(set(json.loads(data)["weight_map"].values()))
        if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it must list files within its folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(index, f"is truncated or is no index of safetensors files ({error})") from error
    return names


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns a file's header, and the offset at which its tensors' data starts."""
    with reading(path, "checkpoint") as file:
        try:
            with safetensors.safe_open(path, "numpy"):  # only for its check of the header
                header_length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_length))
        except safetensors.SafetensorError as error:
            if zipfile.is_zipfile(file):
                raise FileError(
                    f"{path} is a zip archive, as torch.save writes. Read it with torch.load. funcpar.load "
                    "takes the folder that funcpar.save wrote, or a safetensors file."
                ) from error
            raise damaged(path, f"is truncated or is not a safetensors file ({error})") from error
        return header, file.tell()


def _add_tensor(
    metadata: Metadata, name: str, description: dict[str, Any], file: Path, data_start: int
) -> None:
    """Lists a tensor as chunks that follow each other in its file. `description` is from the header."""
    dtype = _DTYPES.get(description["dtype"])
    if dtype is None:
        raise FileError(
            f"{name!r} in {file} is {description['dtype']}, which funcpar cannot read. Use other weights."
        )
    shape = torch.Size(description["shape"])
    chunks = list(cut(make_chunk([0] * len(shape), shape), dtype.itemsize)) if shape.numel() else []
    metadata.state_dict_metadata[name] = TensorStorageMetadata(TensorProperties(dtype), shape, chunks)
    offset = data_start + description["data_offsets"][0]
    for chunk in chunks:
        length = math.prod(chunk.sizes) * dtype.itemsize
        metadata.storage_data[MetadataIndex(name, chunk.offsets)] = Extent(file, offset, length)
        offset += length
