"""Defines `Ranks`, the interface through which a sharded call runs on real or on simulated ranks."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, fx

from funcpar.capture import TapeOrder
from funcpar.core.layout import Coordinate, Layout
from funcpar.core.meta import Meta
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime.replicas import Replicas
from funcpar.runtime.value_checks import PendingChecks

T = TypeVar("T")

Key = tuple[int, int]
"""The random key of one call. It is (0, 0) if the call draws nothing."""
Pieces = list[Tensor]
"""One value's pieces, one for each rank that this process runs: one on real ranks, all on simulated ones."""
FindSchedule = Callable[[], SavedSchedule]
"""Runs the planner for a call. On real ranks only rank 0 does."""


class Program(Protocol):
    """A lowered graph that is ready to run."""

    def __call__(
        self, inputs: list[Pieces], on_commit: Callable[[], None] = ..., tables: Sequence[list[Any]] = ...
    ) -> list[Pieces]:
        """Runs the program, and empties `inputs` so that each can be freed after its last use.

        The *commit* is the point from which the program overwrites donated arguments. It calls `on_commit`
        there, once it knows that no rank has failed so far. A program with symbolic sizes takes each rank's
        table of those.
        """


def nothing() -> None:
    """Does nothing. It is the default for `on_commit`."""


class CallHeader(NamedTuple):
    """Describes a sharded call as one rank sees it, so that the ranks can check that all make the same."""

    fingerprint: str
    """A hash of the graph, the specs and the arguments' layouts."""
    agreed: int
    """A hash of the schedule that the ranks last agreed on for this call, or 0 if they have yet to."""
    key: Key
    plain: Sequence[tuple[str, Tensor]]
    """The inputs that are no DTensors, with their names. Each must be the same on every rank."""
    shapes: Callable[[], list[str]]
    """Describes each argument, for an error message."""
    replicas: Replicas = Replicas()
    """A sharded module's parameters, whose replicas must not drift apart."""
    stores: bool = False
    """Whether this rank goes on to store a result where the caller can see it, such as in an attribute.
    `Ranks.call` then returns only once the program is known to have run on every rank."""
    order: TapeOrder | None = None
    """The order in which this rank has traced the ops. It is None once the ranks have compared that."""
    is_symbolic: bool = False
    """Whether the graph has symbolic sizes."""
    is_backward: bool = False
    """Whether this is a backward pass of an earlier call."""


class Ranks(Protocol):
    """The ranks of a mesh, as far as this process runs them."""

    @property
    def coordinates(self) -> list[Coordinate]:
        """The place in the mesh of each rank that this process runs."""

    @property
    def call_number(self) -> int:
        """A number that identifies the latest `call`, and is the same on every rank."""

    @property
    def checks(self) -> PendingChecks:
        """The checks of values that these ranks' programs have made."""

    def raise_failed_check(self) -> None:
        """Ends the call on every rank if this one knows of a check of values that has failed."""

    def settle(self) -> None:
        """Raises if a program has failed on another rank.

        Until this has returned, a program's results must change nothing that the caller can see.
        """

    def agree(self, header: CallHeader | Exception, search: FindSchedule) -> tuple[Key, SavedSchedule | None]:
        """Returns rank 0's key, and its schedule if the ranks had yet to agree on one.

        It raises on every rank if the calls differ, or if any rank gives an error in place of its header.
        """

    def call(
        self,
        header: CallHeader | Exception,
        search: FindSchedule,
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        """Returns `run(*agree(header, search))`, but `run` may start before the ranks have agreed.

        It may then be cut short at its first collective, commit or `settle`, or be discarded after its end,
        and run again.
        """

    def load(self, programs: list[fx.Graph]) -> Program:
        """Makes the lowered graphs runnable. There is one for each of `coordinates`."""

    def splitter(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Tensor], Pieces]:
        """Returns a function that cuts an argument into its pieces in `layout`, as views where it can.

        The function serves any argument with the type and the placements of `x`.
        """

    def joiner(self, meta: Meta, layout: Layout, strides: Sequence[int] = ()) -> Callable[[Pieces], Tensor]:
        """Returns a function that makes the caller's result from its pieces in `layout`.

        `strides` are those that the result has when the function runs without funcpar.
        """

    def joiner_like(self, x: Tensor, meta: Meta, layout: Layout) -> Callable[[Pieces], Tensor]:
        """Returns a function that makes a tensor from its pieces in `layout`.

        The tensor has the type, the layout and the device of `x`, as a gradient of `x` must.
        """

    def write(self, target: Tensor, pieces: Pieces, meta: Meta, layout: Layout) -> None:
        """Stores the new value of an input that the function changed in place."""


def dtensor_type() -> type | None:
    """Returns the class `DTensor`, or None if nobody has imported it, so that there can be no instance.

    Importing it here would take a second.
    """
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(x: object) -> bool:
    dtensor = dtensor_type()
    return dtensor is not None and isinstance(x, dtensor)


def as_dense(cotangent: Tensor | None) -> Any:
    """Makes a sparse cotangent dense, since no layout can hold one. An embedding with `sparse=True` that
    looks up rows of a result sends back such a cotangent."""
    return cotangent.to_dense() if cotangent is not None and cotangent.is_sparse else cotangent


def is_split_tensor(x: Tensor) -> bool:
    """Returns whether it is one of funcpar's own DTensors."""
    return is_dtensor(x) and type(x) is not dtensor_type()
