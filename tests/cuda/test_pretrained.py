"""`save_pretrained`, `from_local(pad=)` and `generate` on NCCL ranks."""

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


def samples_as_rank_0(mesh):
    from tests.api.generation.models import PROMPTS, assert_alike, decoder, generate, sharded_copy

    plain = decoder("llama").to(mesh.device)
    model = sharded_copy(plain, mesh)
    torch.manual_seed(0)
    expected = generate(plain, do_sample=True)
    torch.manual_seed(dist.get_rank())
    assert_alike(generate(model, do_sample=True), expected)

    on_cpu = model.generate(PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=6)
    assert on_cpu.tolist() == generate(plain).sequences.tolist()


def everything(folder):
    saves_and_pads(folder)
    samples_as_rank_0(Mesh(data=2))


def test_nccl(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a GPU for each rank")
    run_on_ranks(2, everything, tmp_path, backend="nccl")
