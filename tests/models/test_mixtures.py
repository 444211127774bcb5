"""transformers' mixtures of experts, unmodified, give eager's losses and gradients however they are split."""

import copy

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from tests.models.mixtures import (
    SIZES,
    assert_same_answer,
    eager_answer,
    expert_splits,
    loss_and_gradients,
    mesh_of,
    mixture,
    module_answer,
    split_by_experts,
    token_batch,
)
from tests.models.training import parameters
from tests.ranks import run_on_ranks


def checked_step(model, mesh, batch, tolerance=1e-4, **options):
    """Returns the plan of a whole step, once its answer has been compared with eager's."""
    step, params = funcpar.shard(loss_and_gradients(model), mesh, **options), parameters(model)
    assert_same_answer(funcpar.gather(step(params, batch)), eager_answer(model, batch), tolerance)
    plan = step.plan(params, batch)
    assert plan.fallbacks == () and plan.kernels["experts"] == model.config.num_hidden_layers
    return plan


@pytest.mark.parametrize("kind", SIZES)
def test_a_whole_step_in_float32(kind):
    model, batch = mixture(kind), token_batch(padded=kind in ("olmoe", "gpt_oss"))
    plan = checked_step(model, mesh_of(a=2), batch, in_specs=(split_by_experts(model, "a"), P("a")))
    assert expert_splits(plan) == {"e"}


@pytest.mark.parametrize("kind", SIZES)
def test_a_module_in_bfloat16(kind):
    """Each token takes all experts, since in 16 bits rounding decides many a close choice."""
    count = mixture(kind).model.layers[0].mlp.experts.num_experts
    plain = mixture(kind, torch.bfloat16, num_experts_per_tok=count, topk_group=2)
    batch = token_batch(2, 3)
    model = funcpar.shard_module(copy.deepcopy(plain), mesh_of(a=2), (), batch)
    assert_same_answer(module_answer(model, batch), eager_answer(plain, batch), 0.1)
    assert model.forward.plan().fallbacks == () and model.forward.plan().kernels["experts"] == 1


def test_a_mesh_of_two_axes_with_the_loop_over_experts_in_float64():
    model = mixture("mixtral", torch.float64)
    # The model's norms and its router round to float32.
    plan = checked_step(model, mesh_of(a=2, b=2), token_batch(), 1e-5, in_specs=(None, P(("a", "b"))))
    assert all(len(splits) == 2 for splits in expert_splits(plan))


def on_real_ranks(ranks):
    """Three ranks hold 2, 2 and 0 of the experts. All tokens choose the first two, so one rank works."""
    batch, mesh = token_batch(5, 3, padded=True), mesh_of(a=ranks)
    if ranks == 3:
        model = mixture("gpt_oss")
        model.model.layers[0].mlp.router.bias.data[:2] += 20
        return expert_splits(
            checked_step(model, mesh, batch, in_specs=(split_by_experts(model, "a"), P("a")))
        )
    plain = mixture("qwen3_moe")
    model = funcpar.shard_module(
        copy.deepcopy(plain), mesh, (), batch, param_specs=split_by_experts(plain, "a")
    )
    assert_same_answer(module_answer(model, batch), eager_answer(plain, batch))
    return expert_splits(model.forward.plan())


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_real_ranks(ranks):
    assert run_on_ranks(ranks, on_real_ranks, ranks) == [{"e"}] * ranks


def test_one_plan_serves_batches_of_any_size(counts):
    model = mixture("mixtral")
    params = parameters(model)
    step = funcpar.shard(
        loss_and_gradients(model), mesh_of(a=2), in_specs=(split_by_experts(model, "a"), P("a"))
    )
    work = []
    for shape in (4, 5), (6, 7), (3, 11), (5, 4):
        batch = token_batch(*shape)
        assert_same_answer(funcpar.gather(step(params, batch)), eager_answer(model, batch))
        work.append((counts.captures.call_count, counts.searches.call_count))
    assert work[1] == work[-1]


@pytest.mark.parametrize("balances", [False, True])
def test_microbatches(balances):
    model = mixture("mixtral", output_router_logits=balances)
    options = {"in_specs": (split_by_experts(model, "a"), P("a")), "microbatches": 2}
    plan = checked_step(model, mesh_of(a=2), token_batch(), **options)
    assert plan.microbatches == 2 and expert_splits(plan) == {"e"}


def test_a_plan_that_recomputes_the_experts_keeps_the_routers_choice():
    model, batch, mesh = mixture("mixtral", num_hidden_layers=3), token_batch(8, 32), Mesh(a=1)
    with pytest.raises(funcpar.Error, match="No plan fits") as refusal:
        checked_step(model, mesh, batch, memory_limit=1, microbatches=1)
    plan = checked_step(model, mesh, batch, memory_limit=refusal.value.peak, microbatches=1)
    recomputed = {op.name for op in plan.events.ops if op.phase == "recompute"}
    assert "experts" in recomputed and "topk" not in recomputed


def test_gradient_checkpointing_with_frozen_experts_under_autocast():
    plain, batch = mixture("olmoe"), token_batch(2, 3)
    plain.gradient_checkpointing_enable()
    plain.model.layers[0].mlp.experts.requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        model = funcpar.shard_module(copy.deepcopy(plain), mesh_of(a=2), (), batch)
        assert_same_answer(module_answer(model, batch), eager_answer(plain, batch), 0.1)
    calls = [node.call for node in model.forward.plan().timeline.tasks.graph.nodes]
    # transformers' grouped matmul keeps the weights' dtype under autocast.
    assert [(call.op.name(), call.x.dtype) for call in calls if "experts" in call.op.name()] == [
        ("funcpar::experts", torch.float32),
        ("funcpar::experts", torch.float32),
        ("funcpar::experts_input_backward", torch.float32),
    ]


def test_a_change_to_a_layer_of_experts_is_seen(counts):
    block, x = mixture("gpt_oss").model.layers[0].mlp, torch.randn(2, 3, 16)
    sharded = funcpar.shard(block, Mesh(a=1))
    changes = {"limit": 0.1, "down_proj": torch.nn.Parameter(torch.randn(4, 8, 16)), "has_bias": False}
    for name, value in changes.items():
        sharded(x)
        setattr(block.experts, name, value)
        assert_close(sharded(x), block(x))
    assert counts.captures.call_count == 3  # A new weight needs none.


def test_a_profile_counts_only_the_chosen_experts():
    block = mixture("mixtral").model.layers[0].mlp.requires_grad_(False)
    ids, weights = torch.zeros(100, 2, dtype=torch.int64), torch.ones(100, 2)
    flops = funcpar.profile(block.experts, torch.randn(100, 16), ids, weights).flops
    assert flops.forward == pytest.approx(100 * 2 * (2 * 3 * 16 * 8), rel=0.1)
