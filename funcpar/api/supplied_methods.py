"""Gives two public classes what they need from the layers above them, which they cannot import.

`Hardware.measure` needs the runtime, and a `Plan` needs `funcpar.report` to show itself.
"""

from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh
from funcpar.planner.plan.plan import Plan, PlanReports
from funcpar.report.page import framed, page
from funcpar.report.text import describe


def measure(mesh: Mesh | DeviceMesh) -> Hardware:
    """Times matmuls, copies and each collective on each axis, in a few seconds. Every rank must call it,
    and all get the same answer. A simulated mesh has no links to time, and keeps its preset's."""
    from funcpar.runtime import measure as measuring  # slow to import, and seldom used

    return measuring.measure(mesh)


Hardware.measure = staticmethod(measure)
Plan.reports = PlanReports(text=describe, page=page, framed_page=framed)
