"""Any layer with transformers' interface for experts, and any call of PyTorch's grouped matmul, is split."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.ir.schedule import RunOp
from tests.models.mixtures import expert_splits, mesh_of
from tests.models.training import parameters

EXPERTS, DEPTH, WIDTH, TOKENS = 6, 8, 12, 7


def experts_layer(gate=None, activation="silu", implementation="grouped_mm", **flags):
    """Makes a layer of a class of its own. `gate(layer, projected)` takes the place of the default gate."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            has_gate, order = flags.get("has_gate", True), 1 if flags.get("is_transposed") else -1
            up = ("gate_up_proj", DEPTH, 2 * WIDTH) if has_gate else ("up_proj", DEPTH, WIDTH)
            for name, *shape in up, ("down_proj", WIDTH, DEPTH):
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape[::order]) / 3))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[1])))
            self.num_experts, self.act_fn = EXPERTS, ACT2FN[activation]
            self.scales = nn.Parameter(torch.rand(EXPERTS))

        def forward(self, x, ids, weights):
            return x * weights[:, :1]

        def _apply_post_expert_norm(self, rows, ids):
            return F.normalize(rows) * self.scales[ids, None]

    if gate:
        Experts._apply_gate = gate
    config = types.SimpleNamespace(_experts_implementation=implementation)
    return use_experts_implementation(Experts, **flags)(config)


def checked_plan(layer, mesh, ids=None, **options):
    """Returns the plan for the layer's gradients, once they have been compared with eager's."""

    def loss(params, x, weights, ids):
        y = torch.func.functional_call(layer, params, (x, ids, weights))
        return y.sin().sum(), y

    ids = torch.rand(TOKENS, EXPERTS).topk(2).indices if ids is None else ids
    args = parameters(layer), torch.randn(len(ids), DEPTH), torch.rand(ids.shape), ids
    step = torch.func.grad(loss, (0, 1, 2), has_aux=True)
    sharded = funcpar.shard(step, mesh, **options)
    assert_close(funcpar.gather(sharded(*args)), step(*args), rtol=1e-4, atol=1e-4)
    assert sharded.plan(*args).fallbacks == ()
    return sharded.plan(*args)


def on_halves(function):
    return lambda layer, projected: function(layer, *projected.chunk(2, -1))


def interleaved(layer, projected):
    gate, up = projected[..., ::2].clamp(max=0.5), projected[..., 1::2].clamp(-1, 1)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


FUSED = {
    "GELU, written out": dict(activation="gelu_new", is_transposed=True),
    "squared ReLU alone": dict(activation="relu2", has_gate=False, has_bias=True),
    "interleaved": dict(gate=interleaved, is_concatenated=False, has_bias=True),
    "limited afterwards": dict(gate=on_halves(lambda _, g, u: F.gelu(g).clamp(max=0.3) * u.clamp(min=-1))),
    "weights for each token": dict(activation="relu", implementation="batched_mm"),
}
UNFUSED = {
    "another activation": dict(activation="mish", has_bias=True),
    "the gate second": dict(gate=on_halves(lambda _, up, gate: F.silu(gate) * up)),
    "a lower limit": dict(gate=on_halves(lambda _, g, u: F.silu(g.clamp(min=0.1)) * u)),
    "a gate that rounds": dict(gate=on_halves(lambda _, g, u: F.silu(g).bfloat16().float() * u)),
    "a gate without gradient": dict(gate=on_halves(lambda _, g, u: F.silu(g.detach()) * u)),
    "a gate in place": dict(gate=lambda _, x: F.silu(x[:, :WIDTH].mul_(2)) * x[:, WIDTH:]),
    "a learned gate": dict(gate=on_halves(lambda self, g, u: g * torch.sigmoid(g * self.scales[0]) * u)),
    "a norm afterwards": dict(has_post_expert_norm=True, has_bias=True, is_transposed=True),
}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_each_kind_of_layer(name):
    layer = experts_layer(**(FUSED | UNFUSED)[name])
    plan = checked_plan(layer, mesh_of(a=2), in_specs=(P("a"), P("a"), P("a"), P("a")))
    assert ("experts" in plan.kernels, "routed_matmul" in plan.kernels) == (name in FUSED, name in UNFUSED)


def test_a_users_own_forward_is_left_as_it_is():
    assert not checked_plan(experts_layer(implementation="eager"), Mesh(a=1)).kernels


def test_a_hook_that_reads_the_activation_keeps_it():
    def with_activation(x):
        seen = []
        with layer.act_fn.register_forward_hook(lambda module, args, y: seen.append(y.square().sum())):
            return layer(x, ids, torch.ones(TOKENS, 2)), seen

    layer, x, ids = experts_layer(), torch.randn(TOKENS, DEPTH), torch.randint(EXPERTS, (TOKENS, 2))
    assert_close(funcpar.shard(with_activation, Mesh(a=1))(x), with_activation(x))


@pytest.mark.parametrize(
    ("factors", "one_expert"), [("te", True), ("ef", False), ("ft", False), ("ee", True)]
)
def test_the_search_mixes_splits_across_axes(factors, one_expert):
    def axes(factor):
        return tuple(axis for axis, each in zip("ab", factors) if each == factor)

    halves = tuple(Strided(axis, 2) for axis in axes("f"))
    params = {"gate_up_proj": P(axes("e"), halves), "down_proj": P(axes("e"), None, axes("f")), "scales": P()}
    ids = torch.full((400, 2), 4) if one_expert else torch.randint(EXPERTS, (400, 2))
    in_specs = params, *[P(axes("t"))] * 3
    plan = checked_plan(experts_layer(), mesh_of(a=2, b=2), ids, in_specs=in_specs)
    assert expert_splits(plan) == {factors}
    # Only the tokens' results and gradients are summed. Nothing that has a row for each choice moves.
    causes = [cause for collective in plan.events.collectives for cause in collective.causes]
    assert causes and all(
        cause.bytes <= max(400 * DEPTH, EXPERTS * DEPTH * 2 * WIDTH) * 4 for cause in causes
    )


def grouped(a, b, offs):
    return F.grouped_mm(a, b, offs=offs)


@pytest.mark.parametrize(
    "shapes",
    [[(12, 8), (3, 8, 4)], [(3, 4, 8), (8, 12)], [(4, 12), (12, 8)], [(3, 4, 8), (3, 8, 4)]],
    ids=str,
)
def test_each_form_of_the_grouped_matmul(shapes):
    offs = None if len(shapes[0]) == len(shapes[1]) == 3 else torch.tensor([4, 4, 12], dtype=torch.int32)
    step = torch.func.grad_and_value(lambda a, b, offs: grouped(a, b, offs).sin().sum(), (0, 1))
    sharded, args = funcpar.shard(step, mesh_of(a=3), in_specs=P("a")), [*map(torch.randn, shapes), offs]
    assert_close(funcpar.gather(sharded(*args)), step(*args))
    assert sharded.plan(*args).fallbacks == ()


def test_a_grouped_matmul_that_pytorch_refuses_is_refused():
    a, b = torch.randn(12, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()
    with pytest.raises(RuntimeError, match="batch sizes"):
        funcpar.shard(grouped, Mesh(a=1))(a, b, torch.tensor([4, 12], dtype=torch.int32))


class OwnExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, DEPTH) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, DEPTH) / 3)

    def forward(self, x, ids, weights):
        order = ids.flatten().argsort(stable=True)
        offs = ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int()
        tokens = order // ids.shape[1]
        hidden = torch._grouped_mm(x[tokens], self.up.mT, offs).tanh()
        rows = torch._grouped_mm(hidden, self.down, offs) * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, tokens, rows)


def test_a_count_that_would_be_longer_than_its_minlength_is_an_error():
    count = funcpar.shard(lambda ids: torch.bincount(ids, minlength=3), mesh_of(a=2), in_specs=P("a"))
    assert funcpar.gather(count(torch.tensor([2, 0, 2, 2]))).tolist() == [1, 0, 3]
    with pytest.raises(RuntimeError, match="Raise minlength"):
        count(torch.tensor([2, 0, 2, 3]))


def test_a_users_own_layer_is_split():
    layer = OwnExperts()
    tasks = checked_plan(layer, mesh_of(a=2), torch.randint(EXPERTS, (40, 2)), in_specs=P("a")).timeline.tasks
    runs = [task.instruction for task in tasks.tasks if isinstance(task.instruction, RunOp)]
    products = [run for run in runs if "routed" in tasks.graph.nodes[run.node].call.op.name()]
    assert len(products) == 6 and all(run.strategy.splits for run in products)
