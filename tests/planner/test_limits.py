"""The search's promises: it does a bounded amount of work, and refuses no limit above one that fits."""

import importlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from funcpar import Mesh, P, shard
from funcpar.planner import budget, solutions
from funcpar.planner.least_memory import NoPlanFitsError
from funcpar.planner.solver import Effort


def random_chain(seed):
    rng = random.Random(seed)
    widths = [rng.choice([32, 64, 96, 128, 256]) for _ in range(4)]
    choices = [torch.tanh, lambda x: F.dropout(x, 0.1), lambda x: x + torch.randn_like(x), nn.Softmax(-1)]
    ops = [rng.choice(choices) for _ in widths[1:]]

    def loss(weights, x):
        for weight, op in zip(weights, ops):
            x = op(x @ weight)
        return x.square().mean()

    with torch.device("meta"):
        weights = [torch.empty(widths[i : i + 2]) for i in range(len(ops))]
        return torch.func.grad(loss), weights, torch.empty(256, widths[0])


@pytest.mark.parametrize(("seed", "microbatches"), [(0, 1), (1, 1), (2, None)])
def test_the_limits_that_fit_are_those_from_the_peak_that_the_error_names(seed, microbatches):
    fn, *args = random_chain(seed)

    def plan(limit):
        return shard(fn, Mesh(a=4), memory_limit=int(limit), microbatches=microbatches).plan(*args)

    with pytest.raises(NoPlanFitsError) as refusal:
        plan(1)
    least = refusal.value.peak
    for limit in (0.9 * least, least - 1):
        with pytest.raises(NoPlanFitsError, match=rf"\({least} bytes\)"):
            plan(limit)
    for limit in (least, 1.03 * least, 1.2 * least):
        assert plan(limit).peak_memory <= limit


def encoder_gradient():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, dtype=torch.float64)

    def loss(params, x):
        return torch.func.functional_call(layer, params, (x,)).sin().mean()

    params = {name: weight.detach() for name, weight in layer.named_parameters()}
    return torch.func.grad(loss), params, torch.randn(16, 16, 32, dtype=torch.float64)


def test_four_axes_and_a_tight_limit_take_bounded_work_and_keep_the_numbers(monkeypatch):
    efforts = []
    monkeypatch.setattr(solutions, "Effort", lambda *args: efforts.append(Effort(*args)) or efforts[-1])
    fn, *args = encoder_gradient()
    limit = shard(fn, Mesh(a=1)).plan(*args).peak_memory // 4
    sharded = shard(fn, Mesh(a=2, b=2, c=2, d=2), memory_limit=limit)
    assert_close(sharded(*args), fn(*args))
    plan, allowed = sharded.plan(*args), budget.budget_for(140)
    assert sum(each.spent for each in efforts) < allowed.least_memory + allowed.within_limit
    assert plan.peak_memory <= limit
    assert plan.gap > 0, "pruned strategies might have been quicker"


def test_pruned_strategies_still_follow_the_pins(monkeypatch):
    """The batch is split over the outer and the inner axis, so tying neighbours would force a reshard."""
    least = budget.budget_for(1)._replace(listing=1)
    monkeypatch.setattr(importlib.import_module("funcpar.planner.search"), "budget_for", lambda ops: least)
    x, weight = torch.randn(64, 256, dtype=torch.float64), torch.randn(256, 512, dtype=torch.float64)
    specs = {"in_specs": (P(("a", "c")), P(None, "b")), "out_specs": P(("a", "c"), "b")}
    sharded = shard(lambda x, weight: (x @ weight).tanh(), Mesh(a=2, b=2, c=2), **specs)
    assert sharded.plan(x, weight).collectives == ()
    assert_close(sharded(x, weight), (x @ weight).tanh())
