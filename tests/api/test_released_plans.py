"""Plans that funcpar 0.1 wrote serve the same functions, although those now capture as other graphs."""

import json

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, load_plan, shard, shard_module
from funcpar.api.planning import search
from funcpar.ir.graph import CAPTURE_REVISION
from funcpar.planner.plan import plan as plan_file
from tests import released_plans
from tests.released_plans import FOLDER, MESH


def rewritten(path, folder, **fields):
    """The plan in this file, with other values in some fields."""
    body = json.loads(path.read_text())
    header = {key: body.pop(key) for key in ("format", "version", "checksum")}
    body |= fields
    (folder / "plan.json").write_text(json.dumps(header | {"checksum": plan_file._checksum(body)} | body))
    return load_plan(folder / "plan.json")


def seeded(fn, *args):
    torch.manual_seed(1)
    return fn(*args)


def mlp(weights, x):
    return torch.relu(x @ weights[0]) @ weights[1]


def mlp_arguments(rows=8):
    return (torch.randn(512, 64) / 16, torch.randn(64, 512) / 8), torch.randn(rows, 512)


MLP = FOLDER.parent / "plan_v1.json"


@pytest.mark.parametrize("name", ["decoder", "attention_with_dropout", "autocast_step"])
def test_a_released_plan_keeps_its_layouts(name, tmp_path):
    fn, args = getattr(released_plans, name)()
    released = load_plan(FOLDER / f"{name}.json")
    following = shard(fn, MESH, plan=released)
    plan = following.plan(*args)
    assert (plan.in_specs, plan.out_specs) == (released.in_specs, released.out_specs)
    # Dropout's mask is the same on every mesh, but is not PyTorch's.
    expected = seeded(shard(fn, Mesh(data=1)) if "dropout" in name else fn, *args)
    assert_close(seeded(following, *args), expected, rtol=1e-4, atol=1e-3 if "autocast" in name else 1e-5)

    plan.save(tmp_path / "new.json")
    assert load_plan(tmp_path / "new.json").saved_schedule.revision == CAPTURE_REVISION
    released.save(tmp_path / "old.json")
    assert load_plan(tmp_path / "old.json").saved_schedule.revision == 1


def test_a_released_plan_of_a_module_keeps_its_layouts_and_its_backward_pass():
    released, gradients = load_plan(FOLDER / "encoder_layer.json"), []
    for mesh, plan in ((Mesh(data=1), None), (MESH, released)):
        layer, args = seeded(released_plans.encoder_layer)
        shard_module(layer, mesh, args, plan=plan)
        (seeded(layer, *args) * args[0]).sum().backward()
        gradients.append([p.grad for p in layer.parameters()])
    assert layer.forward.plan().in_specs == released.in_specs
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_released_plan_serves_a_module_whose_stores_are_now_delivered(tmp_path):
    released = load_plan(FOLDER / "router.json")
    (plain, args), (router, _) = seeded(released_plans.router), seeded(released_plans.router)
    shard_module(router, MESH, args, plan=released)
    plan = router.forward.plan()
    assert (plan.in_specs, plan.out_specs) == (released.in_specs, released.out_specs)
    outcomes = []
    for each in router, plain:
        (each(*args).square().sum() + each.balance).backward()
        outcomes.append([each.balance, each.load, each.gradients, each.gate.weight.grad])
    assert_close(*outcomes)

    plan.save(tmp_path / "new.json")
    again = shard_module(released_plans.Router(), MESH, args, plan=load_plan(tmp_path / "new.json"))
    assert again.forward.plan().collectives == plan.collectives

    other = released_plans.Router()
    other.gate.register_forward_hook(lambda module, args, scores: scores.tanh())
    with pytest.raises(funcpar.Error, match="another graph: the function did not have the line"):
        shard_module(other, MESH, args, plan=released)


def test_a_released_plan_whose_graph_is_the_same_is_followed_without_a_search(monkeypatch):
    monkeypatch.setattr(search, "search", None)
    assert (
        shard(mlp, MESH, plan=load_plan(MLP)).plan(*mlp_arguments()).collectives == load_plan(MLP).collectives
    )


def test_a_released_plan_for_something_else_is_refused():
    def other_op(weights, x):
        return torch.tanh(x @ weights[0]) @ weights[1]

    def fewer_ops(weights, x):
        return x @ weights[0] @ weights[1]

    def same_ops(weights, x):
        return torch.relu(x @ weights[1].T) @ weights[0].T

    for fn in (other_op, fewer_ops, same_ops):
        with pytest.raises(funcpar.Error, match=f"another graph: it was made for mlp.*{fn.__name__}"):
            shard(fn, MESH, plan=load_plan(MLP))(*mlp_arguments())
        fn.__name__ = "mlp"
        with pytest.raises(funcpar.Error, match="another graph: the function did not have the line `return"):
            shard(fn, MESH, plan=load_plan(MLP))(*mlp_arguments())
    for fn, given, options, words in [
        (mlp, mlp_arguments(16), {}, r"x is float32\[16, 512\], but was"),
        (lambda *args: mlp(*args)[:4], mlp_arguments(), {}, r"result is float32\[4, 512\], but was"),
        (lambda *args: (mlp(*args), args[1]), mlp_arguments(), {}, "number of its arguments or results"),
        (mlp, mlp_arguments(), {"in_specs": (None, P())}, "specs ask for"),
        (mlp, mlp_arguments(), {"memory_limit": "1kB"}, "No plan fits"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            shard(fn, MESH, plan=load_plan(MLP), **options)(*given)


def test_only_a_plan_of_another_revision_may_have_another_fingerprint(tmp_path):
    args = mlp_arguments()
    shard(mlp, MESH).plan(*args).save(today := tmp_path / "today.json")
    with pytest.raises(funcpar.Error, match="another graph"):
        shard(mlp, MESH, plan=rewritten(today, tmp_path, graph="0"))(*args)
    for revision in (CAPTURE_REVISION - 1, CAPTURE_REVISION + 1):
        plan = rewritten(today, tmp_path, graph="0", capture=revision)
        assert_close(shard(mlp, MESH, plan=plan)(*args), mlp(*args), rtol=1e-4, atol=1e-4)


def test_a_released_plans_memory_limit_gives_way(tmp_path):
    fn, args = released_plans.autocast_step()
    path = FOLDER / "autocast_step.json"

    def limit_with(plan, **options):
        return shard(fn, MESH, plan=plan, **options).plan(*args).memory_limit

    default = limit_with(None)
    assert load_plan(path).memory_limit == 80 << 30 > default == limit_with(load_plan(path))
    assert limit_with(rewritten(path, tmp_path, memory_limit=10**6)) == 10**6
    with pytest.warns(UserWarning, match="no longer fit in its memory limit of 100 B"):
        assert limit_with(rewritten(path, tmp_path, memory_limit=100)) == default
    # Its peak is that of another graph, and says nothing of this one's.
    assert limit_with(rewritten(path, tmp_path, peak_memory=10**9), memory_limit=10**6) == 10**6


def test_version_2_of_plan_files_opens_and_runs():
    fn, args = released_plans.autocast_step()
    plan = load_plan(FOLDER.parent / "plan_v2.json")
    following = shard(fn, MESH, plan=plan)
    assert following.plan(*args).saved_schedule.reduce_dtype == torch.float64
    assert following.plan(*args).in_specs == plan.in_specs == ([P("data"), P("data")], P("data"))
    assert_close(following(*args), fn(*args), rtol=1e-4, atol=1e-3)
