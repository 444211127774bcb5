"""Marks the stand-ins that outlive their trace, so that using one from an unseen place is an error."""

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
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise CaptureError(LEFT_BEHIND)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor without data, from the capture of a sharded function>"


class StandIns:
    """All the stand-ins that a function has been given."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Tensor]] = []

    def add(self, tensors: list[Tensor]) -> None:
        self._references += [weakref.ref(x) for x in tensors if type(x) is FunctionalTensor]

    def retire(self) -> None:
        for reference in self._references:
            if (x := reference()) is not None:
                x.__class__ = _LeftBehind
        self._references.clear()
