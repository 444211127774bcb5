"""Decides which device a call is planned for, and on which one each of its tensors is traced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.core.hardware import Hardware, is_gpu
from funcpar.core.mesh import Mesh

CPU = torch.device("cpu")


class Target(NamedTuple):
    """Where a call computes. Its tensors are moved there, so where they start does not change the plan."""

    planned_for: torch.device
    traced_on: torch.device
    """The same device, or the CPU on a machine that has no GPU."""
    keeps_gpus: bool = False
    """Whether a tensor that is on another GPU stays there."""
    as_on_gpu: bool = False
    """Whether a trace on the CPU stands for one on a GPU, and so follows CUDA's autocast."""

    def device_of(self, x: Tensor) -> torch.device:
        """The device on which this tensor is traced."""
        return x.device if self.keeps_gpus and x.is_cuda else self.traced_on


def target_of(mesh: Mesh, hardware: Hardware | None, tensors: Sequence[Tensor], will_run: bool) -> Target:
    """The target of a call with these tensors for arguments.

    Args:
        hardware: The hardware that the mesh or a given plan names, if any.
        will_run: Whether the call runs, and is not only planned. On a CPU it must then behave as the plain
            function does there, whatever hardware it is planned for.
    """
    follows_arguments = mesh.is_simulated and mesh.given_device is None
    device = mesh.device
    if follows_arguments:
        device = next((x.device for x in tensors if x.is_cuda), device)

    has_gpu = torch.cuda.is_available()
    traced_on = device if has_gpu else CPU
    hardware_is_gpu = hardware is not None and is_gpu(hardware)
    is_for_gpu = device.type == "cuda" or (follows_arguments and hardware_is_gpu)
    return Target(
        planned_for=device,
        traced_on=traced_on,
        keeps_gpus=has_gpu and follows_arguments,
        as_on_gpu=is_for_gpu and traced_on == CPU and not will_run,
    )
