"""A step that accumulates gradients goes through forward and backward once for each microbatch."""

import pytest
import torch
from torch.testing import assert_close

from funcpar import Mesh, P, shard
from funcpar.capture import capture
from funcpar.errors import PlanError
from funcpar.ir.graph import BACKWARD, FORWARD, UPDATE
from funcpar.ir.regions import commit_region, regions_of


def loss(weights, x):
    for weight in weights:
        x = torch.tanh(x @ weight).sin()
    return x.square().mean()


def step(weights, batches):
    total = torch.func.grad(loss)(weights, batches[0])
    for x in batches[1:]:
        total = [a + b for a, b in zip(total, torch.func.grad(loss)(weights, x))]
    return [weight - 0.1 * gradient for weight, gradient in zip(weights, total)]


def arguments(microbatches, layers=4, width=1024, rows=8192, **options):
    weights = [torch.randn(width, width, **options) / width**0.5 for _ in range(layers)]
    return weights, [torch.randn(rows, width, **options) for _ in range(microbatches)]


def fsdp_plan(microbatches, memory_limit=None):
    sharded = shard(
        step,
        Mesh(d=8, hardware="h100"),
        in_specs=P("d"),
        donate_argnums=0,
        memory_limit=memory_limit,
        microbatches=1,
    )
    return sharded.plan(*arguments(microbatches, device="meta"))


BATCH_BYTES = 8192 * 1024 * 4 // 8


def test_each_microbatch_has_regions_of_its_own():
    graph = capture(step, arguments(3, width=4, rows=2), {}).graph
    regions = regions_of(graph)
    assert [region.kind for region in regions] == [FORWARD, BACKWARD] * 3 + [UPDATE]
    assert [number for region in regions for number in region.nodes] == list(range(len(graph.nodes)))
    assert commit_region(graph) == regions[-1]


def test_more_microbatches_fit_in_the_limit_that_two_need():
    with pytest.raises(PlanError) as refusal:
        fsdp_plan(2, memory_limit=1)
    limit = refusal.value.peak + 2 * BATCH_BYTES
    assert fsdp_plan(4, limit).peak_memory <= limit


def test_gradients_of_several_microbatches_do_not_pile_up_in_one_bucket():
    three, four = fsdp_plan(3), fsdp_plan(4)
    gradients_of_one_microbatch = 4 * 1024 * 1024 * 4
    assert max(each.bytes for each in four.collectives) == gradients_of_one_microbatch
    assert four.peak_memory == three.peak_memory + BATCH_BYTES


def test_microbatches_under_the_tightest_limit_give_the_plain_result():
    weights, batches = arguments(2, layers=10, width=8, rows=256, dtype=torch.float64)
    mesh = Mesh(d=4)
    with pytest.raises(PlanError) as refusal:
        shard(step, mesh, in_specs=P("d"), memory_limit=1, microbatches=1).plan(weights, batches)
    sharded = shard(step, mesh, in_specs=P("d"), memory_limit=refusal.value.peak, microbatches=1)
    assert sharded.plan(weights, batches).recomputation_time > 0
    assert_close(sharded(weights, batches), step(weights, batches))
