"""Puts a module's parameters and buffers on real ranks. This module imports DTensor."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from funcpar.layout import replicated, storable
from funcpar.mesh import Mesh
from funcpar.runtime.distributed import RealRanks, real_ranks, whole
from funcpar.runtime.dtensors import covers_world, layout_of
from funcpar.spec import P, resolve
from funcpar.transform.forms import laid_out
from funcpar.transform.optimizers import REPLACED, watch_optimizers


def distribute(module: nn.Module, mesh: Mesh, specs: dict[str, P]) -> None:
    """Replaces each parameter by rank 0's as a DTensor, and each buffer by rank 0's whole.

    The other ranks' may be meta tensors. If rank 0's is, so is the new one.
    """
    ranks, places = real_ranks(mesh), defaultdict(list)
    for name, x in _named_state(module):
        places[id(x)].append(name)
    missing = ranks.agreement.share({name for name, x in _named_state(module) if x.is_meta})[0]
    for first, *tied in places.values():  # one at a time, so that each whole tensor is freed at once
        old = getattr(*_owner(module, first))
        new = old.detach()
        if not isinstance(new, DTensor):
            new = torch.empty_like(new, device="meta") if first in missing else _rank_0s(new, mesh, ranks)
        if first in specs:
            shape = tuple(old.shape)
            layout = resolve(specs[first], shape, mesh._names, mesh._grid, first).layout
            new = laid_out(new, storable(shape, layout, mesh._grid), ranks.device_mesh)
            new = nn.Parameter(new, old.requires_grad)
            vars(new).update(vars(old) | vars(new))  # libraries mark parameters with attributes
            REPLACED[old] = first
        elif isinstance(new, DTensor):
            new = whole(new)
        for name in (first, *tied):
            setattr(*_owner(module, name), new)
    module.register_load_state_dict_pre_hook(_lay_out_loaded)
    watch_optimizers()


def _named_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def _rank_0s(x: Tensor, mesh: Mesh, ranks: RealRanks) -> Tensor:
    group = ranks.group(tuple(range(len(ranks.grid))), mesh.device.type)
    shared = torch.empty(x.shape, dtype=x.dtype, device=mesh.device)
    if group.rank() == 0:
        shared.copy_(x)
    if shared.numel():
        with ranks.agreement.connections.noticing_lost_ranks():
            dist.broadcast(shared.view(-1).view(torch.uint8), 0, group)
    return shared


def _lay_out_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take whole tensors, and DTensors in other layouts."""
    for name, held in _named_state(module):
        given = state.get(prefix + name)
        if not isinstance(given, Tensor) or given.shape != held.shape or _form(given) == _form(held):
            continue
        new: Any = given.detach()
        if not isinstance(held, DTensor):
            state[prefix + name] = whole(new)
            continue
        grid = tuple(held.device_mesh.shape)
        if isinstance(new, DTensor) and not covers_world(new.device_mesh, grid):
            new = whole(new)
        state[prefix + name] = laid_out(new, layout_of(held, grid) or replicated(held.ndim), held.device_mesh)


def _form(x: Tensor) -> Any:
    return isinstance(x, DTensor) and (x.device_mesh, x.placements)
