"""Language models on the Triton kernels: eager's gradients, and nothing small between the matmuls."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import funcpar
from tests.mock_gpu.counters import on_mock
from tests.mock_gpu.values import without_values
from tests.models.test_language_models import SIZES, op_counts

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def trained(kind, autocast, **sizes):
    """Returns the model's plan, once its loss and gradients have been compared with eager's."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config).cuda()
    tokens = torch.randint(3, 37, (2, 6)).cuda()
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        model = funcpar.shard_module(copy.deepcopy(plain), funcpar.Mesh(a=1), (), batch)
        losses = [each(**batch).loss for each in (model, plain)]
    sum(losses).backward()
    tolerance = 0.1 if autocast else 1e-4
    assert_close(*losses, rtol=tolerance / 10, atol=0)
    for found, expected in zip(model.parameters(), plain.parameters()):
        assert (found.grad - expected.grad).norm() <= tolerance * expected.grad.norm()
    return model.forward.plan()


def casts_around_norms(plan):
    """The casts of a norm's result, and of the gradient that its backward pass reads."""
    makers, found = {}, []
    for node in plan.timeline.tasks.graph.nodes:
        name = node.call.op.name()
        source = makers.get(node.operands[0], "") if node.operands else ""
        makers |= dict.fromkeys(node.results, source if node.is_view else name)
        if (source.endswith("_norm") and "_to_copy" in name) or (
            "_to_copy" in source and "norm_backward" in name
        ):
            found.append((source, name))
    return found


@pytest.mark.parametrize(
    ("kind", "autocast", "sizes"),
    [("llama", torch.bfloat16, {}), ("gpt2", torch.float16, NO_DROPOUT)],
    ids=str,
)
def test_under_autocast_a_norm_needs_no_casts_and_the_mask_is_converted_once(kind, autocast, sizes):
    plan = trained(kind, autocast, num_hidden_layers=2, **sizes)
    assert casts_around_norms(plan) == []
    assert op_counts(plan)["where"] == 1
    if autocast == torch.bfloat16:  # The adds that join the gradients of a block's inputs are in its matmuls.
        assert op_counts(plan)["addmm"] == 6


def test_gemma_with_a_sliding_window():
    counts = op_counts(trained("gemma3_text", None, sliding_window=4, num_key_value_heads=1))
    assert (counts["rms_norm_backward"], counts["rope_pair"], counts["rope"]) == (7, 2, 0)


def test_logits_that_the_caller_holds_are_not_copied_for_backward():
    def model(x):
        logits = x * 2
        return torch.nn.functional.cross_entropy(logits.float(), target), logits

    def allocated_in_backward(keeps_logits):
        loss, logits = sharded(x)
        if not keeps_logits:
            del logits
        torch.cuda.reset_accumulated_memory_stats()
        torch.autograd.grad(loss, x)
        return torch.cuda.memory_stats()["allocated_bytes.all.allocated"]

    with without_values() if on_mock() else contextlib.nullcontext():
        x = torch.empty(64, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        target = torch.zeros(64, dtype=torch.int64, device="cuda")
        sharded = funcpar.shard(model, funcpar.Mesh(a=1))
        allocated_in_backward(False)
        assert allocated_in_backward(True) == allocated_in_backward(False) >= x.nbytes


def test_microbatches_give_the_same_gradients_and_never_wait_for_the_card():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **SIZES))
    model, tokens = model.cuda(), torch.randint(3, 37, (3, 6)).cuda()

    def loss(tokens):
        return model(tokens, torch.ones_like(tokens), labels=tokens, use_cache=False).loss

    def gradients(function):
        return torch.autograd.grad(0.5 * function(tokens), list(model.parameters()))

    sharded = funcpar.shard(loss, funcpar.Mesh(a=1), microbatches=2)
    assert_close(gradients(sharded), gradients(loss), rtol=1e-4, atol=1e-6)
    assert len(sharded.plan(tokens).events.loops) == 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients(sharded)
    finally:
        torch.cuda.set_sync_debug_mode("default")
