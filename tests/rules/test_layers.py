"""Rows and rewrites together: layers' gradients under `shard`, with the input pinned to each dimension."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import funcpar
from funcpar import Mesh, P
from funcpar.ir.graph import make_call
from funcpar.rules.interpreter import expand, work
from funcpar.rules.notation import Rule
from funcpar.rules.tables import RULES, bind_call
from tests.rules.samples import convolutions
from tests.rules.samples.tensors import index, t

aten = torch.ops.aten
IDS, OFFSETS = index(5, 7), torch.tensor([0, 2, 2, 6])


def _instance_norm(x, w):
    mean, var = x.new_zeros(4), x.new_ones(4)
    return F.instance_norm(x, mean, var, w, w) + mean[:, None] + var[:, None]


def _batch_norm(x, w):
    mean, var = x.new_zeros(4), x.new_ones(4)
    return torch.batch_norm(x, w, None, mean, var, True, 0.1, 1e-5, False) + mean[:, None] + var[:, None]


def _cache(x, w):
    cache = x.new_zeros(3, 6)
    cache[:, 1:5] = x * w
    cache[1] = 2 * cache[0]
    cache[cache > 1] = 0.5
    return cache


def _optimizer(x, w):
    values = [x.clone(), w.clone()]
    torch._foreach_mul_(values, [0.5, 2.0])
    torch._foreach_addcmul_(values, [x, w], [x, w], value=3)
    return torch.stack(torch._foreach_norm(values))


def _rotation(x, w):
    return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(w), w).conj())


LAYERS = {
    "complex numbers": (lambda x, w: (torch.exp(1j * x) + w / 2j).abs(), (3, 4), (4,)),
    "depthwise": (
        lambda x, w: F.max_pool2d(F.conv2d(x, w, w[:, 0, 0, 0], groups=4), 2),
        (3, 4, 5, 5),
        (4, 1, 2, 2),
    ),
    "transposed": (
        lambda x, w: F.interpolate(F.conv_transpose1d(x, w), 9, mode="linear"),
        (3, 4, 5),
        (4, 2, 3),
    ),
    "group norm": (lambda x, w: F.group_norm(x, 2, w, w), (3, 4, 5), (4,)),
    "instance norm": (_instance_norm, (3, 4, 5), (4,)),
    "batch norm": (_batch_norm, (3, 4, 5), (4,)),
    "weighted bags": (
        lambda x, w: F.embedding_bag(IDS, x, OFFSETS, mode="sum", per_sample_weights=w),
        (5, 2),
        (7,),
    ),
    "mean of bags": (lambda x, w: F.embedding_bag(IDS, x, OFFSETS, padding_idx=1) * w, (5, 2), (2,)),
    "max of bags": (lambda x, w: F.embedding_bag(IDS, x, OFFSETS, mode="max") * w, (5, 2), (2,)),
    "indexing": (lambda x, w: x[IDS, IDS - 5] * w.index_select(0, IDS), (5, 5), (5,)),
    "statistics": (lambda x, w: x.std(0) * (x * w).max(0).values + x.argmin(), (5, 4), (4,)),
    "loss": (
        lambda x, w: F.binary_cross_entropy_with_logits(x, w.sigmoid()) + F.mse_loss(x, w),
        (5, 4),
        (5, 4),
    ),
    "circular pad": (lambda x, w: F.pad(x, (1, 2), mode="circular") * w, (3, 2, 4), (7,)),
    "writes": (_cache, (3, 4), (4,)),
    "foreach": (_optimizer, (3, 4), (5,)),
    "complex": (_rotation, (3, 4, 2), (4,)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_gradients_are_eagers_without_a_fallback(name):
    layer, *shapes = LAYERS[name]
    args = t(*shapes[0]), t(*shapes[1])

    def step(*operands):
        operands = [x.detach().requires_grad_() for x in operands]
        loss = layer(*operands).sin().sum()
        return loss.detach(), torch.autograd.grad(loss, operands)

    for spec in (P("a"), P(None, "a")):
        sharded = funcpar.shard(step, Mesh(a=3), in_specs=(spec, None))
        torch.testing.assert_close(sharded(*args), step(*args), rtol=1e-9, atol=1e-9)
        assert not sharded.plan(*args).fallbacks


@pytest.mark.parametrize("reduce", [torch.var, torch.argmax, lambda x, dim: x.min(dim)[:]])
def test_a_reduction_over_a_split_dimension_sends_only_its_summaries(reduce):
    x = torch.empty(1 << 20, 8, device="meta")
    plan = funcpar.shard(lambda x: reduce(x, 0), Mesh(a=4), in_specs=(P("a"),)).plan(x)
    assert 0 < sum(collective.bytes for collective in plan.collectives) < 1000


@pytest.mark.parametrize(("op", "args"), list(convolutions.samples()))
def test_a_convolutions_flops_are_the_flop_counters(op, args):
    with FlopCounterMode(display=False) as counter:
        bound = bind_call(make_call(op, args, {}, op(*args)))
    (whole,) = expand(bound, (1,))
    assert work(bound, whole, (1,), Mesh(a=1).hardware).flops == counter.get_total_flops()


@pytest.mark.parametrize("signature", ["n -> n", lambda call: call.self.shape[5]])
def test_a_call_that_its_row_does_not_fit_runs_replicated(monkeypatch, signature):
    monkeypatch.setitem(RULES, aten.cumsum.default, Rule(signature))
    sharded, x = funcpar.shard(lambda x: x.cumsum(0), Mesh(a=2), in_specs=(P("a"),)), t(4, 3)
    torch.testing.assert_close(sharded(x), x.cumsum(0))
    assert len(sharded.plan(x).fallbacks) == 1


@pytest.mark.parametrize(
    "write", [lambda x, i: x.index_fill(0, i, 1.0), lambda x, i: x.index_put((i,), x[0]), lambda x, i: x[i]]
)
def test_an_index_out_of_range_is_refused_where_its_dimension_is_split(write):
    def pinned(x, i):
        return funcpar.constrain(write(x, i), P("a"))

    with pytest.raises(IndexError):
        funcpar.shard(pinned, Mesh(a=2), in_specs=(P("a"), P()))(t(4, 4096), torch.tensor([0, 4]))


@pytest.mark.parametrize(
    ("draw", "median", "upper_quartile"),
    [
        (lambda x: x.exponential_(2), 0.3466, 0.6931),
        (lambda x: x.cauchy_(1, 0.5), 1.0, 1.5),
        (lambda x: x.log_normal_(0, 0.5), 1.0, 1.4011),
        (lambda x: x.random_(100, 300) / 200, 1.0, 1.25),
        (lambda x: torch.randint_like(x, 200) / 200, 0.5, 0.75),
    ],
)
def test_a_random_op_has_its_distribution_and_one_value_on_every_mesh(draw, median, upper_quartile):
    found = []
    for size in (1, 3):
        torch.manual_seed(0)
        sharded = funcpar.shard(lambda x: draw(x.clone()), Mesh(a=size), out_specs=P("a"))
        found.append(sharded(torch.zeros(20_000)))
    torch.testing.assert_close(*found)
    assert found[0].quantile(torch.tensor([0.5, 0.75])).tolist() == pytest.approx(
        [median, upper_quartile], abs=0.03
    )
