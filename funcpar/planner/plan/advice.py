"""Finds what is wrong with a plan's mesh, if anything, and says in one line what to try instead."""

import functools
import math
from collections.abc import Mapping

from funcpar.core.hardware import Hardware
from funcpar.core.links import within_node
from funcpar.ir.graph import RECOMPUTE
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.regions import hardware_running
from funcpar.ir.schedule import RunOp
from funcpar.ir.timeline import Timeline
from funcpar.ir.timeline.tasks import Tasks
from funcpar.rules.interpreter import whole_work

_LITTLE_GAIN = 0.2
"""Devices add next to nothing if each beyond the first adds less than this share of one's speed."""
_LITTLE_USE = 0.05
"""An axis is idle if the ops that it splits take less than this share of the time."""


def advise(timeline: Timeline, axes: Mapping[str, int]) -> str:
    """Returns a sentence or two on a mesh that straddles a slow link or has too many devices, or ""."""
    if math.prod(axes.values()) == 1:
        return ""
    straddling = _on_straddling(timeline.tasks.settings.hardware, axes)
    idle = _on_small_gain(timeline, math.prod(axes.values())) or _on_idle_axis(timeline.tasks, axes)
    return " ".join(filter(None, [straddling, idle]))


def _on_straddling(hardware: Hardware, axes: Mapping[str, int]) -> str:
    """Looks for an axis with some neighbours in the same node and some in others."""
    grid, node_size = tuple(axes.values()), int(hardware.node_size)
    devices = math.prod(grid)
    for axis, name in enumerate(axes):
        shares_nodes = grid[axis] > 1 and math.prod(grid[axis + 1 :]) < node_size
        if not shares_nodes or within_node(hardware, grid, (axis,)):
            continue
        remedy = f"Mesh.auto({devices}), which is Mesh(hosts={devices // node_size}, devices={node_size})"
        if devices % node_size:
            remedy = f"a multiple of {node_size} devices"
        return f"The axis {name!r} straddles the slow link between nodes of {node_size}: try {remedy}."
    return ""


def _on_small_gain(timeline: Timeline, devices: int) -> str:
    alone = _seconds_on_one_device(timeline.tasks)
    if not alone or alone / timeline.time - 1 >= _LITTLE_GAIN * (devices - 1):
        return ""
    return (
        f"{devices} devices are predicted to be {alone / timeline.time:.1f} times as fast as one with "
        "memory enough: try a larger batch, or fewer devices."
    )


def _on_idle_axis(tasks: Tasks, axes: Mapping[str, int]) -> str:
    ops = [task for task in tasks.tasks if isinstance(task.instruction, RunOp)]
    split_seconds = [0.0] * len(tasks.settings.grid)
    for task in ops:
        layouts = [tasks.slots[tensor].layout for tensor in task.reads + task.writes]
        for axis in {axis for layout in layouts for axis in layout.split_axes}:
            split_seconds[axis] += tasks.time(task)
    seconds = sum(map(tasks.time, ops))
    for (name, size), its_seconds in zip(axes.items(), split_seconds):
        if size > 1 and its_seconds < _LITTLE_USE * seconds:
            return f"The axis {name!r} splits next to none of the work: try a mesh without it, or fewer pins."
    return ""


def _seconds_on_one_device(tasks: Tasks) -> float:
    """Returns the time of the call on a device with memory enough to need no recomputation and no loop."""
    hardware = hardware_running(tasks.graph, tasks.settings.hardware)
    work_of = functools.cache(functools.partial(whole_work, hardware=hardware))
    nodes = [node for node in tasks.graph.nodes if node.phase != RECOMPUTE and not edge_name(node)]
    times = [time for node in nodes if (time := work_of(node.bound_rule).time)]
    return max(sum(times), len(times) * hardware.host_time)
