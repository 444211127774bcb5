"""Supplies `Hardware.measure`, which needs the runtime. The runtime in turn needs `Hardware`."""

from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh


def measure(mesh: Mesh | DeviceMesh) -> Hardware:
    """Times matmuls, copies and each collective on each axis, in a few seconds. Every rank must call it,
    and all get the same answer. A simulated mesh has no links to time, and keeps its preset's."""
    from funcpar.runtime import measure as measuring  # slow to import, and seldom used

    return measuring.measure(mesh)


Hardware.measure = staticmethod(measure)
