"""Carries out the collectives of one program on real ranks, also after this rank has failed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.core.meta import Meta
from funcpar.rules.reshard import Exchange
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.collectives import Pending, start_collective


class Planned(NamedTuple):
    call: Exchange
    sent: Meta
    group: dist.ProcessGroup


class Link:
    """`planned` lists the program's collectives in order, with None for its commit. `activity` is what the
    other ranks must be doing too."""

    def __init__(
        self,
        planned: Sequence[Planned | None],
        agreement: Agreement,
        activity: str,
        on_commit: Callable[[], None],
    ) -> None:
        self._planned, self._agreement, self._on_commit = planned, agreement, on_commit
        self._activity = activity
        self._next, self._pending = 0, dict[int, Pending]()
        self._is_awaited = False
        """Whether the others have passed an exchange, and so count on this rank for the next collectives."""

    def start(self, description: tuple, flat: Tensor) -> int:
        planned = self._planned[self._next]
        assert planned is not None
        if not self._is_awaited:
            self._check_in()
        with self._agreement.connections.noticing_lost_ranks():
            self._pending[self._next] = start_collective(planned.call, flat, planned.group)
        self._next += 1
        return self._next - 1

    def wait(self, started: int) -> Tensor:
        with self._agreement.connections.noticing_lost_ranks():
            return self._pending.pop(started)()

    def commit(self) -> None:
        self._next += 1
        self._check_in()
        self._on_commit()

    def _check_in(self) -> None:
        self._is_awaited = False
        self._agreement.check_in(self._activity)
        self._is_awaited = True

    def finish(self) -> None:
        """Awaits what has started. After an error, it takes part with zeros in the collectives up to the
        next exchange, where the other ranks will listen."""
        if self._agreement.connections.is_closed:
            return
        try:
            for started in list(self._pending):
                self.wait(started)
            while self._is_awaited and self._next < len(self._planned):
                if (planned := self._planned[self._next]) is None:
                    break
                sent = planned.sent
                self.wait(self.start((), torch.zeros(sent.shape, dtype=sent.dtype, device=sent.device)))
        except BaseException:
            # As after an illegal access, which spoils a CUDA context: the others cannot be told the cause.
            self._agreement.connections.hang_up()
            raise
