"""The mock card itself: its values against the CPU's, its collectives, and its counts."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.usefixtures("counters")


def with_gradients(fn, tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = fn(*tensors)
    return [x.cpu().double() for x in (out, *torch.autograd.grad(out.square().sum(), tensors))]


@pytest.mark.parametrize(
    ("backend", "key_heads"),
    [(SDPBackend.FLASH_ATTENTION, 2), (SDPBackend.EFFICIENT_ATTENTION, 4), (SDPBackend.CUDNN_ATTENTION, 2)],
)
def test_attention_has_the_cpus_values(backend, key_heads):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=key_heads < 4)

    tensors = [torch.randn(2, heads, 9, 16).half() for heads in (4, key_heads, key_heads)]
    with sdpa_kernel(backend):
        found = with_gradients(attend, [x.cuda() for x in tensors])
    assert_close(found, with_gradients(attend, [x.double() for x in tensors]), rtol=2e-2, atol=2e-2)


def test_an_eager_loop_has_the_cpus_values():
    def train(model, tokens):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), tokens[:, 0]).backward()
            optimizer.step()
        return [p.cpu() for p in model.parameters()]

    layers = nn.Embedding(7, 8), nn.Conv1d(5, 4, 3), nn.RMSNorm(6), nn.LogSigmoid(), nn.Flatten()
    model, tokens = nn.Sequential(*layers, nn.Linear(24, 7)).double(), torch.randint(7, (6, 5))
    assert_close(train(copy.deepcopy(model).cuda(), tokens.cuda()), train(model, tokens))


def test_cudas_own_checks_still_run():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 << 30, dtype=torch.uint8, device="cuda")


def test_random_numbers_follow_the_cards_generator():
    state = torch.get_rng_state()
    torch.cuda.manual_seed(3)
    first, second = torch.rand(5, device="cuda"), torch.rand(5, device="cuda")
    torch.cuda.manual_seed(3)
    assert torch.equal(torch.rand(5, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_launches_syncs_and_copies_are_counted(counters):
    x, pinned = torch.ones(4, 4, device="cuda"), torch.ones(4).pin_memory()
    before = counters.read()
    y = funcpar.ops.bias_gelu(x @ x, pinned.to("cuda", non_blocking=True))
    counted = counters.read() - before
    assert (counted.launches, counted.syncs, counted.pageable_copies) == (2, 0, 0)
    assert_close(y.cpu(), F.gelu(torch.full((4, 4), 5.0), approximate="tanh"))
    counted = counters.read() - before
    assert (counted.syncs, counted.pageable_copies) == (1, 1)


def collectives():
    rank = dist.get_rank()
    x = torch.arange(3, device="cuda", dtype=torch.bfloat16) + 10 * rank
    summed, gathered, swapped = x.clone(), [torch.empty_like(x) for _ in range(3)], x.new_empty(3 * rank)
    dist.all_reduce(summed)
    dist.all_gather(gathered, x)
    dist.reduce_scatter(mean := x.new_empty(1), list(x.split(1)), dist.ReduceOp.AVG)
    dist.all_to_all_single(swapped, x, [rank] * 3, [0, 1, 2])
    return [y.tolist() for y in (summed, torch.cat(gathered), mean, swapped)]


def test_nccl_moves_data_between_processes():
    found = run_on_ranks(3, collectives, backend="cpu:gloo,cuda:nccl")
    swapped = [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]]
    everything = [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert found == [[[30, 33, 36], everything, [10 + rank], swapped[rank]] for rank in range(3)]


def test_one_process_stands_for_rank_0_of_any_world(counters):
    from tests.mock_gpu.world import as_rank_0_of

    with as_rank_0_of(64):
        total = funcpar.shard(lambda x: x.sum(0), Mesh(a=8, b=8), in_specs=(P("a", "b"),), out_specs=P("b"))
        before = counters.read()
        piece = total(torch.empty(1 << 16, 80, device="cuda")).to_local()
        assert (counters.read() - before).elements == {("all_reduce", torch.float32): 10}
    assert piece.shape == (10,) and piece.is_cuda
