"""Lets one process stand for rank 0 of any world on the mock card."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the backend)

from funcpar.runtime.agreement import Agreement
from funcpar.runtime.connections import Connections
from tests.mock_gpu.values import without_values


@contextlib.contextmanager
def as_rank_0_of(size: int) -> Iterator[None]:
    """Starts a process group in which NCCL sends nothing, and every other rank agrees with this one."""
    with (
        without_values(),
        mock.patch.object(Agreement, "share", lambda self, value: [value] * size),
        mock.patch.object(Connections, "union", lambda self, items: items),
        # In a larger world than this, rank 0 waits for other ranks' NCCL ids.
        mock.patch.dict(os.environ, TORCH_NCCL_RANKS_PER_ROOT=str(size)),
    ):
        dist.init_process_group("cpu:fake,cuda:nccl", store=dist.HashStore(), rank=0, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()
