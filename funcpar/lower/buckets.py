"""The code around a collective: from a bucket's pieces to one flat buffer, and back."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Coordinate, EqualShares, Grid, local_shape, memory_order
from funcpar.core.meta import Meta
from funcpar.rules.joined import is_joined, joined_code
from funcpar.rules.reshard import Code, Exchange, Step, flatten, step_code, step_dtypes


class Member(NamedTuple):
    step: Step
    meta: Meta
    strides: Sequence[int] = ()


class Packing(NamedTuple):
    pack: Callable[..., Tensor]
    exchange: Exchange
    unpack: Callable[[Tensor], list[Tensor]]
    sent: Meta


def packing(members: Sequence[Member], grid: Grid, coordinate: Coordinate, spent: bool = False) -> Packing:
    """An all-reduce overwrites its buffer, so that is a copy unless the one member's piece is `spent`.

    The members have the same dtypes, so one cast on each side serves them all, where any is needed.
    """
    dtypes = step_dtypes(members[0].step, members[0].meta)
    pack, exchange, unpack, sent = _packing(members, grid, coordinate, spent or dtypes.source != dtypes.sent)
    if not dtypes.casts:
        return Packing(pack, exchange, unpack, sent)

    def pack_and_cast(*pieces: Tensor) -> Tensor:
        return pack(*pieces).to(dtypes.sent)

    def cast_and_unpack(flat: Tensor) -> list[Tensor]:
        if members[0].step.kind == "fold":  # it has gathered the terms, and combines them as it unpacks
            return [x.to(dtypes.target) for x in unpack(flat)]
        return unpack(flat.to(dtypes.target))

    return Packing(pack_and_cast, exchange, cast_and_unpack, sent)


def _packing(members: Sequence[Member], grid: Grid, coordinate: Coordinate, spent: bool) -> Packing:
    codes = [_code(member, grid, coordinate, spent or len(members) > 1) for member in members]
    sizes = [math.prod(local_shape(m.meta.shape, m.step.source, grid, coordinate)) for m in members]
    first = members[0]
    sent = Meta((sum(sizes),), step_dtypes(first.step, first.meta).sent, first.meta.device)
    calls = [code.exchange for code in codes if code.exchange]
    afters = [code.after for code in codes if code.after]
    if len(members) == 1:
        return Packing(codes[0].before, calls[0], lambda flat: [afters[0](flat)], sent)

    # The buffer holds every member's share for the first rank, then for the second, and so on.
    kind, axes = calls[0][:2]
    own = [math.prod(local_shape(m.meta.shape, m.step.target, grid, coordinate)) for m in members]
    sent_blocks, received_blocks = _blocks([c.send for c in calls]), _blocks([c.receive for c in calls])
    gathered = [sum(call.receive) for call in calls]

    def pack(*pieces: Tensor) -> Tensor:
        flats = [code.before(piece) for code, piece in zip(codes, pieces)]
        if not calls[0].send:
            return torch.cat(flats)
        packed = flats[0].new_empty(sum(sizes))
        for whole, parts in sent_blocks:
            torch.cat([shares.of(flats[at]) for at, shares in parts.items()], 1, out=whole.of(packed))
        return packed

    def unpack(flat: Tensor) -> list[Tensor]:
        """Each result gets its own memory, so that it does not keep the others alive."""
        if not calls[0].receive:
            flats = torch.ops.aten.split_with_sizes_copy.default(flat, own)
        else:
            flats = [flat.new_empty(count) for count in gathered]
            for whole, parts in received_blocks:
                widths = [shares.length for shares in parts.values()]
                targets = [shares.of(flats[at]) for at, shares in parts.items()]
                torch.split_with_sizes_copy(whole.of(flat), widths, 1, out=targets)
        return [after(part) for after, part in zip(afters, flats)]

    send, receive = (tuple(map(sum, zip(*counts))) for counts in zip(*(call[2:] for call in calls)))
    return Packing(pack, Exchange(kind, axes, send, receive), unpack, sent)


class _Block(NamedTuple):
    """Consecutive ranks that get equal shares of each member. Their shares are the rows of a matrix."""

    whole: EqualShares
    """In the bucket's buffer."""
    parts: dict[int, EqualShares]
    """In each member's own buffer, by the member's number. Empty ones are left out."""


def _blocks(counts: Sequence[tuple[int, ...]]) -> list[_Block]:
    """Takes each member's count for each rank. One op moves a block, however many ranks it has."""
    blocks, first, starts = [], 0, [0] * len(counts)
    for lengths, equal in itertools.groupby(zip(*counts)):
        ranks = len(list(equal))
        parts = {at: EqualShares(first, ranks, n, starts[at]) for at, n in enumerate(lengths) if n}
        if parts:
            blocks.append(_Block(EqualShares(first, ranks, sum(lengths), sum(starts)), parts))
        first, starts = first + ranks, [start + ranks * n for start, n in zip(starts, lengths)]
    return blocks


def _code(member: Member, grid: Grid, coordinate: Coordinate, spent: bool) -> Code:
    step, meta, strides = member
    code = (joined_code if is_joined(step) else step_code)(step, meta, grid, coordinate)
    if step.kind != "all_reduce":
        return code
    # A sum does not care for the order of its elements, so they stay in memory's.
    order, shape = (
        memory_order(strides) or list(range(meta.ndim)),
        local_shape(meta.shape, step.target, grid, coordinate),
    )
    permuted, back = [shape[dim] for dim in order], [order.index(dim) for dim in range(meta.ndim)]

    def before(x: Tensor) -> Tensor:
        x = x.permute(order)
        return flatten(x if spent else x.clone(memory_format=torch.contiguous_format))

    return Code(before, code.exchange, lambda flat: flat.view(permuted).permute(back))
