"""Starts a sharded call on real ranks: checks that all make the same one, and shares rank 0's key and plan.

A call is *steady* if the ranks have agreed on its plan before. Its handshake nearly always finds that all is
well, so a steady call *runs ahead*: it starts with its own key and plan, and makes the handshake only when it
first needs the other ranks. By then a GPU has work queued, and does not idle while the hosts talk.
"""

import functools
import pickle
from collections.abc import Callable, Hashable

from funcpar.capture import TapeOrder
from funcpar.errors import RankError
from funcpar.ir.schedule import SavedSchedule
from funcpar.runtime.agreement import Agreement, StartOver
from funcpar.runtime.checksums import CpuChecksums, checksum, differing_tensor_error
from funcpar.runtime.interrupts import interruptible
from funcpar.runtime.long_waits import warning_of_long_wait
from funcpar.runtime.matching_pieces import require_same_edits
from funcpar.runtime.ranks import CallHeader, FindSchedule, Key, T

_ACTIVITY = "starting a sharded call"
_CALL_ON_ALL = "Every rank must call a sharded function or module, so do not call one under `if rank == 0`."
_SAME_CALLS = (
    "Every rank must call the same function with the same shapes, specs and Python values, and the same "
    "hooks, modes and attributes. To give each rank its own batch, wrap it with funcpar.from_local."
)
USE_SAME_RESULTS = (
    "Every rank must use the same results of sharded calls in its loss. Where one needs none of a result, "
    "multiply it by zero."
)
_SETS_MAY_DIFFER = (
    "If what the function computes depends on the order of a set of strings, sort that, or start every rank "
    "with PYTHONHASHSEED=0."
)


class _UseRank0s(StartOver):
    """A call ran ahead with its own key and plan, but must use these of rank 0."""

    def __init__(self, key: Key, schedule: SavedSchedule | None) -> None:
        self.key = key
        self.schedule = schedule


class TraceAgain(StartOver):
    """The ranks' graphs for a call differ in a way that another trace may mend. Every rank raises this.

    Args:
        order: Rank 0's order of ops, which all must take, if they have traced the same ops in different
            orders. Otherwise their graphs with symbolic sizes differ, as when one alone prints a shape.
    """

    def __init__(self, order: TapeOrder | None) -> None:
        self.order = order


class Handshake:
    """Starts the sharded calls of one process group, on all of its meshes."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self._cpu_checksums = CpuChecksums()
        self.call_number = 0
        """A number that identifies the latest sharded call, and is the same on every rank."""
        self._all_ran_ahead = False
        """Whether, at the last handshake, every rank had run ahead with the right key and plan."""
        self._any_rank_stores = False
        """Whether, at the last handshake, any rank's header had `stores` set. One rank alone may have a hook
        that logs, but all must make the exchange that this needs."""
        self._is_seeded_apart = False
        """Whether the last random key that this rank drew differed from rank 0's."""

    def call(
        self,
        header: CallHeader | Exception,
        search: FindSchedule,
        run: Callable[[Key, SavedSchedule | None], T],
    ) -> T:
        """Returns `run(*agree(header, search))`, but lets a steady call run ahead of the handshake.

        Until its first exchange, `run` must change nothing that the caller can see, since it may be cut
        short and run again. Call this within `Agreement.together`.
        """
        self.call_number = self._agreement.exchanges
        if isinstance(header, CallHeader) and self._may_run_ahead(header):
            result = self._run_ahead(header, search, run)
        else:
            result = run(*self.agree(header, search))
        if self._any_rank_stores:
            self._agreement.settle()
        return result

    def _may_run_ahead(self, header: CallHeader) -> bool:
        """Returns whether the call is steady, and is not likely to start over for want of rank 0's key."""
        expects_wrong_key = self._is_seeded_apart and any(header.key)
        return bool(header.agreed) and not expects_wrong_key

    def _run_ahead(
        self, header: CallHeader, search: FindSchedule, run: Callable[[Key, SavedSchedule | None], T]
    ) -> T:
        agreement = self._agreement
        agreement.postponed_exchange = functools.partial(self._agree_late, header, search)
        try:
            result = run(header.key, None)
            # A program without collectives has made no exchange yet. The handshake does not confirm its
            # results, since a rank that did not run ahead has yet to start.
            has_unconfirmed_results = agreement.has_unconfirmed_results
            agreement.catch_up()
            agreement.has_unconfirmed_results = has_unconfirmed_results
            return result
        except _UseRank0s as rank_0s:
            key, schedule = rank_0s.key, rank_0s.schedule
        finally:
            agreement.postponed_exchange = None
        return run(key, schedule)

    def _agree_late(self, header: CallHeader, search: FindSchedule) -> bool:
        """Makes the handshake of a call that ran ahead. Returns whether all ranks have come as far."""
        key, schedule = self.agree(header, search, ran_ahead=True)
        if key != header.key or schedule is not None:
            raise _UseRank0s(key, schedule)
        return self._all_ran_ahead

    def agree(
        self, header: CallHeader | Exception, search: FindSchedule, ran_ahead: bool = False
    ) -> tuple[Key, SavedSchedule | None]:
        """Makes the handshake. Returns rank 0's key, and its schedule unless the call is steady.

        It raises on every rank if the calls differ, or if any rank gives an error in place of its header.
        If they may differ only in the order of their ops or in their symbolic sizes, it raises `TraceAgain`.
        """
        agreement = self._agreement
        if isinstance(header, Exception):
            agreement.pool(_ACTIVITY, error=header)
        assert isinstance(header, CallHeader)

        # A steady call's plain tensors are compared in this one exchange, and a first call's in full below.
        has_peers = agreement.connections.size > 1
        plain = header.plain if header.agreed and has_peers else []
        cpu_digest = hash(tuple(self._cpu_checksums.of(tensor) for _, tensor in plain if tensor.is_cpu))
        on_gpu = agreement.gpu_checksums.start([(name, tensor) for name, tensor in plain if tensor.is_cuda])
        facts: list[tuple[str, Hashable]] = [
            ("call", (header.agreed, header.fingerprint, cpu_digest, len(on_gpu))),
            ("ran ahead with", header.key if ran_ahead else None),
            ("stores", header.stores),
            ("edits", agreement.edits.report()),
        ]
        if agreement.connections.rank == 0:
            facts.append(("key", header.key))
        if has_peers:
            facts.append(("replicas", header.replicas.sums(agreement.exchanges, bool(header.agreed))))
        if header.agreed:
            pooled = agreement.pool(_ACTIVITY, facts)
        else:
            with warning_of_long_wait(agreement.connections, _CALL_ON_ALL):
                pooled = agreement.pool(_ACTIVITY, facts)

        require_same_edits(agreement, pooled["edits"])
        (key,) = pooled["key"]
        is_steady = bool(header.agreed) and len(pooled["call"]) == 1
        self._any_rank_stores = True in pooled["stores"]
        self._all_ran_ahead = is_steady and pooled["ran ahead with"] == {key}
        if any(header.key):
            self._is_seeded_apart = key != header.key
        if not is_steady:
            self._require_same_call(header)
        if len(pooled.get("replicas", ())) > 1 and (name := header.replicas.drifted(pooled["replicas"])):
            agreement.end(
                RankError(
                    f"The ranks' copies of the parameter '{name}' differ, so they were changed in different "
                    "ways. Make the same edits and optimizer steps on every rank, with the same values."
                )
            )
        if not is_steady:
            return key, self._schedule_from_rank_0(search)
        if on_gpu:
            agreement.gpu_checksums.compare_later(agreement.exchanges, on_gpu)
        return key, None

    def _schedule_from_rank_0(self, search: FindSchedule) -> SavedSchedule:
        facts, error = [], None
        if self._agreement.connections.rank == 0:
            try:
                with interruptible():
                    facts.append(("plan", pickle.dumps(search())))
            except Exception as raised:
                error = raised
        (pickled,) = self._agreement.pool("waiting for a plan", facts, error)["plan"]
        return pickle.loads(pickled)

    def _require_same_call(self, header: CallHeader) -> None:
        """Reads every byte of the plain tensors. Raises, with the first difference, if the calls differ."""
        agreement = self._agreement
        self._cpu_checksums.forget()
        checksums = {name: checksum(tensor) for name, tensor in header.plain}
        digest = header.fingerprint, hash(tuple(checksums.values()))
        facts: list[tuple[str, Hashable]] = [("call", digest)]
        if header.order:
            facts += [("op counts", header.order.op_counts), ("order", header.order.digest)]
        pooled = agreement.pool("comparing arguments", facts)
        if len(pooled.get("order", ())) > 1 and len(pooled["op counts"]) == 1:
            facts = [("order", header.order)] if agreement.connections.rank == 0 else []
            (rank_0s_order,) = agreement.pool("waiting for the order of ops", facts)["order"]
            raise TraceAgain(rank_0s_order)
        if len(pooled["call"]) == 1:
            return
        mine = header.fingerprint, header.shapes(), checksums, header.is_symbolic
        fingerprints, shapes, sums, are_symbolic = zip(*agreement.share(mine))
        if any(are_symbolic) and len(set(fingerprints)) > 1 and all(each == shapes[0] for each in shapes):
            raise TraceAgain(order=None)
        for rank in range(1, len(fingerprints)):
            if fingerprints[rank] != fingerprints[0]:
                agreement.end(_different_calls_error(shapes[0], shapes[rank], rank, header.is_backward))
            if error := differing_tensor_error(sums[0], sums[rank], rank):
                agreement.end(error)


def _different_calls_error(
    rank_0s_arguments: list[str], arguments: list[str], rank: int, is_backward: bool
) -> RankError:
    difference = _SETS_MAY_DIFFER
    for rank_0s, argument in zip(rank_0s_arguments, arguments):
        if rank_0s != argument:
            difference = f"Rank 0 has {rank_0s}, but rank {rank} has {argument}."
            break
    fix = USE_SAME_RESULTS if is_backward else _SAME_CALLS
    return RankError(f"Ranks 0 and {rank} made different calls. {difference} {fix}")
