import copy
import dataclasses
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Hardware, Mesh, P, Strided, load_plan, shard
from funcpar.api.cache import traces
from funcpar.api.planning import search
from funcpar.api.tracing.target import Target
from funcpar.planner.plan import plan as plan_file
from tests.ranks import run_on_ranks

FIXTURES = Path(__file__).parents[2] / "fixtures"
MESH = Mesh(data=2, model=2, hardware="h100")
SPECS = {"up": P(None, Strided("model", 1, 4)), "down": P("model", free="data")}, P("data")


def step(params, x, rate=0.1):
    def loss(params):
        h = x
        for _ in range(6):
            h = torch.tanh(h @ params["up"]) @ params["down"]
        return h.sum()

    grads, value = torch.func.grad_and_value(loss)(params)
    return {name: p - rate * grads[name] for name, p in params.items()}, value


def arguments(rows=512):
    torch.manual_seed(0)
    return {"up": torch.randn(8, 20) / 4, "down": torch.randn(20, 8) / 4}, torch.randn(rows, 8)


def make_plan(mesh=MESH):
    """It has an uneven layout that no DTensor can hold, and recomputes."""
    plan = shard(step, mesh, in_specs=SPECS, memory_limit="85kB").plan(*arguments())
    assert plan.saved_schedule.boundary_constraints and "recomputation" in str(plan)
    return plan


def refuse(request):
    raise AssertionError("searched")


@pytest.fixture
def saved(tmp_path):
    make_plan().save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_a_loaded_plan_says_the_same_and_skips_the_search(saved, monkeypatch):
    plan, loaded = make_plan(), load_plan(saved)
    monkeypatch.setattr(search, "search", refuse)
    following = [shard(step, MESH, plan=loaded), shard(step, MESH, plan=plan, in_specs=SPECS)]
    for other in (loaded, *(each.plan(*arguments()) for each in following)):
        for name in (
            "time",
            "peak_memory",
            "gap",
            "in_specs",
            "out_specs",
            "collectives",
            "kernels",
            "fallbacks",
        ):
            assert getattr(other, name) == getattr(plan, name), name
        assert str(other) == str(plan)
    assert_close(following[0](*arguments()), step(*arguments()), rtol=1e-4, atol=1e-3)
    loaded.save(saved.with_name("again.json"))
    assert saved.with_name("again.json").read_text() == saved.read_text()


def two_steps_from(path):
    search.search, (params, x) = refuse, arguments()
    following = shard(step, Mesh(data=2, model=2), plan=load_plan(path))
    found = following(following(params, x, 0.1)[0], x)[1], funcpar.gather(following(params, x)[0])
    assert_close(found[1], step(params, x)[0], rtol=1e-4, atol=1e-3)
    assert_close(found[0], step(found[1], x)[1], rtol=1e-4, atol=1e-2)


def test_a_plan_from_one_process_runs_on_real_ranks(saved):
    run_on_ranks(4, two_steps_from, str(saved))


def test_version_1_of_plan_files_opens_and_runs():
    plan = load_plan(FIXTURES / "plan_v1.json")
    assert plan.in_specs == ((P(None, "model"), P("model")), P("data")) and plan.out_specs == P("data")
    assert plan.collectives == (("all_reduce", ("model",), 4 * 512 * 4),) and plan.gap == 0
    assert "Plan for mlp on Mesh(data=2, model=2), h100" in str(plan)

    def mlp(weights, x):
        return torch.relu(x @ weights[0]) @ weights[1]

    weights, x = (torch.randn(512, 64) / 16, torch.randn(64, 512) / 8), torch.randn(8, 512)
    assert_close(shard(mlp, MESH, plan=plan)(weights, x), mlp(weights, x), rtol=1e-4, atol=1e-4)


def test_a_plan_made_on_another_device_keeps_its_boundary(saved, monkeypatch):
    meta = torch.device("meta")
    monkeypatch.setattr(traces, "target_of", lambda *_: Target(meta, meta))
    plan = shard(step, MESH, plan=load_plan(saved)).plan(*arguments())
    assert (
        plan.saved_schedule.device == "meta"
        and plan.in_specs == load_plan(saved).in_specs
        and plan.peak_memory <= 85_000
    )
    with pytest.raises(funcpar.Error, match="another graph"):
        shard(step, MESH, plan=load_plan(saved)).plan(*arguments(), 0.2)


def test_a_plan_for_something_else_is_refused(saved):
    plan = load_plan(saved)
    for call, words in [
        (
            lambda: shard(step, MESH, plan=plan)(*arguments(64)),
            r"another graph: x is float32\[64, 8\], but was",
        ),
        (lambda: shard(step, MESH, plan=plan)(*arguments(), 0.2), "another graph"),
        (lambda: shard(lambda params, x: x, MESH, plan=plan)(*arguments()), "another graph"),
        (lambda: shard(step, Mesh(model=2, data=2), plan=plan), "another mesh"),
        (lambda: shard(step, Mesh(data=4, model=2), plan=plan), "another mesh"),
        (lambda: shard(step, MESH, plan=plan, memory_limit="1kB"), "memory_limit is"),
        (lambda: shard(step, MESH, plan=plan, in_specs=(None, P()))(*arguments()), "specs ask for P"),
        (lambda: shard(step, MESH, plan=str(saved)), "load_plan"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            call()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[]", "not a plan file"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3, which is newer.*Upgrade"),
        (lambda text: text.replace('"version": 2', '"version": "2"'), "whole"),
        (lambda text: text.replace('"all_reduce"', '"slice"'), "damaged"),
        (lambda text: text.replace('"checksum"', '"sum"'), "damaged"),
    ],
)
def test_a_bad_plan_file_is_a_clear_error(saved, spoil, words):
    saved.write_text(spoil(saved.read_text()))
    with pytest.raises(funcpar.Error, match=words):
        load_plan(saved)


@pytest.mark.parametrize(
    "edit",
    [
        lambda body: body["instructions"].remove(
            next(each for each in body["instructions"] if each[0] == "all_reduce")
        ),
        lambda body: next(each for each in body["instructions"] if each[0] == "all_reduce").__setitem__(
            0, "keep_on_first"
        ),
        lambda body: [each[2].reverse() for each in body["instructions"] if each[0] == "run"],
        lambda body: body["recomputed"].append(10**6),
        lambda body: body["inputs"].pop(),
    ],
)
def test_a_schedule_that_breaks_the_rules_never_runs(saved, edit):
    body = json.loads(saved.read_text())
    header = {key: body.pop(key) for key in ("format", "version", "checksum")}
    edit(body)
    saved.write_text(json.dumps(header | {"checksum": plan_file._checksum(body)} | body))
    with pytest.raises(funcpar.Error, match="Make a new plan"):
        shard(step, MESH, plan=load_plan(saved))(*arguments())


def test_reformatting_does_no_harm_and_a_failed_save_loses_nothing(saved, monkeypatch):
    plan = load_plan(saved)
    saved.write_text(
        json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True), "utf-16", newline="\r\n"
    )
    with monkeypatch.context() as patch, pytest.raises(funcpar.Error, match="No space left"):
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        plan.save(saved)
    assert str(load_plan(saved)) == str(plan) and list(saved.parent.iterdir()) == [saved]
    with pytest.raises(FileNotFoundError, match="Check the path"):
        load_plan(saved.with_name("missing.json"))
    os.truncate(saved, plan_file.MAX_FILE_BYTES + 1)
    with pytest.raises(funcpar.Error, match="over 256 MiB"):
        load_plan(saved)


def test_version_1_of_hardware_files_opens(tmp_path):
    hardware = Mesh(a=8, hardware=FIXTURES / "hardware_v1.json").hardware
    assert (hardware.name, hardware.memory, hardware.node_size, hardware.link_bandwidth) == (
        "workstation",
        48 * 10**9,
        4,
        25e9,
    )
    hardware.save(tmp_path / "copy.json")
    assert Mesh(a=8, hardware=str(tmp_path / "copy.json")).hardware == hardware


def test_version_2_of_hardware_files_opens():
    hardware = Hardware.load(FIXTURES / "hardware_v2.json")
    assert (hardware.name, hardware.basis, hardware.adapters, hardware.tile) == ("ours", "measured", 4, 64)
    assert (hardware.flops_tf32, hardware.host_time, hardware.link_ramp) == (494.7e12, 12e-6, 19e-6)


def changed_h100(tmp_path, version):
    fields = f'"format": "funcpar-hardware", "version": {version}, "base": "H100", "memory": "94 GiB"'
    (tmp_path / "h.json").write_text(f"{{{fields}}}", "utf-8-sig")
    return Hardware.load(tmp_path / "h.json")


def test_a_hardware_file_may_change_a_preset(tmp_path):
    expected = dataclasses.replace(MESH.hardware, memory=94 << 30, source="", basis="assumed")
    assert changed_h100(tmp_path, 2) == expected


def test_a_base_in_version_1_is_the_preset_of_that_release(tmp_path):
    assert changed_h100(tmp_path, 1) == Hardware(
        name="h100",
        memory=94 << 30,
        flops_16=989.4e12,
        flops_32=66.9e12,
        flops_64=66.9e12,
        memory_bandwidth=3.35e12,
        launch=5e-6,
        node_size=8,
        link_bandwidth=450e9,
        link_latency=8e-6,
        network_bandwidth=50e9,
        network_latency=2e-5,
        overlap=0.8,
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ('"name": "x"', "lacks memory, flops_16"),
        ('"base": "h100", "link_bandwith": 1', "Did you mean 'link_bandwidth'"),
        ('"base": "h100", "": 1', "the unknown field ''"),
        ('"base": "h100", "launch": "5 us"', "launch must be a positive number"),
        ('"base": "h100", "launch": NaN', "launch must be a positive number"),
        ('"base": "h100", "node_size": 2.5', "whole number"),
        ('"base": "h100", "memory": "80 Q"', "cannot read the unit 'Q'"),
        ('"base": "h100", "launch": 1, "launch": 2', "'launch' twice"),
        ('"base": "h1000"', "The presets are"),
        ('"base": "h100",', "line 1 column"),
    ],
)
def test_a_bad_hardware_file_is_a_clear_error(tmp_path, fields, words):
    (tmp_path / "h.json").write_text(f'{{"format": "funcpar-hardware", "version": 1, {fields}}}')
    with pytest.raises(funcpar.Error, match=words):
        Mesh(a=2, hardware=tmp_path / "h.json")


def test_a_plan_is_pickled_with_what_its_file_holds_and_copied_whole():
    x = torch.arange(8.0)
    plan = shard(torch.sin, MESH).plan(x)
    restored = pickle.loads(pickle.dumps(plan))
    assert str(restored) == str(plan) and restored.program is None
    assert_close(shard(torch.sin, MESH, plan=restored)(x), x.sin())
    assert copy.deepcopy(plan).program is not None


def test_editing_the_counts_of_kernels_leaves_the_plan_alone(tmp_path):
    plan = shard(lambda x, y: (x + y).relu(), MESH).plan(torch.ones(8, 8), torch.ones(8, 8))
    plan.save(tmp_path / "plan.json")
    for each in (plan, load_plan(tmp_path / "plan.json")):
        each.kernels.clear()
        assert each.kernels == {"add_relu": 1}


def test_a_deep_copy_of_a_plan_is_independent_and_can_be_followed(monkeypatch):
    weight = 2 * torch.ones(8, requires_grad=True)  # PyTorch cannot copy a tensor that is no leaf

    def scaled(batch):
        return {"y": batch["x"] * weight}

    batch = {"x": torch.arange(8.0)}
    plan = shard(scaled, MESH, in_specs=P("data")).plan(batch)
    program_text = str(plan.program)
    edited = copy.deepcopy(plan)
    assert str(edited) == str(plan) and str(edited.program) == program_text
    edited.in_specs[0].clear()
    edited.out_specs.clear()
    next(iter(edited.program.graph.nodes)).name = "renamed"
    assert plan.in_specs == ({"x": P("data")},) and list(plan.out_specs) == ["y"]
    assert "renamed" not in str(plan.program.graph)

    monkeypatch.setattr(search, "search", refuse)
    assert_close(shard(scaled, MESH, plan=copy.deepcopy(plan))(batch), scaled(batch))
