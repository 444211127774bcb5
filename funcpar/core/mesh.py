"""Defines `Mesh`, which arranges real or simulated ranks along named axes."""

import atexit
import dataclasses
import math
import operator
import os
import types
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware, default_hardware, find_hardware
from funcpar.core.layout import Coordinate, Grid
from funcpar.errors import ArgumentError, ArgumentTypeError, RankError


class Mesh:
    """Named axes, row-major over the ranks: `Mesh(data=2, model=4)`.

    Under `torchrun`, or with a process group up, it runs on those ranks. With neither it simulates
    every rank in this process.

    Args:
        device: `"cpu"` or `"cuda"`. By default real ranks use their GPU if there is one, and a simulated
            mesh uses the device of the arguments.
        hardware: What plans are made for: `"cpu"`, `"a100"`, `"h100"`, `"h200"`, `"b200"`, `"l40s"`,
            `"workstation"`, a `Hardware` or the path of a hardware file. The default follows the device.
        simulate: True simulates even under `torchrun`; False refuses to.
    """

    def __init__(
        self,
        *,
        device: str | torch.device | None = None,
        hardware: str | os.PathLike[str] | Hardware | None = None,
        simulate: bool | None = None,
        **axes: int,
    ) -> None:
        if not axes:
            raise ArgumentError(
                "A mesh needs at least one axis, as in Mesh(data=2). An axis may have any name but device, "
                "hardware and simulate."
            )
        self.axis_names = tuple(axes)
        self.grid: Grid = tuple(_axis_size(name, size) for name, size in axes.items())
        self.given_device = None if device is None else _parse_device(device)
        self.given_hardware = None if hardware is None else find_hardware(hardware)
        self._simulate = simulate
        self.device_mesh: DeviceMesh | None = None
        if not simulate and "RANK" in os.environ and "MASTER_ADDR" in os.environ and not _group_is_up():
            _start_group(self.given_device)

    @staticmethod
    def auto(
        devices: int | None = None, *, hardware: str | os.PathLike[str] | Hardware | None = None
    ) -> "Mesh":
        """A mesh with the axes `hosts` and `devices`, or with `devices` alone if there is one host.

        By default it covers the launched ranks, or this one process without a launcher. The launcher says
        how many ranks a host has, and otherwise the hardware's `node_size` does. If that does not divide
        `devices`, there is one axis.
        """
        launched = _launched_ranks()
        size = (launched or 1) if devices is None else _axis_size("devices", devices)
        flat = Mesh(hardware=hardware, devices=size)
        per_host = flat.hardware.node_size
        if size == launched:
            per_host = int(os.environ.get("LOCAL_WORLD_SIZE", per_host))
        if size <= per_host or size % per_host:
            return flat
        if per_host != flat.hardware.node_size:  # the planner must price the links that the ranks have
            hardware = dataclasses.replace(flat.hardware, node_size=per_host)
        return Mesh(hardware=hardware, hosts=size // per_host, devices=per_host)

    @property
    def shape(self) -> Mapping[str, int]:
        """Each axis's size, by name."""
        return types.MappingProxyType(dict(zip(self.axis_names, self.grid)))

    @property
    def coordinate(self) -> Mapping[str, int]:
        """This rank's index along each axis, by name. On a simulated mesh, rank 0's."""
        return types.MappingProxyType(dict(zip(self.axis_names, self.position())))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.grid)

    @property
    def device(self) -> torch.device:
        """Where this rank computes."""
        device = self.given_device
        if device is None:
            on_gpu = _group_is_up() and not self.is_simulated and "nccl" in dist.get_backend_config()
            device = torch.device("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            # A device that the user has set wins. A launcher may also show each rank only its own.
            index = (
                torch.cuda.current_device()
                or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            )
            return torch.device("cuda", index)
        return device

    @property
    def hardware(self) -> Hardware:
        """What plans for this mesh are made for."""
        return self.given_hardware or default_hardware(self.device)

    @property
    def is_simulated(self) -> bool:
        """Whether every rank runs in this process. A process group that starts later changes the answer."""
        return not _group_is_up() if self._simulate is None else self._simulate

    def position(self) -> Coordinate:
        """Returns this rank's index along each axis as a tuple, in the order of the axes."""
        self.check_world()
        rank = 0 if self.is_simulated else dist.get_rank()
        return tuple(rank // math.prod(self.grid[i + 1 :]) % size for i, size in enumerate(self.grid))

    def check_world(self) -> None:
        """Raises unless the mesh is simulated, or the process group has as many ranks as the mesh."""
        if self.is_simulated:
            return
        launch = f"torchrun --nproc-per-node {self.size}"
        if not _group_is_up():
            raise RankError(
                f"{self} was made with simulate=False, but no process group is up. Launch with `{launch}`, "
                "or leave out simulate=False."
            )
        if (world := dist.get_world_size()) != self.size:
            raise RankError(
                f"{self} has {self.size} ranks, but the world size is {world}. Launch with `{launch}`, make "
                f"the axes multiply to {world}, or pass simulate=True."
            )

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in self.shape.items())})"


def as_mesh(mesh: Mesh | DeviceMesh) -> Mesh:
    """Returns the mesh that a user gave as a `Mesh`, converting a `DeviceMesh` of all the ranks."""
    if isinstance(mesh, Mesh):
        return mesh
    if not isinstance(mesh, DeviceMesh):
        raise ArgumentTypeError(
            f"The mesh must be a funcpar.Mesh, such as Mesh(data=2), or a DeviceMesh, but it is {mesh!r}."
        )
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ArgumentError(
            f"{mesh} does not hold every rank in row-major order. Pass a whole mesh from init_device_mesh."
        )
    axes: dict[str, Any] = axes_of(mesh)
    # A DeviceMesh works on the current device, whatever LOCAL_RANK says.
    device = f"cuda:{torch.cuda.current_device()}" if mesh.device_type == "cuda" else mesh.device_type
    converted = Mesh(device=device, simulate=False, **axes)
    converted.device_mesh = mesh
    return converted


def axes_of(mesh: DeviceMesh) -> dict[str, int]:
    """Returns each axis's size by name. Axes without names are called `axis0`, `axis1` and so on."""
    names = mesh.mesh_dim_names or tuple(f"axis{i}" for i in range(mesh.ndim))
    return dict(zip(names, mesh.shape))


def _axis_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ArgumentError(f"The mesh axis {name!r} must have a whole size of at least 1, but has {size!r}.")
    return operator.index(size)


def _parse_device(device: str | torch.device) -> torch.device:
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ArgumentError(f"A mesh runs on 'cpu' or 'cuda', but device={device!r}.")
    return torch.device(device)


def _group_is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched_ranks() -> int | None:
    """The size of the process group that is up, or that the first mesh will start. None if there is none."""
    if _group_is_up():
        return dist.get_world_size()
    if {"RANK", "MASTER_ADDR", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["WORLD_SIZE"])
    return None


def _start_group(device: torch.device | None) -> None:
    """Starts the process group under `torchrun`: with NCCL on this rank's GPU, or else with gloo alone."""
    if torch.cuda.is_available() and (device is None or device.type == "cuda"):
        if device is None or device.index is None:
            index = int(os.environ.get("LOCAL_RANK", 0))
        else:
            index = device.index
        if index >= torch.cuda.device_count():
            raise RankError(
                f"This rank needs GPU {index}, but the host has {torch.cuda.device_count()}. Launch one rank "
                "per GPU, or pass device='cpu'."
            )
        torch.cuda.set_device(index)
        dist.init_process_group("cpu:gloo,cuda:nccl")
    else:
        dist.init_process_group("gloo")
    atexit.register(_end_group)


def _end_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
