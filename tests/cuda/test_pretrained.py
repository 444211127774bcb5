"""`save_pretrained` and `from_local(pad=)` on NCCL ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from funcpar import Mesh, P, from_local, gather
from tests.ranks import run_on_ranks


def saves_and_pads(folder):
    from tests.checkpoint.test_pretrained import assert_saves_alike, llama, mixtral, split, with_lora

    mesh, rank = Mesh(data=2), dist.get_rank()
    model = split(mixtral(), mesh)
    assert all(x.is_cuda for x in model.parameters())
    assert_saves_alike(model, mixtral(), folder / "model", max_shard_size="1KB")
    assert_saves_alike(split(with_lora(llama()), mesh), with_lora(llama()), folder / "adapter")
    for device in "cpu", mesh.device:
        joined = from_local(torch.ones(1, 1 + rank, device=device), mesh, P("data"), pad=7)
        assert_close(gather(joined).cpu(), torch.tensor([[1.0, 7.0], [1.0, 1.0]]))


def test_nccl(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a GPU for each rank")
    run_on_ranks(2, saves_and_pads, tmp_path, backend="nccl")
