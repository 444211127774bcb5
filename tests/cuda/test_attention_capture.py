"""What attention becomes on CUDA: which kernel it reaches, with what mask, and the numbers that it gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import funcpar
from funcpar import Mesh, P
from tests.attention import CAUSAL, PADDED, attention_calls, has_square, operands, with_gradients
from tests.rules.samples.attention import causal_cuda_samples, cuda_samples

MESH = Mesh(a=2)
FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)


def exactly(tree):
    return tree_map(lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), tree)


def test_every_strategy_of_cudas_attention_gives_the_whole_ops_numbers():
    for op, args in (*cuda_samples("cuda"), *causal_cuda_samples("cuda")):
        funcpar.check_rule(op, *args)


@pytest.mark.parametrize(
    ("name", "dtype", "backend", "kernel"),
    [
        ("compared", torch.bfloat16, FLASH, "flash"),
        ("filled_in_place", torch.float16, CUDNN, "cudnn"),
        ("triangle", torch.float32, EFFICIENT, "efficient"),
        ("padded", torch.float32, EFFICIENT, "efficient"),
        ("padded_by_adding", torch.bfloat16, EFFICIENT, "efficient"),
        ("padded", torch.float16, CUDNN, "cudnn" if torch.__version__ >= "2.14" else "attention"),
    ],
)
@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=["by_batch", "by_head"])
def test_a_causal_mask_reaches_the_kernel_as_a_flag(name, dtype, backend, kernel, spec):
    fn, args = with_gradients((CAUSAL | PADDED)[name]), operands(33, dtype, "cuda")
    sharded = funcpar.shard(fn, MESH, in_specs=(spec, spec, spec, None))
    with sdpa_kernel([backend, EFFICIENT], set_priority=True):
        found, plan = sharded(*args), sharded.plan(*args)
    tolerance = 30 * torch.finfo(dtype).eps
    assert_close(exactly(found), fn(*exactly(args)), rtol=tolerance, atol=tolerance)
    assert [kernel in call.op.name() and call.is_causal for call in attention_calls(plan)] == [True, True]
    assert not has_square(plan, 33) and plan.fallbacks == ()


@pytest.mark.parametrize("length", [33, 40])
@pytest.mark.parametrize("shape", [(4, 1, -1, -1), (4, 1, 1, -1), (1, 4, -1, -1), (-1, -1)])
def test_a_resharded_bias_stays_aligned(shape, length):
    def fn(q, bias):
        def loss(q, bias):
            return F.scaled_dot_product_attention(q, q, q, bias).sin().sum()

        return torch.func.grad(loss, (0, 1))(q, bias)

    q = torch.randn(4, 4, length, 16, device="cuda")
    bias = torch.randn([length if size < 0 else size for size in shape], device="cuda")
    sharded = funcpar.shard(fn, MESH, in_specs=(P(None, "a"), P("a")))
    assert_close(exactly(sharded(q, bias)), fn(*exactly((q, bias))), rtol=1e-4, atol=1e-4)
    assert [call.attn_bias.shape[-2] for call in attention_calls(sharded.plan(q, bias))] == [
        bias.shape[-2]
    ] * 2


def test_a_decoder_gets_flash_attention_with_grouped_heads_at_any_length():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        )
        tokens, model = torch.zeros(1, 1 << 17, dtype=torch.int64), model.bfloat16()
    with sdpa_kernel([FLASH, EFFICIENT]):
        plan = funcpar.shard_module(
            model, Mesh(a=2, device="cuda"), (tokens,), {"labels": tokens}
        ).forward.plan()
    calls = [("flash" in call.op.name(), call.is_causal, call.key.shape[1]) for call in attention_calls(plan)]
    assert calls == [(True, True, 2)] * 2 and not has_square(plan, 1 << 17)


def test_attention_with_dropout_inside_pytorchs_modules_is_split():
    layer, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), torch.randn(4, 9, 32)
    found = []
    for device, size in [("cpu", 1), ("cuda", 2)]:
        args = (x.to(device),)
        sharded = funcpar.shard_module(copy.deepcopy(layer).to(device), Mesh(a=size), args, in_specs=P("a"))
        torch.manual_seed(1)
        (out := sharded(*args)).sin().sum().backward()
        found.append(exactly([out, *(p.grad for p in sharded.parameters())]))
    assert_close(*found, rtol=1e-4, atol=1e-4)
    plan = sharded.forward.plan()
    assert plan.fallbacks == () and [call.op.namespace for call in attention_calls(plan)] == ["funcpar"] * 2
