"""Implements `Hardware.measure`: times the ranks' matmuls, copies and collectives, as a program runs them."""

import dataclasses
import functools
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware
from funcpar.core.links import within_node
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.rules.reshard import RESHARDS, Transfer
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.collectives import WaitForResult, start_collective
from funcpar.runtime.communicator import communicator_of


class _CollectiveBuffers(NamedTuple):
    """Says which of a collective's buffers hold one rank's share of the data, and not all of it."""

    input_is_share: bool = False
    result_is_share: bool = False


_COMPARED_WITH_ALL_REDUCE = {
    "all_gather": _CollectiveBuffers(input_is_share=True),
    "reduce_scatter": _CollectiveBuffers(result_is_share=True),
    "all_to_all": _CollectiveBuffers(),
}
"""The collectives for which `Hardware` has a speed, relative to that of an all-reduce."""
_TIMED_COLLECTIVES = {"all_reduce": _CollectiveBuffers(), **_COMPARED_WITH_ALL_REDUCE}
_ROUNDS = 5
_FLOAT32_BYTES = 4
_SMALL_COLLECTIVE_BYTES = 256


class _ProbeSizes(NamedTuple):
    """The sizes of the timed operations. Each is large enough to outgrow the caches and the latencies."""

    matmul_side: int
    copy_bytes: int
    collective_bytes: int


_SIZES = {"cpu": _ProbeSizes(1024, 64 << 20, 16 << 20), "cuda": _ProbeSizes(8192, 1 << 30, 256 << 20)}


class _AxisSpeed(NamedTuple):
    """How fast the ranks along one axis of the mesh communicate."""

    hop_latency: float
    bandwidths: dict[str, float]
    """Bytes per second, for each kind of collective."""


def measure(mesh: Mesh | DeviceMesh) -> Hardware:
    """Returns the mesh's hardware with measured figures. On real ranks, all must call it and get rank 0's."""
    mesh = as_mesh(mesh)
    timer = _HardwareTimer(mesh)
    host_peak = 4 * _SIZES["cpu"].copy_bytes if mesh.device.type == "cpu" else 0
    with torch.no_grad(), reusing_buffers(host_peak):
        hardware = timer.with_device_figures(mesh.hardware)
        if not mesh.is_simulated and mesh.size > 1:
            hardware = timer.with_link_figures(hardware)
    where = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "the CPU"
    what = "the device alone" if mesh.is_simulated else str(mesh)
    source = f"Measured on {where} for {what}; torch {torch.__version__}, threads: {torch.get_num_threads()}."
    hardware = dataclasses.replace(hardware, name=f"measured {mesh.hardware.name}", source=source)
    return timer.share(hardware)[0]


class _HardwareTimer:
    """Times operations on all of a mesh's ranks at once, since they may share caches and memory."""

    def __init__(self, mesh: Mesh) -> None:
        mesh.check_world()
        self._grid = mesh.grid
        self._device = mesh.device
        self._sizes = _SIZES[mesh.device.type]
        self._communicator = None if mesh.is_simulated else communicator_of(mesh)

    def share(self, value: Any) -> list[Any]:
        """Returns every real rank's value."""
        return [value] if self._communicator is None else self._communicator.agreement.share(value)

    def with_device_figures(self, hardware: Hardware) -> Hardware:
        large = self._varied(self._sizes.copy_bytes // _FLOAT32_BYTES)
        small = self._varied(16)
        # A new result would have to be faulted in each time on a CPU, whereas a plan reuses its buffers.
        result = torch.zeros_like(large)
        copy_seconds = self._seconds(lambda: torch.mul(large, 2, out=result))
        return dataclasses.replace(
            hardware,
            flops_16=self._flops(torch.bfloat16),
            flops_32=self._flops(torch.float32),
            flops_64=self._flops(torch.float64),
            memory_bandwidth=2 * large.nbytes / copy_seconds,  # one read and one write
            launch=self._seconds(lambda: torch.ops.aten.add.Tensor(small, small), repeats=500),
        )

    def with_link_figures(self, hardware: Hardware) -> Hardware:
        """Times collectives. Axes within a host give the link's figures, and the others the network's."""
        hosts = self.share(_host_name())
        first_elsewhere = next((rank for rank, host in enumerate(hosts) if host != hosts[0]), None)
        node_size = max(hardware.node_size, len(hosts)) if first_elsewhere is None else first_elsewhere
        hardware = dataclasses.replace(hardware, node_size=node_size)

        speeds = {axis: self._axis_speed(axis, hardware) for axis, size in enumerate(self._grid) if size > 1}
        figures: dict[str, Any] = {"overlap": self._overlap(min(speeds), hardware)}
        speeds_by_medium: dict[str, list[_AxisSpeed]] = {}
        for axis, speed in speeds.items():
            medium = "link" if within_node(hardware, self._grid, (axis,)) else "network"
            speeds_by_medium.setdefault(medium, []).append(speed)
        for medium, found in speeds_by_medium.items():
            figures[f"{medium}_latency"] = statistics.mean(speed.hop_latency for speed in found)
            bandwidths = [speed.bandwidths["all_reduce"] for speed in found]
            figures[f"{medium}_bandwidth"] = statistics.mean(bandwidths)
        for kind in _COMPARED_WITH_ALL_REDUCE:
            ratios = [speed.bandwidths[kind] / speed.bandwidths["all_reduce"] for speed in speeds.values()]
            figures[f"{kind}_speed"] = statistics.mean(ratios)
        return dataclasses.replace(hardware, **figures)

    def _seconds(self, run: Callable[[], Any], repeats: int = 1) -> float:
        """Returns the median time of `run` on the slowest rank, after one round to warm up."""
        times = []
        self.share(None)  # so that all ranks start together
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            times.append((time.perf_counter() - start) / repeats)
        return max(self.share(statistics.median(times[1:])))

    def _varied(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Makes a tensor of varied values, without random state. A GPU multiplies constants faster."""
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float32, device=self._device).sin_().to(dtype).view(shape)

    def _flops(self, dtype: torch.dtype) -> float:
        side = self._sizes.matmul_side // 8
        while True:  # a dtype that the device only emulates is timed on a smaller matrix
            matrix = self._varied(side, side, dtype=dtype)
            seconds = self._seconds(functools.partial(torch.matmul, matrix, matrix))
            if side == self._sizes.matmul_side or seconds > 0.02:
                return 2 * side**3 / seconds
            side *= 2

    def _starter(self, kind: str, axis: int, nbytes: int) -> Callable[[], WaitForResult]:
        """Returns a function that starts a collective. `nbytes` is the larger of its input and its output."""
        assert self._communicator is not None
        ranks, group = self._grid[axis], self._communicator.group((axis,), self._device.type)
        share = max(nbytes // _FLOAT32_BYTES // ranks, 1)
        transfer = Transfer(kind, (axis,), send=(share,) * ranks, receive=(share,) * ranks)
        length = share if _TIMED_COLLECTIVES[kind].input_is_share else share * ranks
        buffer = torch.zeros(length, device=self._device)
        return lambda: start_collective(transfer, buffer, group)

    def _collective_seconds(self, start: Callable[[], WaitForResult], repeats: int = 1) -> float:
        def start_and_wait() -> None:
            wait = start()
            wait()

        return self._seconds(start_and_wait, repeats)

    def _axis_speed(self, axis: int, hardware: Hardware) -> _AxisSpeed:
        ranks, nbytes = self._grid[axis], self._sizes.collective_bytes
        latencies, bandwidths = [], {}
        for kind, buffers in _TIMED_COLLECTIVES.items():
            latency = self._collective_seconds(self._starter(kind, axis, _SMALL_COLLECTIVE_BYTES), repeats=20)
            seconds = self._collective_seconds(self._starter(kind, axis, nbytes))
            # The cost model charges separately for writing the result.
            result_bytes = nbytes / ranks if buffers.result_is_share else nbytes
            seconds_on_link = max(seconds - latency - result_bytes / hardware.memory_bandwidth, seconds / 4)
            bandwidths[kind] = RESHARDS[kind].sent(ranks) * nbytes / seconds_on_link
            latencies.append(latency)
        hops = (ranks - 1).bit_length()
        return _AxisSpeed(statistics.median(latencies) / hops, bandwidths)

    def _overlap(self, axis: int, hardware: Hardware) -> float:
        """Runs a collective beside a matmul, and returns what share of the shorter one is hidden."""
        side = self._sizes.matmul_side
        while 2 * side**3 / hardware.flops_32 > 0.2:  # a slow device would take minutes
            side //= 2
        start = self._starter("all_reduce", axis, self._sizes.collective_bytes)
        matrix = self._varied(side, side)
        multiply = functools.partial(torch.matmul, matrix, matrix)

        def both() -> None:
            wait = start()
            multiply()
            wait()

        communicating, computing = self._collective_seconds(start), self._seconds(multiply)
        hidden = communicating + computing - self._seconds(both)
        return min(max(hidden / min(communicating, computing), 0.0), 1.0)


def _host_name() -> str:
    """Names this host, by torchrun's number if there is one, since containers may share a host name."""
    return os.environ.get("GROUP_RANK") or socket.gethostname()
