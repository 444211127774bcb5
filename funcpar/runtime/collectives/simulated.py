"""The collectives between simulated ranks, whose buffers are all in this process."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcpar.rules.reshard import Transfer

SimulatedCollective = Callable[[Sequence[Transfer], Sequence[Tensor]], list[Tensor]]
"""Takes the counts of elements and the flat buffer of each rank of one group, and returns each one's result.

Programs write to their results in place, so no two ranks' results may share memory.
"""


def all_reduce(transfers: Sequence[Transfer], buffers: Sequence[Tensor]) -> list[Tensor]:
    total = _sum(buffers)
    return [buffer.copy_(total) for buffer in buffers]


def all_gather(transfers: Sequence[Transfer], buffers: Sequence[Tensor]) -> list[Tensor]:
    gathered = torch.cat(list(buffers))
    return [gathered] + [gathered.clone() for _ in buffers[1:]]


def reduce_scatter(transfers: Sequence[Transfer], buffers: Sequence[Tensor]) -> list[Tensor]:
    return [_sum(shares) for shares in _shares_by_receiver(transfers, buffers)]


def all_to_all(transfers: Sequence[Transfer], buffers: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat(shares) for shares in _shares_by_receiver(transfers, buffers)]


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _shares_by_receiver(transfers: Sequence[Transfer], buffers: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """Returns, for each rank, the shares that all the ranks send to it."""
    shares_by_sender = [buffer.split(transfer.send) for transfer, buffer in zip(transfers, buffers)]
    return list(zip(*shares_by_sender))
