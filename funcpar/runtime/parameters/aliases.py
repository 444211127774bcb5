"""Finds the parameters of a module that share memory with other tensors."""

import gc
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcpar._torch.tracing import is_transformed


class Aliases(NamedTuple):
    same_as: dict[str, str]
    """For a parameter that has the very elements of an earlier one, that one's name. Their pieces can share
    memory in turn. `a.weight.data = b.weight.data` and `load_state_dict(assign=True)` make these."""
    overlapping: set[str]
    """The parameters that share memory in another way, such as with `self.top = self.weight[:2]`. Only a
    whole tensor can."""


def find_aliases(module: nn.Module) -> Aliases:
    names = {id(x): name for name, x in module.named_parameters()}
    tensors = {id(x): x for x in (*module.parameters(), *_attributes(module)) if _has_memory(x)}
    by_storage = defaultdict(list)
    for x in tensors.values():
        by_storage[x.device, x.untyped_storage().data_ptr()].append(x)

    aliases = Aliases({}, set())
    for group in by_storage.values():
        # Parameters come first. Many may lie side by side in one storage, such as a file's.
        for at, x in enumerate(each for each in group if id(each) in names):
            for other in (each for each in group[at + 1 :] if _overlap(x, each)):
                if id(other) in names and _elements(x) == _elements(other):
                    aliases.same_as.setdefault(names[id(other)], names[id(x)])
                else:
                    aliases.overlapping.update(names[id(each)] for each in (x, other) if id(each) in names)
    return aliases


def twins_elsewhere(module: nn.Module) -> dict[str, list[weakref.ref[nn.Parameter]]]:
    """For parameters of the module, by name, those outside it that have the very same elements."""
    own = {id(x) for x in module.parameters()}
    names = {_elements(x): name for name, x in module.named_parameters() if _has_memory(x)}
    twins = defaultdict(list)
    for x in gc.get_objects():
        if type(x) is nn.Parameter and id(x) not in own and _has_memory(x) and _elements(x) in names:
            twins[names[_elements(x)]].append(weakref.ref(x))
    return twins


def _attributes(module: nn.Module) -> list[Any]:
    """All that the module and its submodules hold, also within lists, tuples and dicts."""
    found: list[Any] = [vars(each) for each in module.modules()]
    opened = set()
    for x in found:
        if isinstance(x, dict | list | tuple) and id(x) not in opened:
            opened.add(id(x))
            found += x.values() if isinstance(x, dict) else x
    return found


def _has_memory(x: object) -> bool:
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or is_transformed(x)) and x.numel() > 0


def _elements(x: Tensor) -> tuple[object, ...]:
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.data_ptr() >= _end(b) or b.data_ptr() >= _end(a):
        return False
    if a.dtype != b.dtype or (a.is_contiguous() and b.is_contiguous()):
        return True
    # Blocks of columns of one matrix interleave without sharing an element.
    marks = torch.zeros(a.untyped_storage().nbytes() // a.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _end(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.data_ptr() + (last + 1) * x.itemsize
