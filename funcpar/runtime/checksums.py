"""Computes checksums of the plain tensors that must be the same on every rank.

A plan's first call reads every byte, and waits for the GPU to do so. Later calls read only the tensors that
may have changed, and never wait.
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
from funcpar.core.layout import memory_span
from funcpar.errors import RankError

_MAX_UNFOLDED_BYTES = 1 << 16
"""Up to this size, taking the checksum of all of a tensor's bytes costs less than folding them first."""
_MAX_ALWAYS_READ_BYTES = 1 << 20
"""A CPU tensor of up to this size is read in every call."""
_SAMPLED_ELEMENTS = 1024
_REMEMBERED_CALLS = 1024
"""More calls than a host can be ahead of its GPU, whose queue is of limited length."""


def checksum(tensor: Tensor) -> int:
    """Returns the CRC-32 of a tensor's elements. For a GPU tensor it waits for the GPU."""
    return _checksum_of_bytes(tensor.resolve_conj().resolve_neg().contiguous().cpu())


def differing_tensor_error(
    rank_0s: dict[str, int], others: dict[str, int], rank: int, when: str = ""
) -> RankError | None:
    """Compares another rank's checksums with rank 0's, and returns the error for the first that differs."""
    for name, expected in rank_0s.items():
        if others.get(name) != expected:
            return RankError(
                f"{name} differs between ranks 0 and {rank}, but a plain tensor is one global value.{when} "
                "To give each rank its own batch or labels, wrap them with funcpar.from_local(batch, mesh, "
                "spec). Parameters need the same seed or checkpoint on every rank."
            )
    return None


def _checksum_of_bytes(dense: Tensor) -> int:
    """Reads a contiguous CPU tensor by its address.

    NumPy lacks some dtypes, and would mark the caller's memory as shared for good. This also runs no op, so
    it works under a `torch.func` transform.
    """
    if dense.numel() == 0:
        return 0
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _folded(tensor: Tensor) -> Tensor:
    """Returns a few bytes that depend on all of a tensor's, computed on its device at its memory's speed.

    They are the sums of the rows and of the columns of its 64-bit words, so they also change if a batch's
    samples are reordered. The number of columns is odd, so that flipping every sign does not cancel out.
    """
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _MAX_UNFOLDED_BYTES:
        return data
    if data.storage_offset() % 8:
        data = data.clone()
    columns = math.isqrt(len(data) // 8) | 1
    end = len(data) - len(data) % (8 * columns)
    words = data[:end].view(torch.int64).view(-1, columns)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[end:]])


def _change_stamp(tensor: Tensor) -> Hashable | None:
    """Returns a value that changes with each change that PyTorch counts, or None if it counts none."""
    if tensor.is_inference():
        return None
    return version_of(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()


def _checksum_of_sample(tensor: Tensor) -> int:
    """Reads evenly spaced elements. They show most writes through `.data`, which PyTorch does not count."""
    span = memory_span(tensor)
    odd_step = (span // _SAMPLED_ELEMENTS) | 1
    return checksum(tensor.detach().as_strided((span // odd_step,), (odd_step,)))


class CpuChecksums:
    """Remembers the checksums of large CPU tensors, and reads one again only if it shows signs of change."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> int:
        if tensor.nbytes <= _MAX_ALWAYS_READ_BYTES:
            return checksum(tensor)
        stamp = _change_stamp(tensor)
        # Memory that cannot be resized is shared with NumPy, a file or another process, whose writes PyTorch
        # does not count.
        if stamp is None or not tensor.untyped_storage().resizable():
            return checksum(_folded(tensor))
        signs = stamp, _checksum_of_sample(tensor)
        known_signs, value = self._known.get(tensor, (None, 0))
        if known_signs != signs:
            value = checksum(_folded(tensor))
            self._known[tensor] = signs, value
        return value

    def forget(self) -> None:
        self._known.clear()


class _PendingChecksum:
    """The checksum of a GPU tensor, whose folded bytes reach the host once the GPU has got that far."""

    def __init__(self, tensor: Tensor) -> None:
        folded = _folded(tensor)
        on_host = torch.empty(len(folded), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._bytes: Tensor | None = on_host.copy_(folded, non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event()
        self._value = 0

    def is_ready(self) -> bool:
        return self._bytes is None or self._arrived.query()

    def value(self) -> int:
        """Returns the checksum, and waits for the GPU if it is not ready."""
        if self._bytes is not None:
            if not self._arrived.query():
                self._arrived.synchronize()
            self._value = _checksum_of_bytes(self._bytes)
            self._bytes = None
        return self._value


PendingChecksums = dict[str, _PendingChecksum | None]
"""The checksums of a call's GPU tensors, by name. A tensor that a sharded call last wrote has None."""


class GpuChecksums:
    """Compares GPU tensors between the ranks without waiting for the GPU.

    Each rank reports a call's checksums in the first exchange after they have reached its host. So a
    difference in one call may be found during a later one.
    """

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()
        """For each tensor, its change stamp when it was last read, and that checksum."""
        self._calls: OrderedDict[int, PendingChecksums] = OrderedDict()
        self._unreported_calls: deque[int] = deque()
        self._first_digests: dict[int, int] = {}
        """For each call, the first digest that any rank reported. The others' must equal it."""
        self._turn = 0
        self.disputed_call: int | None = None
        """A call for which two ranks have reported different checksums."""

    def start(self, tensors: Sequence[tuple[str, Tensor]]) -> PendingChecksums:
        """Queues the reading of those tensors that have changed.

        It also reads one of the others, each in turn, since PyTorch does not count writes through `.data`.
        """
        self._turn += 1
        checksums: PendingChecksums = {}
        for position, (name, tensor) in enumerate(tensors):
            stamp = _change_stamp(tensor)
            known_stamp, pending = self._known.get(tensor, (None, None))
            has_changed = stamp is None or stamp != known_stamp
            if has_changed or (pending is not None and position == self._turn % len(tensors)):
                pending = _PendingChecksum(tensor)
                self._known[tensor] = stamp, pending
            checksums[name] = pending
        return checksums

    def trust(self, tensor: Tensor) -> None:
        """Exempts a tensor that a call has just written. Each rank's kernel may round it differently."""
        self._known[tensor] = _change_stamp(tensor), None

    def compare_later(self, call: int, checksums: PendingChecksums) -> None:
        """Keeps the checksums of a call that all ranks have made, until they can be reported."""
        self._calls[call] = checksums
        self._unreported_calls.append(call)
        if len(self._calls) > _REMEMBERED_CALLS:
            oldest, _ = self._calls.popitem(last=False)
            self._first_digests.pop(oldest, None)

    def wait(self) -> None:
        """Waits for the GPU, so that the next reports cover every call so far."""
        for call in self._unreported_calls:
            self.checksums_of(call)

    def take_reports(self) -> Iterator[tuple[int, int]]:
        """Yields each call whose checksums have arrived since the last time, with one digest of them all."""
        while self._unreported_calls:
            checksums = self._calls.get(self._unreported_calls[0], {}).values()
            if not all(pending is None or pending.is_ready() for pending in checksums):
                return
            call = self._unreported_calls.popleft()
            yield call, hash(tuple(self.checksums_of(call).values()))

    def compare_reports(self, reports: Iterable[tuple[int, int]]) -> None:
        """Sets `disputed_call` if the ranks' reports differ. All ranks get the same ones, so all set it."""
        for call, digest in sorted(reports):
            if call in self._calls and self._first_digests.setdefault(call, digest) != digest:
                self.disputed_call = call

    def checksums_of(self, call: int) -> dict[str, int]:
        """Returns a call's checksums by name, with -1 for a trusted tensor. It may wait for the GPU."""
        checksums = self._calls.get(call, {})
        return {name: -1 if pending is None else pending.value() for name, pending in checksums.items()}

    def forget(self) -> None:
        """Drops the calls so far, so that one mistake causes only one error."""
        self._calls.clear()
        self._unreported_calls.clear()
        self._first_digests.clear()
        self._known.clear()
        self.disputed_call = None
