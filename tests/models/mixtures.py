"""Tiny mixtures of experts from transformers, and what eager PyTorch gives for them."""

import copy
import random

import torch
import transformers

import funcpar
from funcpar import Mesh, P
from funcpar.core.turns import time_axis
from funcpar.ir.schedule import RunOp
from tests.layouts import eager_to_split

_COMMON = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "initializer_range": 0.3,
    "use_cache": False,
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
SIZES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 8, "head_dim": 8},
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 1.0},
    "deepseek_v3": {
        **_LATENT,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
    },
}


def mixture(kind, dtype=torch.float32, **options):
    """Returns the model with its balancing loss, and with biases that are not zero."""
    torch.manual_seed(0)
    balancing = {} if kind == "deepseek_v3" else {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.AutoConfig.for_model(kind, **_COMMON | SIZES[kind] | balancing | options)
    implementation = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.train()


def mesh_of(**axes):
    return Mesh(**axes, hardware=eager_to_split(random.Random(0)))


def token_batch(rows=4, length=5, padded=False):
    tokens = torch.randint(3, 37, (rows, length))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if padded:
        batch["attention_mask"] = (torch.arange(length) < length - torch.arange(rows)[:, None] % 3).long()
    return batch


def loss_and_gradients(model):
    """Returns a function of the parameters and a batch."""

    def loss(params, batch):
        return torch.func.functional_call(model, params, (), batch).loss

    return lambda params, batch: torch.func.grad_and_value(loss)(params, batch)[::-1]


def module_answer(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), funcpar.gather(
        {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    )


def eager_answer(model, batch):
    return module_answer(copy.deepcopy(model), batch)


def assert_same_answer(found, expected, tolerance=1e-4):
    (loss, gradients), (expected_loss, expected_gradients) = found, expected
    assert abs(loss.item() - expected_loss.item()) <= tolerance * expected_loss.item()
    for name, gradient in expected_gradients.items():
        error = (gradients[name].to(gradient.device) - gradient).norm()
        assert error <= tolerance * gradient.norm() + 1e-7, name


def split_by_experts(model, axes):
    """Returns specs that split the experts over these axes, and leave all other parameters to the search."""
    return {name: P(axes) if ".experts." in name else None for name, _ in model.named_parameters()}


def expert_splits(plan):
    """Returns the ways in which a plan splits the ops of experts, each as a factor for each axis."""
    tasks, found = plan.timeline.tasks, set()
    for run in (task.instruction for task in tasks.tasks if isinstance(task.instruction, RunOp)):
        if tasks.graph.nodes[run.node].call.op.name().startswith("funcpar::experts"):
            in_order = sorted((split.axis, factor) for factor, split in run.strategy.splits)
            found.add("".join(factor for axis, factor in in_order if axis != time_axis(tasks.settings.grid)))
    return found
