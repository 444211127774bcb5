"""Autograd and torch.func through a sharded function, and shard inside shard, against eager PyTorch."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad, grad_and_value, jacrev, jvp, vjp, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, P, Strided, gather, shard
from tests.ranks import run_on_ranks

CALLS = []
torch.library.define("composing::counted", "(Tensor x, str name) -> Tensor")
torch.library.impl("composing::counted", "default", lambda x, name: CALLS.append(name) or x.clone())
torch.library.register_fake("composing::counted", lambda x, name: torch.empty_like(x))


class Counted(torch.autograd.Function):
    """The identity, which notes each time that either of its passes really runs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, name):
        return torch.ops.composing.counted(x, name)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.name = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        return torch.ops.composing.counted(cotangent, f"{ctx.name} backward"), None


def rand(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def mlp(w, x):
    return torch.tanh(x @ w["up"]) @ w["down"]


def mse(w, x):
    return mlp(w, x).square().mean()


def problem(mesh, grad=False):
    """Uneven and strided splits of the weights, and a split batch if the mesh has an axis for it."""
    first, last = (list(mesh.shape)[i] for i in (0, -1))
    specs = {"up": P(None, Strided(last, 2)), "down": P(last)}, P(first) if first != last else P()
    return {"up": rand(3, 10, grad=grad), "down": rand(10, 4, grad=grad)}, rand(5, 3, grad=grad), specs


def same_gradients(ours, theirs, inputs):
    assert_close(gather(ours), theirs)
    found, wanted = (torch.autograd.grad(y, inputs, allow_unused=True) for y in (ours, theirs))
    assert_close(found, wanted)


def backward_reaches_arguments(mesh):
    w, x, specs = problem(mesh, grad=True)
    same_gradients(shard(mse, mesh, in_specs=specs)(w, x), mse(w, x), [*w.values(), x])
    y = shard(mlp, mesh, in_specs=specs)(w, x * 2)
    same_gradients(gather(y).sin().sum(), mlp(w, x * 2).sin().sum(), [*w.values(), x])


def a_gradient_has_its_arguments_layout(mesh):
    w, x, specs = problem(mesh)
    placed = shard(lambda w: w, mesh, out_specs=specs[0])(w)
    placed = {name: value.detach().clone().requires_grad_() for name, value in placed.items()}
    for sharded in (
        shard(mse, mesh),
        shard(mse, mesh, in_specs=(P(), None)),
        shard(lambda _, x: mse(placed, x), mesh),
    ):
        found = dict(zip(w, torch.autograd.grad(sharded(placed, x), list(placed.values()))))
        assert_close(gather(found), grad(mse)(w, x))
        for name in w:
            assert getattr(found[name], "placements", None) == getattr(placed[name], "placements", None)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, cotangent):
        x, scale = ctx.saved_tensors
        return cotangent * scale, (cotangent * x).sum(0)


def backward_reaches_closed_over_tensors(mesh):
    model, x, scale = nn.Linear(3, 4).double(), rand(5, 3), rand(4, grad=True)
    derived = scale + 1

    def loss(x):
        return (Scale.apply(model(x), model.bias) * derived + scale).square().sum()

    sharded, inputs = shard(loss, mesh, in_specs=P(next(iter(mesh.shape)))), [*model.parameters(), scale]
    same_gradients(sharded(x), loss(x), inputs)
    model.weight.requires_grad_(False)
    same_gradients(sharded(x), loss(x), inputs[1:])
    model.weight.requires_grad_(True)
    same_gradients(sharded(x), loss(x), inputs)


def gradients_share_no_memory(mesh):
    a, b = (shard(torch.clone, mesh)(rand(4)).requires_grad_() for _ in range(2))
    c, d, cotangent = rand(4, grad=True), rand(4, grad=True), torch.ones(4, dtype=torch.float64)
    shard(lambda *terms: sum(terms), mesh, in_specs=P(), out_specs=P())(a, b, c, d).backward(cotangent)
    for x in (a, b, c, d):
        x.grad.mul_(2)
    assert_close(gather([a.grad, b.grad, c.grad, d.grad]), [cotangent * 2] * 4)
    assert cotangent.tolist() == [1] * 4


def torch_func_goes_through(mesh):
    w, x, specs = problem(mesh)
    loss, model = shard(mse, mesh, in_specs=specs), shard(mlp, mesh, in_specs=specs)
    assert_close(grad_and_value(loss, (0, 1))(w, x), grad_and_value(mse, (0, 1))(w, x))
    (y, pull), (wanted, their_pull), cotangent = vjp(model, w, x), vjp(mlp, w, x), rand(5, 4)
    assert_close(gather(y), wanted)
    assert_close([pull(cotangent), pull(-cotangent)], [their_pull(cotangent), their_pull(-cotangent)])
    assert_close(jacrev(lambda w: gather(model(w, x)))(w), jacrev(mlp)(w, x))
    placed = shard(lambda w: w, mesh, out_specs=specs[0])(w)
    assert_close(gather(grad(loss)(placed, x)), grad(mse)(w, x))


def vmap_goes_through(mesh):
    w, _, specs = problem(mesh)
    loss, model, xs = shard(mse, mesh, in_specs=specs), shard(mlp, mesh, in_specs=specs), rand(5, 2, 3)
    assert_close(gather(vmap(model, (None, 1))(w, xs)), vmap(mlp, (None, 1))(w, xs))
    placed = shard(lambda w: w, mesh, out_specs=specs[0])(w)
    for transform in (
        lambda f: vmap(grad(f, (0, 1)), (None, 1)),
        lambda f: grad(lambda w, xs: vmap(f, (None, 1))(w, xs).sin().sum()),
    ):
        for weights in (w, placed):
            assert_close(gather(transform(loss)(weights, xs)), transform(mse)(w, xs))


def dropout_has_one_mask(mesh):
    x = torch.ones(8, 16, dtype=torch.float64, requires_grad=True)
    sharded = shard(lambda x: F.dropout(x, 0.5), mesh, in_specs=P(next(iter(mesh.shape))))
    first, second = gather(sharded(x)), gather(sharded(x))
    assert not torch.equal(first, second)
    for y in (first, second):
        assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())


def a_change_in_place_before_backward_is_an_error(mesh):
    w, x, specs = problem(mesh)
    placed = shard(lambda w: w, mesh, out_specs=specs[0])(w)
    for weights in (w, placed):
        weights = {name: value.detach().clone().requires_grad_() for name, value in weights.items()}
        loss = shard(mse, mesh, in_specs=specs)(weights, x)
        with torch.no_grad():
            weights["down"].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    y = shard(torch.exp, mesh)(x.requires_grad_())
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gather(y).sum().backward()


def the_function_may_change_its_inputs(mesh):
    def fn(x, count):
        y = x.relu_() * count.clone()
        count.add_(1)
        return y.sum()

    def total(f, leaf):
        x, count = leaf * 3, torch.ones(5, dtype=torch.float64)
        return f(x, count) + f(leaf + 1, count) + x.square().sum() + count.sum()

    leaf = rand(5, grad=True)
    same_gradients(total(shard(fn, mesh), leaf), total(fn, leaf), [leaf])


EVERYWHERE = [
    backward_reaches_arguments,
    a_gradient_has_its_arguments_layout,
    backward_reaches_closed_over_tensors,
    gradients_share_no_memory,
    torch_func_goes_through,
    vmap_goes_through,
    dropout_has_one_mask,
    a_change_in_place_before_backward_is_an_error,
    the_function_may_change_its_inputs,
]


@pytest.mark.parametrize("check", EVERYWHERE)
def test_on_a_simulated_mesh(check):
    torch.manual_seed(0)
    check(Mesh(a=3))


def on_ranks(axes, names):
    for name in names:
        torch.manual_seed(0)
        globals()[name](Mesh(**axes))


def ranks_must_agree_on_backward(mesh):
    x = rand(4, grad=True)
    a, b = shard(lambda x: (x.sin().sum(), x.cos().sum()), mesh, in_specs=P("a"))(x)
    with pytest.raises(funcpar.Error, match="differs between ranks"):
        (a * dist.get_rank()).backward(retain_graph=True)
    with pytest.raises(funcpar.Error, match="different calls"):
        (b if dist.get_rank() else a).backward(retain_graph=True)
    same_gradients(a, x.sin().sum(), [x])


def test_on_two_ranks():
    run_on_ranks(2, on_ranks, {"a": 2}, [f.__name__ for f in (*EVERYWHERE, ranks_must_agree_on_backward)])


def test_on_two_by_two_ranks():
    run_on_ranks(4, on_ranks, {"a": 2, "b": 2}, [f.__name__ for f in EVERYWHERE[1:2]])


MESH, ONE = Mesh(a=2), Mesh(a=1)


def heads(x, w):
    trunk = Counted.apply(x.sin(), "trunk")
    left, right = trunk.chunk(2)
    return Counted.apply(left, "left").sum(), Counted.apply(right * w, "right").sqrt(), trunk


def test_forward_runs_once_and_backward_skips_outputs_without_a_cotangent():
    x, w = rand(4, grad=True), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    sharded = shard(heads, ONE)
    CALLS.clear()
    sharded(x, w)[0].backward()
    assert sorted(CALLS) == ["left", "left backward", "right", "trunk", "trunk backward"]
    # The square root's slope at 0 is infinite, so a cotangent of zeros would give NaN.
    assert w.grad is None
    assert_close(x.grad, torch.autograd.grad(heads(x, w)[0], x)[0])
    CALLS.clear()
    jacrev(lambda x: sharded(x, w)[2])(x)
    assert CALLS.count("trunk") == 1


@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_any_outputs_may_get_cotangents(used):
    x, w = rand(6).abs().clamp(max=3).requires_grad_(), rand(3).abs().requires_grad_()
    sharded = shard(heads, MESH, in_specs=P("a"))
    same_gradients(*(sum(f(x, w)[i].square().sum() for i in used) for f in (sharded, heads)), [x, w])


def test_a_gradient_that_no_cotangent_goes_into_is_never_added_wrongly():
    class WithPenalty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, penalty):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent, torch.ones((), dtype=torch.float64)

    def fn(x):
        return WithPenalty.apply(x, x.square().sum()).sum(), x.sum()

    x = rand(4, grad=True)
    same_gradients(shard(fn, MESH)(x)[0], fn(x)[0], [x])
    with pytest.raises(funcpar.Error, match="custom backward"):
        shard(fn, MESH)(x)[1].backward()


def test_saved_values_live_as_long_as_in_eager():
    x, saved = rand(4, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(StorageWeakRef(x.untyped_storage())) or x.detach(), lambda x: x
    ):
        loss = shard(lambda x: (x * 2).exp().sin().sum(), MESH, in_specs=P("a"))(x)
    loss.backward(retain_graph=True)
    assert saved and not any(each.expired() for each in saved)
    loss.backward()
    assert all(each.expired() for each in saved)
    assert_close(x.grad, 2 * grad(lambda x: (x * 2).exp().sin().sum())(x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_backward_frees_each_saved_value_after_its_last_use():
    x, saved, alive = rand(4, grad=True), [], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(StorageWeakRef(x.untyped_storage())) or x.detach(), lambda x: x
    ):
        loss = shard(lambda x: Counted.apply(x, "first").exp().exp().sum(), ONE)(x)
    with pytest.MonkeyPatch.context() as patch:
        count = SimpleNamespace(append=lambda _: alive.append(sum(not each.expired() for each in saved)))
        patch.setitem(globals(), "CALLS", count)
        loss.backward()
    assert len(saved) == 3 and alive == [1]  # both results of exp are gone; the third is autograd's token


def test_a_graph_that_is_dropped_is_freed_without_the_collector():
    sharded, x = shard(torch.exp, MESH, in_specs=P()), rand(4, grad=True)
    sharded(x)
    gc.disable()
    try:
        result = weakref.ref(sharded(x))
        assert result() is None
    finally:
        gc.enable()


def test_what_is_detached_inside_gets_no_backward():
    x, w = rand(4, grad=True), rand(4, grad=True)
    fake = x.exp()
    y, same = shard(lambda fake, w: (y := (fake.detach() * w).sum(), y.detach()), MESH)(fake, w)
    assert not same.requires_grad
    y.backward()
    fake.sum().backward()
    assert_close([x.grad, w.grad], [fake.detach()] * 2)


def test_checkpointing_around_a_sharded_function_keeps_its_masks():
    x = torch.ones(64, dtype=torch.float64, requires_grad=True)
    y = checkpoint(shard(lambda x: F.dropout(x, 0.5).square(), MESH), x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad, 2 * y.detach())


def test_backward_under_a_memory_limit_recomputes():
    def loss(w, x):
        for _ in range(8):
            x = F.dropout(torch.tanh(x @ w), 0.1).sin()
        return x.sum()

    w, x = rand(8, 8, grad=True), rand(512, 8)
    roomy = shard(loss, MESH, in_specs=(P(), P("a")))
    tight = shard(loss, MESH, in_specs=(P(), P("a")), memory_limit=roomy.plan(w, x).peak_memory * 0.6)
    assert "recomput" in str(tight.plan(w, x))
    same_gradients(*(torch.manual_seed(0) and f(w, x) for f in (tight, roomy)), [w])


def test_the_plan_has_backward_only_where_it_is_needed(tmp_path):
    w, x, _ = problem(MESH, grad=True)
    x = rand(1 << 16, 3)
    sharded = shard(mse, MESH, in_specs=(P(), P("a")))
    with torch.no_grad():
        forward = sharded.plan(w, x)
    joint = sharded.plan(w, x)
    # The loss is reduced, and with backward the weights' gradients too.
    assert [[c.bytes for c in plan.collectives] for plan in (forward, joint)] == [[8], [8, 8 * (30 + 40)]]
    joint.save(tmp_path / "plan.json")
    same_gradients(
        shard(mse, MESH, plan=funcpar.load_plan(tmp_path / "plan.json"))(w, x), mse(w, x), [w["up"]]
    )
    assert_close(loss := shard(mse, MESH, plan=forward)(w, x), mse(w, x))
    with pytest.raises(funcpar.Error, match="plan was made without"):
        loss.backward()


def test_a_step_that_takes_its_own_gradients_gets_no_backward(counts):
    w, x, _ = problem(MESH)

    def step(w, x):
        return {name: w[name] - 0.1 * g for name, g in grad(mse)(w, x).items()}

    sharded, parameters = shard(step, MESH), {name: nn.Parameter(value) for name, value in w.items()}
    assert sharded.plan(parameters, x) is sharded.plan(w, x)
    first = sharded(parameters, x)
    with pytest.raises(funcpar.Error, match="takes gradients itself"):
        torch.autograd.grad(first["up"].sum() + parameters["up"].sum(), parameters["up"])
    second = sharded({name: value * 1 for name, value in first.items()}, x)
    assert not any(node for node, _ in second["up"].grad_fn.next_functions if node and node.next_functions)
    assert counts.captures.call_count == 1


def test_transforms_nest():
    w, x, specs = problem(MESH)
    xs, loss, model = rand(2, 3, 5, 3), shard(mse, MESH, in_specs=specs), shard(mlp, MESH, in_specs=specs)
    for nest, ours, theirs in [
        (lambda f: vmap(vmap(grad(f), (None, 0)), (None, 0))(w, xs), loss, mse),
        (lambda f: vmap(jacrev(f, 1), (None, 0))(w, xs[0]), model, mlp),
        (lambda f: vmap(lambda scale: grad(lambda x: f(w, x) * scale)(x))(x[0]), loss, mse),
        (lambda f: grad(lambda x: f(w, x).sum())(x), shard(grad(mse, 1), MESH), grad(mse, 1)),
        (lambda f: vmap(lambda row: grad(f)(row, row))(x), shard(torch.dot, MESH), torch.dot),
    ]:
        assert_close(nest(ours), nest(theirs))

    layer = nn.Linear(3, 2).double()
    same_gradients(*(vmap(f)(x).square().sum() for f in (shard(layer, MESH), layer)), [layer.weight])
    values = (
        grad_and_value(f)(x)[1] for f in (shard(lambda x: layer(x).sum(), MESH), lambda x: layer(x).sum())
    )
    same_gradients(*values, [layer.weight])


def test_vmap_keeps_its_kinds_of_randomness():
    dropout, x = shard(lambda x: F.dropout(x, 0.5), MESH), torch.ones(2, 64)
    assert torch.equal(*vmap(dropout, randomness="same")(x))
    assert not torch.equal(*vmap(dropout, randomness="different")(x))
    assert not torch.equal(*vmap(lambda _: dropout(x[0]), randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropout)(x)


def test_inner_specs_become_constraints():
    w, x, specs = problem(MESH)
    inner = shard(mlp, Mesh(a=2), in_specs=specs, out_specs=P(None, "a"))
    outer = shard(grad(lambda w, x: inner(w, x=x).square().mean()), MESH, in_specs=P())
    assert_close(outer(w, x), grad(mse)(w, x))
    assert outer.plan(w, x).collectives and not shard(grad(mse), MESH, in_specs=P()).plan(w, x).collectives
    assert shard(inner, MESH).plan(w, x).out_specs == P(None, "a")

    double = shard(lambda x: x.mul_(2).sum(), MESH, in_specs=P("a"))
    assert_close(shard(lambda x: double(x) + x.sum(), MESH)(changed := x.clone()), 4 * x.sum())
    assert_close(changed, 2 * x)


def second_order(x):
    (first,) = torch.autograd.grad(shard(torch.sin, MESH)(x.requires_grad_()).sum(), x, create_graph=True)
    torch.autograd.grad((first + x).sum(), x)


def backward_in_legacy_vmap(x):
    torch.autograd.grad(shard(torch.sin, MESH)(x.requires_grad_()), x, torch.eye(3), is_grads_batched=True)


def changed_by_a_training_step(x):
    y = x.requires_grad_() * 2
    shard(lambda y: grad(torch.prod)(y.mul_(3)), MESH)(y)
    y.sum().backward()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (second_order, "differentiated again"),
        (lambda x: grad(lambda x: grad(shard(torch.prod, MESH))(x).sum())(x), "differentiated again"),
        (lambda x: jvp(shard(torch.sin, MESH), (x,), (x,)), "Forward-mode"),
        (changed_by_a_training_step, "takes gradients itself"),
        (lambda x: grad(lambda x: shard(Tensor.add_, MESH)(torch.ones(3), x).sum())(x), "change an input"),
        (backward_in_legacy_vmap, "is_grads_batched"),
        (lambda x: grad(lambda w: shard(lambda x: x @ w, MESH)(x))(x), "closes over"),
        (lambda x: vmap(lambda w: shard(lambda x: x * w, MESH)(x))(x), "closes over"),
        (lambda x: shard(shard(torch.sin, Mesh(b=2)), MESH)(x), r"Mesh\(b=2\) is called inside"),
        (lambda x: shard(lambda x: x.exp().add_(1).sum(), MESH)(x.requires_grad_()).backward(), "inplace"),
    ],
)
def test_what_is_not_supported_is_an_error(misuse, message):
    with pytest.raises(funcpar.Error, match=message):
        misuse(torch.ones(3))
