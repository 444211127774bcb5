"""Describes one call of an op on split tensors, as the functions that run such ops receive it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from funcpar._torch.ops import Op, written_parameters
from funcpar.runtime.split.info import DTensorInfo
from funcpar.runtime.split.mirrors import Mirror


class WrapPiece(Protocol):
    """Makes a split tensor of this rank's piece. `mirror` is given if the piece is a view of one."""

    def __call__(self, piece: Tensor, info: DTensorInfo, mirror: Mirror | None = None) -> Tensor: ...


class SplitCall(NamedTuple):
    """An op with its arguments, of which at least one is a split tensor."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wrap: WrapPiece
    """Makes the op's results. It is handed down, since the module of their class imports the ops' modules."""

    def operands(self) -> list[Tensor]:
        """Returns the tensors among the arguments, also those within lists."""
        return tensors_among((*self.args, *self.kwargs.values()))

    def written(self) -> list[Tensor]:
        """Returns the operands that the op changes in place, or writes its results to."""
        values = []
        for position, name in written_parameters(self.op):
            values.append(self.args[position] if position < len(self.args) else self.kwargs.get(name))
        return tensors_among(values)


SplitOpHandler = Callable[[SplitCall], Any]
"""Runs an op, and returns what it would return on whole tensors."""


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Returns the values that are tensors, and the tensors within those that are lists or tuples."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
