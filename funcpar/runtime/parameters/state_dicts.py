"""Lets a sharded module load any state dict that all ranks agree on. This module imports DTensor."""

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
from funcpar.runtime.distributed import whole
from funcpar.runtime.dtensors import covers_world, layout_of
from funcpar.runtime.redistribute import laid_out
from funcpar.runtime.world import world_agreement

_last_load = threading.local()
"""The `missing_keys` and the `prefix` of the last state dict that was prepared."""


def watch_loads(module: nn.Module) -> None:
    """A submodule may be loaded by itself, so each gets the hook."""
    for each in module.modules():
        has_parameters = next(each.parameters(), None) is not None
        takes_hooks = not isinstance(each, torch.jit.ScriptModule)
        if has_parameters and takes_hooks and not has_load_hook(each, _prepare):
            each.register_load_state_dict_pre_hook(_prepare)


def check_same_on_all_ranks(values: Mapping[str, Any], subject: str) -> None:
    """Raises on every rank unless all have these names, and the same tensors under them.

    `subject` is what they are, such as "a state dict".
    """
    agreement = world_agreement()
    with agreement.together(None):
        entries = frozenset((name, _summary(x)) for name, x in values.items())
        versions = agreement.pool(f"loading {subject}", [("entries", entries)])["entries"]
    differing = [name for name, _ in frozenset.union(*versions) - frozenset.intersection(*versions)]
    if differing:
        raise RankError(
            f"The ranks were given different values for '{min(differing)}' in {subject}, but a plain "
            "tensor is one global value. Load the same file on every rank, or use funcpar.load."
        )


def _summary(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return None
    if isinstance(x, DTensor):
        is_whole = all(placement.is_replicate() for placement in x.placements)
        return tuple(x.shape), repr(x.placements), _summary(local_of(x)) if is_whole else None
    has_bytes = not x.is_meta and x.layout == torch.strided and not x.is_quantized
    return tuple(x.shape), str(x.dtype), checksum(x.detach()) if has_bytes else None


def laid_out_like(x: Tensor, held: Tensor) -> Tensor:
    """`x` as a whole tensor if `held` is one, and otherwise in its layout."""
    if has_form_of(x, held):
        return x
    new: Any = x.detach()
    if not isinstance(held, DTensor):
        return whole(new)
    grid = tuple(held.device_mesh.shape)
    if isinstance(new, DTensor) and not covers_world(new.device_mesh, grid):
        new = whole(new)
    return laid_out(new, layout_of(held, grid) or replicated(held.ndim), held.device_mesh)


def has_form_of(x: Tensor, held: Tensor) -> bool:
    if isinstance(x, DTensor) and isinstance(held, DTensor):
        return x.placements == held.placements and x.device_mesh == held.device_mesh
    return not isinstance(x, DTensor) and not isinstance(held, DTensor)


def _prepare(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: Any,
    *_: Any,
) -> None:
    """Compares the ranks' state dicts, and gives each tensor the form of the one that it is for."""
    # One `load_state_dict` passes one list to all submodules, of which the outermost has done the work.
    if getattr(_last_load, "missing_keys", None) is missing_keys and prefix.startswith(_last_load.prefix):
        return
    _last_load.missing_keys, _last_load.prefix = missing_keys, prefix
    held: dict[str, Tensor] = dict(module.named_parameters(prefix[:-1], remove_duplicate=False))
    held.update(module.named_buffers(prefix[:-1], remove_duplicate=False))
    given = {name: state[name] for name in held if isinstance(state.get(name), Tensor)}
    if any(isinstance(x, DTensor) for x in held.values()):
        check_same_on_all_ranks(given, "a state dict")

    made: dict[Hashable, Tensor] = {}  # with assign=True, entries that share memory must go on sharing it
    for name, x in given.items():
        if x.shape != held[name].shape or has_form_of(x, held[name]):
            continue
        is_plain = type(x) in (Tensor, nn.Parameter) and not x.is_meta and x.layout == torch.strided
        key = (x.data_ptr(), x.shape, x.stride(), x.dtype) if is_plain else id(x)
        if key not in made or not has_form_of(made[key], held[name]):
            made[key] = laid_out_like(x, held[name])
        state[name] = made[key]
