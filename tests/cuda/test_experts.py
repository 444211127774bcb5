"""Mixtures of experts on the Triton kernels: eager's answers, no wait for the card, and the plan's memory."""

import contextlib
import copy

import pytest
import torch

import funcpar
from funcpar import Mesh, P
from funcpar.ops.experts.layer import experts
from tests.mock_gpu.counters import on_mock
from tests.mock_gpu.values import without_values
from tests.models.mixtures import (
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


def test_a_step_split_by_experts_has_the_cpus_answer_and_never_waits():
    model, batch = mixture("gpt_oss"), token_batch(2, 3)
    expected = eager_answer(model, batch)
    params, batch = parameters(model.cuda()), {name: x.cuda() for name, x in batch.items()}
    in_specs = split_by_experts(model, "a"), P("a")
    step = funcpar.shard(loss_and_gradients(model), mesh_of(a=2, device="cuda"), in_specs=in_specs)
    step(params, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(params, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_answer(funcpar.gather(found), expected)
    assert step.plan(params, batch).fallbacks == () and expert_splits(step.plan(params, batch)) == {"e"}


def test_a_module_in_bfloat16():
    plain = mixture("mixtral", torch.bfloat16, num_experts_per_tok=4)
    batch = token_batch(2, 3, padded=True)
    expected = eager_answer(plain, batch)
    batch = {name: x.cuda() for name, x in batch.items()}
    model = funcpar.shard_module(copy.deepcopy(plain).cuda(), Mesh(a=1), (), batch)
    assert_same_answer(module_answer(model, batch), expected, 0.1)


def test_a_layer_takes_the_plans_memory_and_few_launches(counters):
    def gradients(x, ids, weights, up, down):
        return torch.func.vjp(lambda *args: experts(args[0], ids, *args[1:]), x, weights, up, down)[1](x)

    with without_values() if on_mock() else contextlib.nullcontext(), torch.device("cuda"):
        ids = torch.zeros(4096, 4, dtype=torch.int64)
        x, weights, up, down = (
            torch.empty(shape, dtype=torch.bfloat16)
            for shape in [(4096, 512), ids.shape, (16, 512, 512), (16, 512, 256)]
        )
        args, step = (x, ids, weights, up, down), funcpar.shard(gradients, Mesh(a=1))
        for _ in range(4):  # The last call replays the launches.
            torch.cuda.reset_peak_memory_stats()
            held, before = torch.cuda.memory_allocated(), counters.read()
            step(*args)
        counts, peak = counters.read() - before, torch.cuda.max_memory_allocated() - held
        assert peak + sum(each.nbytes for each in args) == pytest.approx(
            step.plan(*args).peak_memory, rel=0.02
        )
    assert (counts.launches, counts.syncs, counts.pageable_copies) == (6 + 8, 0, 0)
