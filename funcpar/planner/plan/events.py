"""Defines the predicted events of one call as plain data: its ops, its collectives and its memory.

They need no graph to be read, so a plan file can store them and the plan's page can draw them. Times are in
seconds from the start of the call, and count only the first turn of each loop.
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


class LoopEvent(NamedTuple):
    """The first turn of a loop."""

    turns: int
    start: float
    end: float
    is_partial: bool
    """Whether it slices only the largest values, and not the batch."""
    obstacle: str
    """If another loop follows, a phrase that says which op keeps the two apart."""


def show_obstacle(op: str, site: CodeSite) -> str:
    """Says that an op ends a loop, and where it is."""
    place = ", ".join(filter(None, [site.module, site.file and f"{site.file}:{site.line}"]))
    return f"{op} ({place}) needs all the slices" if place else f"{op} needs all the slices"


class CallEvents(NamedTuple):
    """All the events of one call, in order."""

    ops: tuple[OpEvent, ...]
    collectives: tuple[CollectiveEvent, ...]
    memory: tuple[tuple[float, int], ...]
    """Pairs of a time and the bytes in use on the fullest device from then on."""
    at_peak: tuple[tuple[str, int], ...]
    """The bytes at the peak by category: an argument's name, "activations", "gradients" and so on."""
    loops: tuple[LoopEvent, ...] = ()

    def turns_of(self, event: OpEvent | CollectiveEvent) -> int:
        """Returns how often an op or a collective runs in one call."""
        middle = (event.start + event.end) / 2
        return next((loop.turns for loop in self.loops if loop.start < middle < loop.end), 1)
