import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, P, shard
from funcpar.capture import capture

MESH = Mesh(a=2)


def branches(x):
    if x.sum() > 0:
        return x
    return -x


def sets_data(x):
    x.data = x + 1


closed, learned = torch.ones(4), torch.ones(4, requires_grad=True)
hooked, tripled = torch.ones(4, requires_grad=True), learned * 3
hooked.register_hook(torch.neg)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (branches, r"(?s)torch\.where.*test_capture\.py.*if x\.sum\(\) > 0"),
        (torch.func.grad(lambda x: branches(x).sum()), r"(?s)torch\.where.*if x\.sum\(\) > 0"),
        (lambda x: x * x[0].item(), r"(?s)tensor's value.*x\[0\]\.item\(\)"),
        (lambda x: x * closed.tolist()[0], "tensor's value"),
        (lambda x: x[x > 0], r"(?s)depends on data.*x\[x > 0\]"),
        (lambda x: x.nonzero(), "depends on data"),
        (lambda x: x * closed.numpy().sum(), "reads a tensor's memory"),
        (lambda x: object(), "neither a tensor"),
        (lambda x: x.unsqueeze_(0), "in place"),
        (lambda x: x.requires_grad_().sum().backward(), r"torch\.func\.grad"),
        (lambda x: torch.rand(4, generator=torch.Generator()), "generator="),
        (lambda x: (x * learned).sum().backward(), r"torch\.func\.grad"),
        (lambda x: (torch.manual_seed(0), torch.rand_like(x))[1], "before the step"),
        (lambda x: torch.autograd.grad((x * hooked).sum(), hooked), "gradient hook"),
        (lambda x: torch.autograd.grad((learned * tripled).sum(), learned), "computed from"),
        (sets_data, "copy_"),
    ],
)
def test_what_cannot_be_captured_is_a_clear_error(fn, words):
    with pytest.raises(funcpar.Error, match=words):
        shard(fn, MESH)(torch.ones(4))
    assert not torch.compiler.is_compiling() and sys.getprofile() is None


def test_the_users_own_error_comes_through():
    with pytest.raises(KeyError, match="missing"):
        shard(lambda batch: batch["missing"], MESH)({})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_random_numbers(reentrant):
    def block(x):
        return F.dropout(x * x.new_empty(64, 1).bernoulli_(0.5), 0.5)

    def fn(x):
        y, pull = torch.func.vjp(lambda x: checkpoint(block, x, use_reentrant=reentrant), x)
        return y, pull(x)[0]

    y, grad = shard(fn, MESH, in_specs=P("a"))(torch.ones(64, 4))
    assert torch.equal(y, grad) and set(y.flatten().tolist()) == {0, 2}


def test_phases():
    def step(w, x):
        return w - torch.func.grad(lambda w: (x @ w).sin().sum())(w)

    nodes = capture(step, (torch.ones(3, 3), torch.ones(2, 3)), {}).graph.nodes
    phases = {node.call.op.overloadpacket.__name__: node.phase for node in reversed(nodes)}
    assert (phases["mm"], phases["cos"], phases["sub"]) == ("forward", "backward", "update")


def mutates_views(x):
    y = x.clone()
    y[1:, ::2] *= 2
    y.t()[0].add_(x[:, 1])
    y.view(-1)[3] = 7
    literal = torch.tensor([1.0, 2.0])
    literal += 1
    return y.relu_().sum(0)[:2] * literal


def strided(x):
    return x.t().sin().as_strided((3, 2), (2, 5), 1).sum(0)


def like_a_transpose(x):
    return (torch.ones_like(x.t()).t().view(-1) * x.view(-1))[:2]


@pytest.mark.parametrize("f", [mutates_views, strided, like_a_transpose])
def test_views_and_mutation_inside(f):
    def fn(x):
        return f(x), torch.func.jacrev(f)(x)

    x, sharded = torch.randn(4, 6), shard(fn, MESH, in_specs=P(None, "a"))
    assert_close([sharded(x), sharded(x)], [fn(x)] * 2)


def test_a_closed_over_tensor_can_be_differentiated():
    weight = torch.randn(4, 4)

    def fn(x):
        return torch.func.grad(lambda w: (x @ w @ weight).square().sum())(weight)

    assert_close(shard(fn, MESH, in_specs=P("a"))(x := torch.randn(6, 4)), fn(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "ignore_index": 2},
        {"reduction": "sum", "weight": True},
        {"label_smoothing": 0.1},
    ],
)
@pytest.mark.parametrize("shape", [(6, 60_000), (2, 60_000, 3)])
def test_cross_entropy_never_gathers_the_logits(shape, options, dtype):
    def fn(x, y):
        weight = torch.linspace(1, 2, 60_000, dtype=x.dtype) if "weight" in options else None
        return torch.func.grad_and_value(
            lambda x: F.cross_entropy(x, y, **options | {"weight": weight}).sum()
        )(x)

    x, y = (
        torch.randn(shape).to(dtype) * 3,
        torch.tensor([2, 59_999, 0, 20_000, 39_999, 5]).view(shape[:1] + shape[2:]),
    )
    # These logits are small. On a slower link, moving them once would beat three reductions.
    hardware = dataclasses.replace(Mesh(a=3).hardware, link_latency=1e-4)
    sharded = shard(fn, Mesh(a=3, hardware=hardware), in_specs=(P(None, "a"), P()))
    loose = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}
    assert_close(sharded(x, y), fn(x.double(), y), check_dtype=False, **loose)
    if dtype == torch.float64:
        assert max(collective.bytes for collective in sharded.plan(x, y).collectives) < x.nbytes / 100
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            sharded(x, torch.full_like(y, 60_000))


def test_a_float32_lstm_is_written_out_on_a_cpu():
    layer, x = torch.nn.LSTM(4, 4), torch.randn(2, 3, 4)
    sharded = funcpar.shard(layer, funcpar.Mesh(data=2))
    torch.testing.assert_close(sharded(x), layer(x))
    assert sharded.plan(x).fallbacks == ()
