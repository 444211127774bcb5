"""Marks the traced tensors that outlive their trace, so that using one gives a clear error."""

import weakref
from typing import Any, NoReturn

from torch import Tensor

from funcpar._torch.tracing import FunctionalTensor
from funcpar.errors import CaptureError

LEFT_BEHIND = (
    "This tensor has no data. A sharded function made it while it was captured, and left it where capture "
    "cannot see, such as in a queue or a cache that is written in C. Return it, or keep it in an attribute, "
    "a list or a dict."
)


class _LeftBehind(FunctionalTensor):
    """The class that a traced tensor is given once its trace has ended. Every use of it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise CaptureError(LEFT_BEHIND)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor without data, from the capture of a sharded function>"


class StandIns:
    """Refers weakly to all the traced tensors that a function has been given."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Tensor]] = []

    def add(self, tensors: list[Tensor]) -> None:
        self._references += [weakref.ref(tensor) for tensor in tensors if type(tensor) is FunctionalTensor]

    def retire(self) -> None:
        """Makes any later use of those that are still alive an error."""
        for reference in self._references:
            if (tensor := reference()) is not None:
                tensor.__class__ = _LeftBehind
        self._references.clear()
