"""Walks a saved tree and the caller's `like` side by side, and names the place where they differ."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from funcpar.checkpoint.load_planner import read_pickle
from funcpar.checkpoint.optimizers import is_fresh_state_dict, like_for_state_dict
from funcpar.checkpoint.reader import SavedPickle, SavedTensor, key_as_saved
from funcpar.checkpoint.trees import Keys, has_leaf, is_sequence, items_of, show_path, with_items
from funcpar.core.meta import show_type
from funcpar.errors import ArgumentError, MismatchError


@dataclass(frozen=True)
class Matcher:
    """Builds the result of a load: the saved values, in the containers and the layouts that `like` has."""

    path: Path
    get_tensor: Callable[[SavedTensor, Tensor | None, str], Any]
    """Takes a saved tensor, its counterpart in `like` and a name for errors, and gives the result."""
    is_distributed: bool
    """Whether `like` holds a DTensor."""

    def match(self, saved: Any, like: Any) -> Any:
        """Returns the result. At the top level `like` may leave out parts, though not a model's tensors."""
        if not (isinstance(saved, Mapping) and isinstance(like, Mapping) and like):
            return self._match_node(saved, like, ())
        is_flat = all(items_of(item) is None for item in saved.values())
        needs_every_tensor = is_flat and has_leaf(like, Tensor)
        keys_as_text = {str(key) for key in like}
        left_out = set()
        for key, item in saved.items():
            is_wanted = key in like or key in keys_as_text
            if not is_wanted and not (needs_every_tensor and isinstance(item, SavedTensor)):
                left_out.add(key)
        return self._match_container(saved, like, (), left_out)

    def _match_node(self, saved: Any, like: Any, keys: Keys) -> Any:
        if isinstance(like, Optimizer):
            like = like_for_state_dict(like, saved, lambda fault: self._mismatch(keys, fault))
        if isinstance(like, Tensor):
            return self._match_tensor(saved, like, keys)
        if has_leaf(like, Tensor | Optimizer) or _is_users_container(like, saved):
            return self._match_container(saved, like, keys)
        self._refuse_fresh_optimizer_state(saved, like, keys)
        return self._read_as_saved(saved)

    def _match_tensor(self, saved: Any, like: Tensor, keys: Keys) -> Any:
        if not isinstance(saved, SavedTensor):
            raise self._mismatch(keys, f"is a tensor, but is {_show_kind(saved)}")
        wanted, found = show_type(like.dtype, like.shape), show_type(saved.dtype, saved.shape)
        fault = f"is {wanted}, but {saved.name!r} is {found}"
        if like.shape != saved.shape:
            raise self._mismatch(keys, fault)
        if like.dtype != saved.dtype and not _may_convert(saved, like.dtype):
            raise self._mismatch(keys, fault, "Load it in the saved dtype, and convert it afterwards")
        return self.get_tensor(saved, like, show_path("like", keys))

    def _match_container(self, saved: Any, like: Any, keys: Keys, left_out: Collection[Any] = ()) -> Any:
        """Matches item by item. The saved items under the keys `left_out` are neither needed nor read."""
        like_items, saved_items = items_of(like) or {}, items_of(saved)
        if saved_items is None:
            raise self._mismatch(keys, f"is {_show_kind(like)}, but is {_show_kind(saved)}")
        if is_sequence(like) and is_sequence(saved) and len(like) != len(saved):
            raise self._mismatch(keys, f"has {len(like)} items, but has {len(saved)}")
        if hasattr(like, "_fields") and getattr(saved, "_fields", like._fields) != like._fields:
            raise self._mismatch(keys, f"has the fields {like._fields}, but has {saved._fields}")
        if is_fresh_state_dict(like):
            self._refuse_fresh_optimizer_state(saved, like, keys)

        self._require_keys(saved_items, like_items, keys)
        saved_key_of = {key: key_as_saved(key, saved_items) for key in like_items}
        settled_keys = {*saved_key_of.values(), *left_out}
        unmatched = {key: item for key, item in saved_items.items() if key not in settled_keys}
        for key, item in unmatched.items():
            if has_leaf(item, SavedTensor) or not isinstance(like, dict):
                fix = "Check the model's configuration, or add that key with None to load it whole"
                raise self._mismatch(keys, f"lacks {key!r}, which it has", fix)

        items = {}
        for key, item in like_items.items():
            items[key] = self._match_node(saved_items.get(saved_key_of[key], item), item, (*keys, key))
        for key, item in unmatched.items():
            items[key] = self._read_as_saved(item)
        return with_items(like, items)

    def _require_keys(self, saved: Mapping[Any, Any], like: Mapping[Any, Any], keys: Keys) -> None:
        """Raises if `like` has a key that `saved` lacks. PyTorch's `save` drops empty dicts, so they pass."""
        for key, item in like.items():
            if key_as_saved(key, saved) not in saved and items_of(item) != {}:
                fix = f"There it has {_show_some_keys(saved)}. Check the path"
                raise self._mismatch((*keys, key), "is not", fix)

    def _read_as_saved(self, saved: Any) -> Any:
        """Returns a part for which `like` gives no layouts. Its tensors come back whole."""
        if isinstance(saved, SavedTensor):
            return self.get_tensor(saved, None, saved.name)
        if isinstance(saved, SavedPickle):
            return read_pickle(saved)
        items = items_of(saved)
        if items is None or not has_leaf(saved, SavedTensor | SavedPickle):
            return saved
        return with_items(saved, {key: self._read_as_saved(item) for key, item in items.items()})

    def _refuse_fresh_optimizer_state(self, saved: Any, like: Any, keys: Keys) -> None:
        """Raises if an optimizer's state would come back whole, beside parameters that are DTensors."""
        if not self.is_distributed or not isinstance(saved, Mapping | list | tuple):
            return
        if is_fresh_state_dict(like) and isinstance(saved, Mapping) and saved.get("state"):
            raise ArgumentError(
                f"{show_path('like', keys)} is the state dict of an optimizer that has yet to step, so it "
                "shows no layouts. Put the optimizer itself there."
            )
        saved_items = items_of(saved) or {}
        for key, item in (items_of(like) or {}).items():
            self._refuse_fresh_optimizer_state(saved_items.get(key), item, (*keys, key))

    def _mismatch(
        self, keys: Keys, fault: str, fix: str = "Check the path, and the model's configuration"
    ) -> MismatchError:
        return MismatchError(f"{show_path('like', keys)} {fault} in the checkpoint {self.path}. {fix}.")


def _may_convert(saved: SavedTensor, dtype: torch.dtype) -> bool:
    """Returns whether a tensor may load into another dtype. 8-bit floats are quantised, and need scales."""
    is_ordinary_float = saved.dtype.is_floating_point and saved.dtype.itemsize > 1
    return saved.may_change_precision and is_ordinary_float and dtype.is_floating_point


def _is_users_container(like: Any, saved: Any) -> bool:
    """Returns whether `like` is a container of the user's own class, which the checkpoint cannot supply."""
    is_builtin = (is_sequence(like) or isinstance(like, Mapping)) and not hasattr(like, "_fields")
    return not is_builtin and items_of(like) is not None and items_of(saved) is not None


def _show_kind(node: Any) -> str:
    return "a tensor" if isinstance(node, SavedTensor) else f"a {type(node).__name__}"


def _show_some_keys(items: Mapping[Any, Any]) -> str:
    shown = [repr(key) for key in list(items)[:3]]
    if len(items) > 3:
        shown.append("...")
    return ", ".join(shown) or "nothing"
