"""What the two runtimes have in common."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, fx

from funcpar.core.layout import Coordinate, Layout
from funcpar.core.meta import Meta
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime.replicas import Replicas

T = TypeVar("T")

Key = tuple[int, int]
"""The random key of one call."""
Pieces = list[Tensor]
"""One value's piece for each rank that this process runs."""


class Program(Protocol):
    def __call__(self, inputs: list[Pieces], on_commit: Callable[[], None] = ...) -> list[Pieces]:
        """Empties `inputs`. `on_commit` runs once no rank has failed before the update."""


def nothing() -> None:
    pass


class CallHeader(NamedTuple):
    """What a rank says before a call."""

    fingerprint: str
    """Of the graph, the specs and the arguments' layouts."""
    agreed: int
    """Stands for the schedule that the ranks last agreed on for this call; 0 if there is none."""
    key: Key
    plain: Sequence[tuple[str, Tensor]]
    """The inputs that must be the same on every rank, by name."""
    shapes: Callable[[], list[str]]
    """Describes the arguments, for an error."""
    replicas: Replicas = Replicas()
    stores: bool = False
    """Whether this rank goes on to change something that its caller can see, so that `call` must `settle`."""


class Ranks(Protocol):
    @property
    def coordinates(self) -> list[Coordinate]:
        """Of the ranks that this process runs."""

    @property
    def call_number(self) -> int:
        """Tells the latest `call` from the others, by a number that is the same on every rank."""

    def settle(self) -> None:
        """Raises if a program failed on another rank. Until then, its results must change nothing that the
        caller can see."""

    def agree(
        self, header: CallHeader | Exception, search: Callable[[], SavedSchedule]
    ) -> tuple[Key, SavedSchedule | None]:
        """Rank 0's key, and its schedule if the ranks had not yet agreed. Raises everywhere if any rank
        failed."""

    def call(
        self,
        header: CallHeader | Exception,
        search: Callable[[], SavedSchedule],
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        """`run(*agree(header, search))`, but `run` may start before the ranks have agreed. It may then be
        cut short at its first collective, commit or `settle`, or after its end, and run again."""

    def load(self, programs: list[fx.Graph]) -> Program:
        """Makes each rank's lowered graph runnable."""

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        """Cuts arguments of the type and the placements of `x` into pieces, as views where it can."""

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        """Makes results as the caller gets them. `strides` are those that the plain function gives."""

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        """Stores the new value of an input that the function changed in place."""


def dtensor_type() -> type | None:
    """Importing DTensor takes a second, and there can be none before someone has."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(x: object) -> bool:
    return (kind := dtensor_type()) is not None and isinstance(x, kind)


def as_dense(cotangent: Tensor | None) -> Any:
    """A lookup with `sparse=True` in a result sends back a sparse cotangent, which no layout can hold."""
    return cotangent.to_dense() if cotangent is not None and cotangent.is_sparse else cotangent
