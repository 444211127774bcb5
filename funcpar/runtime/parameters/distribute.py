"""Puts a module's parameters and buffers on real ranks. This module imports DTensor."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from funcpar.core.layout import Layout, storable
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, resolve
from funcpar.runtime.distributed import real_ranks, whole
from funcpar.runtime.dtensors import layout_of
from funcpar.runtime.origins import mark_parameters
from funcpar.runtime.parameters.aliases import Aliases, find_aliases, twins_elsewhere
from funcpar.runtime.parameters.optimizers import watch_optimizers
from funcpar.runtime.parameters.references import Pair, repoint
from funcpar.runtime.parameters.replaced import succeed
from funcpar.runtime.parameters.state_dicts import laid_out_like, watch_loads
from funcpar.runtime.redistribute import laid_out

_ACTIVITY = "laying out a module's parameters"


class _Source(NamedTuple):
    """What the other ranks must know of rank 0's module. Tensors go by their first names."""

    without_data: set[str]
    with_gradient: set[str]
    aliases: Aliases


@torch.inference_mode(False)  # or the new parameters could never be trained
def distribute(module: nn.Module, mesh: Mesh, specs: dict[str, P]) -> None:
    """Replaces each parameter by rank 0's as a DTensor, and gives each buffer rank 0's value.

    The other ranks' may be meta tensors. If rank 0's is, so is the new one. Whatever pointed at an old
    parameter then points at the new.
    """
    distribution = _Distribution(module, mesh, specs)
    try:
        with real_ranks(mesh).agreement.together(_ACTIVITY):
            distribution.hear_from_rank_0()
            for name in distribution.names:
                distribution.receive(name)
        for name in distribution.names:
            distribution.install(name)
    finally:
        repoint(distribution.replaced)
    mark_parameters(module)
    watch_loads(module)
    watch_optimizers()


class _Distribution:
    """The module changes only once every value has arrived, so a failure leaves it as it was. The exception
    is a parameter on a GPU, which goes at once: a card may have no room for the model beside its pieces."""

    def __init__(self, module: nn.Module, mesh: Mesh, specs: dict[str, P]) -> None:
        self._module, self._mesh, self._specs, self._ranks = module, mesh, specs, real_ranks(mesh)
        places = defaultdict(list)
        for name, x in _named_state(module):
            places[id(x)].append(name)
        self.names = {names[0]: names for names in places.values()}
        """All the names of each tensor, under its first."""
        self._twins = twins_elsewhere(module)
        self._received: dict[str, tuple[Tensor, Tensor | None]] = {}
        self.replaced: list[Pair] = []
        """Each old tensor that has left the module, and its successor."""

    def hear_from_rank_0(self) -> None:
        held = {name: self._held(name) for name in self.names}
        mine = _Source(
            {name for name, x in held.items() if x.is_meta},
            {name for name, x in held.items() if name in self._specs and x.grad is not None},
            find_aliases(self._module),
        )
        self._source = self._ranks.agreement.share(mine)[0]

    def receive(self, name: str) -> None:
        """Gets a tensor's new value and gradient."""
        old, aliases = self._held(name), self._source.aliases
        is_split = name in self._specs and name not in aliases.overlapping
        layout = self._layout(aliases.same_as.get(name, name)) if is_split else None
        if isinstance(old, DTensor) and layout and layout_of(old, self._mesh.grid) == layout:
            return  # another sharded module has it too
        if original := aliases.same_as.get(name):
            value = self._received[original][0] if original in self._received else self._held(original)
        else:
            value = self._rank_0s(old, old.detach(), layout, name in self._source.without_data)
        gradient = None
        if name in self._source.with_gradient:
            gradient = self._rank_0s(old, old.grad, layout, name in self._source.without_data)
        self._received[name] = value.detach(), gradient
        if old.is_cuda and is_split:
            self.install(name)

    def install(self, name: str) -> None:
        if name not in self._received:
            return
        old, (new, gradient) = self._held(name), self._received.pop(name)
        if type(old) in (Tensor, nn.Parameter) and type(new) is Tensor and old.is_meta == new.is_meta:
            _overwrite(old, new)
            if name in self._specs:
                old.grad = gradient
            return
        if name in self._specs:
            twins = (twin for each in self._twins.get(name, ()) if (twin := each()) is not None)
            for twin in twins:
                self._succeed(twin, new.detach(), twin.grad, name)
            new = self._succeed(old, new, gradient, name)
        else:
            self.replaced.append((weakref.ref(old), new))
        for each in self.names[name]:
            setattr(*_owner(self._module, each), new)

    def _succeed(self, old: Tensor, value: Tensor, gradient: Tensor | None, name: str) -> nn.Parameter:
        new = nn.Parameter(value, old.requires_grad)
        new.grad = None if gradient is None else laid_out_like(gradient, new)
        self.replaced += [*succeed(old, new, name), (weakref.ref(old), new)]
        return new

    def _held(self, name: str) -> Tensor:
        return getattr(*_owner(self._module, name))

    def _layout(self, name: str) -> Layout:
        mesh, shape = self._mesh, tuple(self._held(name).shape)
        return storable(
            shape, resolve(self._specs[name], shape, mesh.axis_names, mesh.grid, name).layout, mesh.grid
        )

    def _rank_0s(self, like: Tensor, x: Tensor | None, layout: Layout | None, is_meta: bool) -> Tensor:
        """Rank 0's `x`, in the layout, or else whole. A DTensor is one value already."""
        if isinstance(x, DTensor):
            return whole(x) if layout is None else laid_out(x, layout, self._ranks.device_mesh)
        shared = torch.empty_like(like, device="meta") if is_meta else self._broadcast(like, x)
        return shared if layout is None else laid_out(shared, layout, self._ranks.device_mesh)

    def _broadcast(self, like: Tensor, x: Any) -> Tensor:
        device = self._mesh.device
        group = self._ranks.group(tuple(range(len(self._ranks.grid))), device.type)
        shared = torch.empty(like.shape, dtype=like.dtype, device=device)
        if group.rank() == 0:
            shared.copy_(x.to_dense())
        self._ranks.agreement.pool(_ACTIVITY)  # no rank may wait for one that has run out of memory
        if shared.numel():
            with self._ranks.agreement.connections.noticing_lost_ranks():
                dist.broadcast(shared.view(-1).view(torch.uint8), 0, group)
        return shared


def _overwrite(old: Tensor, new: Tensor) -> None:
    """Keeps the memory where it can, since views of it must follow."""
    is_expanded = any(size > 1 and stride == 0 for size, stride in zip(old.shape, old.stride()))
    if old.device != new.device or is_expanded or old.is_inference():
        old.data = new
    elif not old.is_meta and not torch.equal(old, new):  # the memory may be a read-only file's
        old.data.copy_(new)


def _named_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute
