"""Checks the four collectives on small integers, whose sums are exact in every dtype."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.api.sharded import shard
from funcpar.api.values import gather
from funcpar.cli.check.compare import Comparison
from funcpar.cli.check.jobs import Outcome
from funcpar.cli.check.kernels import dtype_name
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P


def check_backend(device: torch.device) -> Outcome:
    """Checks an all-reduce of `torch.distributed` alone, to tell a fault of the cluster from funcpar's."""
    comparison, rank, ranks = Comparison(), dist.get_rank(), dist.get_world_size()
    for each_device in dict.fromkeys([torch.device("cpu"), device]):
        for count in (5, 1 << 20):  # libraries switch protocols with the size
            pattern = torch.arange(count, device=each_device) % 251
            total = pattern + rank
            dist.all_reduce(total)
            answer = pattern * ranks + sum(range(ranks))
            comparison.equal(f"all_reduce of {count} on {each_device.type}", total, answer)
    return comparison.outcome()


def _doubled(x: Tensor) -> Tensor:
    return x * 2


def _column_sums(x: Tensor) -> Tensor:
    return x.sum(0)


_RESHARDS = {
    "all_gather": (_doubled, P()),
    "all_to_all": (_doubled, P(None, "ranks")),
    "all_reduce": (_column_sums, P()),
    "reduce_scatter": (_column_sums, P("ranks")),
}
"""For each collective, a function and a spec of its result that need it when the input's rows are split."""


def check_collectives(device: torch.device) -> Outcome:
    """Runs each collective through `shard`, with equal and unequal shares, twice with other values."""
    comparison, ranks = Comparison(), dist.get_world_size()
    mesh = Mesh(ranks=ranks, device=device, simulate=False)
    generator = torch.Generator().manual_seed(0)
    shapes = {torch.float32: (8 * ranks, 4096), torch.bfloat16: (8 * ranks + 1, 4099)}
    kinds = set()
    for (kind, (function, spec)), (dtype, shape) in itertools.product(_RESHARDS.items(), shapes.items()):
        sharded = shard(function, mesh, in_specs=P("ranks"), out_specs=spec)
        for call in (1, 2):
            # Sums of such signs stay far below 256, up to which bfloat16 holds every integer.
            x = torch.randint(-1, 2, shape, generator=generator)
            is_kept = torch.rand(shape, generator=generator) < 256 / shape[0]
            x = torch.where(is_kept, x, 0).to(device, dtype)
            got = gather(sharded(x))
            comparison.equal(f"{kind}, {dtype_name(dtype)}{list(shape)}, call {call}", got, function(x))
        kinds |= {collective.kind for collective in sharded.plan(x).collectives}
    return comparison.outcome(f"Ran {', '.join(sorted(kinds))}.", collectives=sorted(kinds))
