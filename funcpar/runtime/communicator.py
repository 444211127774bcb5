"""Holds a real mesh's process groups, and runs programs and reshards of plain pieces on them."""

import functools
import math
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from funcpar._torch.dtensor import world_timeout
from funcpar.core.layout import Grid, Layout
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.errors import RankError
from funcpar.lower import lower_route
from funcpar.rules.reshard import route
from funcpar.runtime.agreement import MID_CALL
from funcpar.runtime.link import Link, ProgramCollective
from funcpar.runtime.ranks import Pieces, Program, nothing
from funcpar.runtime.world import world_agreement


class Communicator:
    """This rank's means to communicate over one mesh. Every rank must make it at the same point."""

    def __init__(self, mesh: Mesh) -> None:
        self.grid = mesh.grid
        self.coordinate = mesh.position()
        if mesh.device.type == "cuda":  # the user may have started the process group without setting it
            torch.cuda.set_device(mesh.device)
        self.agreement = world_agreement()
        # Making a process group waits for all ranks, and would hang if one did something else.
        self.agreement.pool(f"making its first call on {mesh} with {mesh.device.type} tensors")
        self.device_mesh = mesh.device_mesh or _new_device_mesh(mesh)
        self._is_users_device_mesh = mesh.device_mesh is not None
        self.all_axes = tuple(range(len(self.grid)))
        self._groups = {(self.all_axes, "cpu"): self.agreement.connections.world}
        self._hardware = self.agreement.share(mesh.hardware)[0]  # all ranks must pick the same routes
        self.reshard = functools.lru_cache(maxsize=1024)(self._reshard)

    def group(self, axes: tuple[int, ...], device_type: str) -> dist.ProcessGroup:
        """Returns the group of the ranks that differ from this one only along `axes`.

        Every rank must ask for a group at the same point the first time.
        """
        key = axes, device_type
        if key not in self._groups:
            self.agreement.pool(f"making the process groups for the axes {axes} of a mesh {self.grid}")
            self._groups[key] = self._find_or_make_group(axes, device_type)
            self.agreement.connections.watch(self._groups[key])
        return self._groups[key]

    def _find_or_make_group(self, axes: tuple[int, ...], device_type: str) -> dist.ProcessGroup:
        size = math.prod(self.grid[axis] for axis in axes)
        world_has_backend = f"{device_type}:" in dist.get_backend_config()
        if world_has_backend and size == dist.get_world_size():
            return cast(dist.ProcessGroup, dist.group.WORLD)
        user_has_groups = self._is_users_device_mesh and device_type == self.device_mesh.device_type
        if world_has_backend and user_has_groups and len(axes) == 1:
            return self.device_mesh.get_group(axes[0])
        last_dims = tuple(range(-len(axes), 0))
        ranks_by_group = self.device_mesh.mesh.movedim(axes, last_dims).reshape(-1, size).tolist()
        backend = None if world_has_backend else "gloo"
        group, _ = dist.new_subgroups_by_enumeration(ranks_by_group, world_timeout(), backend=backend)
        return cast(dist.ProcessGroup, group)

    def load(self, graph: fx.Graph, activity: str = MID_CALL) -> Program:
        """Makes this rank's lowered graph runnable, and makes the process groups that it needs.

        `activity` is what the other ranks must be doing when it runs, in words for an error.
        """
        collectives: list[ProgramCollective | None] = []
        entries: dict[int, int] = {}  # for each collective that depends on a size, its place in the table
        for node in graph.nodes:
            if _calls_link(node, "start"):
                if "entry" in node.meta:
                    entries[len(collectives)] = node.meta["entry"]
                transfer, sent = node.meta["transfer"], node.meta["sent"]
                group = self.group(transfer.axes, sent.device.type)
                collectives.append(ProgramCollective(transfer, sent, group))
            elif _calls_link(node, "commit"):
                collectives.append(None)
        forward = fx.GraphModule(torch.nn.Module(), graph).forward
        agreement = self.agreement

        def run(
            inputs: list[Pieces], on_commit: Callable[[], None] = nothing, tables: Sequence[list[Any]] = ()
        ) -> list[Pieces]:
            if not agreement.is_in_call:
                with agreement.together():
                    return run(inputs, on_commit, tables)
            sized = _with_sizes(collectives, entries, tables[0]) if entries else collectives
            link = Link(sized, agreement, activity, on_commit)
            local_inputs = [pieces[0] for pieces in inputs]
            inputs.clear()
            try:
                outputs = forward(link, local_inputs, *tables)
            except BaseException as error:
                # After an out-of-memory error, there must be room for the zeros that `finish` sends.
                local_inputs.clear()
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                link.finish()
            agreement.has_unconfirmed_results = True
            return [[output] for output in outputs]

        return run

    def _reshard(self, meta: Meta, source: Layout, target: Layout) -> Callable[[Tensor], Tensor]:
        """Returns the function that turns this rank's piece in `source` into its piece in `target`."""
        if source == target:
            return lambda piece: piece
        steps = route(meta, source, target, self.grid, self._hardware)
        graph = lower_route(steps, meta, self.grid, self.coordinate)
        if not any(_calls_link(node, "start") for node in graph.nodes):  # then one rank may run it alone
            forward = fx.GraphModule(torch.nn.Module(), graph).forward
            return lambda piece: forward(None, [piece])[0]
        program = self.load(graph, f"moving the pieces of a tensor of shape {list(meta.shape)}")

        def reshard(piece: Tensor) -> Tensor:
            [[result]] = program([[piece]])
            return result

        return reshard


def _with_sizes(
    collectives: Sequence[ProgramCollective | None], entries: dict[int, int], table: list[Any]
) -> list[ProgramCollective | None]:
    """Returns a program's collectives with the sizes that one call's table gives them."""
    sized = list(collectives)
    for position, entry in entries.items():
        collective = collectives[position]
        assert collective
        sized[position] = ProgramCollective(table[entry].transfer, table[entry].sent, collective.group)
    return sized


def _calls_link(node: fx.Node, method: str) -> bool:
    return node.op == "call_method" and node.target == method


def _new_device_mesh(mesh: Mesh) -> DeviceMesh:
    # Older releases of PyTorch would use NCCL even in a world of gloo, whose ranks may share a GPU.
    needs_gloo = mesh.device.type == "cuda" and "cuda:gloo" in dist.get_backend_config()
    backends: Any = dict.fromkeys(mesh.axis_names, "gloo") if needs_gloo else None
    return init_device_mesh(
        mesh.device.type, mesh.grid, mesh_dim_names=mesh.axis_names, backend_override=backends
    )


class _MeshKey(NamedTuple):
    """Meshes that are equal in these share one communicator, and so their process groups."""

    axis_names: tuple[str, ...]
    grid: Grid
    device: torch.device
    device_mesh: DeviceMesh | None


_communicators_by_world: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[_MeshKey, Communicator]] = (
    weakref.WeakKeyDictionary()
)


def communicator_of(mesh: Mesh) -> Communicator:
    """Returns a real mesh's communicator. The first call for a mesh needs every rank."""
    assert dist.group.WORLD is not None
    communicators = _communicators_by_world.setdefault(dist.group.WORLD, {})
    key = _MeshKey(mesh.axis_names, mesh.grid, mesh.device, mesh.device_mesh)
    if key not in communicators:
        communicators[key] = Communicator(mesh)
    return communicators[key]


def communicator_on(device_mesh: DeviceMesh) -> Communicator:
    """Returns the communicator for DTensors on this mesh. It needs every rank if there is none yet."""
    for communicator in _existing_communicators().values():
        if communicator.device_mesh is device_mesh:
            return communicator
    return communicator_of(as_mesh(device_mesh))


def communicator_with_axes(axes: dict[str, int], device_type: str) -> Communicator:
    """Returns any communicator whose mesh has these axes. It needs every rank if there is none yet."""
    wanted = tuple(axes), tuple(axes.values()), device_type
    for key, communicator in _existing_communicators().items():
        if (key.axis_names, key.grid, key.device.type) == wanted:
            return communicator
    return communicator_of(Mesh(device=device_type, simulate=False, **axes))  # type: ignore[arg-type]


def _existing_communicators() -> dict[_MeshKey, Communicator]:
    if dist.group.WORLD is None:
        raise RankError(
            "The other ranks hold pieces of this tensor, but the process group is gone. Call funcpar.gather "
            "before destroy_process_group."
        )
    return _communicators_by_world.get(dist.group.WORLD, {})
