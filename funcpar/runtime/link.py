"""Carries out the collectives of one call on real ranks, and ends the call on all of them if one fails."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.rules.notation import Meta
from funcpar.rules.reshard import Exchange
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.collectives import Pending, start_collective
from funcpar.runtime.connections import LinkError


class Planned(NamedTuple):
    call: Exchange
    sent: Meta
    group: dist.ProcessGroup


class Link:
    """`planned` lists the program's collectives in order, with None for its commit."""

    def __init__(
        self, planned: Sequence[Planned | None], agreement: Agreement, on_commit: Callable[[], None]
    ) -> None:
        self._planned, self._agreement, self._on_commit = planned, agreement, on_commit
        self._next, self._pending = 0, dict[int, Pending]()
        self._in_exchange = False
        """Stays true if an exchange between the hosts raises. No rank then waits for this one."""

    def start(self, description: tuple, flat: Tensor) -> int:
        planned = self._planned[self._next]
        assert planned is not None
        self._in_exchange = True
        self._agreement.catch_up()
        self._in_exchange = False
        with self._agreement.connections.noticing_lost_ranks():
            self._pending[self._next] = start_collective(planned.call, flat, planned.group)
        self._next += 1
        return self._next - 1

    def wait(self, started: int) -> Tensor:
        with self._agreement.connections.noticing_lost_ranks():
            return self._pending.pop(started)()

    def commit(self) -> None:
        self._next += 1
        self._in_exchange = True
        self._agreement.raise_together(None)
        self._in_exchange = False
        self._on_commit()

    def finish(self, error: Exception | None) -> None:
        """Raises if any rank has an error."""
        if isinstance(error, LinkError):
            raise error
        if error and self._agreement.is_running_ahead:  # nothing has started, and `Agreement.call` reports it
            raise error
        try:
            for started in list(self._pending):
                self.wait(started)
            if error and not self._in_exchange:
                self._send_zeros()
        except Exception:
            # As after an illegal access, which spoils a CUDA context: the others cannot be told the cause.
            self._agreement.connections.hang_up()
            raise
        if error and self._in_exchange:
            raise error
        self._agreement.raise_together(error)

    def _send_zeros(self) -> None:
        """Takes part in the collectives up to the next exchange, where the other ranks will listen."""
        while self._next < len(self._planned) and (planned := self._planned[self._next]):
            sent = planned.sent
            self.wait(self.start((), torch.zeros(sent.shape, dtype=sent.dtype, device=sent.device)))
