"""Notices that the ranks' copies of a replicated parameter have drifted apart.

That happens if ranks change it in different ways, such as under `if rank == 0`. Their kernels may also round
differently, which is no error. So the ranks compare sums of a sample with a tolerance, and not checksums.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.wrappers import local_of
from funcpar.core.layout import memory_order

_PARAMETERS_PER_CALL = 16
"""How many parameters are looked at in each call after a plan's first, which looks at all."""
_SAMPLED_ELEMENTS = 4096

SampleSums = tuple[int, float, float]
"""A parameter's number, the sum of a sample of its elements, and the sum of their magnitudes. It is a plain
tuple, to keep the ranks' messages short."""


class Replicas(NamedTuple):
    """A module's parameters, of which those that every rank holds whole are compared."""

    names: Sequence[str] = ()
    parameters: Sequence[Tensor] = ()

    def sums(self, seed: int, is_steady: bool) -> tuple[SampleSums, ...]:
        """Returns this rank's sums for one call. `seed` picks the sample, and must be equal on all ranks.

        `is_steady` is true after a plan's first call. Those calls skip GPU tensors, so as not to wait.
        """
        count = len(self.parameters)
        start = hash((seed,))  # scatters consecutive seeds
        found = []
        for offset in range(min(count, _PARAMETERS_PER_CALL) if is_steady else count):
            number = (start + offset) % count
            parameter = self.parameters[number]
            if (parameter.is_cpu or not is_steady) and _is_replicated_float(parameter):
                found.append((number, *_sample_sums(local_of(parameter), start)))
        return tuple(found)

    def drifted(self, reports: Collection[tuple[SampleSums, ...]]) -> str | None:
        """Returns the name of a parameter for which the ranks' `sums` differ by more than rounding."""
        sums_by_number: dict[int, list[tuple[float, float]]] = {}
        for report in reports:
            for number, total, magnitude in report:
                sums_by_number.setdefault(number, []).append((total, magnitude))
        for number, sums in sorted(sums_by_number.items()):
            totals, magnitudes = zip(*sums)
            tolerance = math.sqrt(torch.finfo(self.parameters[number].dtype).eps) * max(*magnitudes, 0)
            if max(totals) - min(totals) > tolerance or max(magnitudes) - min(magnitudes) > tolerance:
                return self.names[number]
        return None


def _is_replicated_float(tensor: Any) -> bool:
    placements = getattr(tensor, "placements", None)
    if not placements:
        return False
    return all(placement.is_replicate() for placement in placements) and tensor.is_floating_point()


def _sample_sums(tensor: Tensor, start: int) -> tuple[float, float]:
    odd_step = (tensor.numel() // _SAMPLED_ELEMENTS) | 1
    order = memory_order(tensor.stride())
    flat = tensor.detach().permute(order).reshape(-1)  # in that order this makes no copy
    sample = flat[start % odd_step :: odd_step].double()
    total, magnitude = sample.sum().item(), sample.abs().sum().item()
    if not math.isfinite(magnitude):
        # NaN is not equal to itself, so the ranks' reports would not merge. No true magnitude is negative.
        return 0.0, -1.0
    return total, magnitude
