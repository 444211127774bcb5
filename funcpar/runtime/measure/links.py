"""Measures the links between real ranks: each collective's latency and bandwidth, and what overlap hides."""

import functools
import math
import os
import socket
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from funcpar.core.hardware import Hardware
from funcpar.core.kernel_time import traffic_time
from funcpar.core.links import ranks_in_node, within_node
from funcpar.core.mesh import Mesh
from funcpar.rules.reshard import RESHARDS, Transfer
from funcpar.runtime.collectives import WaitForResult, start_collective
from funcpar.runtime.communicator import communicator_of
from funcpar.runtime.measure.timer import Timer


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
_FLOAT32_BYTES = 4
_SMALL_COLLECTIVE_BYTES = 256
_MIDDLING_SHARE = 1 / 16
"""The size of the collective that shows the ramp, as a share of the large one's."""


class _AxisSpeed(NamedTuple):
    """How fast the ranks along one axis of the mesh communicate."""

    hop_latency: float
    bandwidths: dict[str, float]
    """Bytes per second, for each kind of collective."""


def with_link_figures(hardware: Hardware, mesh: Mesh, timer: Timer) -> Hardware:
    """Times collectives. Axes within a host give the link's figures, and the others the network's."""
    hosts = timer.share(_host_name())
    first_elsewhere = next((rank for rank, host in enumerate(hosts) if host != hosts[0]), None)
    node_size = max(hardware.node_size, len(hosts)) if first_elsewhere is None else first_elsewhere
    hardware = replace(hardware, node_size=node_size)
    probes = {
        axis: _AxisProbe(mesh, axis, hardware, timer) for axis, size in enumerate(mesh.grid) if size > 1
    }

    ramp = probes[max(probes)].ramp()
    speeds = {axis: probe.speed(ramp) for axis, probe in probes.items()}
    # The measured latency includes the ring's steps.
    figures: dict[str, Any] = {
        "link_ramp": ramp,
        "ring_latency": 0.0,
        "overlap": probes[min(probes)].overlap(),
    }
    in_node = [axis for axis in probes if within_node(hardware, mesh.grid, (axis,))]
    across = [axis for axis in probes if axis not in in_node]
    if in_node:
        figures["link_latency"] = statistics.mean(speeds[axis].hop_latency for axis in in_node)
        figures["link_bandwidth"] = statistics.mean(speeds[axis].bandwidths["all_reduce"] for axis in in_node)
        figures["link_efficiency"] = 1.0
    if across:
        # All of a node's ranks have sent at once, so each has had its share of the node's adapters.
        figures["network_latency"] = statistics.mean(speeds[axis].hop_latency for axis in across)
        figures["network_bandwidth"] = statistics.mean(
            speeds[axis].bandwidths["all_reduce"] / ranks_in_node(hardware, mesh.grid, (axis,))
            for axis in across
        )
        figures |= {"network_efficiency": 1.0, "adapters": node_size}
    for kind in _COMPARED_WITH_ALL_REDUCE:
        ratios = [speed.bandwidths[kind] / speed.bandwidths["all_reduce"] for speed in speeds.values()]
        figures[f"{kind}_speed"] = statistics.mean(ratios)
    return replace(hardware, **figures)


class _AxisProbe:
    """Times the collectives along one axis of a mesh."""

    def __init__(self, mesh: Mesh, axis: int, hardware: Hardware, timer: Timer) -> None:
        self._axis, self._ranks, self._hardware, self._timer = axis, mesh.grid[axis], hardware, timer
        self._group = communicator_of(mesh).group((axis,), timer.device.type)
        self._latencies = {
            kind: self._seconds(self._starter(kind, _SMALL_COLLECTIVE_BYTES), repeats=20)
            for kind in _TIMED_COLLECTIVES
        }
        large = timer.sizes.collective_bytes
        self._large_seconds = {kind: self._seconds_on_link(kind, large) for kind in _TIMED_COLLECTIVES}

    def ramp(self) -> float:
        """Returns the `link_ramp` with which the model passes through the times of two all-reduces."""
        large, share = self._large_seconds["all_reduce"], _MIDDLING_SHARE
        middling = self._seconds_on_link("all_reduce", int(share * self._timer.sizes.collective_bytes))
        # The time at full speed goes with the size, and the time to fill the pipeline with its root.
        filling = (middling - share * large) / (math.sqrt(share) - share)
        filling = min(max(filling, 0.0), large / 3)
        return filling**2 / (large - filling)

    def speed(self, ramp: float) -> _AxisSpeed:
        bandwidths = {}
        for kind, seconds in self._large_seconds.items():
            at_full_speed = (math.sqrt(ramp + 4 * seconds) - math.sqrt(ramp)) ** 2 / 4
            sent = RESHARDS[kind].sent(self._ranks) * self._timer.sizes.collective_bytes
            bandwidths[kind] = sent / at_full_speed
        hops = (self._ranks - 1).bit_length()
        return _AxisSpeed(statistics.median(self._latencies.values()) / hops, bandwidths)

    def overlap(self) -> float:
        """Runs a collective beside a matmul, and returns what share of the shorter one is hidden."""
        timer, side = self._timer, self._timer.sizes.matmul_side
        while 2 * side**3 / self._hardware.flops_32 > 0.2:  # a slow device would take minutes
            side //= 2
        start = self._starter("all_reduce", timer.sizes.collective_bytes)
        matrix = timer.varied(side, side)
        multiply = functools.partial(torch.matmul, matrix, matrix)

        def both() -> None:
            wait = start()
            multiply()
            wait()

        communicating, computing = self._seconds(start), timer.seconds(multiply)
        hidden = communicating + computing - timer.seconds(both)
        return min(max(hidden / min(communicating, computing), 0.0), 1.0)

    def _seconds_on_link(self, kind: str, nbytes: int) -> float:
        """Returns a collective's time without its latency, and without writing its result."""
        seconds = self._seconds(self._starter(kind, nbytes))
        result_bytes = nbytes / self._ranks if _TIMED_COLLECTIVES[kind].result_is_share else nbytes
        return max(seconds - self._latencies[kind] - traffic_time(self._hardware, result_bytes), seconds / 4)

    def _starter(self, kind: str, nbytes: int) -> Callable[[], WaitForResult]:
        """Returns a function that starts a collective. `nbytes` is the larger of its input and its output."""
        ranks = self._ranks
        share = max(nbytes // _FLOAT32_BYTES // ranks, 1)
        transfer = Transfer(kind, (self._axis,), send=(share,) * ranks, receive=(share,) * ranks)
        length = share if _TIMED_COLLECTIVES[kind].input_is_share else share * ranks
        buffer = torch.zeros(length, device=self._timer.device)
        return lambda: start_collective(transfer, buffer, self._group)

    def _seconds(self, start: Callable[[], WaitForResult], repeats: int = 1) -> float:
        def start_and_wait() -> None:
            wait = start()
            wait()

        return self._timer.seconds(start_and_wait, repeats)


def _host_name() -> str:
    """Names this host, by torchrun's number if there is one, since containers may share a host name."""
    return os.environ.get("GROUP_RANK") or socket.gethostname()
