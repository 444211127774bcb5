"""Defines one step of a reshard, as plain data that a plan can store."""

import math
from typing import NamedTuple

from funcpar.core.layout import Grid, Layout, Split

Place = tuple[int, Split]
"""A dimension of a tensor, and the last split that is applied to it."""


class ReshardStep(NamedTuple):
    """Changes how a tensor is laid out over one mesh axis, or over several at once."""

    kind: str
    """The key of its row in the table of reshards."""
    axes: tuple[int, ...]
    source: Layout
    target: Layout
    joins: Place | None = None
    """The split of `source` that a step over one axis undoes."""
    splits: Place | None = None
    """The split of `target` that a step over one axis makes."""

    def ranks(self, grid: Grid) -> int:
        """Returns the number of ranks in each group that takes the step together."""
        return math.prod(grid[axis] for axis in self.axes)
