"""Predicts the seconds of a collective, from the links that its ranks share."""

import math
from typing import NamedTuple

from funcpar.core.hardware import Hardware
from funcpar.core.turns import without_turns

Sizes = tuple[int, ...]
Axes = tuple[int, ...]


class Link(NamedTuple):
    """What one kind of collective gets among one group of ranks."""

    latency: float
    bandwidth: float
    """The bytes that each rank sends in a second, once the collective is at full speed."""
    ramp: float
    """Its pipeline fills and drains in the geometric mean of this and of its time at full speed."""

    def time(self, sent: float) -> float:
        """Returns the seconds of a collective in which each rank sends so many bytes."""
        at_full_speed = sent / self.bandwidth
        return self.latency + at_full_speed + math.sqrt(self.ramp * at_full_speed)

    @property
    def small_bytes(self) -> float:
        """The bytes whose time at full speed equals what even a tiny collective costs."""
        return (self.latency + self.ramp) * self.bandwidth


def within_node(hardware: Hardware, grid: Sizes, axes: Axes) -> bool:
    """Says whether collectives over these axes, of a mesh with the sizes `grid`, stay within a node."""
    grid = without_turns(grid)
    return math.prod(grid) <= hardware.node_size or hardware.node_size % math.prod(grid[min(axes) :]) == 0


def ranks_in_node(hardware: Hardware, grid: Sizes, axes: Axes) -> int:
    """Returns how many ranks of a group over these axes are sure to share a node."""
    if within_node(hardware, grid, axes):
        return math.prod(grid[axis] for axis in axes)
    together, room = 1, hardware.node_size
    for axis, size in reversed(list(enumerate(without_turns(grid)))):
        if axis in axes:
            together *= math.gcd(size, int(room))
        room = room // size if room % size == 0 else 1
    return together


def link_of(hardware: Hardware, grid: Sizes, axes: Axes, collective: str) -> Link:
    """Returns the link of a collective, such as "all_gather", over these axes."""
    ranks, together = math.prod(grid[axis] for axis in axes), ranks_in_node(hardware, grid, axes)
    hop, bandwidth = hardware.link_latency, hardware.link_bandwidth * hardware.link_efficiency
    if not within_node(hardware, grid, axes):
        hop, network = hardware.network_latency, hardware.network_bandwidth * hardware.network_efficiency
        # Rings leave a node through all of their ranks' adapters. In an all-to-all each rank uses its own,
        # but only for the ranks of other nodes.
        gain = (ranks - 1) / max(ranks - together, 1) if collective == "all_to_all" else together
        bandwidth = max(network, min(network * min(gain, hardware.adapters), bandwidth))
    latency = math.ceil(math.log2(ranks)) * hop
    latency += _ring_steps(collective, ranks, together) * hardware.ring_latency
    return Link(latency, bandwidth * getattr(hardware, f"{collective}_speed", 1.0), hardware.link_ramp)


def _ring_steps(collective: str, ranks: int, together: int) -> int:
    """Returns how often the data is passed on from one rank to the next."""
    if collective == "all_to_all":
        return 0
    if collective == "all_reduce":  # between nodes it takes a tree
        return 2 * (together - 1)
    return ranks - 1
