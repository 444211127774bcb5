"""Notices a change, between a call and its backward pass, to the state that backward's own code reads.

Hooks and custom backward functions are traced together with forward. In eager PyTorch they would run later,
and see the state as it is then.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from funcpar.capture.state.constants import is_same
from funcpar.capture.state.guard import State
from funcpar.capture.state.kinds import ABSENT, Getter
from funcpar.errors import CaptureError


class LateRead(NamedTuple):
    """Says that a backward pass reads `get(holder, key, ABSENT)`. The holder is a snapshot's number."""

    get: Getter
    holder: int
    key: Any
    name: str


class LateReadCheck:
    """Remembers what one call's backward pass would read just after its forward pass and its writes."""

    def __init__(self, reads: Sequence[LateRead], state: State) -> None:
        self._reads = reads
        self._holders = [state.value(read.holder) for read in reads]
        self._expected = self._current_values()

    def _current_values(self) -> list[Any]:
        return [read.get(holder, read.key, ABSENT) for read, holder in zip(self._reads, self._holders)]

    def raise_if_changed(self) -> None:
        for read, expected, current in zip(self._reads, self._expected, self._current_values()):
            if not is_same(expected, current):
                raise CaptureError(
                    f"The backward pass depends on {read.name}, which has changed since this call's "
                    "forward pass, when backward was captured. Change it before the call or after "
                    "backward(), or keep it in ctx."
                )
