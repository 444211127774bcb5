import collections
import contextlib
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, Strided, shard

MESH = Mesh(data=2, model=3)
Pair = collections.namedtuple("Pair", "left right")


def test_pytrees_keywords_and_static_values():
    def fn(params, x, scale=1, *, mode):
        """Scales."""
        return {"y": x @ params["w"].left * scale + params["w"].right[0], "mode": mode, "none": None}, x, 3

    params, x = {"w": Pair(torch.randn(4, 5), [torch.randn(5)])}, torch.randn(7, 4)
    sharded = shard(fn, MESH, in_specs=({"w": (P(None, "model"), None)}, P("data")))
    assert inspect.signature(sharded) == inspect.signature(fn) and sharded.__doc__ == "Scales."
    for call in (lambda f: f(params, x, mode="a"), lambda f: f(params, scale=2, mode="b", x=x)):
        (tree, same, three), (expected, _, _) = call(sharded), call(fn)
        assert_close((tree.pop("y"), same), (expected.pop("y"), x))
        assert (tree, three) == (expected, 3)
    plan = sharded.plan(params, x, mode="a")
    assert plan.in_specs[0]["w"].left == P(None, "model") and plan.out_specs[1:] == (P("data"), None)
    assert isinstance(plan.program, torch.export.ExportedProgram)
    assert_close(plan.program.module()(params, x, mode="a")[0]["y"], fn(params, x, mode="a")[0]["y"])


def test_a_keyword_may_repeat_the_name_of_a_positional_only_parameter():
    def fn(x, /, **kwargs):
        return x - 2 * kwargs["x"]

    first, second = torch.randn(4, 3), torch.randn(3)
    sharded = shard(fn, MESH, in_specs=(P("data", "model"),))
    assert_close(sharded(first, x=second), fn(first, x=second))


def test_functions_without_arguments_or_results():
    assert_close(
        shard(lambda: torch.arange(6.0) + torch.tensor([1.0]), MESH, out_specs=P("model"))(),
        torch.arange(1.0, 7),
    )
    assert shard(lambda x: None, MESH)(torch.ones(2)) is None
    assert_close(shard(lambda x: x.sum(0), MESH, in_specs=P("data"))(torch.ones(0, 3)), torch.zeros(3))


def test_a_loop_traces_and_plans_once_and_a_new_batch_size_keeps_the_layouts(counts):
    def step(w, x):
        return w - 0.1 * torch.func.grad(lambda w: (x @ w).square().mean())(w), x.sum()

    sharded, w = shard(step, MESH), torch.randn(1024, 1024)
    first = sharded.plan(w.to("meta"), torch.empty(8, 1024, device="meta"))
    for _ in range(3):
        w, _ = sharded(w, x := torch.randn(8, 1024))
        assert sharded.plan(w, x) is first
    assert counts.captures.call_count == 1 and first.out_specs[0] == first.in_specs[0] != P()
    huge = torch.empty(1 << 20, 1024, device="meta")
    assert (
        sharded.plan(w, huge).in_specs[0] == first.in_specs[0] != shard(step, MESH).plan(w, huge).in_specs[0]
    )


def test_grad_mode_and_autocast_make_new_plans():
    def fn(x):
        return x @ x * (2 if torch.is_grad_enabled() else 3)

    sharded, x = shard(fn, MESH, in_specs=P("data")), torch.eye(4)
    for context in (
        contextlib.nullcontext,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
    ):
        with context():
            assert_close(sharded(x), fn(x))


def test_an_object_that_changed_makes_a_new_plan():
    class Options:
        pass

    options, model, x = Options(), nn.Linear(2, 2), torch.ones(4, 2)
    sharded = shard(lambda options, model, x: model(x) * options.scale, MESH)
    for options.scale, state in [(2, model.state_dict()), (3, {}), (3, nn.Linear(2, 2).state_dict())]:
        model.load_state_dict(state, strict=False, assign=True)
        assert_close(sharded(options, model, x), model(x) * options.scale)


def test_any_strides_serve_one_plan():
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q).view(-1)

    sharded, q = shard(fn, MESH, in_specs=P("data")), torch.randn(2, 3, 4, 4)
    for x in (q, q.mT, torch.randn(2, 3, 4, 8)[..., ::2], q[:, :, :, :1].expand(2, 3, 4, 4)):
        assert_close(sharded(x), fn(x.contiguous()))


@pytest.mark.parametrize("dense", [lambda x: x.reshape(-1), torch.Tensor.contiguous])
def test_a_write_through_what_is_a_view_only_for_some_strides_reaches_the_caller(dense):
    sharded = shard(lambda x: dense(x).add_(1).sum(), Mesh(a=2))
    transposed, plain = torch.zeros(3, 3).T, torch.zeros(3, 3)
    assert sharded(transposed) == sharded(plain) == 9
    assert (transposed == 0).all() and (plain == 1).all()


def test_closed_over_tensors_are_live_and_mutations_reach_the_caller():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6))
            self.weight = nn.Parameter(torch.ones(6))

        def forward(self, x):
            self.total += x.sum(0)
            self.last = x
            x[0].zero_()
            return x * self.weight.detach()

    model = Counter()
    sharded, buffer = shard(model, MESH, in_specs=P("data", "model")), model.total
    for scale in (1, 5):
        model.weight.data.fill_(scale)
        x = torch.ones(4, 6)
        assert sharded(x)[:, 0].tolist() == [0, scale, scale, scale] and x[:, 0].tolist() == [0, 1, 1, 1]
    sharded.warmup(rehearsed := torch.ones(4, 6))
    assert model.total is buffer and buffer.tolist() == [8] * 6 and model.last is x and rehearsed.all()
    model.double()
    assert sharded(torch.ones(4, 6)).dtype == torch.float64 and model.total.tolist() == [12] * 6


def test_a_tensor_passed_twice():
    def fn(a, b):
        a.add_(1)
        return b * 2

    sharded, x = shard(fn, MESH, in_specs=P("data")), torch.zeros(4)
    assert sharded(x, x).tolist() == [2] * 4
    assert sharded(x, torch.zeros(4)).tolist() == [0] * 4 and x.tolist() == [2] * 4
    with pytest.raises(funcpar.Error, match="shares its memory"):
        sharded(x, x[:])
    assert x.tolist() == [2] * 4


def test_an_op_without_a_rule_runs_replicated_and_is_listed():
    def fn(x):
        return torch.linalg.matrix_exp(x * 0.1) + torch.linalg.inv(x)

    sharded, x = shard(fn, MESH, in_specs=P("data", "model")), torch.randn(6, 6, dtype=torch.float64)
    assert_close(sharded(x), fn(x))
    assert "aten.linalg_matrix_exp.default" in sharded.plan(x).fallbacks
    assert "linalg_matrix_exp" in str(sharded.plan(x))
    with pytest.raises(torch.linalg.LinAlgError):
        sharded(torch.zeros(6, 6, dtype=torch.float64))


def test_plain_autograd_inside_and_no_silent_loss_of_gradients_outside():
    def fn(w, x):
        return torch.autograd.grad((x @ w).square().sum(), w)[0] if w.requires_grad else w

    sharded, w, x = (
        shard(fn, MESH, in_specs=(None, P("data"))),
        torch.randn(3, requires_grad=True),
        torch.randn(4, 3),
    )
    assert_close((sharded(w, x), sharded(w.detach(), x)), (fn(w, x), w))
    (shard(torch.sum, MESH)(w) + w.sum()).backward()
    assert w.grad.tolist() == [2] * 3


def test_random_ops_agree_on_every_mesh():
    def fn(x):
        noise = [
            torch.rand_like(x),
            torch.randn_like(x),
            torch.bernoulli(x),
            F.dropout(x, 0.25),
            F.dropout1d(x),
        ]
        return [*noise, torch.randint(3, 9, x.shape), torch.randperm(60), torch.empty_like(x).exponential_()]

    x, results = torch.full((60, 50), 0.3), []
    for mesh, spec in [
        (Mesh(a=1), P()),
        (MESH, P("data", "model")),
        (MESH, P(None, (Strided("model", 2), "data"))),
    ]:
        torch.manual_seed(1)
        sharded = shard(fn, mesh, in_specs=spec)
        sharded.warmup(x)
        results.append(sharded(x))
    assert_close(results[1:], [results[0]] * 2)
    assert not any(torch.equal(a, b) for a, b in zip(sharded(x), results[0]))
    moments = [
        (0.5, 0.289),
        (0, 1),
        (0.3, 0.458),
        (0.3, 0.173),
        (0.3, 0.3),
        (5.5, 1.708),
        (29.5, 17.46),
        (1, 1),
    ]
    for (mean, deviation), y in zip(moments, results[0]):
        assert (y.float().mean(), y.float().std()) == pytest.approx((mean, deviation), abs=0.1)


def test_a_function_without_random_ops_leaves_the_generator_alone():
    state = torch.get_rng_state()
    shard(torch.sin, MESH)(torch.ones(3))
    assert torch.equal(state, torch.get_rng_state())


def test_helpers_are_the_identity_outside_shard():
    tree = {"x": torch.ones(4), "n": 3}
    assert funcpar.constrain(tree["x"], P("data")) is funcpar.gather(tree)["x"] is tree["x"]
    assert funcpar.from_local(tree, MESH, P("data"))["x"] is tree["x"]


def test_constrain_composes_with_transforms():
    def f(x):
        return funcpar.constrain(x.sin(), P("model")).square().sum()

    def fn(x):
        return (
            torch.vmap(torch.func.grad(f))(x),
            torch.func.jvp(f, (x[0],), (x[1],)),
            torch.func.hessian(f)(x[0]),
        )

    x = torch.randn(4, 6)
    assert_close(shard(fn, MESH)(x), fn(x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"in_specs": ({"wte": P("tp")}, None)},
            r"""argument 'params\["wte"\]' names the axis 'tp', but the mesh has 'data' and 'model'""",
        ),
        ({"in_specs": (None, P(free="tp"))}, "argument 'x' names the axis 'tp'"),
        ({"out_specs": P("tp")}, "out_specs for 'result' names the axis 'tp'"),
        ({"in_specs": (None, P(None, None, "data"))}, "3 entries, but the tensor has 2 dimensions"),
        ({"in_specs": (None, P(Strided("data", 3)))}, "size 4 cannot be viewed"),
        ({"in_specs": (P(),)}, "1 entries.*2 positional"),
        ({"in_specs": (P(), P(), P())}, "3 entries.*2 positional"),
        ({"in_specs": {"x": P()}}, "must be a tuple"),
        ({"in_specs": ({"wpe": P()}, None)}, 'params\\["wpe"\\], which does not exist'),
        ({"in_specs": ({}, None)}, 'none for params\\["wte"\\]'),
        ({"in_specs": (None, [P(), P()])}, "one Tensor"),
        ({"in_specs": (None, "data")}, r"Write P\("),
        ({"out_specs": (P(), P())}, "out_specs does not match"),
    ],
)
def test_bad_specs(options, words):
    with pytest.raises(funcpar.Error, match=words):
        shard(lambda params, x: x @ params["wte"], MESH, **options)(
            {"wte": torch.ones(4, 4)}, torch.ones(4, 4)
        )


def test_bad_calls():
    sine = shard(torch.sin, MESH)
    for call, words in [
        (lambda: sine(torch.empty(3, device="meta")), r"no data.*\.plan"),
        (lambda: sine(np.ones(3)), "ndarray.*Convert it"),
        (
            lambda: shard(lambda x: funcpar.constrain(x, P("tp")), MESH)(torch.ones(3)),
            "constrain names the axis 'tp'",
        ),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            call()
