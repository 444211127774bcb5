"""Finds the tensors in a Hugging Face checkpoint's safetensors files, under the names that `like` has."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from funcpar.checkpoint.boxes import cut, whole_box
from funcpar.checkpoint.pieces import identity
from funcpar.checkpoint.stored import Extent, Stored, damaged
from funcpar.checkpoint.trees import holds, items_of, leaves_of, shown
from funcpar.core.files import reading
from funcpar.errors import FileError, MismatchError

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
_OLD_ENDINGS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
"""What published files still call the parameters of layer norm and weight norm."""
_NUMBERED = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})\.safetensors")


def files_in(folder: Path) -> list[Path]:
    """The safetensors files of the folder's model; none if it has none."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda x: not x.name.startswith("model.s"))
    if indexes:
        return [folder / name for name in _indexed(indexes[0])]
    names = {file.name for file in folder.glob("*.safetensors")}
    for match in filter(None, map(_NUMBERED.fullmatch, list(names))):  # so that a missing one is named
        stem, number, count = match.groups()
        if int(number):
            names |= {f"{stem}-{at + 1:0{len(number)}}-of-{count}.safetensors" for at in range(int(count))}
    return [folder / name for name in sorted(names)]


def _indexed(index: Path) -> list[str]:
    with reading(index, "checkpoint") as file:
        data = file.read()
    try:
        names = sorted(set(json.loads(data)["weight_map"].values()))
        if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it must list files within its folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(index, f"is truncated or is no index of safetensors files ({error})") from error
    return names


def read_headers(files: list[Path]) -> tuple[dict[str, Stored], dict[str, str]]:
    """Every tensor, and the files' notes, in which safetensors names the tied tensors that it left out."""
    tensors: dict[str, Stored] = {}
    homes: dict[str, Path] = {}
    notes: dict[str, str] = {}
    for path in files:
        with reading(path, "checkpoint") as file:
            try:
                # The library checks the header. Its slices map the whole file, and what a rank has touched
                # of it would stay resident, so the data is read from the offsets.
                with safetensors.safe_open(path, "numpy"):
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except safetensors.SafetensorError as error:
                raise damaged(path, f"is truncated or is not a safetensors file ({error})") from error
            start = file.tell()
        notes |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if homes.setdefault(name, path) != path:
                raise FileError(f"Both {homes[name]} and {path} hold {name!r}. Give the path of one file.")
            tensors[name] = _stored(name, entry, path, start)
    return tensors, notes


def _stored(name: str, entry: dict[str, Any], path: Path, start: int) -> Stored:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise FileError(
            f"{name!r} in {path} is {entry['dtype']}, which funcpar cannot read. Use other weights."
        )
    shape = tuple(entry["shape"])
    boxes = [box for box in cut(whole_box(shape), dtype.itemsize) if box.numel]
    lengths = [box.numel * dtype.itemsize for box in boxes]
    offsets = itertools.accumulate(lengths, initial=start + entry["data_offsets"][0])
    chunks = tuple((box, Extent(path, offset, n)) for box, offset, n in zip(boxes, offsets, lengths))
    return Stored(name, shape, dtype, chunks, raw=True)


def arranged(tensors: dict[str, Stored], notes: dict[str, str], like: Any, path: Path) -> Any:
    """The saved tensors in the structure of `like`, whose keys, joined by dots, are their names."""
    known = {name: tensors[kept] for name, kept in notes.items() if kept in tensors} | tensors
    for old, new in _OLD_ENDINGS.items():
        known = {name.removesuffix(old) + new: x for name, x in known.items() if name.endswith(old)} | known
    wanted = {keys: x for keys, x in leaves_of(like) if isinstance(x, Tensor)}
    names = {keys: ".".join(map(str, keys)) for keys in wanted}
    rename = _renaming(names.values(), known, path)
    found = {keys: known.get(rename(name)) or known.get(name) for keys, name in names.items()}
    tied: dict[Hashable, Stored] = {identity(wanted[keys]): x for keys, x in found.items() if x}
    found = {keys: x or tied.get(identity(wanted[keys])) for keys, x in found.items()}
    if missing := [keys for keys, x in found.items() if x is None]:
        listed = ", ".join(shown("like", keys) for keys in missing[:3])
        listed += f" and {len(missing) - 3} more" * (len(missing) > 3)
        raise MismatchError(
            f"The checkpoint {path} lacks {listed}. Its first tensor is {next(iter(tensors), None)!r}. Leave "
            "what is new, such as a task's head, out of `like`."
        )

    def arrange(node: Any, keys: tuple[Any, ...]) -> Any:
        if keys in found or not holds(node, Tensor):
            return found.get(keys, node)
        return {key: arrange(item, (*keys, key)) for key, item in (items_of(node) or {}).items()}

    return arrange(like, ())


def _renaming(names: Collection[str], known: Collection[str], path: Path) -> Callable[[str], str]:
    """A base model's names lack the prefix that they have in a model with a head. This adds or removes the
    one prefix under which most names are found."""

    def prefixes(of: Collection[str]) -> set[str]:
        return {name.partition(".")[0] + "." for name in of if "." in name}

    def renamed(name: str, removed: str, added: str) -> str:
        return added + name.removeprefix(removed)

    changes = [("", ""), *((x, "") for x in prefixes(names)), *(("", x) for x in prefixes(known))]
    scores = {change: sum(renamed(name, *change) in known for name in names) for change in changes}
    best = sorted(change for change in changes if scores[change] == max(scores.values()))
    if len(best) > 1 and best[0] != ("", ""):
        raise MismatchError(
            f"The names in `like` fit the checkpoint {path} under both {''.join(best[0])!r} and "
            f"{''.join(best[1])!r}. Give them the checkpoint's full names."
        )
    return lambda name: renamed(name, *best[0])
