"""The four collectives on flat buffers, for each backend. Shares may be unequal or empty.

Each starts the collective and returns the function that awaits its result. Until then that function keeps the
buffers alive, and nobody writes to them. With NCCL, a collective waits on its own stream for the work that
is queued on the current one, and awaiting it makes the current stream wait in turn; the host never blocks.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.core.layout import equal_shares
from funcpar.rules.reshard import Exchange, sums_by_gathering

Pending = Callable[[], Tensor]
Collective = Callable[[Exchange, Tensor, dist.ProcessGroup], Pending]

# Newer releases renamed these two, and warn about the old names.
_gather_equal = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter_equal = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_TAG = 0x46500
"""Keeps these messages apart from the user's own."""

_SUMMED_AS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


def _raw(flat: Tensor) -> Tensor:
    """Moving bytes works for every dtype. An empty or one-element tensor may have any stride."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _after(works: list[Any], finish: Pending) -> Pending:
    def wait() -> Tensor:
        while works:
            works.pop().wait()
        return finish()

    return wait


def messages(
    group: dist.ProcessGroup, sent: Iterable[Tensor], received: Iterable[Tensor], tag: int = _TAG
) -> list[Any]:
    """Starts an exchange with each other rank of a gloo group. Messages between two ranks arrive in order,
    and skip the worker threads that its collectives queue for."""
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    works = [group.recv([x], peer, tag) for peer, x in zip(peers, received) if x.numel()]
    return works + [group.send([x], peer, tag) for peer, x in zip(peers, sent) if x.numel()]


def _shares(flat: Tensor, counts: Sequence[int], group: dist.ProcessGroup) -> tuple[Tensor, list[Tensor]]:
    """This rank's share, and the others'."""
    shares = list(flat.split_with_sizes(counts))
    return shares.pop(group.rank()), shares


def _summing_any_dtype(collective: Collective) -> Collective:
    """Extends a collective that sums to the dtypes that NCCL or gloo cannot add."""

    def extended(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
        dtype = flat.dtype
        if dtype.is_complex:
            doubled = call._replace(send=tuple(2 * count for count in call.send))
            wait = collective(doubled, _raw(flat).view(dtype.to_real()), group)
            return lambda: _raw(wait()).view(dtype)
        if dtype in _SUMMED_AS:
            wait = collective(call, flat.to(_SUMMED_AS[dtype]), group)
            return lambda: wait().to(dtype)
        return collective(call, flat, group)

    return extended


@_summing_any_dtype
def _all_reduce(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    return _after([dist.all_reduce(flat, group=group, async_op=True)], lambda: flat)


def _all_to_all(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    out = flat.new_empty(sum(call.receive))
    receive, send = ([count * flat.itemsize for count in counts] for counts in (call.receive, call.send))
    return _after([dist.all_to_all_single(_raw(out), _raw(flat), receive, send, group, True)], lambda: out)


def _gather_by_messages(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    out = flat.new_empty(sum(call.receive))
    mine, theirs = _shares(out, call.receive, group)
    works = messages(group, [flat] * len(theirs), theirs)
    mine.copy_(flat)
    return _after(works, lambda: out)


def _all_to_all_by_messages(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    out = flat.new_empty(sum(call.receive))
    kept, sent = _shares(flat, call.send, group)
    mine, received = _shares(out, call.receive, group)
    works = messages(group, sent, received)
    mine.copy_(kept)
    return _after(works, lambda: out)


def _sum_by_messages(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    ranks, count = group.size(), flat.numel()
    if not sums_by_gathering(flat.nbytes, ranks):
        return _all_reduce(call, flat, group)
    gathered = _gather_by_messages(call._replace(receive=(count,) * ranks), flat, group)

    def finish() -> Tensor:
        """In the order of the ranks, so that all get the same bits."""
        first, second, *rest = gathered().view(ranks, count).unbind()
        torch.add(first, second, out=flat)
        for term in rest:
            flat.add_(term)
        return flat

    return finish


def _scatter_by_messages(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    mine, theirs = _shares(flat, call.send, group)
    out, *rest = terms = [mine.new_empty(mine.shape) for _ in theirs]

    def finish() -> Tensor:
        for term in (mine, *rest):
            out.add_(term)
        return out

    return _after(messages(group, theirs, terms), finish)


def _gather_padded(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    groups = equal_shares(call.receive)
    widest = max(shares.length for shares in groups)
    padded = flat.new_empty(widest * len(call.receive))
    if flat.numel() < widest:  # NCCL gathers in place from this rank's row
        mine = padded.narrow(0, group.rank() * widest, widest)
        mine[: flat.numel()] = flat
        flat = mine

    def finish() -> Tensor:
        if len(groups) == 1:
            return padded
        out, rows = padded.new_empty(sum(call.receive)), padded.view(-1, widest)
        for shares in groups:
            shares.of(out).copy_(rows[shares.first : shares.first + shares.ranks, : shares.length])
        return out

    return _after([_gather_equal(_raw(padded), _raw(flat), group=group, async_op=True)], finish)


@_summing_any_dtype
def _scatter_padded(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    groups = equal_shares(call.send)
    widest = max(shares.length for shares in groups)
    if len(groups) > 1:
        rows = flat.new_empty(len(call.send), widest)  # the sums of the padding are dropped
        for shares in groups:
            rows[shares.first : shares.first + shares.ranks, : shares.length] = shares.of(flat)
        flat = rows.view(-1)
    out = flat.new_empty(widest)
    work = _scatter_equal(out, flat, group=group, async_op=True)
    return _after([work], lambda: out[: call.send[group.rank()]])


# gloo's own all-gather and reduce-scatter take twice as long as messages do, and its all-reduce of a small
# tensor several times. Its all-to-all leaves both buffers with a worker thread, which may free them well
# after the wait has returned, so that a plan could not count on it. NCCL's are best, but need equal shares.
BY_DEVICE: dict[str, dict[str, Collective]] = {
    "cpu": {
        "all_reduce": _sum_by_messages,
        "all_gather": _gather_by_messages,
        "reduce_scatter": _scatter_by_messages,
        "all_to_all": _all_to_all_by_messages,
    },
    "cuda": {
        "all_reduce": _all_reduce,
        "all_gather": _gather_padded,
        "reduce_scatter": _scatter_padded,
        "all_to_all": _all_to_all,
    },
}


@functools.lru_cache(maxsize=64)
def _lacks_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:gloo" in dist.get_backend_config(group)


def start_collective(call: Exchange, flat: Tensor, group: dist.ProcessGroup) -> Pending:
    """Starts a collective with the code that suits the buffer's device and the group's backend.

    Ranks that share a card must use gloo, since NCCL refuses them. gloo has only some of the collectives for
    CUDA tensors, so the buffer goes through the host, which waits for the card.
    """
    if flat.is_cuda and _lacks_nccl(group):
        device, wait = flat.device, BY_DEVICE["cpu"][call.kind](call, flat.cpu(), group)
        return lambda: wait().to(device)
    return BY_DEVICE[flat.device.type][call.kind](call, flat, group)
