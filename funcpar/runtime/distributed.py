"""Real ranks: this process's program, with its collectives on `torch.distributed`."""

import contextlib
import functools
import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of, world_timeout
from funcpar._torch.memory import without_base
from funcpar.core.layout import Layout, Piece, replicated
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.errors import ArgumentError, RankError
from funcpar.ir.schedule import SavedSchedule
from funcpar.lower import lower_route
from funcpar.rules.reshard import Exchange, route
from funcpar.runtime.agreement import MIDWAY
from funcpar.runtime.dtensors import covers_world, dtensor_maker, layout_of
from funcpar.runtime.link import Link, Planned
from funcpar.runtime.origins import require_same
from funcpar.runtime.ranks import CallHeader, Key, Pieces, Program, T, nothing
from funcpar.runtime.world import world_agreement

_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, "RealRanks"]] = weakref.WeakKeyDictionary()


def real_ranks(mesh: Mesh) -> "RealRanks":
    """Equal meshes share their process groups."""
    assert dist.group.WORLD is not None
    made = _made.setdefault(dist.group.WORLD, {})
    if (key := (mesh.axis_names, mesh.grid, mesh.device, mesh.device_mesh)) not in made:
        made[key] = RealRanks(mesh)
    return made[key]


def ranks_with_axes(axes: dict[str, int], device_type: str) -> "RealRanks":
    """Any ranks with these axes. It is a collective only if there are none yet."""
    for (names, grid, device, _), ranks in _live().items():
        if (names, grid, device.type) == (tuple(axes), tuple(axes.values()), device_type):
            return ranks
    return real_ranks(Mesh(device=device_type, simulate=False, **axes))  # type: ignore[arg-type]


def ranks_on(mesh: DeviceMesh) -> "RealRanks":
    """The ranks that made a DTensor on this mesh. It is a collective only if funcpar has not met the mesh."""
    known = (ranks for ranks in _live().values() if ranks.device_mesh is mesh)
    return next(known, None) or real_ranks(as_mesh(mesh))


def _live() -> dict[Any, "RealRanks"]:
    if dist.group.WORLD is None:
        raise RankError(
            "The other ranks hold pieces of this tensor, but the process group is gone. Call funcpar.gather "
            "before destroy_process_group."
        )
    return _made.get(dist.group.WORLD, {})


def whole(x: DTensor) -> Tensor:
    """`x.full_tensor()`, which lacks some dtypes and, in PyTorch 2.11, strided splits. It still serves other
    meshes and placements, and values that may be differentiated. Unless `x` is replicated, every rank must
    call this, or it raises on all."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if _is_replicated(x) and not is_tracked:
        return local_of(x).detach()
    with gathering([("a tensor", x)]):
        grid = tuple(x.device_mesh.shape)
        ours = _spans_world(x) and covers_world(x.device_mesh, grid)
        if not ours or (layout := layout_of(x, grid)) is None or is_tracked:
            return _full_tensor(x)
        reshard = ranks_on(x.device_mesh).reshard(Meta.of(x), layout, replicated(x.ndim))
        return reshard(local_of(x).detach())


@contextlib.contextmanager
def gathering(tensors: Sequence[tuple[str, DTensor]]) -> Iterator[None]:
    """Goes around the gathering of these named tensors, once all ranks are found to have the same ones."""
    tensors = [(name, x) for name, x in tensors if _needs_all_ranks(x)]
    if not tensors:
        yield
        return
    agreement = world_agreement()
    is_checked = agreement.is_in_call  # by the call that this is a part of
    with agreement.together(last_activity=None):
        if not is_checked:
            require_same(agreement, "gathering or reading a split tensor", "gathers", tensors)
        yield


def _is_replicated(x: DTensor) -> bool:
    return all(placement.is_replicate() for placement in x.placements)


def _spans_world(x: DTensor) -> bool:
    return x.device_mesh.size() == dist.get_world_size()


def _needs_all_ranks(x: DTensor) -> bool:
    """A tensor on a part of the world is a matter for those ranks alone."""
    return _spans_world(x) and not _is_replicated(x)


def _full_tensor(x: DTensor) -> Tensor:
    if not _needs_all_ranks(x):
        return x.full_tensor()
    agreement = world_agreement()
    agreement.check_in(f"gathering a tensor of shape {list(x.shape)}")
    with agreement.connections.noticing_lost_ranks():
        return x.full_tensor()


def _new_device_mesh(mesh: Mesh) -> DeviceMesh:
    """Older releases put NCCL under a CUDA mesh even in a world of gloo, whose ranks may share a card."""
    on_gloo = mesh.device.type == "cuda" and "cuda:gloo" in dist.get_backend_config()
    backends: Any = dict.fromkeys(mesh.axis_names, "gloo") if on_gloo else None
    return init_device_mesh(
        mesh.device.type, mesh.grid, mesh_dim_names=mesh.axis_names, backend_override=backends
    )


class RealRanks:
    def __init__(self, mesh: Mesh) -> None:
        self.grid, self.coordinates = mesh.grid, [mesh.position()]
        if mesh.device.type == "cuda":  # the user may have started the group without
            torch.cuda.set_device(mesh.device)
        self.agreement = world_agreement()
        # Making a process group waits for all ranks, and cannot tell what they do instead.
        self.agreement.pool(f"making its first call on {mesh} with {mesh.device.type} tensors")
        self.device_mesh = mesh.device_mesh or _new_device_mesh(mesh)
        self._given = mesh.device_mesh is not None
        self._groups = {(tuple(range(len(self.grid))), "cpu"): self.agreement.connections.world}
        self._hardware = self.agreement.share(mesh.hardware)[0]  # routes must not differ between hosts
        self.reshard = functools.lru_cache(maxsize=1024)(self._reshard)

    @property
    def call_number(self) -> int:
        return self.agreement.call_number

    def settle(self) -> None:
        self.agreement.settle()

    def group(self, axes: tuple[int, ...], device: str) -> dist.ProcessGroup:
        """The ranks that differ from this one only along `axes`. All ranks must ask at the same point."""
        if (axes, device) not in self._groups:
            self.agreement.pool(f"making the process groups for the axes {axes} of a mesh {self.grid}")
            self._groups[axes, device] = self._find_group(axes, device)
            self.agreement.connections.watch(self._groups[axes, device])
        return self._groups[axes, device]

    def _find_group(self, axes: tuple[int, ...], device: str) -> dist.ProcessGroup:
        """One that exists, if any serves, or else a new one."""
        size = math.prod(self.grid[axis] for axis in axes)
        served = f"{device}:" in dist.get_backend_config()
        if served and size == dist.get_world_size():
            return cast(dist.ProcessGroup, dist.group.WORLD)
        if served and len(axes) == 1 and self._given and device == self.device_mesh.device_type:
            return self.device_mesh.get_group(axes[0])
        ranks = self.device_mesh.mesh.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size)
        backend = None if served else "gloo"
        group, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), world_timeout(), backend=backend)
        return cast(dist.ProcessGroup, group)

    def agree(
        self, header: CallHeader | Exception, search: Callable[[], SavedSchedule]
    ) -> tuple[Key, SavedSchedule | None]:
        return self.agreement.before_call(header, search)

    def call(
        self,
        header: CallHeader | Exception,
        search: Callable[[], SavedSchedule],
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        return self.agreement.call(header, search, run)

    def load(self, programs: list[fx.Graph], activity: str = MIDWAY) -> Program:
        planned: list[Planned | None] = []
        for node in programs[0].nodes:
            if node.op == "call_method" and node.target == "start":
                call, sent = Exchange(*node.args[1]), node.meta["sent"]
                planned.append(Planned(call, sent, self.group(call.axes, sent.device.type)))
            elif node.op == "call_method" and node.target == "commit":
                planned.append(None)
        forward = fx.GraphModule(torch.nn.Module(), programs[0]).forward

        def run(inputs: list[Pieces], on_commit: Callable[[], None] = nothing) -> list[Pieces]:
            agreement = self.agreement
            if not agreement.is_in_call:
                with agreement.together():
                    return run(inputs, on_commit)
            link, box = Link(planned, agreement, activity, on_commit), [pieces[0] for pieces in inputs]
            inputs.clear()
            try:
                outputs = forward(link, box)
            except BaseException as error:
                box.clear()  # after an out-of-memory error, there must be room to tell the other ranks
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                link.finish()
            agreement.is_unsettled = True
            return [[x] for x in outputs]

        return run

    def _reshard(self, meta: Meta, source: Layout, target: Layout) -> Callable[[Tensor], Tensor]:
        if source == target:
            return lambda piece: piece
        steps = route(meta, source, target, self.grid, self._hardware)
        graph = lower_route(steps, meta, self.grid, self.coordinates[0])
        if not any(node.op == "call_method" and node.target == "start" for node in graph.nodes):
            forward = fx.GraphModule(torch.nn.Module(), graph).forward  # one rank may do this alone
            return lambda piece: forward(None, [piece])[0]
        program = self.load([graph], f"moving the pieces of a tensor of shape {list(meta.shape)}")
        return lambda piece: program([[piece]])[0][0]

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        take = Piece(meta.shape, layout, self.grid, self.coordinates[0]).take
        if not isinstance(x, DTensor):
            return lambda x: [to_device(take(x), meta.device)]
        if (brought := layout_of(x, self.grid)) is None:
            return lambda x: [take(_full_tensor(cast(DTensor, x))).to(meta.device)]
        if brought == layout and local_of(x).device == meta.device:
            return lambda x: [local_of(x)]
        reshard = self.reshard(meta, brought, layout)
        return lambda x: [reshard(to_device(local_of(x), meta.device))]

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        if not meta.ndim:
            return lambda pieces: without_base(pieces[0])
        return dtensor_maker(meta.shape, meta.dtype, layout, self.device_mesh, strides)

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        from funcpar.runtime.split.mirrors import note_writes  # it needs this module

        held: Layout | None = replicated(meta.ndim)
        local = target
        if isinstance(target, DTensor):
            held, local = layout_of(target, self.grid), local_of(target)
        if held is None:
            raise ArgumentError("The function changes a partial DTensor in place. Redistribute it first.")
        new = self.reshard(meta, layout, held)(pieces[0])
        self.settle()
        local.copy_(new)
        note_writes([target])
        if target.is_cuda and local is target:
            self.agreement.on_cards.trust(target)
