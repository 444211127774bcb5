"""`shard_module` in an ordinary loop, against the same loop in eager PyTorch in float64."""

import copy
import gc
import inspect
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, Strided, gather, shard_module
from tests.ranks import run_on_ranks

MESH = Mesh(a=2)
OPTIMIZERS = {
    2: [partial(torch.optim.Adam, foreach=False)],
    3: [partial(torch.optim.AdamW, lr=0.01, fused=True), partial(torch.optim.SGD, momentum=0.9, fused=True)],
    4: [partial(torch.optim.AdamW, lr=0.01, foreach=True)],
}
"""By the number of ranks: DTensor takes its time over each op that is new to it."""


class Tagger(nn.Module):
    """Tied, frozen, unused and 0-dim parameters, and running statistics."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.up, self.down, self.head = nn.Linear(4, 10), nn.Linear(10, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale, self.unused = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(3))
        self.down.bias.requires_grad_(False)
        self.double()

    def forward(self, tokens, labels=None):
        logits = self.head(self.down(F.gelu(self.up(self.norm(self.embed(tokens)))))) * self.scale
        return logits if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def pair(mesh):
    """A sharded model whose ranks were seeded apart, and rank 0's as it was."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    model = Tagger()
    torch.manual_seed(0)
    twin, first, last = Tagger(), *(list(mesh.shape)[i] for i in (0, -1))
    specs = {"embed.weight": P(first), "up.weight": P(Strided(last, 2)), "down.weight": P(None, last)}
    tokens = torch.randint(7, (6,))
    return shard_module(model, mesh, (tokens,), {"labels": tokens}, param_specs=specs), twin


def layouts(tensors):
    return [getattr(x, "placements", None) for x in tensors]


def train(model, optimizer, batches):
    """Accumulates a loss from inside the model and one from outside, and evaluates between steps."""
    scheduler, seen = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    for tokens, labels in batches:
        model.train()(tokens, labels=labels)["loss"].backward()
        F.cross_entropy(model(labels), tokens).backward()
        trained = [p for p in model.parameters() if p.grad is not None]
        assert layouts(p.grad for p in trained) == layouts(trained) and model.unused.grad is None
        seen.append(gather(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen.append(model.eval()(tokens, labels=labels))
    return seen


def an_ordinary_loop(mesh):
    model, twin = pair(mesh)
    before, batches = layouts(model.parameters()), [torch.randint(7, (2, size)) for size in (6, 2)]
    assert all(before) == dist.is_initialized() and model.head.weight is model.embed.weight
    for make in OPTIMIZERS[mesh.size]:
        assert_close(*(train(each, make(each.parameters()), batches) for each in (model, twin)))
        assert_close(gather(model.state_dict()), twin.state_dict())
    assert layouts(model.parameters()) == before

    for state in (Tagger().state_dict(), copy.deepcopy(model.state_dict())):
        model.load_state_dict(state)
        assert_close(gather(model.state_dict()), gather(state))
    assert layouts(model.parameters()) == before and model.head.weight is model.embed.weight


def the_module_stays_a_module(mesh):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    twin, calls = copy.deepcopy(model), []
    assert shard_module(model, mesh, x, param_specs=P("a")) is model
    average = copy.deepcopy(model)
    model.register_forward_hook(lambda *_: calls.append(1))
    before = twin(x)
    for each in (model, twin):
        each(input=x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_close([model(x), average(x)], [twin(x), before])
    assert len(calls) == 2

    def per_sample(module):
        loss = lambda p, x: torch.func.functional_call(module, p, x).square().sum()  # noqa: E731
        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x)

    assert_close(gather(per_sample(model)), per_sample(twin))
    for foreach in (False, True):
        loss = model(x.requires_grad_()).sum()
        torch.optim.SGD(model.parameters(), 0.1, foreach=foreach).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def each_rank_brings_its_batch(mesh):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    twin, batch = copy.deepcopy(model), funcpar.from_local(x.chunk(2)[dist.get_rank()], mesh, P("a"))
    with torch.device("meta"):
        model = model if dist.get_rank() == 0 else nn.Linear(3, 4).double()
    shard_module(model, mesh, (batch,))(batch).square().sum().backward()
    twin(x).square().sum().backward()
    assert_close(gather(model.weight.grad), twin.weight.grad)
    with pytest.raises(funcpar.Error, match="from_local"):
        model(x + dist.get_rank())
    with pytest.raises(funcpar.Error, match="different calls"):
        shard_module(nn.Linear(3, 4 + dist.get_rank()), mesh, torch.ones(3))


def a_failure_on_one_rank_leaves_the_module_as_it_was(mesh):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.ones(5, 3)
    parameters, before, empty = list(map(id, model.parameters())), model(x), torch.empty

    def empty_until_the_last_layer(*args, **kwargs):
        if args == ((2, 4),) and kwargs.get("device") == mesh.device and dist.get_rank() == 1:
            raise MemoryError("no room")
        return empty(*args, **kwargs)

    with mock.patch("torch.empty", empty_until_the_last_layer), pytest.raises(Exception, match="no room"):
        shard_module(model, mesh, x, param_specs=P("a"))
    assert list(map(id, model.parameters())) == parameters and torch.equal(model(x), before)
    shard_module(model, mesh, x)(x)


def whole_parameters_are_freed(mesh):
    model, batch = nn.Linear(3, 4), torch.ones(3)
    weight = model.weight
    old = [weakref.ref(x) for x in (weight, model.bias, batch)]
    shard_module(model, mesh, batch, param_specs=P("a"))
    del batch
    gc.collect()
    assert weight is model.weight and [each() for each in old] == [None] * 3


def on_ranks(axes, names):
    for name in names:
        globals()[name](Mesh(**axes))


def test_on_a_simulated_mesh():
    on_ranks({"a": 2}, ["an_ordinary_loop", "the_module_stays_a_module"])


def test_on_two_ranks():
    names = ["the_module_stays_a_module", "each_rank_brings_its_batch", "whole_parameters_are_freed"]
    run_on_ranks(2, on_ranks, {"a": 2}, [*names, "a_failure_on_one_rank_leaves_the_module_as_it_was"])


@pytest.mark.parametrize("axes", [{"a": 3}, {"a": 2, "b": 2}])
def test_the_loop_on_real_ranks(axes):
    run_on_ranks(Mesh(**axes).size, on_ranks, axes, ["an_ordinary_loop"])


def test_every_plan_keeps_the_examples_layouts():
    model, x = nn.Sequential(nn.Linear(512, 2048), nn.Linear(2048, 512)), torch.randn(4, 512)
    shard_module(model, MESH, (x,))
    specs = model.forward.plan().in_specs[0]
    assert specs["0.weight"] != P() and model.forward.plan(x) is model.forward.plan()
    assert model.forward.plan(torch.randn(65536, 512, device="meta")).in_specs[0] == specs
    assert 'params["0.weight"]' in str(model.forward.plan())


def test_a_given_plan_serves_the_example_and_leaves_other_calls_free():
    model, x = nn.Linear(3, 4), torch.randn(5, 3)
    twin = copy.deepcopy(model)
    plan = shard_module(copy.deepcopy(model), MESH, x, param_specs={"weight": P(None, "a")}).forward.plan()
    shard_module(model, MESH, x, plan=plan)
    assert_close([model(x), model(x[:2])], [twin(x), twin(x[:2])])
    assert model.forward.plan(x[:2]).in_specs[0]["weight"] == P(None, "a")


def test_only_a_large_result_beside_a_loss_stays_split():
    class Head(nn.Linear):
        def forward(self, x, loss=False):
            y = super().forward(x)
            return (y, y[0], y.sum()) if loss else (y,)

    x = torch.empty(1 << 16, 8, device="meta")
    plan = shard_module(Head(8, 8), MESH, x, in_specs=P("a")).forward.plan
    assert plan().out_specs == (P(),) and plan(x, loss=True).out_specs == (P("a"), P(), P())


@pytest.mark.parametrize("trains", [True, False])
def test_a_module_that_does_not_fit_is_not_told_to_donate(trains):
    with pytest.raises(funcpar.Error, match="No plan fits") as raised:
        shard_module(nn.Linear(4, 4).requires_grad_(trains), MESH, torch.ones(4), memory_limit=8)
    assert "donate" not in str(raised.value)


def test_autocast_and_unfreezing():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    shard_module(model, MESH, (x,))
    for each in (model, twin):
        each(x).sum().backward()
        assert each[0].weight.grad is None
        with torch.autocast("cpu", torch.bfloat16):
            y = each.requires_grad_()(x)
        assert y.dtype == torch.bfloat16
        y.float().square().sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), rtol=0.03, atol=0.03)
    with torch.inference_mode():
        assert_close(model(x), twin(x))


class Forces(nn.Linear):
    """Takes a gradient in forward, and assigns to a buffer."""

    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, params):
        self.calls = self.calls + 1
        return torch.func.grad(lambda x: nn.Linear.forward(self, x).tanh().sum())(params)


def test_a_module_may_take_gradients_and_assign_buffers():
    model, x = Forces(), torch.randn(4, 3, dtype=torch.float64)
    twin = copy.deepcopy(model)
    for each in (shard_module(model, MESH, (x,), in_specs=(P("a"),)), twin):
        (each(x) * each(params=x)).sum().backward()
    assert_close([model.weight.grad, model.calls], [twin.weight.grad, twin.calls])


def test_a_sharded_module_joins_a_sharded_step():
    model, x = nn.Linear(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    twin, outer = copy.deepcopy(model), shard_module(model, MESH, (x,), param_specs=P("a"))
    funcpar.shard(lambda x: outer(x).sin().sum(), MESH)(x).backward()
    twin(x).sin().sum().backward()
    assert_close(model.weight.grad, twin.weight.grad)


def test_a_causal_language_model():
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=33, n_layer=1, n_embd=8, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).double().eval(), torch.randint(33, (3, 5))
    twin, batch = copy.deepcopy(model), {"input_ids": tokens, "labels": tokens}
    shard_module(model, MESH, (), batch)
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    ours, theirs = model(**batch), twin(**batch)
    assert type(ours) is type(theirs)
    assert_close([ours.loss, ours.logits], [theirs.loss, theirs.logits])
    (ours.loss + theirs.loss).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), rtol=1e-5, atol=1e-6)
    with pytest.raises(funcpar.Error, match="use_cache=False"):
        len(model(tokens, use_cache=True).past_key_values)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.sin, MESH, ()), {}, "torch.nn.Module"),
        ((None, MESH, {"input": torch.ones(3)}), {}, "example_kwargs"),
        ((None, MESH, torch.ones(3)), {"param_specs": {"wieght": P()}}, "wieght"),
        ((None, MESH, torch.ones(3)), {"donate_argnums": 0}, "donate_argnums"),
        ((None, MESH, torch.ones(3)), {"memory_limit": 8}, "No plan fits"),
    ],
)
def test_a_refused_call_leaves_the_module_as_it_was(arguments, options, message):
    model = nn.Linear(3, 4)
    with pytest.raises(funcpar.Error, match=message):
        shard_module(arguments[0] or model, *arguments[1:], **options)
    shard_module(model, MESH, torch.ones(3))
    with pytest.raises(funcpar.Error, match="already sharded"):
        shard_module(model, MESH, torch.ones(3))
