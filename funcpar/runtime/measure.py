"""`Hardware.measure`: times the ranks' matmuls, copies and collectives, as a program would run them."""

import dataclasses
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.rules.reshard import RESHARDS, Exchange
from funcpar.runtime import ranks_of
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.collectives import Pending, start_collective

_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_ROUNDS = 5
_SIZES = {"cpu": (1024, 64 << 20, 16 << 20), "cuda": (8192, 1 << 30, 256 << 20)}
"""A matmul's side, and the bytes of a copy and of a collective: each past the caches and the latencies."""


def measure(mesh: Mesh | DeviceMesh) -> Hardware:
    mesh = as_mesh(mesh)
    bench = _Bench(mesh)
    with torch.no_grad(), reusing_buffers(4 * bench.copied * (mesh.device.type == "cpu")):
        hardware = dataclasses.replace(mesh.hardware, **bench.device())
        if not mesh.is_simulated and mesh.size > 1:
            hardware = bench.links(hardware)
    where = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "the CPU"
    what = "the device alone" if mesh.is_simulated else str(mesh)
    source = f"Measured on {where} for {what}; torch {torch.__version__}, threads: {torch.get_num_threads()}."
    return bench.everyones(
        dataclasses.replace(hardware, name=f"measured {mesh.hardware.name}", source=source)
    )[0]


class _Bench:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._device = mesh, mesh.device
        self._ranks: Any = ranks_of(mesh)
        self._side, self.copied, self._sent = _SIZES[mesh.device.type]

    def everyones(self, value: Any) -> list[Any]:
        return [value] if self._mesh.is_simulated else self._ranks.agreement.share(value)

    def _seconds(self, run: Callable[[], Any], repeats: int = 1) -> float:
        """The slowest rank's median. All ranks run at once, since they share caches and memory."""
        times = []
        self.everyones(None)
        for _ in range(_ROUNDS + 1):
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            times.append((time.perf_counter() - start) / repeats)
        return max(self.everyones(statistics.median(times[1:])))

    def _filled(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Varied, because a GPU multiplies constants at a higher clock. No random state is used."""
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float32, device=self._device).sin_().to(dtype).view(shape)

    def _flops(self, dtype: torch.dtype) -> float:
        side = self._side // 8
        while True:  # a dtype that the device only emulates is timed on a smaller matrix
            x = self._filled(side, side, dtype=dtype)
            seconds = self._seconds(lambda: x @ x)  # noqa: B023
            if side == self._side or seconds > 0.02:
                return 2 * side**3 / seconds
            side *= 2

    def device(self) -> dict[str, Any]:
        large, small = self._filled(self.copied // 4), self._filled(16)
        return {
            "flops_16": self._flops(torch.bfloat16),
            "flops_32": self._flops(torch.float32),
            "flops_64": self._flops(torch.float64),
            "memory_bandwidth": 2 * self.copied / self._seconds(lambda: large * 2),
            "launch": self._seconds(lambda: torch.ops.aten.add.Tensor(small, small), 500),
        }

    def _collective(self, kind: str, axis: int, size: int) -> Callable[[], Pending]:
        """`size` is the larger of a rank's input and output, in bytes."""
        ranks, group = self._mesh.grid[axis], self._ranks.group((axis,), self._device.type)
        shares = (max(size // 4 // ranks, 1),) * ranks
        flat = torch.zeros(shares[0] if kind == "all_gather" else sum(shares), device=self._device)
        return lambda: start_collective(Exchange(kind, (axis,), shares, shares), flat, group)

    def _axis(self, axis: int, hardware: Hardware) -> tuple[float, dict[str, float]]:
        """The latency of one hop, and each collective's bandwidth."""
        ranks, latencies, bandwidths = self._mesh.grid[axis], [], {}
        for kind in _KINDS:
            small, large = (self._collective(kind, axis, size) for size in (256, self._sent))
            latencies.append(self._seconds(lambda: small()(), 20))  # noqa: B023
            seconds = self._seconds(lambda: large()())  # noqa: B023
            # The cost model charges for writing the result apart.
            writing = self._sent / (ranks if kind == "reduce_scatter" else 1) / hardware.memory_bandwidth
            on_link = max(seconds - latencies[-1] - writing, seconds / 4)
            bandwidths[kind] = RESHARDS[kind].sent(ranks) * self._sent / on_link
        return statistics.median(latencies) / (ranks - 1).bit_length(), bandwidths

    def _overlap(self, axis: int, hardware: Hardware) -> float:
        side = self._side
        while 2 * side**3 / hardware.flops_32 > 0.2:  # a slow device would take minutes
            side //= 2
        start, x = self._collective("all_reduce", axis, self._sent), self._filled(side, side)

        def both() -> None:
            wait = start()
            x @ x
            wait()

        talking, computing = self._seconds(lambda: start()()), self._seconds(lambda: x @ x)
        return min(max((talking + computing - self._seconds(both)) / min(talking, computing), 0.0), 1.0)

    def links(self, hardware: Hardware) -> Hardware:
        """An axis within a host gives the link's figures, and one across hosts the network's."""
        hosts = self.everyones(_host())
        node_size = next((at for at, host in enumerate(hosts) if host != hosts[0]), None)
        hardware = dataclasses.replace(hardware, node_size=node_size or max(hardware.node_size, len(hosts)))
        grid = self._mesh.grid
        axes = {axis: self._axis(axis, hardware) for axis, size in enumerate(grid) if size > 1}
        figures: dict[str, Any] = {"overlap": self._overlap(min(axes), hardware)}
        for name, within in (("link", True), ("network", False)):
            if found := [axes[axis] for axis in axes if hardware.within_node(grid, (axis,)) == within]:
                figures[f"{name}_latency"] = statistics.mean(latency for latency, _ in found)
                figures[f"{name}_bandwidth"] = statistics.mean(each["all_reduce"] for _, each in found)
        for kind in _KINDS[1:]:
            figures[f"{kind}_speed"] = statistics.mean(x[kind] / x["all_reduce"] for _, x in axes.values())
        return dataclasses.replace(hardware, **figures)


def _host() -> str:
    """torchrun numbers its launchers, which also tells containers with one host name apart."""
    return os.environ.get("GROUP_RANK") or socket.gethostname()
