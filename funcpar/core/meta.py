"""Defines `Meta`, the description of a tensor without its data."""

import math
from dataclasses import dataclass, field

import torch

from funcpar.core.layout import Shape
from funcpar.core.symbols import Size


@dataclass(frozen=True)
class Meta:
    """A tensor's shape, dtype and device."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    sum_dtype: torch.dtype | None = field(default=None, repr=False)
    """The dtype in which ranks sum the tensor, if not that of its pieces. Only a graph's values have one."""
    symbolic_shape: tuple[Size, ...] | None = field(default=None, repr=False)
    """If any size changes between calls, the template of the shape. `shape` then is that of one call."""
    _stands_for_tensor = True  # so it is a leaf of a pytree, although it is a dataclass

    @staticmethod
    def of(x: torch.Tensor) -> "Meta":
        return Meta(tuple(x.shape), x.dtype, x.device)

    def __str__(self) -> str:
        return show_type(self.dtype, self.shape)

    @property
    def template(self) -> tuple[Size, ...]:
        """The shape, with an expression for each size that changes between calls."""
        return self.symbolic_shape or self.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def show_type(dtype: torch.dtype, shape: Shape) -> str:
    """Writes a tensor's dtype and shape as `float32[8, 16]`."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
