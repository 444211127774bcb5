"""Attention with dropout, and `funcpar::uniform`, as a GPU runs them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from funcpar import Mesh, P, random, shard
from funcpar.ops.uniform import uniform
from tests.attention import attention_calls
from tests.mock_gpu.values import without_values
from tests.ops.test_attention import Case, check


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernels_give_the_formulas_numbers(dtype):
    check(Case(35, 35, key_heads=1, width=64, causal=True, mask="bool", mask_dims="bk"), dtype, "cuda")


def test_the_mask_is_the_same_on_every_mesh():
    def loss(q, k, v):
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True)
        return out.square().sum()

    def gradients(mesh, specs):
        torch.manual_seed(0)
        sharded = shard(torch.func.grad(loss, (0, 1, 2)), mesh, in_specs=specs)
        return sharded(*args), sharded.plan(*args)

    args = Case(batch=2, key_heads=1).make(torch.float32, "cuda")[:3]
    (whole, _), (split, plan) = (
        gradients(Mesh(a=1), P()),
        gradients(Mesh(a=2, b=2), (P("a", "b"), P("a"), P("a"))),
    )
    assert_close(split, whole, rtol=1e-5, atol=1e-4)
    assert [call.op.namespace for call in attention_calls(plan)] == ["funcpar"] * 2 and not plan.fallbacks


def test_attention_is_one_launch_forward_and_two_backward(counters):
    case = Case(64, 64, width=64, value_width=64, causal=True)
    q, k, v, _, grad = case.make(torch.bfloat16, "cuda")
    options = None, random.key(0).cuda(), 0.1, 0, True, 0.125, None
    with without_values():
        for _ in range(3):  # The last is a prepared launch.
            before = counters.read()
            out, stats = torch.ops.funcpar.attention(q, k, v, *options)
            between = counters.read()
            gradients = torch.ops.funcpar.attention_backward(grad, out, stats, q, k, v, *options)
            after = counters.read()
            assert (between.launches - before.launches, after.launches - between.launches) == (1, 2)
            assert all(x.transpose(1, 2).is_contiguous() for x in (out, *gradients))
    assert after.syncs == before.syncs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_uniform_draws_the_cpus_numbers(dtype):
    key, cols = random.key(3), torch.tensor([0, 5, 6, 12])
    assert torch.equal(uniform(key.cuda(), [7, 33], dtype, 1).cpu(), uniform(key, [7, 33], dtype, 1))
    on_gpu = uniform(key.cuda(), [7, 4], dtype, 1, None, cols.cuda())
    assert torch.equal(on_gpu.cpu(), uniform(key, [7, 4], dtype, 1, None, cols))


def test_uniform_is_one_launch(counters):
    key = random.key(3).cuda()
    with without_values():
        before = counters.read()
        uniform(key, [64, 1024], torch.float32, 1)
        assert counters.read().launches - before.launches == 1
