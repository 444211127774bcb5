"""Loads transformers' files into a model, so that each rank reads and holds only its pieces."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from funcpar.checkpoint import load
from funcpar.core.files import PathLike

_BYTES_AT_ONCE = 1 << 30
"""How much of the whole model is read at a time. `load` makes new tensors, which are then copied."""


def without_adapters(model: Any) -> Any:
    """The model that PEFT has wrapped, or else `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@torch.no_grad()
def load_into(tensors: Mapping[str, Tensor], folder: PathLike) -> None:
    """Overwrites each tensor with the one of that name in the folder's safetensors files."""
    for group in _groups(tensors):
        for name, value in load(folder, like=group).items():
            group[name].copy_(value)


def _groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Tied tensors stay in one group, since the files hold only one of their names."""
    tied: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        tied[id(tensor)][name] = tensor
    group: dict[str, Tensor] = {}
    for names in tied.values():
        group |= names
        if sum(x.numel() * x.element_size() for x in group.values()) >= _BYTES_AT_ONCE:
            yield group
            group = {}
    if group:
        yield group
