"""Checksums of the plain tensors that must be the same on every rank.

A plan's first call reads every byte, and waits for the card to do so. A steady call reads only the tensors
that may have changed, and never waits.
"""

import ctypes
import math
import zlib
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcpar._torch.memory import version_of

Named = Sequence[tuple[str, Tensor]]

_SMALL = 1 << 16
"""Up to this many bytes, reading a tensor costs less than finding out whether that is needed."""
_ALWAYS_READ = 1 << 20
"""A CPU tensor of up to this many bytes is read in every call."""
_SAMPLES = 1024
_REMEMBERED_CALLS = 1024
"""More than a host can be ahead of its card, whose queue is of limited length."""


def checksum(x: Tensor) -> int:
    return _checksum_of_bytes(x.resolve_conj().resolve_neg().contiguous().cpu())


def _checksum_of_bytes(dense: Tensor) -> int:
    """Not through NumPy, which lacks dtypes and would mark the caller's memory as shared for good. It runs no
    op, so it also serves under a `torch.func` transform."""
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.numel() else 0


def _folded(x: Tensor) -> Tensor:
    """A few bytes that depend on all of the tensor's, made on its device at the speed of its memory.

    They are the sums of the rows and of the columns of its 64-bit words, so they also change if its samples
    are put in another order. With an odd number of columns, flipping every sign does not cancel out.
    """
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _SMALL:
        return data
    if data.storage_offset() % 8:
        data = data.clone()
    columns = math.isqrt(len(data) // 8) | 1
    end = len(data) - len(data) % (8 * columns)
    words = data[:end].view(torch.int64).view(-1, columns)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[end:]])


def _state(x: Tensor) -> Hashable | None:
    """What changes whenever PyTorch counts a change to `x`. None if it counts none."""
    return None if x.is_inference() else (version_of(x), x.data_ptr(), x.shape, x.stride())


class HostChecksums:
    """The checksums of CPU tensors. A large one is read again only if it shows signs of a change."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def of(self, x: Tensor) -> int:
        if x.nbytes <= _ALWAYS_READ:
            return checksum(x)
        # PyTorch does not count writes through NumPy, a file or another process.
        if (state := _state(x)) is None or not x.untyped_storage().resizable():
            return checksum(_folded(x))
        signs = state, self._sample(x)
        if (known := self._known.get(x)) is None or known[0] != signs:
            known = self._known[x] = signs, checksum(_folded(x))
        return known[1]

    def forget(self) -> None:
        self._known.clear()

    @staticmethod
    def _sample(x: Tensor) -> int:
        """Shows most writes through `.data`, which are not counted either."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        step = (span // _SAMPLES) | 1
        return checksum(x.detach().as_strided((span // step,), (step,)))


class _Reading:
    """The checksum of a GPU tensor, whose bytes reach the host once the card has got that far."""

    def __init__(self, x: Tensor) -> None:
        folded = _folded(x)
        self._bytes: Tensor | None = torch.empty(
            len(folded), dtype=torch.uint8, device="cpu", pin_memory=True
        )
        self._bytes.copy_(folded, non_blocking=True)
        self._arrived = torch.cuda.current_stream(x.device).record_event()
        self._value = 0

    def is_ready(self) -> bool:
        return self._bytes is None or self._arrived.query()

    def value(self) -> int:
        """Waits for the card unless it is ready."""
        if self._bytes is not None:
            if not self._arrived.query():
                self._arrived.synchronize()
            self._value, self._bytes = _checksum_of_bytes(self._bytes), None
        return self._value


Readings = dict[str, _Reading | None]
"""A call's GPU tensors by name. None stands for one that was last written by a call, alike on all ranks."""


class CardChecksums:
    """The checksums of GPU tensors. Each rank reports a call's once its card has made them, so the verdict
    on a call may come during a later one."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()
        self._calls: OrderedDict[int, Readings] = OrderedDict()
        self._unreported: deque[int] = deque()
        self._first_reports: dict[int, int] = {}
        self._turn = 0
        self.disputed: int | None = None
        """A call for which two ranks have reported different checksums."""

    def start(self, tensors: Named) -> Readings:
        """Queues the reading of the tensors that have changed. One other is read as well, each in its turn,
        since PyTorch does not count writes through `.data`."""
        self._turn += 1
        readings: Readings = {}
        for at, (name, x) in enumerate(tensors):
            state, known = _state(x), self._known.get(x)
            is_current = state is not None and known is not None and known[0] == state
            if not is_current or (known[1] is not None and at == self._turn % len(tensors)):
                known = self._known[x] = state, _Reading(x)
            readings[name] = known[1]
        return readings

    def trust(self, x: Tensor) -> None:
        """Notes that a call has just written `x`. Replicas of a kernel may round apart, which is no error."""
        self._known[x] = _state(x), None

    def expect(self, call: int, readings: Readings) -> None:
        """Notes that all ranks have made this call."""
        self._calls[call] = readings
        self._unreported.append(call)
        if len(self._calls) > _REMEMBERED_CALLS:
            oldest, _ = self._calls.popitem(last=False)
            self._first_reports.pop(oldest, None)

    def wait(self) -> None:
        """Waits for the card, so that the next reports cover every call so far."""
        for call in self._unreported:
            self.values(call)

    def reports(self) -> Iterator[tuple[int, int]]:
        """Each call whose checksums have arrived since this was last asked, with one number for them all."""
        while self._unreported:
            readings = self._calls.get(self._unreported[0], {}).values()
            if not all(reading is None or reading.is_ready() for reading in readings):
                return
            call = self._unreported.popleft()
            yield call, hash(tuple(self.values(call).values()))

    def hear(self, reports: Iterable[tuple[int, int]]) -> None:
        """Takes every rank's reports. All ranks hear the same ones, so they reach one verdict."""
        for call, number in sorted(reports):
            if call in self._calls and self._first_reports.setdefault(call, number) != number:
                self.disputed = call

    def values(self, call: int) -> dict[str, int]:
        readings = self._calls.get(call, {})
        return {name: -1 if reading is None else reading.value() for name, reading in readings.items()}

    def forget(self) -> None:
        """Drops the calls so far, so that one mistake is one error."""
        self._calls.clear()
        self._unreported.clear()
        self._first_reports.clear()
        self._known.clear()
        self.disputed = None
