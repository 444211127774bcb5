"""Runs sharded calls on real ranks, where a split argument or result is a DTensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar._torch.memory import without_base
from funcpar.core.layout import Coordinate, Layout, replicated
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.errors import ArgumentError
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime import redistribute
from funcpar.runtime.communicator import Communicator, communicator_of
from funcpar.runtime.dtensors import layout_of
from funcpar.runtime.handshake import Handshake
from funcpar.runtime.parameters.optimizers import watch_optimizers
from funcpar.runtime.ranks import CallHeader, FindSchedule, Key, Pieces, Program, T
from funcpar.runtime.split.makers import dtensor_maker
from funcpar.runtime.split.mirrors import note_writes
from funcpar.runtime.value_checks import PendingChecks
from funcpar.runtime.world import world_handshake


@dataclass(frozen=True)
class RealRanks:
    """Implements `Ranks`, whose methods are documented there, for the one rank that this process is."""

    communicator: Communicator
    _handshake: Handshake

    @property
    def coordinates(self) -> list[Coordinate]:
        return [self.communicator.coordinate]

    @property
    def call_number(self) -> int:
        return self._handshake.call_number

    @property
    def checks(self) -> PendingChecks:
        return self.communicator.agreement.checks

    def raise_failed_check(self) -> None:
        if self.checks.first_failure():  # the others hear of it in their next exchange
            self.communicator.agreement.check_in()

    def settle(self) -> None:
        self.communicator.agreement.settle()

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
        return redistribute.splitter(x, self.communicator, meta, layout)

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        if meta.ndim == 0:  # a loss or a counter comes back as a plain tensor
            return lambda pieces: without_base(pieces[0])
        return dtensor_maker(meta.shape, meta.dtype, layout, self.communicator.device_mesh, strides)

    def joiner_like(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Pieces], Tensor]:
        watch_optimizers()  # `x` may be an optimizer's parameter, even if it is no sharded module's
        return redistribute.joiner_like(x, self.communicator, meta, layout)

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        if isinstance(target, DTensor):
            local, target_layout = local_of(target), layout_of(target, self.communicator.grid)
        else:
            local, target_layout = target, replicated(meta.ndim)
        if target_layout is None:
            raise ArgumentError("The function changes a partial DTensor in place. Redistribute it first.")
        new_piece = self.communicator.reshard(meta, layout, target_layout)(pieces[0])
        self.settle()
        local.copy_(new_piece)
        note_writes([target])
        if target.is_cuda and not isinstance(target, DTensor):
            self.communicator.agreement.gpu_checksums.trust(target)


def real_ranks(mesh: Mesh) -> RealRanks:
    """Returns equal objects for equal meshes. The first call for a mesh needs every rank."""
    return RealRanks(communicator_of(mesh), world_handshake())
