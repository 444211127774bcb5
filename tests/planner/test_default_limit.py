import dataclasses
import re

import pytest
import torch
from torch import nn

import funcpar
from funcpar import Mesh, P, shard, shard_module
from funcpar.core.hardware import PRESETS

GIB = 2**30


def limit_of(mesh):
    return shard(torch.sin, mesh).plan(torch.empty(8, device="meta")).memory_limit


def test_a_gpu_keeps_room_for_its_context_nccl_and_fragmentation():
    assert Mesh(a=1, hardware="h100").hardware.memory / GIB == pytest.approx(79.1)
    assert limit_of(Mesh(a=1, hardware="h100")) / GIB == pytest.approx((79.1 - 0.75) * 0.9)
    assert limit_of(Mesh(a=8, hardware="h100")) / GIB == pytest.approx((79.1 * 0.96 - 0.75) * 0.9)
    assert limit_of(Mesh(a=2, b=4, hardware="h200")) / GIB == pytest.approx((139.7 * 0.94 - 0.75) * 0.9)


@pytest.mark.parametrize("gib", [1, 4, 16, 180])
def test_a_card_of_any_size_and_name_keeps_most_of_its_memory(gib):
    card = dataclasses.replace(PRESETS["a100"], name="ours", memory=gib * GIB)
    assert 0.7 < limit_of(Mesh(a=2, hardware=card)) / card.memory < 0.87


def test_a_large_buffer_gets_room_for_the_gap_that_it_leaves():
    x, allocator = torch.empty(16 * GIB, device="meta"), 79.1 * 0.96 - 0.75
    plan = shard(torch.sin, Mesh(a=8, hardware="h100")).plan(x)
    assert plan.memory_limit / GIB == pytest.approx(0.95 * allocator - 64 / 8)


def test_a_cpu_keeps_no_room():
    assert limit_of(Mesh(a=2, hardware="cpu")) == PRESETS["cpu"].memory


def test_a_given_limit_may_fill_the_card():
    x, mesh = torch.empty(19 * GIB, dtype=torch.float16, device="meta"), Mesh(a=1, hardware="h100")
    with pytest.raises(
        funcpar.Error, match=r"limit of 58.8 GiB.*smallest peak found is 76 GiB(?s:.*)card of 79.1 GiB"
    ):
        shard(torch.sin, mesh).plan(x)
    assert shard(torch.sin, mesh, memory_limit="76GiB").plan(x).peak_memory == 76 * GIB


WEIGHTS = 8 * 256 * 256 * 4


def sharded_mlp(memory, rows=256, trained=True, **options):
    """Its links are so slow that the planner splits no parameter unless memory forces it to."""
    hardware = dataclasses.replace(PRESETS["cpu"], memory=int(memory), link_bandwidth=1e6)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).requires_grad_(trained)
        return shard_module(model, Mesh(a=4, hardware=hardware), (torch.empty(rows, 256),), **options)


def local_weights(plan):
    return sum(WEIGHTS / 8 / (4 if any(spec) else 1) for spec in plan.in_specs[0].values())


def test_a_module_is_split_until_its_optimizer_fits_too():
    memory = 4 * WEIGHTS
    given, default = (sharded_mlp(memory, memory_limit=limit).forward.plan() for limit in (memory, None))
    assert local_weights(given) == WEIGHTS and given.memory_limit == memory
    assert WEIGHTS / 4 <= local_weights(default) < WEIGHTS
    assert default.peak_memory <= default.memory_limit == memory - 3 * local_weights(default)


def test_later_plans_leave_the_same_room_with_or_without_a_backward_pass():
    model, x = sharded_mlp(4 * WEIGHTS), torch.empty(64, 256, device="meta")
    room = model.forward.plan().memory_limit
    assert model.forward.plan(x).memory_limit == room
    with torch.no_grad():  # the last call's result now has no cotangent to stand for it
        assert model.eval().forward.plan(x).memory_limit == room - x.nbytes


def test_a_frozen_module_has_no_optimizer():
    plan = sharded_mlp(1.5 * WEIGHTS, rows=8, trained=False, param_specs=P()).forward.plan()
    assert plan.memory_limit == 1.5 * WEIGHTS - 8 * 256 * 4


def test_the_error_says_what_the_default_left_and_which_limit_would_serve():
    with pytest.raises(funcpar.Error, match=r"less the 6 MiB that is kept free for the opt") as error:
        sharded_mlp(4 * WEIGHTS, param_specs=P())
    smallest = int(re.search(r"\((\d+) bytes\)", str(error.value))[1])
    plan = sharded_mlp(4 * WEIGHTS, param_specs=P(), memory_limit=smallest).forward.plan()
    assert plan.peak_memory <= smallest


def test_a_plan_with_room_for_the_moments_alone_comes_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="default memory_limit.*fused=True"):
        plan = sharded_mlp(5 * WEIGHTS, param_specs=P()).forward.plan()
    assert 2 * WEIGHTS < plan.peak_memory <= 3 * WEIGHTS
    plan.save(tmp_path / "plan.json")
    followed = sharded_mlp(5 * WEIGHTS, param_specs=P(), plan=funcpar.load_plan(tmp_path / "plan.json"))
    assert followed.forward.plan().peak_memory == plan.peak_memory
