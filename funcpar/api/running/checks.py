"""Refuses the calls that would otherwise give wrong numbers in silence."""

from typing import Any

import numpy as np

from funcpar._torch.tracing import FakeTensor, is_transformed
from funcpar._torch.wrappers import local_of
from funcpar.api.arguments import Arguments
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.core.layout import memory_span
from funcpar.errors import ArgumentError, CaptureError
from funcpar.ir.signature import InputRole
from funcpar.runtime import is_dtensor
from funcpar.runtime.donation import ADVICE, was_donated


def check_traceable(arguments: Arguments) -> None:
    """Raises if an argument is what is left of a tensor after a donation, or after a transform."""
    for index, x in enumerate(arguments.tensors):
        if was_donated(x):
            raise ArgumentError(f"Argument '{arguments.tensor_names[index]}' {ADVICE}")
    if any(map(is_transformed, arguments.tensors)):
        raise ArgumentError(
            "An argument is a tensor that a torch.func transform was tracking. Return it from the "
            "transformed function, and ask for plans outside the transform."
        )


def check_has_data(traced: Traced, call: CallInputs) -> None:
    """Raises if one of the call's tensors can only be planned for."""
    for subject, x in zip(traced.input_subjects, call.tensors):
        if was_donated(x):
            raise ArgumentError(f"{subject} {ADVICE}")
        if x.is_meta or isinstance(x, FakeTensor):
            raise ArgumentError(
                f"{subject} has no data, so it can only be planned for. Call .plan(...), or pass real "
                "tensors."
            )


def check_changes(traced: Traced, call: CallInputs) -> None:
    """Raises if this call cannot repeat the changes that the function makes to its inputs."""
    updates = traced.signature.updates
    if updates:
        _check_unshared(traced, call)
    if not call.arguments.under_transform:
        return
    if traced.captured.state.writes.changes_arguments:
        raise CaptureError(
            "Under a torch.func transform, a sharded function cannot change a list, a dict or another "
            "container that it is passed. Change a copy, and return it."
        )
    if any(update.requires_grad for update in updates):
        raise CaptureError(
            "Under a torch.func transform, a sharded function cannot change an input in place with "
            "values that require gradients. Return the new value, or change the input under no_grad."
        )


def _check_unshared(traced: Traced, call: CallInputs) -> None:
    """Raises if a tensor that is changed in place overlaps another. The graph treats the two as separate."""
    signature, tensors, subjects = traced.signature, call.tensors, traced.input_subjects
    changed: list[Any] = [update.input.call_index for update in signature.updates if update.input]
    starts, ends = np.array([_address_range(x) for x in tensors], np.uint64).T
    overlaps = (starts < ends[changed, None]) & (starts[changed, None] < ends)
    for row, other in zip(*overlaps.nonzero()):
        index = changed[row]
        # Capture gives a tensor that is passed twice one stand-in, so both names see the change.
        roles = {signature.call_tensors[index].role, signature.call_tensors[other].role}
        is_passed_twice = tensors[index] is tensors[other] and roles == {InputRole.ARGUMENT}
        if other != index and not is_passed_twice:
            raise ArgumentError(
                f"{subjects[index]} is changed in place, and shares its memory with another input "
                f"({subjects[other]}), which would not see the change. Pass a clone, or pass the tensor "
                "one way only."
            )


def _address_range(x: Any) -> tuple[int, int]:
    """The address of the first byte that a tensor shows on this rank, and of the one after its last."""
    if is_dtensor(x):
        x = local_of(x)
    start = x.data_ptr()
    return start, start + memory_span(x) * x.itemsize
