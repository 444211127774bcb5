"""Decides which device a call is planned for, and on which one each of its tensors is traced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.capture import Captured
from funcpar.core.hardware import Hardware, is_gpu
from funcpar.core.mesh import Mesh

CPU = torch.device("cpu")


class Placement(NamedTuple):
    """Where a call computes. Its tensors are moved there, so where they start does not change the plan."""

    planned_for: torch.device
    traced_on: torch.device
    """The same device, or the CPU on a machine that has no GPU."""
    keeps_gpus: bool = False
    """Whether a tensor that is on another GPU stays there."""
    as_on_gpu: bool = False
    """Whether a trace on the CPU stands for one on a GPU, and so follows CUDA's autocast."""

    def device_of(self, x: Tensor) -> torch.device:
        return x.device if self.keeps_gpus and x.is_cuda else self.traced_on

    def admits(self, captured: Captured) -> bool:
        """Whether a trace on these devices serves, whichever device's autocast it followed."""
        return not captured.uses_autocast or captured.as_on_gpu == self.as_on_gpu


def placement_of(mesh: Mesh, hardware: Hardware | None, tensors: Sequence[Tensor], runs: bool) -> Placement:
    """The placement of a call with these arguments. One that `runs` on the CPU must behave as it does there,
    whatever `hardware` it is planned for."""
    follows_arguments = mesh.is_simulated and mesh.given_device is None
    device = mesh.device
    if follows_arguments:
        device = next((x.device for x in tensors if x.is_cuda), device)
    if not torch.cuda.is_available():
        traced_on, keeps_gpus = CPU, False
    else:
        traced_on, keeps_gpus = device, follows_arguments
    names_gpu = hardware is not None and is_gpu(hardware)
    wants_gpu = device.type == "cuda" or (follows_arguments and names_gpu)
    return Placement(device, traced_on, keeps_gpus, as_on_gpu=wants_gpu and traced_on == CPU and not runs)
