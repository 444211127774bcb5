"""Libraries that keep state in Python, unmodified."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import funcpar
from funcpar import Mesh
from tests.captures import counting
from tests.ranks import run_on_ranks


def lora_model(dtype):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    model.add_adapter("other", lora)
    return model.to(dtype)


def dpo_losses(model, tokens):
    """The first half of the sequences is preferred to the second."""

    def margins():
        logits = model(input_ids=tokens).logits[:, :-1].float()
        chosen, rejected = (-F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")).sum(1).chunk(2)
        return chosen - rejected

    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(4):
        with torch.no_grad(), model.disable_adapter():
            reference = margins()
        (loss := -F.logsigmoid(margins() - reference).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, margins


def check_dpo(dtype, tolerance):
    eager, model = lora_model(dtype), lora_model(dtype)
    tokens = torch.randint(32, (4, 6))
    expected, eager_margins = dpo_losses(eager, tokens)
    with counting() as counts:
        funcpar.shard_module(
            model, Mesh(devices=2), (), {"input_ids": tokens}, param_specs=funcpar.P("devices")
        )
        losses, margins = dpo_losses(model, tokens)
    assert_close(losses, expected, rtol=tolerance, atol=0)
    assert (
        losses[-1] < losses[0] - 0.02 and counts.searches.call_count <= 2 and counts.captures.call_count <= 4
    )
    for change in (
        lambda m: m.set_adapter("other"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
    ):
        change(eager), change(model)
        assert_close(margins(), eager_margins(), rtol=tolerance, atol=tolerance)


def test_a_dpo_step_through_disable_adapter_has_one_devices_loss():
    check_dpo(torch.bfloat16, 0.05)
    run_on_ranks(2, check_dpo, torch.float32, 1e-4)


def test_hidden_states_that_transformers_collects_by_hooks():
    eager = lora_model(torch.float64).get_base_model()
    tokens, model = torch.randint(32, (4, 6)), copy.deepcopy(eager)
    funcpar.shard_module(model, Mesh(devices=2), (tokens,))
    for wanted in (True, False, True, True):
        found, expected = (each(tokens, output_hidden_states=wanted) for each in (model, eager))
        assert_close((found.logits, found.hidden_states), (expected.logits, expected.hidden_states))


@pytest.mark.filterwarnings("ignore:.*captured again")
def test_spec_augment_draws_new_masks():
    no_dropout = dict.fromkeys(
        ["hidden_dropout", "activation_dropout", "attention_dropout", "layerdrop"], 0.0
    )
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **no_dropout,
    )
    eager, audio = transformers.Wav2Vec2Model(config).double(), torch.randn(2, 256, dtype=torch.float64)
    model = funcpar.shard_module(copy.deepcopy(eager), Mesh(devices=2), (audio,))
    results = []
    for each in (eager, model):
        np.random.seed(0)
        results.append([each(audio).last_hidden_state for _ in range(2)])
    assert_close(*results)
    assert not torch.allclose(*results[1])
