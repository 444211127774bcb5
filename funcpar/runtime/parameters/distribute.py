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
from funcpar.runtime.communicator import communicator_of
from funcpar.runtime.dtensors import layout_of
from funcpar.runtime.origins import mark_parameters
from funcpar.runtime.parameters.aliases import Aliases, aliases_outside, find_aliases
from funcpar.runtime.parameters.optimizers import watch_optimizers
from funcpar.runtime.parameters.references import ReplacedObject, repoint
from funcpar.runtime.parameters.replaced import hand_over
from funcpar.runtime.parameters.state_dicts import laid_out_like, watch_loads
from funcpar.runtime.redistribute import distributed_as, whole

_ACTIVITY = "laying out a module's parameters"


class _Rank0Module(NamedTuple):
    """What the other ranks must know of rank 0's module. A tensor with several names goes by its first."""

    meta_tensors: set[str]
    with_gradient: set[str]
    aliases: Aliases


class _ReceivedTensor(NamedTuple):
    """The new value of a parameter or a buffer, before it is put into the module."""

    value: Tensor
    gradient: Tensor | None


@torch.inference_mode(False)  # or the new parameters could never be trained
def distribute(module: nn.Module, mesh: Mesh, specs: dict[str, P]) -> None:
    """Replaces each parameter by rank 0's as a DTensor, and gives each buffer rank 0's value.

    `specs` has one for each parameter. The other ranks' tensors may be meta tensors; if rank 0's is, so is
    the new one. Whatever pointed at an old parameter then points at the new.
    """
    distributor = _ModuleDistributor(module, mesh, specs)
    try:
        with communicator_of(mesh).agreement.together(_ACTIVITY):
            distributor.share_description()
            for name in distributor.all_names:
                distributor.receive(name)
        for name in distributor.all_names:
            distributor.install(name)
    finally:
        repoint(distributor.replacements)
    mark_parameters(module)
    watch_loads(module)
    watch_optimizers()


class _ModuleDistributor:
    """Receives rank 0's value of each of a module's tensors, and then installs them.

    The module changes only once every value has arrived, so a failure leaves it as it was. The exception is a
    parameter on a GPU, which is replaced at once: the GPU may have no room for the model beside its pieces.
    """

    def __init__(self, module: nn.Module, mesh: Mesh, specs: dict[str, P]) -> None:
        self._module = module
        self._mesh = mesh
        self._specs = specs
        self._communicator = communicator_of(mesh)
        names_by_id = defaultdict(list)
        for name, tensor in _parameters_and_buffers(module):
            names_by_id[id(tensor)].append(name)
        self.all_names = {names[0]: names for names in names_by_id.values()}
        """Maps each tensor's first name to all of its names."""
        self._outside_aliases = aliases_outside(module)
        self._received: dict[str, _ReceivedTensor] = {}
        self.replacements: list[ReplacedObject] = []
        """Each old tensor that has left the module, with the one that took its place."""

    def share_description(self) -> None:
        """Tells every rank which of rank 0's tensors have no data, have gradients, or share memory."""
        tensors = {name: self._current(name) for name in self.all_names}
        local = _Rank0Module(
            meta_tensors={name for name, x in tensors.items() if x.is_meta},
            with_gradient={name for name, x in tensors.items() if name in self._specs and x.grad is not None},
            aliases=find_aliases(self._module),
        )
        self._rank_0 = self._communicator.agreement.share(local)[0]

    def receive(self, name: str) -> None:
        """Gets a tensor's new value and gradient."""
        old, aliases = self._current(name), self._rank_0.aliases
        becomes_dtensor = name in self._specs and name not in aliases.overlapping
        layout = self._layout(aliases.same_as.get(name, name)) if becomes_dtensor else None
        if isinstance(old, DTensor) and layout and layout_of(old, self._mesh.grid) == layout:
            return  # another sharded module shares it, and has laid it out already

        is_meta = name in self._rank_0.meta_tensors
        original = aliases.same_as.get(name)
        if original is None:
            value = self._from_rank_0(old.detach(), old, layout, is_meta)
        elif original in self._received:
            value = self._received[original].value
        else:
            value = self._current(original)
        gradient = None
        if name in self._rank_0.with_gradient:
            gradient = self._from_rank_0(old.grad, old, layout, is_meta)
        self._received[name] = _ReceivedTensor(value.detach(), gradient)
        if old.is_cuda and becomes_dtensor:
            self.install(name)

    def install(self, name: str) -> None:
        """Puts a received value into the module, unless it is there already."""
        if name not in self._received:
            return
        old = self._current(name)
        new, gradient = self._received.pop(name)
        is_parameter = name in self._specs
        if type(old) in (Tensor, nn.Parameter) and type(new) is Tensor and old.is_meta == new.is_meta:
            _overwrite(old, new)
            if is_parameter:
                old.grad = gradient
            return
        if is_parameter:
            for reference in self._outside_aliases.get(name, ()):
                if (alias := reference()) is not None:
                    self._replace_parameter(alias, new.detach(), alias.grad, name)
            new = self._replace_parameter(old, new, gradient, name)
        else:
            self.replacements.append(ReplacedObject(weakref.ref(old), new))
        for each_name in self.all_names[name]:
            owner, attribute = _owner_of(self._module, each_name)
            setattr(owner, attribute, new)

    def _replace_parameter(
        self, old: Tensor, value: Tensor, gradient: Tensor | None, name: str
    ) -> nn.Parameter:
        new = nn.Parameter(value, old.requires_grad)
        new.grad = None if gradient is None else laid_out_like(gradient, new)
        self.replacements += hand_over(old, new, name)
        self.replacements.append(ReplacedObject(weakref.ref(old), new))
        return new

    def _current(self, name: str) -> Tensor:
        owner, attribute = _owner_of(self._module, name)
        return getattr(owner, attribute)

    def _layout(self, name: str) -> Layout:
        mesh, shape = self._mesh, tuple(self._current(name).shape)
        layout = resolve(self._specs[name], shape, mesh.axis_names, mesh.grid, name).layout
        return storable(shape, layout, mesh.grid)

    def _from_rank_0(self, x: Tensor | None, like: Tensor, layout: Layout | None, is_meta: bool) -> Tensor:
        """Returns rank 0's `x` in the layout, or as a plain tensor if that is None.

        Other ranks may have no `x`, so `like` gives the shape and dtype. A DTensor is one value already.
        """
        device_mesh = self._communicator.device_mesh
        if isinstance(x, DTensor):
            return whole(x) if layout is None else distributed_as(x, layout, device_mesh)
        value = torch.empty_like(like, device="meta") if is_meta else self._broadcast(x, like)
        return value if layout is None else distributed_as(value, layout, device_mesh)

    def _broadcast(self, x: Any, like: Tensor) -> Tensor:
        communicator, device = self._communicator, self._mesh.device
        group = communicator.group(communicator.all_axes, device.type)
        value = torch.empty(like.shape, dtype=like.dtype, device=device)
        if group.rank() == 0:
            value.copy_(x.to_dense())
        communicator.agreement.pool(_ACTIVITY)  # no rank may wait for one that has run out of memory
        if value.numel():
            with communicator.agreement.connections.noticing_lost_ranks():
                dist.broadcast(value.view(-1).view(torch.uint8), 0, group)
        return value


def _overwrite(old: Tensor, new: Tensor) -> None:
    """Gives a plain tensor a new value, in its own memory where it can, since views of it must follow."""
    is_expanded = any(size > 1 and stride == 0 for size, stride in zip(old.shape, old.stride()))
    if old.device != new.device or is_expanded or old.is_inference():
        old.data = new
    elif not old.is_meta and not torch.equal(old, new):  # the memory may be that of a read-only file
        old.data.copy_(new)


def _parameters_and_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the submodule that holds the tensor with this dotted name, and its attribute there."""
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute
