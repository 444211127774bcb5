"""`torch.utils.checkpoint` within a sharded function: its numbers, and the memory that it allocates."""

import copy
import functools
import itertools
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import funcpar
from benchmarks.measuring import peak_bytes
from funcpar import Mesh, P, load_plan, shard, shard_module
from funcpar.core.hardware import default_hardware
from funcpar.ir.passes import with_recomputation
from funcpar.planner import Request
from funcpar.planner.recompute import recomputation_levels
from tests import checkpointed_plans
from tests.captures import counting
from tests.ranks import run_on_ranks
from tests.released_plans import FOLDER

aten = torch.ops.aten
ONE, MESH = Mesh(data=1), Mesh(data=2)
WIDTH = 16
plain_checkpoint = functools.partial(checkpoint, use_reentrant=False)


def selective(policy):
    context_fn = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(plain_checkpoint, context_fn=context_fn)


def direct(layers, x):
    return layers(x)


def each_under(wrap):
    def run(layers, x):
        for layer in layers:
            x = wrap(layer, x)
        return x

    return run


def nested(layers, x):
    for start in range(0, len(layers), 3):
        x = plain_checkpoint(functools.partial(each_under(plain_checkpoint), layers[start : start + 3]), x)
    return x


def with_residuals(layers, x):
    """Nothing outside the blocks keeps their results, which their own backward passes need."""
    for layer in layers:
        x = x + plain_checkpoint(layer, x)
    return x


STYLES = {
    "non-reentrant": each_under(plain_checkpoint),
    "reentrant": each_under(functools.partial(checkpoint, use_reentrant=True)),
    "nested": nested,
    "residuals": with_residuals,
    "sequential": lambda layers, x: checkpoint_sequential(layers, 6, x, use_reentrant=False),
    "selective": each_under(selective([aten.addmm.default])),
}


class Model(nn.Module):
    """By default it has no fused op, since those need scratch space on a CPU."""

    def __init__(self, run, depth=6, p=0.0, activation=nn.Softplus):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.first, self.layers = run, nn.Linear(WIDTH, WIDTH), nn.Sequential()
        for _ in range(depth):
            up, down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
            self.layers.append(
                nn.Sequential(nn.LayerNorm(WIDTH), up, activation(), nn.Dropout(p), down, nn.Tanh())
            )

    def forward(self, x):
        return self.run(self.layers, self.first(x)).square().mean()


def allocator_peak(call):
    """The most bytes that the call has allocated at once, once it has run before."""
    call()
    return peak_bytes(call)


def by_backward(model, *batches):
    for x in batches:
        model(x).backward()
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()  # The profiler miscounts a tensor that outlives its session.
    return gradients


def by_func_grad(model, x):
    params = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return list(torch.func.grad(lambda params: torch.func.functional_call(model, params, x))(params).values())


def by_autograd_grad(model, *batches):
    params = [p for p in model.parameters() if p.requires_grad]
    sums = [0] * len(params)
    for x in batches:
        sums = [total + grad for total, grad in zip(sums, torch.autograd.grad(model(x), params))]
    return sums


def through(interface, model, mesh, x, **options):
    """A function from a batch to the model's gradients."""
    if interface == "module":
        return functools.partial(by_backward, shard_module(copy.deepcopy(model), mesh, (x,), **options))
    step = by_func_grad if interface == "func.grad" else by_autograd_grad
    return shard(functools.partial(step, model), mesh, **options)


INTERFACES = ["module", "func.grad", "autograd.grad"]


def recomputed(plan):
    return Counter(op.name for op in plan.events.ops if op.phase == "recompute")


@pytest.mark.parametrize(
    ("style", "interface"),
    [
        *itertools.product(["non-reentrant", "reentrant"], INTERFACES),
        *zip(["nested", "residuals", "sequential", "selective"], itertools.cycle(INTERFACES)),
    ],
)
def test_the_peak_is_no_higher_than_eagers(style, interface):
    model, x = Model(STYLES[style]), torch.randn(2048, WIDTH)
    step = through(interface, model, ONE, x)
    assert_close(step(x), by_backward(model, x))
    assert allocator_peak(lambda: step(x)) <= 1.01 * allocator_peak(lambda: by_backward(model, x))


def test_each_microbatch_recomputes_for_itself():
    model, batches = Model(STYLES["non-reentrant"], depth=4), [torch.randn(2048, WIDTH) for _ in range(3)]
    step = through("autograd.grad", model, ONE, None)
    assert_close(step(*batches), by_backward(model, *batches))
    eager = allocator_peak(lambda: by_autograd_grad(model, *batches))
    assert allocator_peak(lambda: step(*batches)) <= 1.01 * eager
    assert recomputed(step.plan(*batches))["tanh"] == 3 * 4


def test_a_block_runs_again_once_although_backward_stores_gradients_in_its_middle():
    model, x = Model(STYLES["non-reentrant"], depth=2), torch.randn(8, WIDTH)
    step = shard(functools.partial(by_backward, model), MESH)
    assert_close(step(x), by_backward(model, x))
    assert recomputed(step.plan(x))["native_layer_norm"] == 2


@pytest.mark.parametrize(
    ("style", "interface", "dtype"),
    [("nested", "module", torch.float64), ("reentrant", "func.grad", torch.bfloat16)],
)
def test_dropout_draws_the_same_masks_again(style, interface, dtype):
    """The masks are funcpar's own, so the answer is that of one device without checkpoints."""

    def gradients(run, mesh):
        model = Model(run, 2, p=0.3, activation=nn.GELU).to(dtype)
        step = through(interface, model, mesh, x, in_specs=P("data"))
        torch.manual_seed(1)
        return funcpar.gather(step(x))

    x = torch.randn(7, WIDTH, dtype=dtype)
    tolerance = {"rtol": 0.05, "atol": 4e-3} if dtype == torch.bfloat16 else {}
    assert_close(gradients(STYLES[style], MESH), gradients(direct, ONE), **tolerance)


def check_rank():
    model, mesh = Model(nested, 3).double(), Mesh(data=2)
    x = torch.randn(4096, WIDTH, dtype=torch.float64)
    step = through("module", model, mesh, x, in_specs=P("data"))
    assert_close(funcpar.gather(step(x)), by_backward(model, x))
    piece = x.chunk(2)[mesh.coordinate["data"]].clone()
    split = funcpar.from_local(piece, mesh, P("data"))
    assert allocator_peak(lambda: step(split)) <= 1.01 * allocator_peak(lambda: by_backward(model, piece))


def test_a_real_rank_needs_no_more_than_eager_does_for_its_share():
    run_on_ranks(2, check_rank)


def test_a_fused_op_does_not_span_a_blocks_edge():
    def loss(w, x, cuts):
        linear = functools.partial(F.linear, weight=w, bias=w[0])
        for _ in range(4):
            if cuts:  # Fused, the ReLU's block would keep both terms of the sum.
                x = plain_checkpoint(
                    lambda x: linear(x.relu()), x.neg() + F.gelu(plain_checkpoint(linear, x))
                )
            else:
                x = plain_checkpoint(lambda x: linear((x.neg() + F.gelu(linear(x))).relu()), x)
        return x.square().mean()

    def step(w, x, cuts):
        return torch.autograd.grad(loss(w, x, cuts), w)

    w, x = (torch.randn(WIDTH, WIDTH) / 4).requires_grad_(), torch.randn(2048, WIDTH)
    sharded = shard(step, ONE)
    assert sharded.plan(w, x, False).kernels == {"bias_gelu": 4, "add_relu": 4}
    assert not sharded.plan(w, x, True).kernels
    assert_close(sharded(w, x, True), step(w, x, True))
    assert allocator_peak(lambda: sharded(w, x, True)) <= 1.01 * allocator_peak(lambda: step(w, x, True))


def test_a_policy_is_asked_about_each_matmul_once():
    def every_second_matmul():
        count = 0

        def policy(context, op, *args, **kwargs):
            nonlocal count
            if op not in (aten.addmm.default, aten.mm.default):
                return CheckpointPolicy.PREFER_RECOMPUTE
            count += 1
            return CheckpointPolicy.PREFER_RECOMPUTE if count % 2 else CheckpointPolicy.MUST_SAVE

        return create_selective_checkpoint_contexts(policy)

    x = torch.randn(8, WIDTH)
    model = Model(
        each_under(functools.partial(plain_checkpoint, context_fn=every_second_matmul)), 2, activation=nn.GELU
    )
    step = through("autograd.grad", model, ONE, x)
    assert_close(step(x), by_backward(model, x))
    ops = recomputed(step.plan(x))
    assert (ops["mm"], ops["addmm"], ops["bias_gelu"]) == (2, 0, 2)

    model.run = STYLES["selective"]
    ops = recomputed(step.plan(x))
    assert (ops["mm"], ops["addmm"], ops["gelu"]) == (0, 0, 2)


@pytest.mark.parametrize("saves", [False, True])
def test_a_policy_that_names_pytorchs_attention_covers_the_fused_one(saves):
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x, dropout_p=0.1).sin()

    wrap = selective([aten._scaled_dot_product_efficient_attention.default] if saves else [])
    plan = shard(torch.func.grad(lambda x: wrap(attend, x).sum()), ONE).plan(torch.randn(2, 2, 8, 16))
    assert recomputed(plan)["attention"] == (0 if saves else 1)


def test_the_forward_context_is_entered():
    def contexts():
        return torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16)

    def step(w, x):
        y = plain_checkpoint(lambda x: (x @ w).sin(), x, context_fn=contexts)
        return y, torch.autograd.grad(y.sum(), w)

    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(6, 4)
    assert_close(shard(step, ONE)(w, x), step(w, x))


def test_an_error_in_a_selective_block_leaves_no_mode_behind():
    with pytest.raises(funcpar.Error, match="control flow") as error:
        shard(lambda x: selective([])(lambda x: x.sum().item(), x), ONE)(torch.ones(2))
    assert error.value and torch.ones(2).sum().item() == 2


def test_the_compiler_never_gets_both_runs_of_a_block(monkeypatch):
    def without_inductor(function, operands):
        graph = make_fx(lambda *args: function(*args))(*operands).graph
        counts.append(sum(node.target is aten.tanh.default for node in graph.nodes))
        return lambda box: function(*box)

    monkeypatch.setattr(sys.modules["funcpar.lower.compiled"], "compile_boxed", without_inductor)
    model, x, counts = Model(STYLES["non-reentrant"], 2), torch.randn(8, WIDTH), []
    assert_close(through("autograd.grad", model, ONE, x, compile=True)(x), by_backward(model, x))
    assert counts == [2, 1, 1]


def test_saved_tensor_hooks_around_a_block_do_not_see_its_tensors():
    def step(w, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.round(), lambda x: x):
            y = plain_checkpoint(lambda x: (x @ w).sin(), x)
        return torch.autograd.grad(y.sum(), w)

    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(6, 4).round()
    with pytest.warns(UserWarning, match="Saved-tensor hooks"):
        assert_close(shard(step, ONE)(w, x), step(w, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_under_no_grad_is_not_recomputed(reentrant):
    def loss(w, x):
        with torch.no_grad():
            target = checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=reentrant)
        return (x @ w * target).sum()

    w, x = torch.randn(4, 4), torch.randn(6, 4)
    sharded = shard(torch.func.grad(loss), MESH)
    assert_close(sharded(w, x), x.T @ (x @ w).sin())
    assert not recomputed(sharded.plan(w, x))


def test_a_draw_from_pytorchs_generator_is_kept():
    def fn(x):
        y, pull = torch.func.vjp(lambda x: plain_checkpoint(lambda x: x * torch.poisson(x.detach()), x), x)
        return y, pull(x)[0]

    assert_close(*shard(fn, MESH)(torch.full((64,), 5.0)))


@pytest.mark.parametrize("interface", INTERFACES[::2])
def test_a_gradient_penalty_through_blocks(interface):
    class Penalised(Model):
        def forward(self, x):
            x = x.clone().requires_grad_()
            loss = super().forward(x)
            return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    model, x = Penalised(nested, 1).double(), torch.randn(6, WIDTH, dtype=torch.float64)
    assert_close(through(interface, model, ONE, x)(x), by_backward(model, x))


@pytest.mark.parametrize(
    ("run", "depth", "share"), [(plain_checkpoint, 6, 0.6), (STYLES["non-reentrant"], 12, 0.9)]
)
def test_a_limit_makes_the_planner_recompute_more(run, depth, share):
    model, x = Model(run, depth), torch.randn(1024, WIDTH)
    free = through("autograd.grad", model, ONE, x)
    limit = int(share * free.plan(x).peak_memory)
    tight = through("autograd.grad", model, ONE, x, memory_limit=limit)
    assert_close(tight(x), by_backward(model, x))
    assert allocator_peak(lambda: tight(x)) <= limit < allocator_peak(lambda: free(x))


def test_no_level_of_recomputation_keeps_what_a_block_drops():
    """Running the sum after a block again would be cheap, but would need the block's result."""
    model, x = Model(with_residuals, 12), torch.randn(1024, WIDTH)
    graph = through("autograd.grad", model, ONE, x).plan(x).timeline.tasks.graph
    in_blocks = [node for node in graph.nodes if node.phase == "forward" and node.origin.checkpoints]
    dropped = {value for node in in_blocks if not node.is_view for value in node.results}
    levels = list(recomputation_levels(Request(graph, (1,), default_hardware(x.device), (), ())))
    assert len(levels) > 2
    for level in levels:
        later = [node for node in with_recomputation(graph, level).nodes if node.phase != "forward"]
        assert all(dropped.isdisjoint(node.operands) for node in later)


@pytest.mark.parametrize("path", [FOLDER / "checkpointed.json", FOLDER.parent / "checkpointed_plan_v2.json"])
def test_a_stored_plan_that_ignores_the_checkpoints_keeps_its_layouts(path, tmp_path):
    step, (weights, x), stored = checkpointed_plans.step, checkpointed_plans.arguments(), load_plan(path)
    following = shard(step, MESH, plan=stored)
    plan = following.plan(weights, x)
    assert (plan.in_specs, plan.out_specs) == (stored.in_specs, stored.out_specs)
    assert recomputed(plan)["sin"] == 2
    leaves = [[tensor.clone().requires_grad_() for tensor in pair] for pair in weights]
    checkpointed_plans.loss(leaves, x).backward()
    assert_close(following(weights, x), [(w.grad, b.grad) for w, b in leaves])
    with pytest.raises(funcpar.Error, match="another graph"):
        following(weights, x[:8])

    plan.save(tmp_path / "plan.json")
    with counting() as counts:
        again = shard(step, MESH, plan=load_plan(tmp_path / "plan.json")).plan(weights, x)
    assert again.schedule.instructions == plan.schedule.instructions
    assert (counts.captures.call_count, counts.searches.call_count) == (1, 0)
