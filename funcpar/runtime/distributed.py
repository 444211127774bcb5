"""Runs sharded calls on real ranks, where a split argument or result is a DTensor, and gathers DTensors."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar._torch.memory import without_base
from funcpar.core.layout import Layout, Piece, replicated
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.errors import ArgumentError
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime.communicator import Communicator, communicator_of, communicator_on
from funcpar.runtime.dtensors import covers_world, is_replicated, layout_of
from funcpar.runtime.matching_pieces import require_same_tensors
from funcpar.runtime.ranks import CallHeader, FindSchedule, Key, Pieces, Program, T
from funcpar.runtime.split.makers import dtensor_maker
from funcpar.runtime.split.mirrors import note_writes
from funcpar.runtime.world import world_agreement, world_handshake


class RealRanks:
    """Implements `Ranks`, whose methods are documented there, for the one rank that this process is."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.grid = communicator.grid
        self.coordinates = [communicator.coordinate]
        self.device_mesh = communicator.device_mesh
        self.agreement = communicator.agreement
        self.reshard = communicator.reshard
        self._handshake = world_handshake()

    @property
    def call_number(self) -> int:
        return self._handshake.call_number

    def settle(self) -> None:
        self.agreement.settle()

    def agree(self, header: CallHeader | Exception, search: FindSchedule) -> tuple[Key, SavedSchedule | None]:
        return self._handshake.agree(header, search)

    def call(
        self,
        header: CallHeader | Exception,
        search: FindSchedule,
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        return self._handshake.call(header, search, run)

    def load(self, programs: list[fx.Graph]) -> Program:
        return self.communicator.load(programs[0])

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        take_piece = Piece(meta.shape, layout, self.grid, self.communicator.coordinate).take
        if not isinstance(x, DTensor):
            return lambda x: [to_device(take_piece(x), meta.device)]
        incoming_layout = layout_of(x, self.grid)
        if incoming_layout is None:
            return lambda x: [take_piece(_gather_with_pytorch(cast(DTensor, x))).to(meta.device)]
        if incoming_layout == layout and local_of(x).device == meta.device:
            return lambda x: [local_of(x)]
        reshard = self.reshard(meta, incoming_layout, layout)
        return lambda x: [reshard(to_device(local_of(x), meta.device))]

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        if meta.ndim == 0:  # a loss or a counter comes back as a plain tensor
            return lambda pieces: without_base(pieces[0])
        return dtensor_maker(meta.shape, meta.dtype, layout, self.device_mesh, strides)

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        if isinstance(target, DTensor):
            local, target_layout = local_of(target), layout_of(target, self.grid)
        else:
            local, target_layout = target, replicated(meta.ndim)
        if target_layout is None:
            raise ArgumentError("The function changes a partial DTensor in place. Redistribute it first.")
        new_piece = self.reshard(meta, layout, target_layout)(pieces[0])
        self.settle()
        local.copy_(new_piece)
        note_writes([target])
        if target.is_cuda and not isinstance(target, DTensor):
            self.agreement.gpu_checksums.trust(target)


_ranks_by_world: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Communicator, RealRanks]]"
_ranks_by_world = weakref.WeakKeyDictionary()


def real_ranks(mesh: Mesh) -> RealRanks:
    """Returns the same object for equal meshes. The first call for a mesh needs every rank."""
    communicator = communicator_of(mesh)
    assert dist.group.WORLD is not None
    known = _ranks_by_world.setdefault(dist.group.WORLD, {})
    if communicator not in known:
        known[communicator] = RealRanks(communicator)
    return known[communicator]


def whole(x: DTensor) -> Tensor:
    """Gathers a DTensor. Unless it is replicated, every rank must call this, or it raises on all.

    `DTensor.full_tensor` lacks some dtypes and, in PyTorch 2.11, strided splits. So it is used only for what
    funcpar's reshards cannot do: other meshes, partial values, and values that may be differentiated.
    """
    needs_autograd = x.requires_grad and torch.is_grad_enabled()
    if is_replicated(x) and not needs_autograd:
        return local_of(x).detach()
    with gathering([("a tensor", x)]):
        grid = tuple(x.device_mesh.shape)
        layout = layout_of(x, grid) if _spans_world(x) and covers_world(x.device_mesh, grid) else None
        if layout is None or needs_autograd:
            return _gather_with_pytorch(x)
        reshard = communicator_on(x.device_mesh).reshard(Meta.of(x), layout, replicated(x.ndim))
        return reshard(local_of(x).detach())


@contextlib.contextmanager
def gathering(tensors: Sequence[tuple[str, DTensor]]) -> Iterator[None]:
    """Encloses the gathering of these named tensors. It first checks that all ranks have the same ones."""
    tensors = [(name, x) for name, x in tensors if _needs_all_ranks(x)]
    if not tensors:
        yield
        return
    agreement = world_agreement()
    is_checked_by_outer_call = agreement.is_in_call
    with agreement.together(last_activity=None):
        if not is_checked_by_outer_call:
            require_same_tensors(agreement, "gathering or reading a split tensor", "gathers", tensors)
        yield


def _spans_world(x: DTensor) -> bool:
    return x.device_mesh.size() == dist.get_world_size()


def _needs_all_ranks(x: DTensor) -> bool:
    """Returns whether gathering `x` involves every rank. One on a sub-mesh involves only those ranks."""
    return _spans_world(x) and not is_replicated(x)


def _gather_with_pytorch(x: DTensor) -> Tensor:
    if not _needs_all_ranks(x):
        return x.full_tensor()
    agreement = world_agreement()
    agreement.check_in(f"gathering a tensor of shape {list(x.shape)}")
    with agreement.connections.noticing_lost_ranks():
        return x.full_tensor()
