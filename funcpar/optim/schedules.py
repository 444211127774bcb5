"""Learning rates that warm up and then decay, as functions of the step count."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from funcpar.errors import ArgumentError
from funcpar.optim.updates import check_range


@dataclass(frozen=True)
class WarmupSchedule:
    """The schedule that `warmup_cosine` or `warmup_linear` returns."""

    decay: Literal["cosine", "linear"]
    peak: float
    warmup_steps: int
    total_steps: int
    end: float

    def __post_init__(self) -> None:
        check_range(peak=self.peak, end=self.end)
        for name, count in ("warmup_steps", self.warmup_steps), ("total_steps", self.total_steps):
            if not isinstance(count, numbers.Real) or not float(count).is_integer() or count < 0:
                raise ArgumentError(
                    f"{name} must be a whole number that is not negative, but it is {count!r}."
                )
        if self.warmup_steps > self.total_steps:
            raise ArgumentError(
                f"total_steps includes the warm-up, so it must be at least warmup_steps, "
                f"{self.warmup_steps}, but it is {self.total_steps}."
            )

    def __call__(self, step: Tensor | int) -> Tensor:
        """Returns the rate as a float64 tensor on the step's device. The host never reads the step."""
        step = torch.as_tensor(step, dtype=torch.float64)
        rising = self.peak * step / max(self.warmup_steps, 1)
        decay_steps = max(self.total_steps - self.warmup_steps, 1)
        # This is 1 at the peak, and 0 from the end on.
        height = ((self.total_steps - step) / decay_steps).clamp(min=0)
        if self.decay == "cosine":
            height = (1 - torch.cos(math.pi * height)) / 2
        falling = self.end + (self.peak - self.end) * height
        return torch.where(step < self.warmup_steps, rising, falling)


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, end: float = 0.0) -> WarmupSchedule:
    """A schedule to pass as `lr`: a straight line from 0 up to `peak`, then half a cosine down to `end`.

    The rate is `peak` at step `warmup_steps`, and `end` from step `total_steps` on. Call the schedule with a
    step count, a number or a tensor, to read it.
    """
    return WarmupSchedule("cosine", peak, warmup_steps, total_steps, end)


def warmup_linear(peak: float, warmup_steps: int, total_steps: int, end: float = 0.0) -> WarmupSchedule:
    """As `warmup_cosine`, but the rate falls from `peak` to `end` in a straight line."""
    return WarmupSchedule("linear", peak, warmup_steps, total_steps, end)
