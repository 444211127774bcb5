"""The collectives for CUDA tensors. NCCL's own are the fastest but need equal shares, so shares are padded.

The padded buffer is a matrix with one row for each rank. Neighbouring ranks whose shares are of one length
are copied into it or out of it together.
"""

import torch.distributed as dist
from torch import Tensor

from funcpar.core.layout import EqualShares, equal_shares
from funcpar.rules.reshard import Transfer
from funcpar.runtime.collectives.common import WaitForResult, after, as_bytes, summing_any_dtype

# Newer releases of PyTorch renamed these two, and warn about the old names.
_all_gather_equal = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_equal = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    share_runs = equal_shares(transfer.receive)
    width = max(shares.length for shares in share_runs)
    padded = buffer.new_empty(width * len(transfer.receive))
    if buffer.numel() < width:  # NCCL gathers in place from this rank's row
        row = padded.narrow(0, group.rank() * width, width)
        row[: buffer.numel()] = buffer
        buffer = row

    def finish() -> Tensor:
        if len(share_runs) == 1:
            return padded
        result, rows = padded.new_empty(sum(transfer.receive)), padded.view(-1, width)
        for shares in share_runs:
            shares.of(result).copy_(_without_padding(rows, shares))
        return result

    work = _all_gather_equal(as_bytes(padded), as_bytes(buffer), group=group, async_op=True)
    return after([work], finish)


@summing_any_dtype
def reduce_scatter(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    share_runs = equal_shares(transfer.send)
    width = max(shares.length for shares in share_runs)
    if len(share_runs) > 1:
        rows = buffer.new_empty(len(transfer.send), width)  # the sums of the padding are dropped
        for shares in share_runs:
            _without_padding(rows, shares).copy_(shares.of(buffer))
        buffer = rows.view(-1)
    result = buffer.new_empty(width)
    work = _reduce_scatter_equal(result, buffer, group=group, async_op=True)
    return after([work], lambda: result[: transfer.send[group.rank()]])


def all_to_all(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    result = buffer.new_empty(sum(transfer.receive))
    received_bytes = [count * buffer.itemsize for count in transfer.receive]
    sent_bytes = [count * buffer.itemsize for count in transfer.send]
    work = dist.all_to_all_single(
        as_bytes(result), as_bytes(buffer), received_bytes, sent_bytes, group, async_op=True
    )
    return after([work], lambda: result)


def _without_padding(rows: Tensor, shares: EqualShares) -> Tensor:
    return rows[shares.first : shares.first + shares.ranks, : shares.length]
