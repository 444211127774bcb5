"""Notices a change, between a call and its backward pass, to the state that backward's own code reads.

Hooks and custom backward functions are traced with forward. In eager PyTorch they would run later.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from funcpar.capture.state.changes import is_same
from funcpar.capture.state.guard import State
from funcpar.capture.state.kinds import ABSENT
from funcpar.errors import CaptureError


class LateRead(NamedTuple):
    """`get(holder, key, ABSENT)`, where the holder goes by the number of its node."""

    get: Callable[[Any, Any, Any], Any]
    holder: int
    key: Any
    name: str


class LateCheck:
    """For one call. Make it after forward's writes."""

    def __init__(self, reads: Sequence[LateRead], state: State) -> None:
        self._places = [(read, state.value(read.holder)) for read in reads]
        self._expected = self._values()

    def _values(self) -> list[Any]:
        return [read.get(holder, read.key, ABSENT) for read, holder in self._places]

    def __call__(self) -> None:
        for (read, _), then, now in zip(self._places, self._expected, self._values()):
            if not is_same(then, now):
                raise CaptureError(
                    f"The backward pass depends on {read.name}, which has changed since this call's "
                    "forward pass, when backward was captured. Change it before the call or after "
                    "backward(), or keep it in ctx."
                )
