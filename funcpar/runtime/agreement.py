"""Keeps real ranks in step: during each call their hosts compare what they were given and how it went.

So a rank that fails, or that was given something else, ends the call on every rank instead of hanging it.
"""

import ctypes
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from funcpar.errors import RankError
from funcpar.runtime.connections import Connections
from funcpar.runtime.ranks import Greeting, Key
from funcpar.schedule import Recipe

T = TypeVar("T")

_EVERY_CALL = 1 << 20
"""After a plan's first call, only plain CPU arguments of up to this many bytes are compared."""

Facts = Iterable[tuple[str, Hashable]]
"""What a rank tells the others: values, each under a topic."""


def checksum(x: Tensor) -> int:
    """Not through NumPy, which lacks dtypes and would mark the caller's memory as shared for good."""
    dense = x.resolve_conj().resolve_neg().contiguous().cpu()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.numel() else 0


class _StartOver(Exception):
    """A call began with its own key and plan, but must use rank 0's."""

    def __init__(self, key: Key, recipe: Recipe | None) -> None:
        self.key, self.recipe = key, recipe


class Agreement:
    """The exchanges between the ranks' hosts. Every rank must make the same ones, in the same order."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self._postponed: tuple[Greeting, Callable[[], Recipe]] | None = None
        """The arguments of `before_call`, while a call runs ahead of it."""
        self._seeded_apart = False
        """Whether the last random key that this rank drew differed from rank 0's."""

    def pool(self, activity: str, facts: Facts = (), error: Exception | None = None) -> dict[str, set[Any]]:
        """For each topic, the distinct values that the ranks gave.

        It raises on every rank if one has an `error`, or is in another `activity`, such as "calling
        from_local". A rank raises its own error, or else names the first rank's.
        """
        self.catch_up()
        mine = {("activity", activity), *facts}
        if error is not None:
            mine.add(("error", (self.connections.rank, f"{type(error).__name__}: {error}")))
        pooled: dict[str, set[Any]] = {}
        for topic, value in self.connections.union(mine):
            pooled.setdefault(topic, set()).add(value)
        if error is not None:
            raise error
        if "error" in pooled:
            rank, message = min(pooled["error"])
            raise RankError(f"Rank {rank} failed, so the call ends on every rank. {message}")
        if others := pooled["activity"] - {activity}:
            raise RankError(
                f"This rank is {activity}, but another is {min(others)}. Every rank must make the same "
                "calls, in the same order."
            )
        return pooled

    def share(self, value: T) -> list[T]:
        """Every rank's value. The bytes grow with the number of ranks, so a steady step uses `pool`."""
        pooled = self.pool("sharing a value", [("value", (self.connections.rank, pickle.dumps(value)))])
        return [pickle.loads(pickled) for _, pickled in sorted(pooled["value"])]

    def raise_together(self, error: Exception | None) -> None:
        """Returns only if no rank has an error."""
        self.pool("in the middle of a call", error=error)

    def call(
        self,
        greeting: Greeting | Exception,
        search: Callable[[], Recipe],
        run: Callable[[Key, Recipe | None], T],
    ) -> T:
        """`run(*before_call(greeting, search))`, with the exchange put off for as long as is safe.

        A steady call nearly always learns only that all is well. So it starts with its own key and plan, and
        the exchange waits for `catch_up`, by when the card has work to do. Until then `run` must change
        nothing that the caller can see, since it may be cut short and run again.
        """
        if isinstance(greeting, Exception) or not self._may_run_ahead(greeting):
            return run(*self.before_call(greeting, search))
        self._postponed = greeting, search
        try:
            return run(greeting.key, None)
        except _StartOver as ruling:
            key, recipe = ruling.key, ruling.recipe
        except Exception as error:
            if self.is_running_ahead:
                self._postponed = None
                self.before_call(error, search)
            raise
        finally:
            self._postponed = None
        return run(key, recipe)

    def _may_run_ahead(self, greeting: Greeting) -> bool:
        return bool(greeting.agreed) and not (self._seeded_apart and any(greeting.key))

    @property
    def is_running_ahead(self) -> bool:
        """Whether a call has begun of which the other ranks have not yet heard."""
        return self._postponed is not None

    def catch_up(self) -> None:
        """Makes the exchange that `call` put off. This must come before anything that involves other ranks.

        If it raises, no rank is left waiting for this one.
        """
        if self._postponed is None:
            return
        (greeting, search), self._postponed = self._postponed, None
        key, recipe = self.before_call(greeting, search)
        if key != greeting.key or recipe is not None:
            raise _StartOver(key, recipe)

    def before_call(
        self, greeting: Greeting | Exception, search: Callable[[], Recipe]
    ) -> tuple[Key, Recipe | None]:
        """Rank 0's key, and its plan unless all ranks hold it already. Raises if the ranks' calls differ."""
        activity = "starting a sharded call"
        if isinstance(greeting, Exception):
            self.pool(activity, error=greeting)
        assert isinstance(greeting, Greeting)
        small = (x for _, x in greeting.plain if x.is_cpu and x.nbytes <= _EVERY_CALL)
        data = hash(tuple(map(checksum, small))) if greeting.agreed else 0
        facts: list[tuple[str, Hashable]] = [("call", (greeting.agreed, greeting.fingerprint, data))]
        if self.connections.rank == 0:
            facts.append(("key", greeting.key))
        pooled = self.pool(activity, facts)
        (key,) = pooled["key"]
        if any(greeting.key):
            self._seeded_apart = key != greeting.key
        if greeting.agreed and len(pooled["call"]) == 1:
            return key, None
        self._compare(greeting)
        return key, self._rank_0s(search)

    def _rank_0s(self, search: Callable[[], Recipe]) -> Recipe:
        facts, error = [], None
        if self.connections.rank == 0:
            try:
                facts.append(("plan", pickle.dumps(search())))
            except Exception as raised:
                error = raised
        (pickled,) = self.pool("waiting for a plan", facts, error)["plan"]
        return pickle.loads(pickled)

    def _compare(self, greeting: Greeting) -> None:
        """Raises, with the first difference, if the ranks' calls or plain tensors differ."""
        sums = {name: checksum(x) for name, x in greeting.plain}
        summary = greeting.fingerprint, hash(tuple(sums.values()))
        if len(self.pool("comparing arguments", [("call", summary)])["call"]) == 1:
            return
        (fingerprint, shapes, first), *others = self.share((greeting.fingerprint, greeting.shapes(), sums))
        for rank, (its_fingerprint, its_shapes, its_sums) in enumerate(others, 1):
            if its_fingerprint != fingerprint:
                differing = (
                    f" Rank 0 has {a}, but rank {rank} has {b}." for a, b in zip(shapes, its_shapes) if a != b
                )
                raise RankError(
                    f"Ranks 0 and {rank} made different calls.{next(differing, '')} Every rank must call "
                    "the same function with the same shapes, specs and Python values. To give each rank "
                    "its own batch, wrap it with funcpar.from_local."
                )
            if name := next((name for name in first if its_sums.get(name) != first[name]), None):
                raise RankError(
                    f"{name} differs between ranks 0 and {rank}, but a plain tensor is one global value. To "
                    "give each rank its own batch, wrap it with funcpar.from_local(batch, mesh, spec). "
                    "Parameters need the same seed or checkpoint on every rank."
                )
