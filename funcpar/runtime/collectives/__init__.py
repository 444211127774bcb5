"""Carries out collectives on flat buffers: on gloo, on NCCL, and between simulated ranks.

To add a collective:

1. Add its row to the table in `funcpar/rules/reshard/table.py`, and yield its steps from
   `possible_steps` there.
2. Write its function in each of `gloo.py`, `nccl.py` and `simulated.py`, or one in `common.py` if the same
   code suits both real backends.
3. List the three in `COLLECTIVES` below, under the `kind` of the row's `Transfer`.
4. Give it a colour in `report/page.css`, and a case in `cli/check/collectives.py`. It is priced at the
   all-reduce's bandwidth, unless `Hardware` gets a field `<name>_speed` for `runtime/measure.py` to fill.
"""

import functools
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from funcpar.rules.reshard import Transfer
from funcpar.runtime.collectives import common, gloo, nccl, simulated
from funcpar.runtime.collectives.common import StartCollective, WaitForResult

__all__ = ["COLLECTIVES", "WaitForResult", "start_collective"]


class CollectiveImplementations(NamedTuple):
    """The code of one kind of collective. The ranks' shares of a buffer may be unequal or empty."""

    gloo: StartCollective
    nccl: StartCollective
    simulated: simulated.SimulatedCollective


COLLECTIVES = {
    "all_reduce": CollectiveImplementations(gloo.all_reduce, common.all_reduce, simulated.all_reduce),
    "all_gather": CollectiveImplementations(gloo.all_gather, nccl.all_gather, simulated.all_gather),
    "reduce_scatter": CollectiveImplementations(
        gloo.reduce_scatter, nccl.reduce_scatter, simulated.reduce_scatter
    ),
    "all_to_all": CollectiveImplementations(gloo.all_to_all, nccl.all_to_all, simulated.all_to_all),
}


def start_collective(transfer: Transfer, buffer: Tensor, group: dist.ProcessGroup) -> WaitForResult:
    """Starts a collective on real ranks, and returns the function that waits for its result.

    Ranks that share a GPU must use gloo, since NCCL refuses them. gloo has only some of the collectives for
    CUDA tensors, so the buffer then goes through the host, which waits for the GPU.
    """
    implementations = COLLECTIVES[transfer.kind]
    if not buffer.is_cuda:
        return implementations.gloo(transfer, buffer, group)
    if not _uses_gloo_for_cuda(group):
        return implementations.nccl(transfer, buffer, group)
    device = buffer.device
    wait = implementations.gloo(transfer, buffer.cpu(), group)
    return lambda: wait().to(device)


@functools.lru_cache(maxsize=64)
def _uses_gloo_for_cuda(group: dist.ProcessGroup) -> bool:
    return "cuda:gloo" in dist.get_backend_config(group)
