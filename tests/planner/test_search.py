import itertools

import pytest
import torch

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.capture import capture
from funcpar.core.layout import Layout, Split, replicated
from funcpar.rules.interpreter import expand, work
from funcpar.rules.reshard import Routes


def meta(*shape):
    return torch.empty(shape, device="meta")


def brute_force(fn, args, mesh, inputs, output):
    """The least time over every combination of strategies. Each value must have one user."""
    graph, grid, hardware = capture(fn, args, {}).graph, mesh.grid, mesh.hardware
    menus = [
        [(s, work(n.bound_rule, s, grid, hardware).time) for s in expand(n.bound_rule, grid)]
        for n in graph.nodes
    ]
    every = {layout for menu in menus for s, _ in menu for layout in s.operands + s.results}
    routes, moves = {meta: Routes(meta, every, grid, hardware) for meta in graph.values}, {}

    def move(value, source, target):
        if (key := (graph.values[value], source, target)) not in moves:
            moves[key] = routes[key[0]].costs([source], [target]).item()
        return moves[key]

    def cost(chosen):
        layouts, total = dict(enumerate(inputs)), 0
        for node, (strategy, time) in zip(graph.nodes, chosen):
            total += time + sum(move(v, layouts[v], x) for v, x in zip(node.operands, strategy.operands))
            layouts.update(zip(node.results, strategy.results))
        return total + move(graph.outputs[0], layouts[graph.outputs[0]], output)

    return min(map(cost, itertools.product(*menus)))


@pytest.mark.parametrize("grid", [(2,), (3,), (2, 2)])
@pytest.mark.parametrize(("batch", "width"), [(8, 16), (16, 4096), (8192, 64), (1000, 1000)])
def test_the_search_finds_the_brute_force_optimum(grid, batch, width):
    def fn(x, w1, w2):
        return torch.tanh(x @ w1) @ w2

    mesh, args = (
        Mesh(**dict(zip("ab", grid))),
        (meta(batch, width), meta(width, 2 * width), meta(2 * width, width)),
    )
    rows, columns, whole = Layout(((Split(0),), ())), Layout(((), (Split(len(grid) - 1),))), replicated(2)
    for specs, layouts in [
        ((P(), P(), P()), (whole, whole, whole)),
        ((P("a"), P(None, "ab"[len(grid) - 1]), P("a")), (rows, columns, rows)),
    ]:
        plan = funcpar.shard(fn, mesh, in_specs=specs, out_specs=P()).plan(*args)
        assert plan.gap == 0
        assert plan.schedule.cost == pytest.approx(brute_force(fn, args, mesh, layouts, whole), rel=1e-9)
        assert plan.time <= plan.schedule.cost * (1 + 1e-9)


def mlp(x, w1, w2):
    return torch.relu(x @ w1) @ w2


def test_large_weights_are_split_as_megatron_does():
    sharded = funcpar.shard(mlp, Mesh(model=4), in_specs=(P(), None, None))
    plan = sharded.plan(meta(32, 2048), meta(2048, 8192), meta(8192, 2048))
    assert plan.in_specs[1:] == (P(None, "model"), P("model")) and plan.out_specs == P()
    assert plan.collectives == (("all_reduce", ("model",), 32 * 2048 * 4),)


def test_a_large_batch_is_split_and_a_tiny_problem_is_not():
    step = funcpar.shard(torch.func.grad(lambda w, x: mlp(x, *w).square().sum()), Mesh(data=4))
    assert step.plan([meta(64, 64)] * 1 + [meta(64, 64)], meta(1 << 16, 64)).in_specs[1] == P("data")
    assert step.plan([meta(4, 4), meta(4, 4)], meta(4, 4)).collectives == ()


def test_a_value_is_resharded_once_for_all_its_users():
    def fn(x, w):
        y = x @ w
        return y.sin(), y.cos(), y.exp()

    sharded = funcpar.shard(fn, Mesh(a=2), in_specs=(P(None, "a"), P("a")), out_specs=P())
    plan = sharded.plan(meta(16, 4096), meta(4096, 32))
    assert [c.kind for c in plan.collectives] == ["all_reduce"]
    assert plan.time == pytest.approx(plan.schedule.cost)


def test_constrain_pins_and_free_axes_stay_free():
    def fn(x):
        return funcpar.constrain(x.sin(), P(None, "a")).cos()

    plan = funcpar.shard(fn, Mesh(a=2), in_specs=(P("a"),), out_specs=P("a")).plan(meta(64, 64))
    assert [c.kind for c in plan.collectives] == ["all_to_all", "all_to_all"]
    plan = funcpar.shard(torch.sin, Mesh(a=2, b=2), in_specs=(P("a", free="b"),)).plan(meta(1024, 1))
    assert plan.in_specs == (P(("a", "b")),) and plan.collectives == ()
    plan = funcpar.shard(
        lambda x: funcpar.constrain(x * 2, P(None, "a")), Mesh(a=2), in_specs=(P("a"),)
    ).plan(meta(4, 4))
    assert plan.out_specs == P(None, "a")


def test_a_split_survives_merged_and_divided_dimensions():
    def fn(x):
        q, k, v = x.view(8 * 5, 3 * 12).sin().view(8, 5, 36).split(12, -1)
        return (q * k + v).view(8, 5, 4, 3).transpose(1, 2)

    x = torch.randn(8, 5, 36)
    for spec, out in [
        (P("a"), P("a")),
        (P(None, "a"), P(None, None, "a")),
        (P(None, None, Strided("a", 3, 3)), P(None, "a")),
    ]:
        sharded = funcpar.shard(fn, Mesh(a=3), in_specs=(spec,), out_specs=out)
        assert sharded.plan(x).collectives == ()
        torch.testing.assert_close(sharded(x), fn(x))


def test_peak_memory_by_hand():
    plan = funcpar.shard(lambda x: x.sin().t().cos().exp(), Mesh(a=4), in_specs=(P("a"),)).plan(
        meta(1024, 512)
    )
    assert plan.peak_memory == 3 * 256 * 512 * 4  # the argument, one op's operand and its result
