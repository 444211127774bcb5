"""Finds the tensors of `like` among a Hugging Face model's pretrained weights, whose names may differ."""

from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.checkpoint.importers.safetensors_files import SafetensorsReader
from funcpar.checkpoint.pieces import tie_key
from funcpar.checkpoint.reader import SavedTensor, SavedTree, saved_entries
from funcpar.checkpoint.trees import Keys, has_leaf, items_of, leaves_of, show_path
from funcpar.errors import MismatchError

_RENAMED_ENDINGS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
"""The new name for each old one that published files still use in layer norm and weight norm."""


def open_pretrained(path: Path, like: Any) -> SavedTree | None:
    """Opens safetensors weights. If `like` holds tensors, the saved tree gets its structure."""
    reader = SafetensorsReader(path)
    reader.set_up_storage_reader(reader.read_metadata(), is_coordinator=False)
    if not reader.files:
        return None
    tree = saved_entries(reader, may_change_precision=True)
    if has_leaf(like, Tensor):
        tree = _in_structure_of(like, _find_tensors(like, tree, reader.notes, path), ())
    return SavedTree(tree, fingerprint=tuple(file.stat().st_size for file in reader.files))


def _find_tensors(
    like: Any, tensors: dict[str, SavedTensor], notes: dict[str, str], path: Path
) -> dict[Keys, SavedTensor]:
    """Returns the saved tensor for each one in `like`, whose keys, joined by dots, are its name."""
    saved_by_name = _with_other_names(tensors, notes)
    wanted = {keys: leaf for keys, leaf in leaves_of(like) if isinstance(leaf, Tensor)}
    names = {keys: ".".join(map(str, keys)) for keys in wanted}
    prefix_change = _best_prefix_change(names.values(), saved_by_name, path)

    found: dict[Keys, SavedTensor] = {}
    for keys, name in names.items():
        if saved := saved_by_name.get(prefix_change.apply(name)) or saved_by_name.get(name):
            found[keys] = saved
    # The files hold tied weights under only one of their names.
    found_by_tie: dict[Hashable, SavedTensor] = {
        tie_key(wanted[keys]): saved for keys, saved in found.items()
    }
    for keys, tensor in wanted.items():
        if keys not in found and (saved := found_by_tie.get(tie_key(tensor))):
            found[keys] = saved

    missing = [keys for keys in wanted if keys not in found]
    if missing:
        listed = ", ".join(show_path("like", keys) for keys in missing[:3])
        if len(missing) > 3:
            listed += f" and {len(missing) - 3} more"
        raise MismatchError(
            f"The checkpoint {path} lacks {listed}. Its first tensor is {next(iter(tensors), None)!r}. Leave "
            "what is new, such as a task's head, out of `like`."
        )
    return found


def _with_other_names(tensors: dict[str, SavedTensor], notes: dict[str, str]) -> dict[str, SavedTensor]:
    """Adds the names of the tied tensors that the files' notes mention, and today's names for old ones."""
    by_name = dict(tensors)
    for left_out, kept in notes.items():
        if kept in tensors:
            by_name.setdefault(left_out, tensors[kept])
    for old_ending, new_ending in _RENAMED_ENDINGS.items():
        for name, saved in list(by_name.items()):
            if name.endswith(old_ending):
                by_name.setdefault(name.removesuffix(old_ending) + new_ending, saved)
    return by_name


def _in_structure_of(like: Any, found: dict[Keys, SavedTensor], keys: Keys) -> Any:
    """Returns `like` as nested dicts, with each tensor replaced by the one that was found for it."""
    if keys in found:
        return found[keys]
    if not has_leaf(like, Tensor):
        return like
    items = items_of(like) or {}
    return {key: _in_structure_of(item, found, (*keys, key)) for key, item in items.items()}


class _PrefixChange(NamedTuple):
    """Turns a name in `like` into that in the files. A base model's names lack the prefix, such as
    `transformer.`, that they have in a model with a head."""

    removed: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.removed)


def _best_prefix_change(names: Collection[str], saved_names: Collection[str], path: Path) -> _PrefixChange:
    """Returns the change under which most names are found. Raises if two are best, and both change names."""
    no_change = _PrefixChange()
    changes = [no_change]
    changes += [_PrefixChange(removed=prefix) for prefix in _prefixes(names)]
    changes += [_PrefixChange(added=prefix) for prefix in _prefixes(saved_names)]
    scores = {}
    for change in changes:
        scores[change] = len([name for name in names if change.apply(name) in saved_names])
    best_score = max(scores.values())
    if scores[no_change] == best_score:
        return no_change
    best = sorted(change for change in changes if scores[change] == best_score)
    if len(best) > 1:
        first, second = (change.removed or change.added for change in best[:2])
        raise MismatchError(
            f"The names in `like` fit the checkpoint {path} under both {first!r} and {second!r}. Give them "
            "the checkpoint's full names."
        )
    return best[0]


def _prefixes(names: Collection[str]) -> set[str]:
    return {name.partition(".")[0] + "." for name in names if "." in name}
