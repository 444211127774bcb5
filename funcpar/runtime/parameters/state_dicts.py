"""Lets a sharded module load any state dict that is the same on all ranks. This module imports DTensor."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from funcpar._torch.parameters import has_load_hook
from funcpar._torch.wrappers import local_of
from funcpar.core.layout import replicated
from funcpar.errors import RankError
from funcpar.runtime.checksums import checksum
from funcpar.runtime.dtensors import covers_world, is_replicated, layout_of
from funcpar.runtime.redistribute import distributed_as, whole
from funcpar.runtime.world import world_agreement

_last_load = threading.local()
"""Holds the `missing_keys` and the `prefix` of the last state dict that this thread prepared."""


def watch_loads(module: nn.Module) -> None:
    """Hooks `load_state_dict` of the module and of each submodule, which may be loaded by itself."""
    for submodule in module.modules():
        has_parameters = next(submodule.parameters(), None) is not None
        takes_hooks = not isinstance(submodule, torch.jit.ScriptModule)
        if has_parameters and takes_hooks and not has_load_hook(submodule, _prepare):
            submodule.register_load_state_dict_pre_hook(_prepare)


def check_same_on_all_ranks(values: Mapping[str, Any], subject: str) -> None:
    """Raises on every rank unless all have these names, and the same tensors under them.

    `subject` says what the values are, such as "a state dict".
    """
    agreement = world_agreement()
    with agreement.together(last_activity=None):
        entries = frozenset((name, _summary(value)) for name, value in values.items())
        variants = agreement.pool(f"loading {subject}", [("entries", entries)])["entries"]
    not_on_all_ranks = frozenset.union(*variants) - frozenset.intersection(*variants)
    if not_on_all_ranks:
        name = min(name for name, _ in not_on_all_ranks)
        raise RankError(
            f"The ranks were given different values for '{name}' in {subject}, but a plain tensor is one "
            "global value. Load the same file on every rank, or use funcpar.load."
        )


def _summary(value: Any) -> Hashable:
    """Returns what must be equal on all ranks about a value."""
    if not isinstance(value, Tensor):
        return None
    if isinstance(value, DTensor):
        contents = _summary(local_of(value)) if is_replicated(value) else None
        return tuple(value.shape), repr(value.placements), contents
    has_bytes = not value.is_meta and value.layout == torch.strided and not value.is_quantized
    return tuple(value.shape), str(value.dtype), checksum(value.detach()) if has_bytes else None


def laid_out_like(x: Tensor, target: Tensor) -> Tensor:
    """Returns `x` as a plain tensor if `target` is one, and otherwise as a DTensor in its layout."""
    if has_same_layout(x, target):
        return x
    value: Any = x.detach()
    if not isinstance(target, DTensor):
        return whole(value)
    grid = tuple(target.device_mesh.shape)
    if isinstance(value, DTensor) and not covers_world(value.device_mesh, grid):
        value = whole(value)
    return distributed_as(value, layout_of(target, grid) or replicated(target.ndim), target.device_mesh)


def has_same_layout(x: Tensor, target: Tensor) -> bool:
    """Returns whether both are plain tensors, or both are DTensors with one mesh and equal placements."""
    if isinstance(x, DTensor) and isinstance(target, DTensor):
        return x.placements == target.placements and x.device_mesh == target.device_mesh
    return not isinstance(x, DTensor) and not isinstance(target, DTensor)


def _prepare(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: Any,
    *_: Any,
) -> None:
    """Compares the ranks' state dicts, and gives each tensor the layout of the one that it is loaded into."""
    # One `load_state_dict` passes the same list to every submodule's hook. The outermost does all the work.
    if getattr(_last_load, "missing_keys", None) is missing_keys and prefix.startswith(_last_load.prefix):
        return
    _last_load.missing_keys = missing_keys
    _last_load.prefix = prefix

    module_name = prefix.removesuffix(".")
    targets: dict[str, Tensor] = dict(module.named_parameters(module_name, remove_duplicate=False))
    targets.update(module.named_buffers(module_name, remove_duplicate=False))
    given = {name: state[name] for name in targets if isinstance(state.get(name), Tensor)}
    if any(isinstance(target, DTensor) for target in targets.values()):
        check_same_on_all_ranks(given, "a state dict")

    # With assign=True, entries that share memory must go on sharing it.
    converted: dict[Hashable, Tensor] = {}
    for name, value in given.items():
        target = targets[name]
        if value.shape != target.shape or has_same_layout(value, target):
            continue
        key = _memory_key(value)
        if key not in converted or not has_same_layout(converted[key], target):
            converted[key] = laid_out_like(value, target)
        state[name] = converted[key]


def _memory_key(x: Tensor) -> Hashable:
    """Returns a key that is equal for tensors that show the same memory in the same way."""
    has_address = type(x) in (Tensor, nn.Parameter) and not x.is_meta and x.layout == torch.strided
    return (x.data_ptr(), x.shape, x.stride(), x.dtype) if has_address else id(x)
