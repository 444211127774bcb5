"""Makes seeded random operands, which lie in memory in awkward ways, for the checks of the kernels."""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from funcpar import random


class Arrangement(enum.StrEnum):
    """How a tensor lies in its storage."""

    DENSE = "dense"
    MISALIGNED = "misaligned"
    """Dense, but one element past an aligned address, where a kernel compiled for alignment faults."""
    SLICED = "sliced"
    """Some columns of wider rows."""
    TRANSPOSED = "transposed"
    """The last two dimensions swapped."""
    HEADS_INSIDE = "heads inside"
    """`[batch, heads, length, width]` stored as `[batch, length, heads, width]`, as a model has it."""


class Operands:
    """Draws one call's operands. A seed and a precision give the same values, with or without `exact`."""

    def __init__(self, seed: int, device: torch.device, precision: torch.dtype, exact: bool = False) -> None:
        """Values are rounded to `precision`, and if `exact` they are then held in float64."""
        self._seed, self._device, self._precision, self._exact = seed, device, precision, exact
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tensors that are not `wide`."""
        return torch.float64 if self._exact else self._precision

    def normal(
        self,
        shape: Sequence[int],
        arrangement: Arrangement = Arrangement.DENSE,
        *,
        mean: float = 0.0,
        wide: bool = False,
    ) -> Tensor:
        """Draws a tensor that needs no gradient. A `wide` one is float32, like autocast's parameters."""
        values = torch.randn(tuple(shape), generator=self._generator) + mean
        return self._arrange(values, arrangement, wide)

    def learned(
        self,
        shape: Sequence[int],
        arrangement: Arrangement = Arrangement.DENSE,
        *,
        mean: float = 0.0,
        wide: bool = False,
    ) -> Tensor:
        """Draws a tensor that needs a gradient."""
        return self.normal(shape, arrangement, mean=mean, wide=wide).detach().requires_grad_()

    def positive(self, shape: Sequence[int], *, wide: bool) -> Tensor:
        return self._arrange(
            torch.rand(tuple(shape), generator=self._generator) + 0.5, Arrangement.DENSE, wide
        )

    def mostly_true(self, shape: Sequence[int]) -> Tensor:
        return (torch.rand(tuple(shape), generator=self._generator) < 0.7).to(self._device)

    def classes(self, shape: Sequence[int], count: int) -> Tensor:
        return torch.randint(count, tuple(shape), generator=self._generator).to(self._device)

    def key(self) -> Tensor:
        """Returns a key whose words both have their top bit set, which signed arithmetic would get wrong."""
        return random.key(0x9E3779B9_F4A7C150 + self._seed).to(self._device)

    def _arrange(self, values: Tensor, arrangement: Arrangement, wide: bool) -> Tensor:
        values = values.to(torch.float32 if wide else self._precision)
        values = values.to(self._device, torch.float64 if self._exact else values.dtype)
        if arrangement is Arrangement.MISALIGNED:
            return _nans(values, values.numel() + 1)[1:].view(values.shape).copy_(values)
        if arrangement is Arrangement.SLICED:
            return _nans(values, *values.shape[:-1], values.shape[-1] + 5)[..., 2:-3].copy_(values)
        if arrangement is Arrangement.TRANSPOSED and values.ndim > 1:
            return values.mT.contiguous().mT
        if arrangement is Arrangement.HEADS_INSIDE:
            return values.transpose(1, 2).contiguous().transpose(1, 2)
        return values


def _nans(like: Tensor, *shape: int) -> Tensor:
    """Allocates memory to go around an operand. A kernel that reads it by mistake gives NaN."""
    return like.new_full(shape, torch.nan)
