"""Keeps real ranks in step, so that an error or a different call on one rank ends the call on every rank.

The tool for that is the *exchange*: a round of small messages between the ranks' hosts, in which each says
what it is doing (its *activity*), whether it has failed, and any facts that its caller adds. Every rank
receives the same answer, so all reach the same verdict.

One rule makes that work: **outside a program, the next thing that a rank does with the others is an
exchange.** A rank that fails there only has to make one exchange, with its error. So code that starts a
collective or makes a process group must make an exchange first. A rank that fails within a program goes on
through its collectives with zeros, up to the next exchange (see `link.py`).
"""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from funcpar._torch.interception import StopRecomputation
from funcpar.errors import OutOfMemoryError, RankError, RankInterrupt, RankOutOfMemoryError
from funcpar.runtime.checksums import GpuChecksums, differing_tensor_error
from funcpar.runtime.connections import Connections
from funcpar.runtime.edits import EditDigest
from funcpar.runtime.interrupts import holding_signals, is_handling_interrupt, take_interrupt
from funcpar.runtime.value_checks import PendingChecks

T = TypeVar("T")

Facts = Iterable[tuple[str, Hashable]]
"""What one rank says in an exchange: pairs of a topic and a value."""
PooledFacts = dict[str, set[Any]]
"""What every rank hears in an exchange: for each topic, the distinct values that the ranks gave."""

MID_CALL = "in the middle of a call"
"""The activity of an exchange that has no more specific one."""
HANDLING_INTERRUPT = "handling a Ctrl-C"
"""The topic under which a rank says that the handler of a Ctrl-C made its present call."""


class StartOver(Exception):
    """Unwinds a call so that this rank can run it again. It is no failure, so the others are not told."""


class _RankFailure(NamedTuple):
    """An error on one rank, as the others hear of it."""

    rank: int
    message: str
    error_type: type[RankError]
    """What the others raise, so that one `except` clause serves on every rank."""
    is_first_interrupt: bool
    """Whether it is a Ctrl-C that came outside the handler of another. The rank may go on to save."""


class Agreement:
    """Makes the exchanges of one process group. Every rank must make the same ones, in the same order."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.gpu_checksums = GpuChecksums()
        """The checksums that GPUs are still computing. Each exchange compares those that have arrived."""
        self.checks = PendingChecks()
        """The programs' checks of values. Each exchange tells of a failure that has reached any host."""
        self.edits = EditDigest()
        """This rank's writes to split parameters, which the next sharded call or save compares."""
        self.exchanges = 0
        """How many exchanges there have been, which is the same on every rank."""
        self.is_handling_interrupt = False
        """Whether the handler of a Ctrl-C made the present call."""
        self.has_unconfirmed_results = False
        """Whether a program has run since the last exchange. Its results may hold a failed rank's zeros."""
        self.postponed_exchange: Callable[[], bool] | None = None
        """An exchange that is due before any other. It returns whether it also serves as a `check_in`."""
        self._open_blocks = 0
        """How many `together` blocks are open."""
        self._ended_by: BaseException | None = None
        """The error that has ended the present call on every rank."""

    @property
    def is_in_call(self) -> bool:
        return self._open_blocks > 0

    @contextlib.contextmanager
    def together(self, last_activity: str | None = MID_CALL) -> Iterator[None]:
        """Encloses a call that needs all ranks, or a part of one. An error in it is raised on all of them.

        The block ends with an exchange in `last_activity`, so no rank leaves before all have finished. If
        that is None, it makes one only if a program's results are still unconfirmed.
        """
        with holding_signals():
            if not self.is_in_call:
                self.is_handling_interrupt = is_handling_interrupt()
            self._open_blocks += 1
            try:
                yield
                if last_activity:
                    self.pool(last_activity)
                else:
                    self.settle()
            except StartOver:
                raise
            except StopRecomputation:
                # This is no failure: `torch.utils.checkpoint` has recomputed all that it needs.
                self.pool(last_activity or MID_CALL)
                raise
            except BaseException as error:
                self._report(error)
                raise
            finally:
                self._open_blocks -= 1
                if not self.is_in_call:
                    self.is_handling_interrupt = False
                    self.has_unconfirmed_results = False
                    self._ended_by = None

    def pool(self, activity: str, facts: Facts = (), error: BaseException | None = None) -> PooledFacts:
        """Makes one exchange, and returns the distinct values that the ranks gave under each topic.

        It raises on every rank if any gives an `error`, or is in another `activity`, such as "calling
        from_local". A rank raises its own error if it has one, and otherwise quotes the lowest rank's.
        """
        with self.together(last_activity=None):
            facts = list(facts)
            if self._ended_by is not None:
                raise error or self._ended_by
            self.catch_up()
            pooled, error = self._exchange_around_interrupts(activity, facts, error)
            self._raise_unless_all_agree(pooled, activity, error)
            return pooled

    def share(self, value: T) -> list[T]:
        """Returns every rank's value. The messages grow with the number of ranks, unlike those of `pool`."""
        pooled = self.pool("sharing a value", [("value", (self.connections.rank, pickle.dumps(value)))])
        return [pickle.loads(pickled) for _, pickled in sorted(pooled["value"])]

    def check_in(self, activity: str = MID_CALL) -> None:
        """Returns once every rank has come this far without an error."""
        if not self.catch_up():
            self.pool(activity)

    def settle(self) -> None:
        """Returns once the programs so far are known to have run on every rank.

        It must come before their results change anything that the caller can see.
        """
        if self.has_unconfirmed_results:
            self.check_in()

    def catch_up(self) -> bool:
        """Makes the postponed exchange, if there is one. Returns whether that has served as a `check_in`.

        If it raises, no rank is left waiting for this one.
        """
        exchange = self.postponed_exchange
        if exchange is None:
            return False
        self.postponed_exchange = None
        return exchange()

    def end(self, error: BaseException) -> NoReturn:
        """Raises an error that every rank raises at this point, so that none has to tell the others."""
        if self.is_in_call:
            self._ended_by = error
        raise error

    def _report(self, error: BaseException) -> None:
        """Tells the others of an error, unless they know of it or cannot be reached."""
        self.postponed_exchange = None
        if self._ended_by is None:
            self._ended_by = error
            with contextlib.suppress(RankError):
                self._exchange(MID_CALL, (), error)

    def _exchange_around_interrupts(
        self, activity: str, facts: Facts, error: BaseException | None
    ) -> tuple[PooledFacts, BaseException | None]:
        """Makes an exchange, in which a Ctrl-C that is being held back counts as this rank's error.

        A Ctrl-C reaches the ranks at different times. One that is already in its handler, perhaps to save,
        repeats the exchange until the others have got there too. Returns the facts and this rank's error.
        """
        while True:
            error = error or take_interrupt()
            pooled = self._exchange(activity, facts, error)
            if "error" not in pooled and len(pooled["activity"]) > 1 and HANDLING_INTERRUPT in pooled:
                # A Ctrl-C that came while a rank was waiting in that exchange shows only now.
                error = take_interrupt()
                pooled = self._exchange(activity, facts, error)
            failures = pooled.get("error")
            if not (self.is_handling_interrupt and failures):
                return pooled, error
            if not all(failure.is_first_interrupt for failure in failures):
                return pooled, error

    def _exchange(self, activity: str, facts: Facts, error: BaseException | None) -> PooledFacts:
        """Sends this rank's facts and receives everyone's, without judging them."""
        sent: set[tuple[str, Any]] = {("activity", activity), *facts}
        if self.is_handling_interrupt:
            sent.add((HANDLING_INTERRUPT, True))
        if error is None:
            sent.update(("checksums", report) for report in self.gpu_checksums.take_reports())
            if failed_check := self.checks.first_failure():
                sent.add(("failed check", self._describe_failure(failed_check)))
        else:
            sent.add(("error", self._describe_failure(error)))
        pooled: PooledFacts = {}
        for topic, value in self.connections.union(sent):
            pooled.setdefault(topic, set()).add(value)
        self.exchanges += 1
        self.has_unconfirmed_results = False
        self.checks.confirm(all(failure.is_first_interrupt for failure in pooled.get("error", ())))
        if "checksums" in pooled:
            self.gpu_checksums.compare_reports(pooled["checksums"])
        return pooled

    def _describe_failure(self, error: BaseException) -> _RankFailure:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        rank = self.connections.rank
        if isinstance(error, KeyboardInterrupt):
            return _RankFailure(rank, message, RankInterrupt, not self.is_handling_interrupt)
        error_type = RankOutOfMemoryError if isinstance(error, OutOfMemoryError) else RankError
        return _RankFailure(rank, message, error_type, is_first_interrupt=False)

    def _raise_unless_all_agree(
        self, pooled: PooledFacts, activity: str, error: BaseException | None
    ) -> None:
        if error is not None:
            self.end(error)
        # The ranks share each check's outcome, so this one finds the same error unless their data differ.
        if "failed check" in pooled and "error" not in pooled and (error := self.checks.take_failure()):
            self.end(error)
        if failures := pooled.get("error") or pooled.get("failed check"):
            # A Ctrl-C wins over other errors, so that every rank goes to its handler.
            first = min(failures, key=lambda failure: (not failure.is_first_interrupt, failure.rank))
            message = f"Rank {first.rank} failed, so the call ends on every rank. {first.message}"
            self.end(first.error_type(message))
        if other_activities := pooled["activity"] - {activity}:
            if HANDLING_INTERRUPT in pooled:
                take_interrupt()  # it is too late to join the ranks that handle it, as their call ends here
            self.end(
                RankError(
                    f"This rank is {activity}, but another is {min(other_activities)}. Every rank must make "
                    "the same calls, in the same order. If only one needs the result, let all call, and one "
                    "use it."
                )
            )
        if self.gpu_checksums.disputed_call is not None:
            self._name_differing_gpu_tensor(self.gpu_checksums.disputed_call)

    def _name_differing_gpu_tensor(self, call: int) -> None:
        checksums = self.gpu_checksums.checksums_of(call)
        self.gpu_checksums.forget()
        rank_0s, *others = self.share(checksums)
        when = " A GPU's checksums come late, so that was in this call or one shortly before."
        for rank, its_checksums in enumerate(others, 1):
            if error := differing_tensor_error(rank_0s, its_checksums, rank, when):
                self.end(error)
