import pytest
import torch

from funcpar import Mesh, P, load_plan, shard


def plan_for(rows, specs=None, **axes):
    gradient = torch.func.grad(lambda w, x: (x @ w).tanh().square().mean())
    with torch.device("meta"):
        args = torch.empty(4096, 4096, dtype=torch.bfloat16), torch.empty(rows, 4096, dtype=torch.bfloat16)
    return shard(gradient, Mesh(hardware="h100", **axes), in_specs=specs).plan(*args)


@pytest.mark.parametrize("axes", [{"d": 1}, {"d": 8}, {"n": 2, "g": 8}, {"n": 16, "one": 1, "g": 8}])
def test_a_good_mesh_gets_no_advice(axes):
    plan = plan_for(1 << 22, **axes)
    assert plan.advice == "" and "advice" not in str(plan)


@pytest.mark.parametrize(
    ("axes", "axis", "remedy"),
    [
        ({"d": 16}, "d", "Mesh.auto(16), which is Mesh(hosts=2, devices=8)"),
        ({"data": 8, "model": 4}, "data", "Mesh.auto(32), which is Mesh(hosts=4, devices=8)"),
        ({"d": 12}, "d", "a multiple of 8 devices"),
    ],
)
def test_an_axis_that_straddles_nodes_is_named(axes, axis, remedy, tmp_path):
    plan = plan_for(1 << 22, **axes)
    assert plan.advice == f"The axis {axis!r} straddles the slow link between nodes of 8: try {remedy}."
    plan.save(tmp_path / "plan.json")
    assert f"advice            {plan.advice}" in str(load_plan(tmp_path / "plan.json"))


def test_devices_that_add_next_to_nothing_are_named():
    speedup = plan_for(256, d=1).time / (plan := plan_for(256, d=8)).time
    assert plan.advice.startswith(f"8 devices are predicted to be {speedup:.1f} times as fast as one")


def test_an_idle_axis_is_named():
    def fn(x):
        return x.cumsum(1).cumsum(2)  # only its first dimension can be split

    x = torch.empty(4, 1 << 14, 1 << 14, device="meta")
    plan = shard(fn, Mesh(a=4, b=2, hardware="h100"), in_specs=P("a"), out_specs=P("a")).plan(x)
    assert plan.advice.startswith("The axis 'b' splits next to none of the work")
