"""Sends small messages between the ranks' hosts, and tells all ranks when one is lost.

The messages go over gloo and touch no device, so a GPU works through its queue while its host talks.
"""

import contextlib
import pickle
from collections.abc import Hashable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.errors import RankError
from funcpar.runtime.gloo_threads import stop_preempting

Item = TypeVar("Item", bound=Hashable)

_TAG = 0x46501
"""Keeps these messages apart from the user's own, and from those of collectives."""
_UNUSED_TAG = 0x46502
_FRAME_BYTES = 1024
"""The size of the frame in which each payload is sent, since gloo's receiver must know a message's size.

A frame starts with the payload's length. What does not fit follows as a second message, which an ordinary
step does not need.
"""
_LENGTH_BYTES = 8


class LinkError(RankError):
    """A collective or a message itself failed, so no more can be sent."""


class Connections:
    """This rank's connections to the others. `world` must hold every rank, and take CPU tensors."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.rank = world.rank()
        self.size = world.size()
        self.world = world
        self._gloo_groups = {world}
        self.is_closed = False
        self._unfinished: list[list[dist.Work]] = []
        """Keeps the present union's messages alive. gloo may abort the process if one is freed in flight."""
        distances = [1 << power for power in range((self.size - 1).bit_length())]
        self._rounds = [_UnionRound(world, distance) for distance in distances]
        stop_preempting()

    def union(self, items: set[Item]) -> set[Item]:
        """Returns the union of every rank's items, which must be picklable. Every rank must call this.

        In each round a rank passes all that it knows to one other, twice as far away as the last. After
        ceil(log2(size)) rounds it has heard from all, for any size. Equal items merge on the way, so the
        messages of ranks that agree do not grow.
        """
        if self.is_closed:
            raise LinkError(
                "The ranks lost contact in an earlier call, so none can be made. Restart the job."
            )
        try:
            with self.noticing_lost_ranks():
                frames = [round_.listen() for round_ in self._rounds]
                sends: list[dist.Work] = []
                self._unfinished = [frames, sends]
                for round_, frame in zip(self._rounds, frames):
                    sends += round_.send(pickle.dumps(items))
                    items = items | pickle.loads(round_.receive(frame))
                for send in sends:
                    send.wait()
        except BaseException:
            self.hang_up()  # the messages that are left would be taken for the next union's
            raise
        self._unfinished = []
        return items

    def watch(self, group: dist.ProcessGroup) -> None:
        """Adds a process group to those whose connections `hang_up` closes."""
        if "cpu:gloo" in dist.get_backend_config(group):
            self._gloo_groups.add(group)
            stop_preempting()

    @contextlib.contextmanager
    def noticing_lost_ranks(self) -> Iterator[None]:
        """Turns a failure to communicate in the block into a `LinkError`, and passes it on to the others."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise
            self.hang_up()
            raise LinkError(
                f"A collective failed, most likely because another rank died or never made this call. Every "
                f"rank must make the same calls, including save, load, gather and from_local. ({error})"
            ) from error

    def hang_up(self) -> None:
        """Closes the connections, so that the ranks that wait for this one fail too, and hang up in turn.

        Only a dead rank's neighbours see it die. gloo has no call that closes a group's connections, but it
        closes them all when a wait times out.
        """
        if self.is_closed:
            return
        self.is_closed = True
        for group in self._gloo_groups:
            with contextlib.suppress(RuntimeError):
                never_sent = torch.empty(1, device="cpu")
                group.recv_anysource([never_sent], _UNUSED_TAG).wait(timedelta(milliseconds=1))


class _UnionRound:
    """One round of a union: it sends to the rank `distance` ahead, and receives from that as far behind."""

    def __init__(self, group: dist.ProcessGroup, distance: int) -> None:
        self._group = group
        self._ahead = (group.rank() + distance) % group.size()
        self._behind = (group.rank() - distance) % group.size()
        self._sent, self._received = bytearray(_FRAME_BYTES), bytearray(_FRAME_BYTES)
        self._sent_tensor, self._received_tensor = _as_tensor(self._sent), _as_tensor(self._received)

    def listen(self) -> dist.Work:
        """Asks for the next frame. gloo sends nothing before that, so asking early saves a round trip."""
        return self._group.recv([self._received_tensor], self._behind, _TAG)

    def send(self, payload: bytes) -> list[dist.Work]:
        message = len(payload).to_bytes(_LENGTH_BYTES, "little") + payload
        self._sent[: len(message)] = message[:_FRAME_BYTES]
        parts = [self._sent_tensor]
        if len(message) > _FRAME_BYTES:
            parts.append(_as_tensor(bytearray(message[_FRAME_BYTES:])))
        return [self._group.send([part], self._ahead, _TAG) for part in parts]

    def receive(self, frame: dist.Work) -> bytearray:
        """Waits for the frame that `listen` asked for, and returns the whole payload."""
        frame.wait()
        length = int.from_bytes(self._received[:_LENGTH_BYTES], "little")
        payload = self._received[_LENGTH_BYTES : _LENGTH_BYTES + length]
        if len(payload) < length:
            rest = bytearray(length - len(payload))
            self._group.recv([_as_tensor(rest)], self._behind, _TAG).wait()
            payload += rest
        return payload


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
