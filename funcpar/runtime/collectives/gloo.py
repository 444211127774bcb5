"""The collectives for CPU tensors, built from messages between pairs of ranks.

gloo's own all-gather and reduce-scatter take twice as long as messages do, and its all-reduce of a small
tensor several times as long. Messages also skip the worker threads that its collectives queue for. Its
all-to-all leaves both buffers with such a thread, which may free them well after the wait has returned, so
that a plan could not count on their memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.rules.reshard import Transfer, sums_by_gathering
from funcpar.runtime.collectives import common
from funcpar.runtime.collectives.common import WaitForResult, after

_TAG = 0x46500
"""Keeps these messages apart from the user's own. Those between two ranks arrive in order."""


def all_gather(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    result = buffer.new_empty(sum(transfer.receive))
    local_share, peers_shares = _split_shares(result, transfer.receive, group)
    works = _start_messages(group, sent=[buffer] * len(peers_shares), received=peers_shares)
    local_share.copy_(buffer)
    return after(works, lambda: result)


def all_reduce(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    ranks, count = group.size(), buffer.numel()
    if not sums_by_gathering(buffer.nbytes, ranks):
        return common.all_reduce(transfer, buffer, group)
    wait_for_terms = all_gather(transfer._replace(receive=(count,) * ranks), buffer, group)

    def finish() -> Tensor:
        # Every rank adds the terms in the same order, so all get the same bits.
        first, second, *rest = wait_for_terms().view(ranks, count).unbind()
        torch.add(first, second, out=buffer)
        for term in rest:
            buffer.add_(term)
        return buffer

    return finish


def reduce_scatter(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    local_term, peers_shares = _split_shares(buffer, transfer.send, group)
    received_terms = [local_term.new_empty(local_term.shape) for _ in peers_shares]
    works = _start_messages(group, sent=peers_shares, received=received_terms)

    def finish() -> Tensor:
        total, *rest = received_terms
        for term in (local_term, *rest):
            total.add_(term)
        return total

    return after(works, finish)


def all_to_all(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    result = buffer.new_empty(sum(transfer.receive))
    kept_share, sent_shares = _split_shares(buffer, transfer.send, group)
    local_share, received_shares = _split_shares(result, transfer.receive, group)
    works = _start_messages(group, sent=sent_shares, received=received_shares)
    local_share.copy_(kept_share)
    return after(works, lambda: result)


def _split_shares(
    buffer: Tensor, counts: Sequence[int], group: dist.ProcessGroup
) -> tuple[Tensor, list[Tensor]]:
    """Returns this rank's share of the buffer, and the other ranks' in their order."""
    shares = list(buffer.split_with_sizes(counts))
    local_share = shares.pop(group.rank())
    return local_share, shares


def _start_messages(group: dist.ProcessGroup, sent: list[Tensor], received: list[Tensor]) -> list[Any]:
    """Starts to send one tensor to each other rank, and to receive one from each. Empty ones are skipped."""
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    receives = [group.recv([tensor], peer, _TAG) for peer, tensor in zip(peers, received) if tensor.numel()]
    sends = [group.send([tensor], peer, _TAG) for peer, tensor in zip(peers, sent) if tensor.numel()]
    return receives + sends
