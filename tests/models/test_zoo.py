import dataclasses

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.ir.schedule import RunOp
from funcpar.rules.interpreter import work
from tests.layouts import axes_of
from tests.models import zoo
from tests.models.training import functional, make_step, parameters, train, train_eagerly

# Small models would be left replicated. With these links the planner divides all that it can.
FAST_LINKS = dataclasses.replace(Mesh(a=1).hardware, launch=1e-9, link_latency=1e-9, link_bandwidth=2e10)
# These two compute their norms in float32 whatever the model's dtype.
DROP_TO_FLOAT32 = (zoo.llama, zoo.t5)
EXACT = {"rtol": 1e-9, "atol": 1e-9}


def cast(tree, dtype):
    return tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def error(tree, exact):
    return sum((a.double() - b).square().sum() for a, b in zip(tree_leaves(tree), tree_leaves(exact))).sqrt()


@pytest.mark.parametrize("grid", [(2, 2), (3,)])
@pytest.mark.parametrize("make", zoo.MODELS)
def test_a_training_step_has_eagers_numbers(make, grid):
    model, loss, batch = make(10)
    mesh, batches = Mesh(hardware=FAST_LINKS, **axes_of(grid)), [cast(batch, torch.float64)] * 2
    if make in DROP_TO_FLOAT32:
        _, ours, plan = train(model, loss, [batch], mesh)
        eager, exact = (
            train_eagerly(model, loss, [batch])[1],
            train_eagerly(model.double(), loss, batches[:1])[1],
        )
        assert error(ours, exact) <= 3 * error(eager, exact)
    else:
        *ours, plan = train(model.double(), loss, batches, mesh)
        assert_close(ours, train_eagerly(model, loss, batches), **EXACT)
    assert plan.fallbacks == () and plan.collectives


def share_of_products(plan):
    """Of the FLOPs of matmuls, convolutions and attention, the fullest device's part."""
    ours = whole = 0
    for run in filter(lambda each: isinstance(each, RunOp), plan.schedule.instructions):
        bound = plan.timeline.tasks.graph.nodes[run.node].bound_rule
        if any(word in bound.call.op.name() for word in ("mm", "convolution", "attention")):
            ours += work(bound, run.strategy, (2, 2), FAST_LINKS).flops
            whole += work(bound, run.strategy._replace(splits=()), (2, 2), FAST_LINKS).flops
    return ours / whole


@pytest.mark.parametrize("make", zoo.MODELS)
def test_a_large_batch_is_divided_over_four_devices(make):
    model, loss, batch = make(4)
    batch = tree_map(lambda x: x.new_empty((4096, *x.shape[1:]), device="meta"), batch)
    (train_step, init), params = make_step(model, loss, 1e-3), parameters(model)
    assert (
        share_of_products(funcpar.shard(train_step, Mesh(a=2, b=2)).plan(params, init(params), batch)) <= 0.3
    )


def small_convnet():
    layers = [nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 12), nn.GELU()]
    return nn.Sequential(*layers, nn.LayerNorm(12), nn.Linear(12, 10)).double(), cast(
        zoo.images(7, side=8), torch.float64
    )


def per_sample_gradients(model, params, batch):
    def loss(params, sample):
        return functional(model, zoo.classify)(params, tree_map(lambda x: x[None], sample))

    return torch.vmap(torch.func.grad(loss), (None, 0))(params, batch)


def gradient_penalty(model, params, batch):
    def loss(params):
        slopes = torch.func.grad(lambda x: functional(model, zoo.classify)(params, batch | {"x": x}))(
            batch["x"]
        )
        return (slopes.flatten(1).norm(dim=1) - 1).square().mean()

    return torch.func.grad_and_value(loss)(params)


@pytest.mark.parametrize("grid", [(2, 2), (3,)])
@pytest.mark.parametrize("transform", [per_sample_gradients, gradient_penalty])
def test_nested_transforms(transform, grid):
    model, batch = small_convnet()
    mesh, params = Mesh(hardware=FAST_LINKS, **axes_of(grid)), parameters(model)
    sharded = funcpar.shard(lambda *args: transform(model, *args), mesh, in_specs=(None, P("a")))
    assert_close(sharded(params, batch), transform(model, params, batch), **EXACT)
    assert sharded.plan(params, batch).fallbacks == ()


@pytest.mark.parametrize(
    ("fn", "before", "after"),
    [
        (lambda x: einops.rearrange(x, "b n (h d) -> (b h) n d", h=4), P("a"), P(Strided("a", 1, 4))),
        (
            lambda x: einops.rearrange(x, "b n (h d) -> (b h) n d", h=4),
            P(None, None, Strided("a", 1, 3)),
            P(Strided("a", 5)),
        ),
        (
            lambda x: einops.rearrange(x, "b n (d h) -> h b (n d)", h=4),
            P(None, None, Strided("a", 3)),
            P("a"),
        ),
        (lambda x: einops.reduce(x, "b (n k) d -> b n d", "max", k=2), P(None, "a"), P(None, "a")),
        (lambda x: einops.repeat(x, "b n d -> (r b) n d", r=2), P("a"), P(Strided("a", 2))),
        (lambda x: einops.einsum(x, x, "b i d, b j d -> b i j"), P("a"), P("a")),
        (lambda x: einops.pack([x, x.sum(1)], "b * d")[0], P(None, None, "a"), P(None, None, "a")),
    ],
)
def test_einops_keeps_a_split_with_no_collective(fn, before, after):
    x = torch.randn(5, 6, 12)
    # The sum leaves no layout at the boundary that a DTensor would have to hold.
    pinned = funcpar.shard(
        lambda x: funcpar.constrain(fn(x), after).square().sum(), Mesh(a=3), in_specs=(before,)
    )
    assert_close(pinned(x), fn(x).square().sum())
    assert pinned.plan(x).collectives == (("all_reduce", ("a",), 4),)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "master weights"])
def test_mixed_precision_is_as_accurate_as_eager(precision):
    model, loss, batch = zoo.gpt2(8)
    loss_fn, params = functional(model, loss), parameters(model)

    def mixed(params, batch):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return loss_fn(
                cast(params, torch.bfloat16) if precision == "master weights" else params, batch
            ).float()

    exact, fn = torch.func.grad(loss_fn)(cast(params, torch.float64), batch), torch.func.grad(mixed)
    params = cast(params, torch.bfloat16) if precision == "bfloat16" else params
    ours = funcpar.shard(fn, Mesh(a=2, b=2, hardware=FAST_LINKS), in_specs=(P("a"), P(("a", "b"))))(
        params, batch
    )
    assert {g.dtype for g in ours.values()} == {p.dtype for p in params.values()}
    assert error(ours, exact) <= 3 * error(fn(params, batch), exact)


def test_master_weights_are_cast_before_they_are_gathered():
    def fn(w, x):
        return F.linear(x, w.bfloat16())

    w, x = torch.empty(1024, 1024, device="meta"), torch.empty(1 << 16, 1024, device="meta").bfloat16()
    plan = funcpar.shard(fn, Mesh(a=4), in_specs=P("a"), out_specs=P("a")).plan(w, x)
    assert plan.collectives == (("all_gather", ("a",), w.nbytes // 2),)
