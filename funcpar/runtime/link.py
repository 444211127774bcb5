"""Carries out the collectives of one run of a program on real ranks, also after this rank has failed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.core.meta import Meta
from funcpar.rules.reshard import Transfer
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.collectives import WaitForResult, start_collective


class ProgramCollective(NamedTuple):
    """One of a program's collectives, with all that a rank needs to take part in it."""

    transfer: Transfer
    sent: Meta
    """The shape, dtype and device of this rank's buffer."""
    group: dist.ProcessGroup


class Link:
    """A running program's link to the other ranks. The program calls its `start`, `wait` and `commit`.

    Args:
        collectives: The program's collectives in order, with None at the place of its commit, the point from
            which it overwrites donated arguments.
        activity: What the other ranks must be doing too, in words for an error.
        on_commit: The function to call at the commit, once it is known that no rank has failed.
    """

    def __init__(
        self,
        collectives: Sequence[ProgramCollective | None],
        agreement: Agreement,
        activity: str,
        on_commit: Callable[[], None],
    ) -> None:
        self._collectives = collectives
        self._agreement = agreement
        self._activity = activity
        self._on_commit = on_commit
        self._next_position = 0
        self._pending: dict[int, WaitForResult] = {}
        self._others_count_on_this_rank = False
        """Whether the ranks have checked in, so that the others will go on to the next collectives."""

    def start(self, description: tuple, buffer: Tensor) -> int:
        """Starts the next collective, and returns a handle for `wait`.

        `description` is not used: `Communicator.load` has already read it from the program.
        """
        position = self._next_position
        collective = self._collectives[position]
        assert collective is not None
        if not self._others_count_on_this_rank:
            self._check_in()
        with self._agreement.connections.noticing_lost_ranks():
            self._pending[position] = start_collective(collective.transfer, buffer, collective.group)
        self._next_position += 1
        return position

    def wait(self, handle: int) -> Tensor:
        with self._agreement.connections.noticing_lost_ranks():
            return self._pending.pop(handle)()

    def commit(self) -> None:
        self._next_position += 1
        self._check_in()
        self._on_commit()

    def _check_in(self) -> None:
        self._others_count_on_this_rank = False  # if the exchange raises, it does so on every rank
        self._agreement.check_in(self._activity)
        self._others_count_on_this_rank = True

    def finish(self) -> None:
        """Waits for the collectives that have started. It must follow the program, even one that has raised.

        After an error it sends zeros in the remaining collectives, up to the commit or the end. There the
        other ranks make their next exchange, and hear of the error.
        """
        if self._agreement.connections.is_closed:
            return
        try:
            for handle in list(self._pending):
                self.wait(handle)
            while self._others_count_on_this_rank and self._next_position < len(self._collectives):
                collective = self._collectives[self._next_position]
                if collective is None:
                    break
                sent = collective.sent
                self.wait(self.start((), torch.zeros(sent.shape, dtype=sent.dtype, device=sent.device)))
        except BaseException:
            # An illegal access, for one, breaks the CUDA context. The others cannot be told the cause then.
            self._agreement.connections.hang_up()
            raise
