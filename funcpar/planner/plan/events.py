"""Defines the predicted events of one call as plain data: its ops, its collectives and its memory.

They need no graph to be read, so a plan file can store them and the plan's page can draw them. Times are in
seconds from the start of the call.
"""

from typing import NamedTuple

RESHARD = "reshard"
"""The `OpEvent.name` of a reshard that needs no other device."""


class CodeSite(NamedTuple):
    """A place in the user's model and code. A field that is unknown is empty."""

    module: str
    type: str
    """The module's class."""
    file: str
    line: int
    code: str


class OpEvent(NamedTuple):
    """One run of an op, or of a reshard that needs no other device."""

    name: str
    phase: str
    site: CodeSite
    start: float
    end: float


class Cause(NamedTuple):
    """Says which tensor a collective carries, and why."""

    tensor: str
    shape: str
    source: str
    target: str
    """The tensor's layouts before and after, in words."""
    bytes: int
    reason: str
    """What the op at `site` does to make the collective necessary."""
    site: CodeSite


class Collective(NamedTuple):
    """One collective, as `Plan.collectives` and `strategies` list it."""

    kind: str
    """`"all_reduce"`, `"all_gather"`, `"reduce_scatter"` or `"all_to_all"`."""
    axes: tuple[str, ...]
    bytes: int
    """The larger of one device's input and output."""


class CollectiveEvent(NamedTuple):
    """One run of a collective. One with several causes is a bucket."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    phase: str
    start: float
    end: float
    wait: float
    """The time that ops lose to it."""
    causes: tuple[Cause, ...]

    @property
    def time(self) -> float:
        return self.end - self.start


class CallEvents(NamedTuple):
    """All the events of one call, in order."""

    ops: tuple[OpEvent, ...]
    collectives: tuple[CollectiveEvent, ...]
    memory: tuple[tuple[float, int], ...]
    """Pairs of a time and the bytes in use on the fullest device from then on."""
    at_peak: tuple[tuple[str, int], ...]
    """The bytes at the peak by category: an argument's name, "activations", "gradients" and so on."""
