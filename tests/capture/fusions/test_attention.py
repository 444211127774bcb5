import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from funcpar.capture import capture
from funcpar.core.hardware import PRESETS
from tests.attention import (
    BANDED,
    CAUSAL,
    NEAR_MISSES,
    PADDED,
    attention_calls,
    compared,
    has_square,
    operands,
    with_gradients,
)
from tests.models.zoo import Translator

MESH = Mesh(a=2)
BY_HEAD = (P(None, "a"),) * 3 + (None,)
BY_QUERY = P(None, None, "a"), P(), P(), P()
SIMPLE = CAUSAL | PADDED


@pytest.mark.parametrize("name", SIMPLE | NEAR_MISSES)
def test_a_mask_is_dropped_only_if_it_is_causal(name):
    fn, args = with_gradients((SIMPLE | NEAR_MISSES)[name]), operands()
    sharded = funcpar.shard(fn, MESH, in_specs=BY_HEAD)
    assert_close(sharded(*args), fn(*args))
    plan = sharded.plan(*args)
    assert [call.is_causal for call in attention_calls(plan)] == [name in SIMPLE] * 2
    assert has_square(plan, 11) == ("1 with a full mask" in str(plan)) == (name in NEAR_MISSES)
    assert [call.key.shape[1] for call in attention_calls(plan)] == [2, 2]


@pytest.mark.parametrize("spec", [BY_HEAD, BY_QUERY], ids=["by_head", "by_query"])
@pytest.mark.parametrize("name", BANDED)
def test_windows_and_documents_need_no_entry_for_each_query_and_key(name, spec):
    fn, args = with_gradients(BANDED[name]), operands()
    sharded = funcpar.shard(fn, MESH, in_specs=spec)
    assert_close(sharded(*args), fn(*args))
    assert not has_square(sharded.plan(*args), 11)
    assert [call.k.shape[1] for call in attention_calls(sharded.plan(*args))] == [2, 2]


@pytest.mark.parametrize("name", SIMPLE)
def test_a_mask_too_large_to_compute_is_understood(name):
    q = torch.empty(2, 4, 1 << 17, 16, device="meta")
    pad = torch.empty(2, 1 << 17, dtype=torch.bool, device="meta")
    mesh = Mesh(a=2, hardware="h100")
    assert not has_square(
        funcpar.shard(with_gradients(SIMPLE[name]), mesh).plan(q, q[:, :2], q[:, 2:], pad), 1 << 17
    )


@pytest.mark.parametrize("name", ["compared", "padded"])
def test_dropout_gives_what_it_would_with_the_mask_written_out(name):
    *tensors, pad = operands(dtype=torch.float64)
    found = []
    for make_mask, given in [(SIMPLE[name], pad), (lambda mask: mask, SIMPLE[name](pad))]:
        torch.manual_seed(1)
        sharded = funcpar.shard(with_gradients(make_mask, 0.3), MESH, in_specs=BY_HEAD)
        found.append(sharded(*tensors, given))
        assert has_square(sharded.plan(*tensors, given), 11) == (given is not pad)
    assert_close(*found)


def test_a_learned_mask_keeps_its_gradient():
    def fn(q):
        def loss(mask):
            return F.scaled_dot_product_attention(q, q, q, mask).sin().sum()

        return torch.func.grad(loss)(nn.Transformer.generate_square_subsequent_mask(11))

    q = operands()[0]
    assert_close(funcpar.shard(fn, MESH)(q), fn(q))


@pytest.mark.parametrize("use", ["changed", "differentiated"])
def test_repeated_heads_that_are_used_as_such_stay_repeated(use):
    def fn(q, k):
        with torch.enable_grad():
            keys = (k.detach().requires_grad_() * 1).repeat_interleave(2, 1)
            if use == "changed":
                keys[:, 0] *= 2
            out = F.scaled_dot_product_attention(q, keys, keys)
            return torch.autograd.grad(out.sum(), keys)[0] if use == "differentiated" else out.detach()

    q, k = operands()[:2]
    assert_close(funcpar.shard(fn, MESH)(q, k), fn(q, k))


def test_each_sample_keeps_its_own_padding_under_vmap():
    fn, (q, k, v, pad) = torch.vmap(with_gradients(PADDED["padded"])), operands()
    args = [x[:, None] for x in (q, k, v, pad)]
    assert_close(funcpar.shard(fn, MESH)(*args), fn(*args))


def test_a_causal_call_is_priced_at_half():
    hardware = dataclasses.replace(PRESETS["h100"], attention_ramp=0)

    def seconds(mask):
        q = torch.empty(8, 32, 8192, 128, dtype=torch.bfloat16, device="meta")
        attend = funcpar.shard(
            lambda q: F.scaled_dot_product_attention(q, q, q, mask(q)), Mesh(a=1, hardware=hardware)
        )
        return attend.plan(q).time

    assert seconds(lambda q: compared(q.mT)) == pytest.approx(seconds(lambda q: None) / 2, rel=0.01)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_transformers_decoder_is_causal_and_grouped(family, padded):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    batch = {"input_ids": torch.randint(50, (3, 11))} | (
        {"attention_mask": operands()[3].long()} if padded else {}
    )
    sharded = funcpar.shard_module(copy.deepcopy(model), MESH, (), batch)
    assert_close(sharded(**batch).logits, model(**batch).logits)
    calls = attention_calls(sharded.forward.plan())
    assert [(call.is_causal, call.key.shape[1]) for call in calls] == [(True, 2)] * 2
    assert not has_square(sharded.forward.plan(), 11)


def test_a_decoder_is_causal_at_a_batch_of_billions_of_tokens():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(**sizes))
        tokens = torch.zeros(1 << 20, 4096, dtype=torch.long)
    graph = capture(lambda tokens: model(tokens, use_cache=False).last_hidden_state, (tokens,), {}).graph
    assert [node.call.is_causal for node in graph.nodes if "attention" in node.call.op.name()] == [True]


def test_nn_transformer_takes_a_causal_mask_with_no_hint():
    model, args = Translator(0.0), (torch.randn(3, 7, 16), torch.randn(3, 11, 16), operands()[3])
    sharded = funcpar.shard_module(copy.deepcopy(model), MESH, args)
    assert_close(sharded(*args), model(*args))
    assert not has_square(sharded.forward.plan(), 11)


def test_dropout_inside_pytorchs_modules_is_the_same_on_every_mesh():
    model, args = Translator(0.1), (torch.randn(3, 7, 16), torch.randn(3, 11, 16), operands()[3])
    found = []
    for size in (1, 2):
        sharded = funcpar.shard_module(copy.deepcopy(model), Mesh(a=size), args, in_specs=P("a"))
        torch.manual_seed(1)
        found.append(sharded(*args))
    assert_close(*found)
    plan = sharded.forward.plan()
    assert plan.fallbacks == () and len(attention_calls(plan)) == 6
