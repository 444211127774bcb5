"""Collects a program's consecutive updates in place, so that one `_foreach_` op can do them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from funcpar.lower.marks import mark_eager
from funcpar.lower.wrappers import Function


@dataclass
class ForeachCall:
    """Collects consecutive in-place calls of one op, which are written as one call on lists of tensors."""

    function: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]
    """The arguments that are no tensors, which all the calls share."""
    dtype: torch.dtype
    device: torch.device
    operands: list[tuple[fx.Node, ...]] = field(default_factory=list)
    """The tensors of each call."""
    written: set[int] = field(default_factory=set)
    read_owners: set[int] = field(default_factory=set)
    """The tensors whose memory the calls read."""

    def can_merge_with(self, other: "ForeachCall") -> bool:
        # Arguments are compared as text, because 1, 1.0 and True are equal but do not compute alike.
        same_arguments = repr((self.args, self.kwargs)) == repr((other.args, other.kwargs))
        return same_arguments and (self.function, self.dtype, self.device) == (
            other.function,
            other.dtype,
            other.device,
        )

    def write(self, program: fx.Graph) -> None:
        lists = [list(tensors) for tensors in zip(*self.operands)]
        mark_eager(program.call_function(self.function, (*lists, *self.args), self.kwargs))
