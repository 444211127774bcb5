"""Implements `Hardware.measure`: times the ranks' kernels and collectives, as a program runs them.

Each figure is set so that the cost model predicts the time that was measured. `device.py` does that for one
device and `links.py` for the collectives, both with the clock in `timer.py`.
"""

import dataclasses

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.runtime.allocator import reusing_buffers
from funcpar.runtime.measure.device import with_device_figures
from funcpar.runtime.measure.links import with_link_figures
from funcpar.runtime.measure.timer import Timer


def measure(mesh: Mesh | DeviceMesh) -> Hardware:
    """Returns the mesh's hardware with measured figures. On real ranks, all must call it and get rank 0's."""
    mesh = as_mesh(mesh)
    timer = Timer(mesh)
    host_peak = 4 * timer.sizes.copy_bytes if mesh.device.type == "cpu" else 0
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(mesh.device.type, enabled=False),
        reusing_buffers(host_peak),
    ):
        hardware = with_device_figures(mesh.hardware, timer)
        if not mesh.is_simulated and mesh.size > 1:
            hardware = with_link_figures(hardware, mesh, timer)
    where = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "the CPU"
    what = "the device alone" if mesh.is_simulated else str(mesh)
    source = f"Measured on {where} for {what}; torch {torch.__version__}, threads: {torch.get_num_threads()}."
    name = f"measured {mesh.hardware.name}"
    return timer.share(dataclasses.replace(hardware, name=name, source=source, basis="measured"))[0]
