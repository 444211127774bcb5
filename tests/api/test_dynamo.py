"""`torch.compile` around a sharded call, and inside one."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard, shard_module
from tests.ranks import run_on_ranks


def compiled(fn):
    return torch.compile(fn, backend="aot_eager")


def compiled_in_place(module):
    module.compile(backend="aot_eager")
    return module


def with_compiled_layer(module):
    module[0] = compiled(module[0])
    module[2].compile(backend="aot_eager")
    return module


ORDERS = {
    "after": lambda sharding, module: compiled(sharding(module)),
    "after, in place": lambda sharding, module: compiled_in_place(sharding(module)),
    "before": lambda sharding, module: sharding(compiled(module)),
    "before, in place": lambda sharding, module: sharding(compiled_in_place(module)),
    "a layer": lambda sharding, module: sharding(with_compiled_layer(module)),
    "the step": lambda sharding, module: sharding(module),
}


def _train(order):
    torch.compiler.reset()
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(6, 4)

    def sharding(module):
        return shard_module(module, Mesh(a=2), (x,), param_specs=P("a"))

    def step(model, optimizer, x):
        loss = model(x * 2).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model = ORDERS[order](sharding, copy.deepcopy(plain))
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain))
    our_step = compiled(step) if order == "the step" else step
    for rows in 6, 6, 4:
        assert_close(our_step(model, ours, x[:rows]), step(plain, theirs, x[:rows]))
    assert_close(funcpar.gather(list(model.parameters())), list(plain.parameters()))


@pytest.mark.parametrize("order", ORDERS)
def test_a_module_trains_however_it_is_compiled(order):
    _train(order)


def _functions():
    torch.manual_seed(0)
    mesh, x, graphs = Mesh(a=2), torch.randn(4, 4, requires_grad=True), []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    sharded = shard(lambda x: (x @ x).sin(), mesh, in_specs=P("a"))

    def step(x):
        y = funcpar.gather(sharded(torch.cos(x)))
        return torch.autograd.grad(y, x, y)

    expected = (x @ x).sin()
    assert_close(funcpar.gather(torch.compile(sharded, backend=backend)(x)), expected)
    assert_close(torch.compile(step, backend=backend)(x), step(x))
    assert graphs == [[torch.cos]]
    assert_close(funcpar.gather(shard(compiled(lambda x: (x @ x).sin()), mesh)(x)), expected)


def test_only_the_users_ops_are_compiled():
    _functions()


def _on_ranks():
    _functions()
    for order in "after", "before", "the step":
        _train(order)


def test_on_real_ranks():
    run_on_ranks(2, _on_ranks)
