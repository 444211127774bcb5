"""Defines `PlannedTensor`, a plan's record of one of the tensors that a call takes or returns."""

from typing import NamedTuple

import torch

from funcpar.core.layout import Shape
from funcpar.core.meta import Meta, show_type
from funcpar.core.spec import P


class PlannedTensor(NamedTuple):
    """An argument, a result or a closed-over tensor, with the layout that a plan gives it."""

    name: str
    """The name that the user knows it by, such as `params["wte"]`."""
    shape: Shape
    dtype: torch.dtype
    spec: P

    @property
    def type_text(self) -> str:
        """Its dtype and shape for a reader, as in `float32[8, 16]`."""
        return show_type(self.dtype, self.shape)

    def has_type_of(self, meta: Meta) -> bool:
        return self.shape == meta.shape and self.dtype == meta.dtype
