"""Ranks that trace the same ops in different orders, as a loop over a `set` of strings makes them."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, shard, shard_module
from funcpar.api.tracing import trace
from tests.ranks import run_on_ranks

ORDERS = [["a", "b", "c"], ["c", "a", "b"]]


class Heads(nn.Module):
    """Its loop reads parameters, changes buffers, draws, checks values, and adds to one gradient."""

    def __init__(self, order, p=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.p = order, p
        self.trunk = nn.Linear(6, 6)
        self.heads = nn.ModuleDict({name: nn.Linear(6, 6) for name in ORDERS[0]})
        self.norms = nn.ModuleDict({name: nn.BatchNorm1d(6) for name in ORDERS[0]})
        self.double()

    def forward(self, x, limits):
        hidden = self.trunk(x)
        outputs = {}
        for name in self.order:
            torch._check_tensor_all(limits[name] > 0, lambda name=name: f"limit {name} is not positive")
            y = hidden + F.dropout(self.heads[name](hidden), self.p)
            outputs[name] = self.norms[name](y * F.dropout(torch.ones_like(y), self.p)).tanh() * limits[name]
        return (outputs["a"] * outputs["b"] - outputs["c"]).square().mean()


def arguments(batch=8, **limits):
    x = torch.randn(batch, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(batch))
    return x, {name: torch.tensor(limits.get(name, 1.5), dtype=torch.float64) for name in ORDERS[0]}


def two_passes(model, call):
    """The losses at two batch sizes, with the gradients and the state that they leave."""
    torch.manual_seed(1)
    losses = [call(*arguments(batch)) for batch in (8, 12)]
    for loss in losses:
        loss.backward()
    return funcpar.gather((losses, [p.grad for p in model.parameters()], dict(model.state_dict())))


def orders_that_agree(mesh, order):
    plain = Heads(order)
    module, closed_over = copy.deepcopy(plain), copy.deepcopy(plain)
    expected = two_passes(plain, plain)
    shard_module(module, mesh, arguments())
    assert_close(two_passes(module, module), expected)

    sharded = shard(lambda *args: closed_over(*args), mesh)
    with mock.patch.object(trace, "capture", wraps=trace.capture) as capture:
        assert_close(two_passes(closed_over, sharded), expected)
    assert capture.call_count <= 3  # The second size does not start over.
    with pytest.raises(RuntimeError, match="limit b is not positive"):
        sharded(*arguments(b=-1.0))

    # The masks are those that rank 0's order gives where no rank has another.
    own, rank_0s = Heads(order, p=0.3), Heads(ORDERS[0], p=0.3)
    assert_close(two_passes(own, shard(own, mesh)), two_passes(rank_0s, shard(rank_0s, mesh)))


def orders_that_decide_the_result(mesh, order):
    functions = {"a": torch.sin, "b": torch.cos, "c": torch.tanh}

    def chained(x):
        for name in order:
            x = functions[name](x)
        return x

    def scaled(x):
        terms = {name: functions[name](x) * float(position) for position, name in enumerate(order)}
        return terms["a"] + terms["b"] + terms["c"]

    for function in chained, scaled:
        with pytest.raises(funcpar.Error, match=r"made different calls.*PYTHONHASHSEED=0"):
            shard(function, mesh)(torch.ones(4))


def on_each_rank():
    mesh, order = Mesh(data=2), ORDERS[dist.get_rank()]
    orders_that_decide_the_result(mesh, order)
    orders_that_agree(mesh, order)


def test_ranks_take_rank_0s_order_unless_theirs_computes_something_else():
    run_on_ranks(2, on_each_rank)
