"""What a plan says of each collective's cause, and of time and memory."""

import pytest
import torch
from torch import nn

from funcpar import Mesh, P, constrain, shard
from tests.report.plans import MESH, megatron


def causes(plan):
    return [(each, cause) for each in plan.events.collectives for cause in each.causes]


def test_a_reduction_is_due_to_the_matmul_that_left_partial_sums():
    found = [(each, cause) for each, cause in causes(megatron()) if "partial" in cause.source]
    forward = [cause for each, cause in found if each.phase == "forward"]
    assert [cause.site.module for cause in forward] == [f"Sequential.{i}.down" for i in range(6)]
    assert {(cause.site.type, cause.site.code, cause.reason) for cause in forward} == {
        ("Linear", "return self.down(hidden).tanh()", "mm leaves partial results")
    }
    assert forward[0].site.file == "tests/report/plans.py"
    # Wherever the plan sums a weight's gradient, the cause is the layer that made it.
    summed = {
        cause.tensor.partition(" for ")[2]: cause.site.module for each, cause in found if "data" in each.axes
    }
    assert summed == {
        f"{i}.{name}.weight": f"Sequential.{i}.{name}" for i in range(6) for name in ("up", "down")
    }


def test_any_other_collective_is_due_to_its_reader():
    def fn(weights, x):
        turned = weights["w"].t()
        return constrain(turned, P()), x

    args = {"w": torch.empty(8, 8)}, torch.empty(8)
    plan = shard(fn, MESH, in_specs=(P("model"), P("data")), out_specs=P()).plan(*args)
    found = {cause.tensor: cause for _, cause in causes(plan)}
    assert found['weights["w"]'].site.code == "return constrain(turned, P()), x"
    assert found["x"][1:6] == ("float32[8]", "P('data')", "replicated", 32, "the result has another layout")


def test_a_bucket_names_each_member():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5)))
    grad = torch.func.grad(lambda params, x: torch.func.functional_call(model, params, x).square().sum())
    params, x = dict(model.named_parameters()), torch.empty(2**22, 4, device="meta")
    with torch.no_grad():
        plan = shard(grad, Mesh(data=2, hardware="h100"), in_specs=(P(), P("data"))).plan(params, x)
    (bucket,) = plan.events.collectives
    assert sorted(cause.site.module for cause in bucket.causes) == [f"Sequential.{i}" for i in range(5)]
    assert plan.collectives == (("all_reduce", ("data",), 5 * 64),)


def test_the_course_adds_up_to_the_plans_figures():
    plan = megatron()
    work, transfers, memory, at_peak, _ = plan.events
    busy, waited = sum(each.end - each.start for each in work), sum(each.wait for each in transfers)
    assert busy + waited == pytest.approx(plan.time) and waited > 0
    assert max(size for _, size in memory) == sum(size for _, size in at_peak) == plan.peak_memory
    assert [time for time, _ in memory] == sorted(time for time, _ in memory)
    assert dict(at_peak)["params"] == 12 * 1024 * 4096 * 4 // 2


def test_closed_over_tensors_go_by_the_module_that_reads_them():
    plan = shard(
        nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2, bias=False)).requires_grad_(False), MESH
    ).plan(torch.empty(2, 4))
    found = sorted((each.name.split('"')[1].split()[0], each.type_text) for each in plan.closed_over)
    assert found == [("0", "float32[6, 4]"), ("0", "float32[6]"), ("1", "float32[2, 6]")]


def test_a_plan_with_a_backward_pass_names_its_gradients():
    def layer(weights, x):
        return x @ weights["w"]

    args = {"w": torch.empty(4, 4, requires_grad=True)}, torch.empty(2**22, 4, device="meta")
    plan = shard(layer, Mesh(data=2, hardware="h100"), in_specs=(P(), P("data"))).plan(*args)
    ((each, cause),) = causes(plan)
    assert (each.kind, cause.tensor, cause.site.code) == (
        "all_reduce",
        "gradient for w",
        'return x @ weights["w"]',
    )
    assert dict(plan.events.at_peak)["weights"] == 64
