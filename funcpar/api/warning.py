"""Issues warnings that point at the user's code, however deep in funcpar or PyTorch they arise."""

import functools
import sys
import warnings

import torch

from funcpar.capture.state.frameworks import is_framework_file
from funcpar.core.mesh import Mesh


def warn_at_callers_line(message: str) -> None:
    """Warns, and names the innermost running line that belongs to no framework."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and is_framework_file(frame.f_code.co_filename):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def warn_of_idle_gpus(mesh: Mesh) -> None:
    """Warns, once in a process, if it simulates a mesh on a machine that has several GPUs."""
    if mesh.is_simulated and mesh.size > 1:
        _warn_of_idle_gpus_once()


@functools.cache
def _warn_of_idle_gpus_once() -> None:
    count = torch.cuda.device_count()
    if count > 1:
        warn_at_callers_line(
            "This mesh is simulated in one process, which leaves GPUs idle. To use all "
            f"{count}, give it {count} ranks and launch with `torchrun --nproc-per-node {count}`."
        )
