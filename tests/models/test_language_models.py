"""transformers' language models get every norm, gate, rotation and loss fused, and keep eager's gradients."""

import copy
import random
from collections import Counter

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import funcpar
from funcpar import Mesh
from funcpar.ir.graph import RECOMPUTE
from tests.layouts import eager_to_split

SIZES = {
    "vocab_size": 37,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "initializer_range": 0.2,
    "use_cache": False,
}
T5 = {"d_model": 32, "d_ff": 24, "d_kv": 8, "num_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0}
NORMS = {"llama": 3, "qwen3": 5, "gemma2": 5, "gemma3_text": 7, "phi3": 3, "olmo2": 5, "t5": 7}


def tiny(kind):
    if kind == "t5":
        config = transformers.T5Config(
            vocab_size=37, **T5, num_heads=4, feed_forward_proj="gated-gelu", use_cache=False
        )
        return transformers.T5ForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES))


def sharded_like(plain, tolerance):
    """Returns the model's plan, once its loss and gradients have been compared with eager's."""
    tokens = torch.randint(3, 37, (3, 6))
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 8, -100)}
    model = funcpar.shard_module(
        copy.deepcopy(plain), Mesh(a=2, hardware=eager_to_split(random.Random(0))), (), batch
    )
    losses = [each(**batch).loss for each in (model, plain)]
    sum(losses).backward()
    assert_close(*losses, rtol=tolerance, atol=0)
    for found, expected in zip(model.parameters(), plain.parameters()):
        if expected.requires_grad:
            assert (found.grad - expected.grad).norm() <= tolerance * expected.grad.norm()
    return model.forward.plan()


def op_counts(plan):
    nodes = plan.timeline.tasks.graph.nodes
    return Counter(node.call.op.name().partition("::")[2].partition(".")[0] for node in nodes)


@pytest.mark.parametrize("kind", NORMS)
def test_every_norm_gate_rotation_and_loss_is_fused(kind):
    dtype, tolerance = (torch.bfloat16, 0.1) if kind in ("qwen3", "gemma2") else (torch.float32, 1e-4)
    plan = sharded_like(tiny(kind).to(dtype), tolerance)
    others = {"swiglu": 2} if kind == "t5" else {"swiglu": 1, "rope": 1}
    assert dict(plan.kernels) == {"rms_norm": NORMS[kind], "cross_entropy": 1, **others}
    assert not plan.fallbacks


def test_a_llama_block_has_nothing_but_fused_ops_between_its_matmuls():
    def with_layers(count):
        config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": count})
        return op_counts(sharded_like(transformers.LlamaForCausalLM(config).bfloat16(), 0.1))

    block = with_layers(2) - with_layers(1)
    views = {"view", "_unsafe_view", "t", "transpose", "unsqueeze"}
    assert {
        name: count for name, count in block.items() if name not in views and "attention" not in name
    } == {
        "mm": 18,
        "addmm": 3,
        "add_rms_norm": 2,
        "rms_norm_backward": 2,
        "rope_pair": 2,
        "swiglu": 1,
        "swiglu_backward": 1,
    }


def test_frozen_weights_get_no_gradient_under_lora():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    counts = op_counts(sharded_like(peft.get_peft_model(tiny("llama"), config), 1e-4))
    assert (counts["rms_norm_input_backward"], counts["rms_norm_backward"]) == (2, 0)


def test_a_whole_step_overwrites_its_logits_and_recomputes_fused_ops_before_matmuls():
    # Narrower matmuls are limited by memory, and so are as cheap to run again as the fused ops.
    widths = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 512}
    config = transformers.LlamaConfig(**SIZES | widths | {"num_hidden_layers": 2})
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(3, 37, (4, 32))
    params = {name: x.detach() for name, x in model.named_parameters()}
    step = torch.func.grad(
        lambda params: torch.func.functional_call(model, params, tokens, {"labels": tokens}).loss
    )
    free = funcpar.shard(step, Mesh(a=1)).plan(params)
    timeline = free.timeline
    assert (4 * 32, 37) in {timeline.tasks.meta(result).shape for result in timeline.ledger.overwrites}

    sharded = funcpar.shard(step, Mesh(a=1), memory_limit=int(0.93 * free.peak_memory))
    assert_close(sharded(params), step(params))
    nodes = sharded.plan(params).timeline.tasks.graph.nodes
    recomputed = {node.call.op.name() for node in nodes if node.phase == RECOMPUTE}
    assert "funcpar::swiglu" in recomputed and "aten::mm" not in recomputed
