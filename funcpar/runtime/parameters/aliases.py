"""Finds the parameters of a module that share memory with other tensors."""

import gc
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcpar._torch.tracing import is_transformed
from funcpar.core.layout import memory_span


class Aliases(NamedTuple):
    """The parameters of a module that share memory, by name."""

    same_as: dict[str, str]
    """Maps a parameter that has exactly the elements of an earlier one to that one. Their pieces can share
    memory too. `a.weight.data = b.weight.data` and `load_state_dict(assign=True)` make such pairs."""
    overlapping: set[str]
    """The parameters that share memory in any other way, such as with `self.top = self.weight[:2]`. They
    must stay whole."""


def find_aliases(module: nn.Module) -> Aliases:
    """Compares the module's parameters with each other, and with the other tensors that it holds."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    tensors = {id(x): x for x in (*module.parameters(), *_attributes(module)) if _has_memory(x)}
    tensors_by_storage = defaultdict(list)
    for tensor in tensors.values():
        tensors_by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(tensor)

    aliases = Aliases(same_as={}, overlapping=set())
    for group in tensors_by_storage.values():
        for position, parameter in enumerate(group):
            if id(parameter) not in names:  # the parameters come first in each group
                break
            for other in group[position + 1 :]:
                # Many tensors may lie side by side in one storage, such as a file's.
                if not _overlap(parameter, other):
                    continue
                if id(other) not in names:
                    aliases.overlapping.add(names[id(parameter)])
                elif _elements_key(parameter) == _elements_key(other):
                    aliases.same_as.setdefault(names[id(other)], names[id(parameter)])
                else:
                    aliases.overlapping.update([names[id(parameter)], names[id(other)]])
    return aliases


def aliases_outside(module: nn.Module) -> dict[str, list[weakref.ref[nn.Parameter]]]:
    """Returns, for each of the module's parameters by name, those outside it with exactly its elements."""
    ids_inside = {id(parameter) for parameter in module.parameters()}
    names = {_elements_key(x): name for name, x in module.named_parameters() if _has_memory(x)}
    found = defaultdict(list)
    for candidate in gc.get_objects():
        if type(candidate) is nn.Parameter and id(candidate) not in ids_inside and _has_memory(candidate):
            key = _elements_key(candidate)
            if key in names:
                found[names[key]].append(weakref.ref(candidate))
    return found


def _attributes(module: nn.Module) -> list[Any]:
    """Returns all that the module and its submodules hold, also within lists, tuples and dicts."""
    found: list[Any] = [vars(submodule) for submodule in module.modules()]
    opened_ids = set()
    for value in found:  # the list grows as containers are opened
        if isinstance(value, dict | list | tuple) and id(value) not in opened_ids:
            opened_ids.add(id(value))
            found.extend(value.values() if isinstance(value, dict) else value)
    return found


def _has_memory(x: object) -> bool:
    """Returns whether `x` is an ordinary dense tensor with at least one element at a real address."""
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or is_transformed(x)) and x.numel() > 0


def _elements_key(x: Tensor) -> tuple[object, ...]:
    """Returns a key that is equal for two tensors that show the same memory in the same way."""
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors on one storage have an element in common."""
    if first.data_ptr() >= _end_address(second) or second.data_ptr() >= _end_address(first):
        return False
    if first.dtype != second.dtype or (first.is_contiguous() and second.is_contiguous()):
        return True
    # Blocks of columns of one matrix interleave without sharing an element.
    marks = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _end_address(x: Tensor) -> int:
    return x.data_ptr() + memory_span(x) * x.itemsize
