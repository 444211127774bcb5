"""Keeps real ranks in step: in every call that needs them all, their hosts compare what they were given and
how it went. So a rank that fails, or that makes another call, ends the call on every rank.

One rule makes that work: **outside a program, the next thing that a rank does with the others is an
exchange.** A rank that fails there only has to make one exchange, with its error. So a program makes an
exchange before its first collective, and a rank that fails after it goes through the rest with zeros.
"""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from funcpar._torch.interception import StopRecomputation
from funcpar.errors import OutOfMemoryError, RankError, RankInterrupt, RankOutOfMemoryError
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime.checksums import CardChecksums, HostChecksums, checksum
from funcpar.runtime.connections import Connections
from funcpar.runtime.edits import Edits
from funcpar.runtime.interrupts import holding_signals, interruptible, is_handling_interrupt, take_interrupt
from funcpar.runtime.ranks import CallHeader, Key

T = TypeVar("T")

Facts = Iterable[tuple[str, Hashable]]
"""What a rank tells the others: values, each under a topic."""
Pooled = dict[str, set[Any]]

MIDWAY = "in the middle of a call"


class _Failure(NamedTuple):
    """An error on one rank, as the others hear of it."""

    rank: int
    message: str
    kind: type[RankError]
    """What the others raise, so that one `except` serves on every rank."""
    starts_clean_up: bool
    """Whether it is a first Ctrl-C, after which the rank may go on to save."""


class _StartOver(Exception):
    """A call began with its own key and plan, but must use rank 0's."""

    def __init__(self, key: Key, recipe: SavedSchedule | None) -> None:
        self.key, self.recipe = key, recipe


class Agreement:
    """The exchanges between the ranks' hosts. Every rank must make the same ones, in the same order."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.on_cards = CardChecksums()
        self._on_host = HostChecksums()
        self.edits = Edits()
        self.exchanges = 0
        """How many there have been, which is the same on every rank."""
        self.call_number = 0
        """Stands for the latest sharded call, on every rank."""
        self.is_cleaning_up = False
        """Whether the present call was made by the handler of a Ctrl-C."""
        self.is_unsettled = False
        """Whether a program has run since the last exchange, so that its results may be a failed rank's."""
        self._depth = 0
        """How many `together` blocks are open."""
        self._ended_by: BaseException | None = None
        """The error that has ended the present call on every rank."""
        self._postponed: tuple[CallHeader, Callable[[], SavedSchedule]] | None = None
        """The arguments of `before_call`, while a call runs ahead of it."""
        self._all_ran_ahead = False
        """Whether every rank came to the last `before_call` by running ahead, and may go on from there."""
        self._any_rank_stores = False
        """From the last `before_call`. One rank alone may have a hook that logs, but all must settle."""
        self._seeded_apart = False
        """Whether the last random key that this rank drew differed from rank 0's."""

    @property
    def is_in_call(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def together(self, last_activity: str | None = MIDWAY) -> Iterator[None]:
        """A call that needs all ranks, or a part of one. An error in the block is raised on all of them.

        It ends with an exchange, so no rank leaves before all have finished. With `last_activity=None` it
        does so only if a program's results are still in doubt.
        """
        with holding_signals():
            if not self.is_in_call:
                self.is_cleaning_up = is_handling_interrupt()
            self._depth += 1
            try:
                yield
                if last_activity:
                    self.pool(last_activity)
                else:
                    self.settle()
            except _StartOver:
                raise
            except StopRecomputation:  # no failure: a checkpoint has all that it ran the call again for
                self.pool(last_activity or MIDWAY)
                raise
            except BaseException as error:
                self._report(error)
                raise
            finally:
                self._depth -= 1
                if not self.is_in_call:
                    self.is_cleaning_up = self.is_unsettled = False
                    self._ended_by = None

    def _report(self, error: BaseException) -> None:
        """Tells the others of an error, unless they know of it or cannot be reached."""
        self._postponed = None
        if self._ended_by is None:
            self._ended_by = error
            with contextlib.suppress(RankError):
                self._exchange(MIDWAY, (), error)

    def pool(self, activity: str, facts: Facts = (), error: BaseException | None = None) -> Pooled:
        """For each topic, the distinct values that the ranks gave.

        It raises on every rank if one has an `error`, or is in another `activity`, such as "calling
        from_local". A rank raises its own error, or else names the first rank's.
        """
        with self.together(last_activity=None):
            return self._pool(activity, list(facts), error)

    def _pool(self, activity: str, facts: Facts, error: BaseException | None) -> Pooled:
        if self._ended_by is not None:
            raise error or self._ended_by
        self.catch_up()
        while True:
            error = error or take_interrupt()
            pooled = self._exchange(activity, facts, error)
            if "error" not in pooled and len(pooled["activity"]) > 1 and "cleaning up" in pooled:
                # A Ctrl-C that came while a rank was waiting in that exchange shows only now.
                pooled = self._exchange(activity, facts, error := take_interrupt())
            failures = pooled.get("error", ())
            if not (self.is_cleaning_up and failures and all(each.starts_clean_up for each in failures)):
                break  # otherwise the others are on their way to the handler that this rank is in
        if error is not None:
            self.end(error)
        if failures:
            first = min(failures, key=lambda each: (not each.starts_clean_up, each.rank))
            self.end(first.kind(f"Rank {first.rank} failed, so the call ends on every rank. {first.message}"))
        if others := pooled["activity"] - {activity}:
            if "cleaning up" in pooled:
                take_interrupt()  # too late to join the ranks that handle it, as their call ends here
            self.end(
                RankError(
                    f"This rank is {activity}, but another is {min(others)}. Every rank must make the same "
                    "calls, in the same order. If only one needs the result, let all call, and one use it."
                )
            )
        if self.on_cards.disputed is not None:
            self._raise_dispute(self.on_cards.disputed)
        return pooled

    def _exchange(self, activity: str, facts: Facts, error: BaseException | None) -> Pooled:
        mine: set[tuple[str, Any]] = {("activity", activity), *facts}
        if self.is_cleaning_up:
            mine.add(("cleaning up", True))
        if error is None:
            mine.update(("checksums", report) for report in self.on_cards.reports())
        else:
            mine.add(("error", self._failure(error)))
        pooled: Pooled = {}
        for topic, value in self.connections.union(mine):
            pooled.setdefault(topic, set()).add(value)
        self.exchanges += 1
        self.is_unsettled = False
        if "checksums" in pooled:
            self.on_cards.hear(pooled["checksums"])
        return pooled

    def _failure(self, error: BaseException) -> _Failure:
        kind = RankOutOfMemoryError if isinstance(error, OutOfMemoryError) else RankError
        is_interrupt = isinstance(error, KeyboardInterrupt)
        return _Failure(
            self.connections.rank,
            f"{type(error).__name__}: {error}".removesuffix(": "),
            RankInterrupt if is_interrupt else kind,
            is_interrupt and not self.is_cleaning_up,
        )

    def end(self, error: BaseException) -> NoReturn:
        """Raises an error that every rank raises at this point, so that none has to tell the others."""
        if self.is_in_call:
            self._ended_by = error
        raise error

    def share(self, value: T) -> list[T]:
        """Every rank's value. The bytes grow with the number of ranks, so a steady step uses `pool`."""
        pooled = self.pool("sharing a value", [("value", (self.connections.rank, pickle.dumps(value)))])
        return [pickle.loads(pickled) for _, pickled in sorted(pooled["value"])]

    def raise_together(self, error: BaseException | None) -> None:
        """Returns only if no rank has an error."""
        self.pool(MIDWAY, error=error)

    def check_in(self, activity: str = MIDWAY) -> None:
        """Returns once every rank has come this far. In a steady call, the postponed exchange serves."""
        if self._postponed is not None:
            self.catch_up()
            if self._all_ran_ahead:
                return
        self.pool(activity)

    def settle(self) -> None:
        """Returns only if the programs so far have run on every rank. It must come before their results
        change anything that the caller can see."""
        if self.is_unsettled:
            self.check_in()

    def call(
        self,
        header: CallHeader | Exception,
        search: Callable[[], SavedSchedule],
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        """`run(*before_call(header, search))`, with the exchange put off for as long as is safe.

        A steady call nearly always learns only that all is well. So it starts with its own key and plan, and
        the exchange waits for `catch_up`, by when the card has work to do. Until then `run` must change
        nothing that the caller can see, since it may be cut short and run again. Call it within `together`.
        """
        self.call_number = self.exchanges
        result = self._run_agreed(header, search, run)
        if self._any_rank_stores:
            self.settle()
        return result

    def _run_agreed(
        self,
        header: CallHeader | Exception,
        search: Callable[[], SavedSchedule],
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        if isinstance(header, Exception) or not self._may_run_ahead(header):
            return run(*self.before_call(header, search))
        self._postponed = header, search
        try:
            result = run(header.key, None)
            is_unsettled = self.is_unsettled
            self.catch_up()
            self.is_unsettled = is_unsettled  # as it is on a rank that did not run ahead
            return result
        except _StartOver as ruling:
            key, recipe = ruling.key, ruling.recipe
        finally:
            self._postponed = None
        return run(key, recipe)

    def _may_run_ahead(self, header: CallHeader) -> bool:
        return bool(header.agreed) and not (self._seeded_apart and any(header.key))

    def catch_up(self) -> None:
        """Makes the exchange that `call` put off. This must come before anything that involves other ranks.

        If it raises, no rank is left waiting for this one.
        """
        if self._postponed is None:
            return
        (header, search), self._postponed = self._postponed, None
        key, recipe = self.before_call(header, search, ran_ahead=True)
        if key != header.key or recipe is not None:
            raise _StartOver(key, recipe)

    def before_call(
        self, header: CallHeader | Exception, search: Callable[[], SavedSchedule], ran_ahead: bool = False
    ) -> tuple[Key, SavedSchedule | None]:
        """Rank 0's key, and its plan unless all ranks hold it already. Raises if the ranks' calls differ."""
        activity = "starting a sharded call"
        if isinstance(header, Exception):
            self.pool(activity, error=header)
        assert isinstance(header, CallHeader)
        plain = header.plain if header.agreed and self.connections.size > 1 else []
        data = hash(tuple(self._on_host.of(x) for _, x in plain if x.is_cpu))
        readings = self.on_cards.start([(name, x) for name, x in plain if x.is_cuda])
        facts: list[tuple[str, Hashable]] = [
            ("call", (header.agreed, header.fingerprint, data, len(readings))),
            ("ran ahead with", header.key if ran_ahead else None),
            ("stores", header.stores),
            ("edits", self.edits.report()),
        ]
        if self.connections.rank == 0:
            facts.append(("key", header.key))
        if self.connections.size > 1:
            facts.append(("replicas", header.replicas.sums(self.exchanges, bool(header.agreed))))
        pooled = self.pool(activity, facts)
        self.compare_edits(pooled["edits"])
        (key,) = pooled["key"]
        self._any_rank_stores = True in pooled["stores"]
        if any(header.key):
            self._seeded_apart = key != header.key
        is_steady = header.agreed and len(pooled["call"]) == 1
        self._all_ran_ahead = bool(is_steady) and pooled["ran ahead with"] == {key}
        if not is_steady:
            self._compare(header)
        if len(reports := pooled.get("replicas", ())) > 1 and (name := header.replicas.drifted(reports)):
            self.end(
                RankError(
                    f"The ranks' copies of the parameter '{name}' differ, so they were changed in different "
                    "ways. Make the same edits and optimizer steps on every rank, with the same values."
                )
            )
        if is_steady:
            if readings:
                self.on_cards.expect(self.exchanges, readings)
            return key, None
        return key, self._rank_0s(search)

    def compare_edits(self, reports: set[tuple[int, str]]) -> None:
        """Takes every rank's `edits.report()`."""
        self.edits.forget()
        if len(reports) > 1:
            self.end(
                RankError(
                    "Since the last call, the ranks' changes to their pieces of split parameters differ, "
                    f"from '{max(name for _, name in reports)}' on. Make the same edits and optimizer steps "
                    "on every rank, with the same values."
                )
            )

    def _rank_0s(self, search: Callable[[], SavedSchedule]) -> SavedSchedule:
        facts, error = [], None
        if self.connections.rank == 0:
            try:
                with interruptible():
                    facts.append(("plan", pickle.dumps(search())))
            except Exception as raised:
                error = raised
        (pickled,) = self.pool("waiting for a plan", facts, error)["plan"]
        return pickle.loads(pickled)

    def _compare(self, header: CallHeader) -> None:
        """Raises, with the first difference, if the ranks' calls or plain tensors differ."""
        self._on_host.forget()
        sums = {name: checksum(x) for name, x in header.plain}
        summary = header.fingerprint, hash(tuple(sums.values()))
        if len(self.pool("comparing arguments", [("call", summary)])["call"]) == 1:
            return
        (fingerprint, shapes, first), *others = self.share((header.fingerprint, header.shapes(), sums))
        for rank, (its_fingerprint, its_shapes, its_sums) in enumerate(others, 1):
            if its_fingerprint != fingerprint:
                differing = (
                    f" Rank 0 has {a}, but rank {rank} has {b}." for a, b in zip(shapes, its_shapes) if a != b
                )
                self.end(
                    RankError(
                        f"Ranks 0 and {rank} made different calls.{next(differing, '')} Every rank must "
                        "call the same function with the same shapes, specs and Python values, and the "
                        "same hooks, modes and attributes. To give each rank its own batch, wrap it with "
                        "funcpar.from_local."
                    )
                )
            self._compare_sums(first, its_sums, rank)

    def _raise_dispute(self, call: int) -> None:
        sums = self.on_cards.values(call)
        self.on_cards.forget()
        first, *others = self.share(sums)
        for rank, its_sums in enumerate(others, 1):
            when = " A GPU's checksums come late, so that was in this call or one shortly before."
            self._compare_sums(first, its_sums, rank, when)

    def _compare_sums(self, first: dict[str, int], other: dict[str, int], rank: int, when: str = "") -> None:
        if name := next((name for name in first if other.get(name) != first[name]), None):
            self.end(
                RankError(
                    f"{name} differs between ranks 0 and {rank}, but a plain tensor is one global value."
                    f"{when} To give each rank its own batch or labels, wrap them with funcpar.from_local("
                    "batch, mesh, spec). Parameters need the same seed or checkpoint on every rank."
                )
            )
