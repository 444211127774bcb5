"""Language models on the Triton kernels: eager's gradients, and nothing small between the matmuls."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import funcpar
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


def test_gemma_with_a_sliding_window():
    assert op_counts(trained("gemma3_text", None, sliding_window=4))["rms_norm_backward"] == 7
