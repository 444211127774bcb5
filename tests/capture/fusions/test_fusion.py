import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.activations import ACT2FN

from funcpar import Mesh, P, shard
from funcpar.capture.fusions import patterns
from funcpar.ops.attention import blockwise
from tests.api.test_traps import Reverse

MESH = Mesh(a=2, b=2)
SPECS = P("a"), P("b"), P("b")


def arguments():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(4, 3, 6), (6, 6), (6,)]
    ]


def with_gradients(f):
    return torch.func.grad_and_value(lambda *args: f(*args).sin().sum(), argnums=(0, 1, 2))


def kernels_of(fn):
    """Also checks the numbers against eager PyTorch, and that no product is computed twice."""
    sharded = shard(fn, MESH, in_specs=SPECS)
    assert_close(sharded(*arguments()), fn(*arguments()), rtol=1e-11, atol=1e-11)
    plan = sharded.plan(*arguments())
    products = [
        n
        for n in plan.timeline.tasks.graph.nodes
        if n.phase == "forward" and n.call.op.overloadpacket.__name__.endswith("mm")
    ]
    assert len(products) == 1
    return plan.kernels


def conv1d(x, w, b):
    return torch.addmm(b, x.view(-1, 6), w).view(x.shape)


@pytest.mark.parametrize("linear", [F.linear, conv1d])
@pytest.mark.parametrize(
    "gelu",
    [
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        *(ACT2FN[name] for name in ["gelu_new", "gelu_python", "gelu_accurate", "gelu_pytorch_tanh"]),
        lambda x: (x + x * (x * (1 + 0.044715 * x**2) * math.sqrt(2 / math.pi)).tanh()) / 2,
    ],
)
def test_gelu_is_fused_in_any_spelling(linear, gelu):
    assert kernels_of(with_gradients(lambda *args: gelu(linear(*args)))) == {"bias_gelu": 1}


def second_user_later(x, w, b):
    h = F.linear(x, w, b)
    return F.gelu(h) + h


def mutated_result(x, w, b):
    h = F.linear(x, w, b)
    h[0].mul_(2)
    return F.gelu(h)


def mutated_bias(x, w, b):
    b = b.clone()
    h = F.linear(x, w, b)
    b.add_(1)
    return F.gelu(h)


def made_without_grad(x, w, b):
    with torch.no_grad():
        h = F.linear(x, w, b)
    return F.gelu(h) + x


def hooked(x, w, b, early):
    h = F.linear(x, w, b)
    y = None if early else F.gelu(h)
    h.register_hook(lambda grad: 3 * grad)
    return F.gelu(h) if early else y


def inner_gradient(x, w, b):
    h = F.linear(x.requires_grad_(), w, b)
    return torch.autograd.grad(F.gelu(h).sum(), h)[0]


@pytest.mark.parametrize(
    "fn",
    [
        *map(with_gradients, [second_user_later, mutated_result, mutated_bias, made_without_grad]),
        with_gradients(lambda *args: hooked(*args, early=True)),
        with_gradients(lambda *args: hooked(*args, early=False)),
        with_gradients(lambda *args: F.gelu(Reverse.apply(F.linear(*args)))),
        with_gradients(lambda *args: F.gelu(F.linear(*args).view(4, 2, 9))),
        with_gradients(lambda x, w, b: F.gelu(torch.addmm(b, x[0], w, beta=2))),
        with_gradients(
            lambda *args: (lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))))(F.linear(*args))
        ),
        with_gradients(lambda *args: ACT2FN["gelu_fast"](F.linear(*args))),  # its constant is cut short
        inner_gradient,
    ],
)
def test_what_would_change_a_result_is_not_fused(fn):
    assert kernels_of(fn) == {}


def dropped(x, w, b):
    return F.dropout(F.linear(x, w, b), 0.3)


def added_in_place(x, w, b):
    y = dropped(x, w, b)
    y += x
    return y


def added_to_the_residual(x, w, b):
    y = x * 2
    y.add_(dropped(x, w, b))
    return y


def seen_through_a_view(x, w, b):
    y = dropped(x, w, b)
    view = y.view(-1)
    y += x
    return y * view.sum()


def changed_afterwards(x, w, b):
    y = added_in_place(x, w, b)
    y[0] = 1
    return Reverse.apply(y)


@pytest.mark.parametrize(
    ("f", "uses"),
    [
        (lambda x, w, b: x + dropped(x, w, b), 1),
        (lambda x, w, b: torch.add(F.dropout(conv1d(x, w, b), 0.3), x), 1),
        (added_in_place, 1),
        (added_to_the_residual, 1),
        (lambda x, w, b: torch.add(x, dropped(x, w, b), alpha=2), 0),
        (lambda x, w, b: x[0] + dropped(x, w, b), 0),
        (lambda x, w, b: (y := dropped(x, w, b)) * (x + y), 0),
        (seen_through_a_view, 0),
        (changed_afterwards, 0),
    ],
)
def test_dropout_gives_the_same_fused_or_not(f, uses, monkeypatch):
    def run():
        torch.manual_seed(0)
        sharded = shard(with_gradients(f), MESH, in_specs=SPECS)
        return sharded(*arguments()), sharded.plan(*arguments()).kernels.get("bias_dropout_add", 0)

    fused, count = run()
    for function in (F.linear, torch.addmm):
        monkeypatch.delitem(patterns.PATTERNS, function)
    plain, none = run()
    assert (count, none) == (uses, 0)
    assert_close(fused, plain, rtol=1e-11, atol=1e-11)


def test_dropout_has_the_gradient_of_its_own_mask():
    def fn(x):
        y, pull = torch.func.vjp(lambda x: F.dropout(x, 0.3), x)
        return y, pull(torch.ones_like(x))[0]

    y, grad = shard(fn, MESH, in_specs=P("a", "b"))(x := torch.randn(40, 50))
    assert_close(y, x * grad)
    assert (grad == 0).float().mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"attn_mask": torch.eye(5) < 1, "scale": 0.2},
        {"attn_mask": torch.eye(5).double()},
    ],
)
def test_attention_with_dropout_is_attention(options):
    def fn(q, kv, p):
        return F.scaled_dot_product_attention(q, kv, kv * 2, dropout_p=p, enable_gqa=True, **options)

    q, kv = torch.randn(2, 4, 5, 3).double(), torch.randn(2, 2, 5, 3).double()
    sharded = shard(fn, MESH, in_specs=P("a", "b"))
    assert_close(sharded(q, kv, 1e-12), fn(q, kv, 0.0))
    assert not torch.allclose(sharded(q, kv, 0.5), fn(q, kv, 0.0)) and not sharded.plan(q, kv, 0.5).fallbacks


@pytest.mark.parametrize("block", [10, 60, 1 << 19])
@pytest.mark.parametrize("mask", [None, torch.eye(5) < 1, torch.rand(3, 1, 5, 5).double()])
def test_attention_with_dropout_is_the_written_out_formula(mask, block, monkeypatch):
    def written_out(q, k, v):
        bias = (
            torch.ones(5, 5).tril().log()
            if mask is None
            else mask.double().log()
            if mask.dtype == torch.bool
            else mask
        )
        return F.dropout((q @ k.mT / 2 + bias).softmax(-1), 0.3) @ v

    def called(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, 0.3, is_causal=mask is None)

    def run(f):
        def fn(*args):
            penalty = torch.func.grad(lambda *args: with_gradients(f)(*args)[0][1].square().sum())
            return with_gradients(f)(*args), penalty(*args) if block == 60 else None

        torch.manual_seed(1)
        return shard(fn, MESH, in_specs=P("a", "b"))(*args)

    monkeypatch.setitem(blockwise._SCORES, "cpu", block)
    args = [torch.randn(3, 4, 5, 4, dtype=torch.float64) for _ in range(3)]
    assert_close(run(called), run(written_out), rtol=1e-10, atol=1e-10)


def test_attention_with_dropout_keeps_no_scores():
    q = torch.empty(2, 4, 8192, 16, device="meta")
    fn = with_gradients(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
    )
    assert shard(fn, Mesh(a=1)).plan(q, q.clone(), q.clone()).peak_memory < 10 * q.nbytes


def test_fusion_under_autocast():
    def f(x, w, b):
        with torch.autocast("cpu"):
            return F.gelu(F.linear(x, w, b)).float()

    args, sharded = [x.float() / 2 for x in arguments()], shard(with_gradients(f), MESH, in_specs=SPECS)
    assert_close(sharded(*args), with_gradients(f)(*args), rtol=0.05, atol=0.05)
    assert sharded.plan(*args).kernels == {"bias_gelu": 1}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.relu(x=x + x),
        lambda x: torch.reshape(a=x, shape=(-1,)),
        lambda x: torch.flatten(x1=x),
        lambda x: F.linear(x=x, weight=x),
        lambda x: torch.repeat_interleave(repeats=torch.ones_like(x[0], dtype=torch.int64), output_size=3),
    ],
)
def test_a_call_without_an_operand_named_input_runs_as_written(fn):
    x = torch.randn(4, 3)
    assert_close(shard(fn, MESH)(x), fn(x))


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
def test_an_addition_with_its_factor_in_the_middle_runs_as_written():
    def fn(x):
        h = F.linear(x, x, x[0])
        return torch.add(h, 2, h)

    x = torch.randn(4, 4)
    assert_close(shard(fn, MESH)(x), fn(x))
