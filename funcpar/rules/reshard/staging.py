"""Counts the temporary buffers that each collective takes on each backend, beside its operand and result.

The counts describe the code in `runtime/collectives/`, and must change when that does.
"""

from typing import NamedTuple


class Payload(NamedTuple):
    """Describes what the fullest rank passes through one collective."""

    ranks: int
    source_bytes: int
    target_bytes: int
    """The sizes of the piece before and after the step, in the dtype that is sent."""
    is_permuted: bool
    """Whether the dimensions lie in memory in another order than their own, so that flattening copies."""
    must_pack: bool
    """Whether the shares for the other ranks are interleaved in the operand."""
    must_unpack: bool
    """Whether the shares from the other ranks are interleaved in the result."""
    source_is_uneven: bool
    target_is_uneven: bool


class Staging(NamedTuple):
    """The bytes of the temporary buffers that a collective holds from its start until it is awaited."""

    sent: int
    """0 if it sends its operand's own memory."""
    received: int
    """0 if it receives straight into its result."""
    packed: int = 0
    """A copy in the order of the ranks, which lives only until it is cast to the dtype that is sent."""


def sums_by_gathering(size: int, ranks: int) -> bool:
    """Returns whether gloo's all-reduce of this many bytes is quicker as messages and a local sum."""
    return size * ranks <= 2 << 20


def gloo_all_gather(payload: Payload) -> Staging:
    return Staging(_flattened(payload), _unpacked(payload))


def gloo_all_to_all(payload: Payload) -> Staging:
    return Staging(_packed(payload), _unpacked(payload))


def gloo_reduce_scatter(payload: Payload) -> Staging:
    """Each other rank's term is received whole. The first one's buffer becomes the result."""
    other_terms = max(payload.ranks - 2, 0) * payload.target_bytes
    return Staging(_packed(payload) + other_terms, 0)


def gloo_all_reduce(payload: Payload) -> Staging:
    if sums_by_gathering(payload.source_bytes, payload.ranks):
        return Staging(payload.ranks * payload.source_bytes, 0)
    return Staging(0, 0)


def gloo_fold(payload: Payload) -> Staging:
    return Staging(_flattened(payload), payload.ranks * payload.source_bytes)


# NCCL needs equal shares, so uneven ones are copied into padded buffers.


def nccl_all_gather(payload: Payload) -> Staging:
    if payload.source_is_uneven:
        return Staging(payload.source_bytes, payload.target_bytes)
    return Staging(_flattened(payload), _unpacked(payload))


def nccl_all_to_all(payload: Payload) -> Staging:
    if payload.target_is_uneven:
        return Staging(payload.source_bytes, payload.target_bytes)
    return Staging(_packed(payload), _unpacked(payload))


def nccl_reduce_scatter(payload: Payload) -> Staging:
    return Staging(payload.source_bytes if payload.target_is_uneven else _packed(payload), 0)


def nccl_all_reduce(payload: Payload) -> Staging:
    return Staging(0, 0)


def nccl_fold(payload: Payload) -> Staging:
    sent = payload.source_bytes if payload.target_is_uneven else _flattened(payload)
    return Staging(sent, payload.ranks * payload.source_bytes)


def _flattened(payload: Payload) -> int:
    return payload.source_bytes if payload.is_permuted else 0


def _packed(payload: Payload) -> int:
    return payload.source_bytes if payload.is_permuted or payload.must_pack else 0


def _unpacked(payload: Payload) -> int:
    return payload.target_bytes if payload.must_unpack else 0
