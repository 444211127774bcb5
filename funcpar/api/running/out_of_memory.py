"""Turns an allocator's failure during a call into an error that gives the plan's figures and the fix."""

import math
import traceback

import torch

from funcpar.core.units import show_bytes
from funcpar.errors import OutOfMemoryError, RankError, RankOutOfMemoryError
from funcpar.planner.plan import Plan

_ALLOCATOR_MESSAGES = ("out of memory", "DefaultCPUAllocator")
"""Words to look for, since the CPU's allocator raises a plain RuntimeError, and another rank's error
arrives as text."""
_SUGGESTED_SHARE = 0.9
"""The share of the plan's peak that the error suggests as a new limit."""


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether the error is an allocator's, on this rank or another, and has not been explained yet."""
    if isinstance(error, OutOfMemoryError):
        return False
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(text in str(error) for text in _ALLOCATOR_MESSAGES)


def explained(error: RuntimeError, plan: Plan, is_simulated: bool) -> OutOfMemoryError:
    """The error to raise in place of the allocator's, whose words it keeps: tools that search for a batch
    size look for them."""
    traceback.clear_frames(error.__traceback__)  # they hold the call's tensors, which a retry has no room for
    error_type = RankOutOfMemoryError if isinstance(error, RankError) else OutOfMemoryError
    return error_type(f"{_advice(plan, is_simulated)}\n\n{error}").with_traceback(error.__traceback__)


def _advice(plan: Plan, is_simulated: bool) -> str:
    ranks = math.prod(plan.axes.values())
    figures = (
        f"{plan.title} ran out of memory. Its plan needs {show_bytes(plan.peak_memory)} on each device, "
        f"within a memory_limit of {show_bytes(plan.memory_limit)}."
    )
    if is_simulated and ranks > 1:
        return (
            f"{figures} But a simulated mesh keeps all {ranks} ranks on one device. Launch real ranks with "
            f"torchrun, use a smaller batch, or pass a memory_limit below 1/{ranks} of that device's memory."
        )
    lower = show_bytes(_SUGGESTED_SHARE * plan.peak_memory)
    return (
        f"{figures} Other tensors and processes, the libraries' buffers and the allocator's gaps come on "
        f'top. Pass a lower limit, such as memory_limit="{lower}", and the plan will split and recompute '
        "more. Or free other tensors, use a smaller batch, or use more devices."
    )
