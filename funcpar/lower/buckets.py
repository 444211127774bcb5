"""Builds the code around a collective, which turns a bucket's pieces into one flat buffer and back."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Coordinate, EqualShares, Grid, Layout, local_shape, memory_order
from funcpar.core.meta import Meta
from funcpar.rules.reshard import Code, ReshardStep, Transfer, flatten, row_of, step_code, step_dtypes


class Member(NamedTuple):
    """One tensor in a bucket, and the step that it takes."""

    step: ReshardStep
    meta: Meta
    strides: Sequence[int] = ()


class Packing(NamedTuple):
    """One rank's code for a bucket: `pack` makes the buffer to send, and `unpack` reads the one received."""

    pack: Callable[..., Tensor]
    transfer: Transfer
    unpack: Callable[[Tensor], list[Tensor]]
    sent: Meta
    """Describes the buffer that `pack` returns."""


def packing(
    members: Sequence[Member], grid: Grid, coordinate: Coordinate, may_overwrite: bool = False
) -> Packing:
    """Returns the code for a bucket whose members share the kind of step, the axes and the dtypes.

    A collective that works in place is given a copy of its operand, unless it `may_overwrite` that.
    """
    first = members[0]
    dtypes = step_dtypes(first.step, first.meta)
    is_copied_anyway = dtypes.casts_operand or len(members) > 1
    codes = [_code(member, grid, coordinate, may_overwrite or is_copied_anyway) for member in members]

    def piece_size(member: Member, layout: Layout) -> int:
        return math.prod(local_shape(member.meta.shape, layout, grid, coordinate))

    sent_size = sum(piece_size(member, member.step.source) for member in members)
    sent = Meta((sent_size,), dtypes.sent, first.meta.device)
    if len(members) == 1:
        plain = _alone(codes[0], sent)
    else:
        plain = _together(codes, sent, [piece_size(member, member.step.target) for member in members])
    if not dtypes.casts_operand and not dtypes.casts_result:
        return plain

    reduces_locally = row_of(first.step).reduces_locally

    def pack_and_cast(*pieces: Tensor) -> Tensor:
        return plain.pack(*pieces).to(dtypes.sent)

    def cast_and_unpack(flat: Tensor) -> list[Tensor]:
        if reduces_locally:
            return [result.to(dtypes.target) for result in plain.unpack(flat)]
        return plain.unpack(flat.to(dtypes.target))

    return plain._replace(pack=pack_and_cast, unpack=cast_and_unpack)


def _alone(code: Code, sent: Meta) -> Packing:
    before, transfer, after = code
    assert transfer is not None and after is not None
    return Packing(before, transfer, lambda flat: [after(flat)], sent)


def _together(codes: Sequence[Code], sent: Meta, result_sizes: list[int]) -> Packing:
    """The buffers hold every member's share for the first rank, then for the second, and so on."""
    exchanges = [code.transfer for code in codes if code.transfer]
    afters = [code.after for code in codes if code.after]
    send_counts = [transfer.send for transfer in exchanges]
    receive_counts = [transfer.receive for transfer in exchanges]
    transfer = exchanges[0]._replace(
        send=tuple(map(sum, zip(*send_counts))), receive=tuple(map(sum, zip(*receive_counts)))
    )
    sent_blocks, received_blocks = _rank_blocks(send_counts), _rank_blocks(receive_counts)
    received_sizes = [sum(counts) for counts in receive_counts]

    def pack(*pieces: Tensor) -> Tensor:
        flats = [code.before(piece) for code, piece in zip(codes, pieces)]
        if not transfer.send:  # all ranks get the whole buffer
            return torch.cat(flats)
        packed = flats[0].new_empty(sent.shape)
        for in_bucket, in_members in sent_blocks:
            columns = [shares.of(flats[member]) for member, shares in in_members.items()]
            torch.cat(columns, 1, out=in_bucket.of(packed))
        return packed

    def unpack(flat: Tensor) -> list[Tensor]:
        """Each result gets its own memory, so that it does not keep the others alive."""
        if not transfer.receive:  # the buffer is one sum, not a share from each rank
            flats = torch.ops.aten.split_with_sizes_copy.default(flat, result_sizes)
        else:
            flats = [flat.new_empty(size) for size in received_sizes]
            for in_bucket, in_members in received_blocks:
                widths = [shares.length for shares in in_members.values()]
                columns = [shares.of(flats[member]) for member, shares in in_members.items()]
                torch.split_with_sizes_copy(in_bucket.of(flat), widths, 1, out=columns)
        return [after(part) for after, part in zip(afters, flats)]

    return Packing(pack, transfer, unpack, sent)


class _RankBlock(NamedTuple):
    """Consecutive ranks that get equal shares of each member. Their shares are the rows of a matrix."""

    in_bucket: EqualShares
    """Where those shares lie in the bucket's buffer."""
    in_members: dict[int, EqualShares]
    """Where they lie in each member's own buffer, by the member's index. Empty shares are left out."""


def _rank_blocks(counts: Sequence[tuple[int, ...]]) -> list[_RankBlock]:
    """Groups the ranks, given each member's count for each rank. One op moves a block of any size."""
    blocks = []
    first_rank = 0
    offsets = [0] * len(counts)
    for lengths, group in itertools.groupby(zip(*counts)):
        ranks = len(list(group))
        in_members = {
            member: EqualShares(first_rank, ranks, length, offsets[member])
            for member, length in enumerate(lengths)
            if length
        }
        if in_members:
            blocks.append(_RankBlock(EqualShares(first_rank, ranks, sum(lengths), sum(offsets)), in_members))
        first_rank += ranks
        offsets = [offset + ranks * length for offset, length in zip(offsets, lengths)]
    return blocks


def _code(member: Member, grid: Grid, coordinate: Coordinate, skips_copy: bool) -> Code:
    step, meta, strides = member
    code = step_code(step, meta, grid, coordinate)
    if not row_of(step).in_place:
        return code
    # The order of the elements does not matter to this collective, so they stay as they lie in memory.
    order = memory_order(strides) or list(range(meta.ndim))
    inverse_order = [order.index(dim) for dim in range(meta.ndim)]
    shape = local_shape(meta.shape, step.target, grid, coordinate)
    shape_in_memory = [shape[dim] for dim in order]

    def before(piece: Tensor) -> Tensor:
        piece = piece.permute(order)
        return flatten(piece if skips_copy else piece.clone(memory_format=torch.contiguous_format))

    return Code(before, code.transfer, lambda flat: flat.view(shape_in_memory).permute(inverse_order))
