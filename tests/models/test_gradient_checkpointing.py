"""transformers' `gradient_checkpointing_enable`, with and without LoRA, in both interfaces."""

import collections
import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, shard, shard_module
from tests.captures import counting

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
MESH = Mesh(data=2)
IDS = torch.arange(32).view(4, 8) % 13
BATCH = {"input_ids": IDS, "labels": IDS, "use_cache": False}


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    )
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.train()


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def by_backward(model):
    model.zero_grad()
    model(**BATCH).loss.backward()
    return {name: p.grad for name, p in trained(model).items()}


@pytest.mark.parametrize(
    ("interface", "lora", "reentrant"),
    [
        ("module", True, True),
        ("func.grad", True, False),
        ("func.grad", False, True),
        ("autograd.grad", True, True),
    ],
)
def test_the_gradients_are_eagers_and_the_layers_run_again(interface, lora, reentrant):
    def loss(params):
        return torch.func.functional_call(model, params, (), BATCH).loss

    def by_autograd(params):
        return dict(zip(params, torch.autograd.grad(loss(params), list(params.values()))))

    model = llama(lora)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = by_backward(copy.deepcopy(model))
    if interface == "module":
        shard_module(model, MESH, (), BATCH)
        found, plan = by_backward(model), model.forward.plan()
    else:
        step = shard(torch.func.grad(loss) if interface == "func.grad" else by_autograd, MESH)
        params = {
            name: p.detach().requires_grad_(interface != "func.grad") for name, p in trained(model).items()
        }
        found, plan = step(params), step.plan(params)
    assert_close(funcpar.gather(found), expected)
    recomputed = collections.Counter(op.name for op in plan.events.ops if op.phase == "recompute")
    assert recomputed["rope_pair"] == 1
    assert recomputed["mm"] >= 6  # queries, keys, values, attention's output, the gate and up


def test_switching_it_on_and_off_captures_each_state_once():
    model = llama()
    expected = by_backward(copy.deepcopy(model))
    model.gradient_checkpointing_enable()
    with counting() as counts:
        shard_module(model, Mesh(data=1), (), BATCH)
        for is_on in [True, False] * 3:
            if is_on:
                model.gradient_checkpointing_enable()
            else:
                model.gradient_checkpointing_disable()
            assert_close(funcpar.gather(by_backward(model)), expected)
            assert (model.forward.plan(**BATCH).recomputation_time > 0) == is_on
    assert counts.captures.call_count == 2


def test_any_other_hook_counts_each_time_that_it_is_added():
    def double(module, args, output):
        output.mul_(2)

    def require_gradient(module, args, output):
        output.requires_grad_(True)

    layer, x = nn.Tanh(), torch.randn(4)
    sharded = shard(lambda x: layer(x).detach(), MESH)
    for hook in double, double, require_gradient, require_gradient, lambda module, args, output: -output:
        layer.register_forward_hook(hook)
        assert_close(sharded(x), layer(x))
