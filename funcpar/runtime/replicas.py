"""Notices that the ranks' copies of a replicated parameter have drifted apart.

That happens if ranks change it in different ways, such as under `if rank == 0`. Kernels may also round apart,
which is no error, so the ranks compare sums with a tolerance, and not checksums.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.wrappers import local_of

_TENSORS, _ELEMENTS = 16, 4096
"""How many parameters a steady call looks at, and at how many elements of each."""

Sums = tuple[int, float, float]
"""A parameter's number, and the sums of a sample's elements and of their magnitudes."""


class Replicas(NamedTuple):
    """A module's parameters. The ones that every rank holds whole are compared."""

    names: Sequence[str] = ()
    parameters: Sequence[Tensor] = ()

    def sums(self, turn: int, is_steady: bool) -> tuple[Sums, ...]:
        """`turn` is the same on every rank, and picks the sample. A steady call must not wait for a GPU."""
        count, start = len(self.parameters), hash((turn,))
        numbers = ((start + at) % count for at in range(min(count, _TENSORS) if is_steady else count))
        found = []
        for number in numbers:
            x = self.parameters[number]
            if (x.is_cpu or not is_steady) and _is_replicated(x):
                found.append((number, *_sample_sums(local_of(x), start)))
        return tuple(found)

    def drifted(self, reports: Collection[tuple[Sums, ...]]) -> str | None:
        """The name of a parameter for which the ranks' `sums` differ by more than rounding."""
        by_number: dict[int, list[tuple[float, float]]] = {}
        for number, total, magnitude in (each for report in reports for each in report):
            by_number.setdefault(number, []).append((total, magnitude))
        for number, sums in sorted(by_number.items()):
            totals, magnitudes = zip(*sums)
            tolerance = math.sqrt(torch.finfo(self.parameters[number].dtype).eps) * max(*magnitudes, 0)
            if any(max(each) - min(each) > tolerance for each in (totals, magnitudes)):
                return self.names[number]
        return None


def _is_replicated(x: Any) -> bool:
    placements = getattr(x, "placements", None)
    return bool(placements and all(each.is_replicate() for each in placements) and x.is_floating_point())


def _sample_sums(x: Tensor, start: int) -> tuple[float, float]:
    step = (x.numel() // _ELEMENTS) | 1
    flat = x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(-1)  # a view
    sample = flat[start % step :: step].double()
    total, magnitude = sample.sum().item(), sample.abs().sum().item()
    # NaN is not equal to itself, so the ranks' reports would not merge. No sum of magnitudes is negative.
    return (total, magnitude) if math.isfinite(magnitude) else (0.0, -1.0)
