"""Refuses the calls that would otherwise give wrong numbers in silence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from funcpar._torch.tracing import FakeTensor
from funcpar._torch.wrappers import local_of
from funcpar.api.arguments import Arguments
from funcpar.api.planning.boundary import Boundary
from funcpar.api.planning.older_plans import sign_of_another_function
from funcpar.core.spec import resolve
from funcpar.errors import ArgumentError, PlanError
from funcpar.ir.graph import CAPTURE_REVISION
from funcpar.report.plan import Plan
from funcpar.runtime import is_dtensor
from funcpar.runtime.donation import ADVICE, was_donated


def check_given(plan: Plan, boundary: Boundary, title: str) -> None:
    """Raises unless the plan was made for this graph, as far as can be told, and honours the specs."""
    summary, captured, mesh = plan._summary, boundary.captured, boundary.mesh
    graph = captured.graph
    metas = [*graph.values[captured.arguments], *(graph.values[v] for v in graph.outputs[captured.results])]
    tensors = list(zip(boundary.arguments + boundary.results, metas))
    planned = summary.arguments + summary.results
    if plan._recipe.fingerprint != graph.fingerprint or len(planned) != len(tensors):
        changes = (
            f"{name} is {meta}, but was {then.shape}"
            for ((name, _), meta), then in zip(tensors, planned)
            if str(meta) != then.shape
        )
        cause: str | None = next(
            changes,
            "the function's code, a Python value, a module's mode, what requires gradients or a library's "
            "version differs",
        )
        if plan._recipe.revision != CAPTURE_REVISION:
            cause = sign_of_another_function(plan, boundary, title)
        if cause:
            raise PlanError(
                f"The plan was made for another graph: {cause}. Make a new plan, or leave out plan=."
            )
    for ((name, spec), meta), then in zip(tensors, planned):
        if (
            spec is not None
            and len({resolve(s, meta.shape, mesh.axis_names, mesh.grid, name) for s in (spec, then.spec)}) > 1
        ):
            raise PlanError(
                f"The plan lays '{name}' out as {then.spec}, but the specs ask for {spec}. Leave out one of "
                "the two."
            )


def check_not_donated(arguments: Arguments) -> None:
    for at, x in enumerate(arguments.tensors):
        if was_donated(x):
            raise ArgumentError(f"Argument '{arguments.tensor_names[at]}' {ADVICE}")


def check_has_data(inputs: Sequence[tuple[str, Tensor]]) -> None:
    for name, x in inputs:
        if was_donated(x):
            raise ArgumentError(f"{name} {ADVICE}")
        if x.is_meta or isinstance(x, FakeTensor):
            raise ArgumentError(
                f"{name} has no data, so it can only be planned for. Call .plan(...), or pass real tensors."
            )


def check_unshared(names: Sequence[str], inputs: Sequence[Tensor], mutated: list[int]) -> None:
    starts, ends = np.array([_span(x) for x in inputs], np.uint64).T
    overlaps = (starts < ends[mutated, None]) & (starts[mutated, None] < ends)
    for row, other in zip(*overlaps.nonzero()):
        at = mutated[row]
        # Capture gives a tensor that is passed twice one stand-in.
        twice = inputs[at] is inputs[other] and all(names[i].startswith("Argument") for i in (at, other))
        if other != at and not twice:
            raise ArgumentError(
                f"{names[at]} is changed in place, and shares its memory with another input "
                f"({names[other]}), which would not see the change. Pass a clone, or pass the tensor one "
                "way only."
            )


def _span(x: Any) -> tuple[int, int]:
    x = local_of(x) if is_dtensor(x) else x
    if x.is_contiguous():
        return x.data_ptr(), x.data_ptr() + x.nbytes
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.data_ptr(), x.data_ptr() + extent * x.itemsize
