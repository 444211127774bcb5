"""A step that is written for the whole batch gives the same numbers in any count of microbatches."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.func import functional_call, grad_and_value
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard
from funcpar.errors import ArgumentError, ArgumentTypeError, PlanError
from tests.captures import counting
from tests.ranks import run_on_ranks

MESH = Mesh(data=2)
CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0, 3.0, 0.1], dtype=torch.float64)


def classifier(batch=12, dtype=torch.float64, width=16):
    """Parameters, inputs, and labels of which the first slices have the fewest."""
    torch.manual_seed(0)
    params = {"first": torch.randn(6, width), "bias": torch.randn(width), "last": torch.randn(width, 5)}
    labels = torch.randint(5, (batch,))
    labels[: batch // 3] = -100
    return {name: x.to(dtype) for name, x in params.items()}, torch.randn(batch, 6).to(dtype), labels


def hidden(params, x):
    return torch.tanh(x @ params["first"] + params["bias"])


def mean_loss(params, x, labels):
    return F.cross_entropy(hidden(params, x) @ params["last"], labels)


def weighted_loss(params, x, labels):
    return F.cross_entropy(hidden(params, x) @ params["last"], labels, CLASS_WEIGHTS)


def with_balancing_loss(params, x, labels):
    """Like a mixture of experts', the second term is no sum over samples."""
    shares = (hidden(params, x) @ params["last"]).softmax(-1).mean(0)
    return mean_loss(params, x, labels) + shares.square().sum()


def with_extremes(params, x, labels):
    h = hidden(params, x)
    return (
        mean_loss(params, x, labels)
        + h.amax()
        + h.logsumexp(0).sum()
        + h.var(0).sum()
        + h.max(0).values.sum()
    )


def clipped_step(params, x, labels):
    def loss(params):
        losses = F.cross_entropy(hidden(params, x) @ params["last"], labels, reduction="none")
        return losses.mean(), losses

    gradients, losses = torch.func.grad(loss, has_aux=True)(params)
    gradients, norm = funcpar.optim.clip_by_global_norm(gradients, 0.01)
    return {name: params[name] - gradients[name] for name in params}, norm, losses / losses.sum()


STEPS = [*map(grad_and_value, (mean_loss, weighted_loss, with_balancing_loss, with_extremes)), clipped_step]


@pytest.mark.parametrize("number", range(len(STEPS)))
@pytest.mark.parametrize(
    ("mesh", "batch", "count"), [(MESH, 12, 3), (MESH, 7, 3), (Mesh(data=2, model=2), 20, 4), (MESH, 10, 6)]
)
def test_the_numbers_are_eagers(number, mesh, batch, count):
    step, args = STEPS[number], classifier(batch)
    sharded = shard(step, mesh, in_specs=(None, P("data"), P("data")), microbatches=count)
    assert_close(sharded(*args), step(*args))
    assert sharded.plan(*args).microbatches == count


def test_a_step_that_sums_over_its_batch_has_one_loop_and_reduces_once():
    params, x, labels = classifier(64)
    specs = P(), P("data"), P("data")
    plan = shard(clipped_step, MESH, in_specs=specs, microbatches=4).plan(params, x, labels)
    assert len(plan.events.loops) == 1
    assert plan.collectives and {plan.events.turns_of(each) for each in plan.events.collectives} == {1}
    assert "4 microbatches" in str(plan)


def test_there_are_no_more_microbatches_than_samples():
    step, args = grad_and_value(mean_loss), classifier(5)
    assert shard(step, MESH, microbatches=9).plan(*args).microbatches == 5


def test_dropouts_masks_do_not_depend_on_the_count():
    def loss(params, x, labels):
        h = F.dropout(hidden(params, x), 0.5) + torch.rand(len(x), 1)
        return F.cross_entropy(h @ params["last"], labels)

    found = []
    for count in 1, 2, 5:
        args = classifier()
        found.append(shard(grad_and_value(loss), MESH, microbatches=count)(*args))
    assert_close(found[1:], [found[0]] * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_accumulate_in_float32(dtype):
    """In the tensor's own dtype, 4,096 plus 1 is 4,096."""
    step = torch.func.grad(lambda w, x: (x * w).sum())
    w, x = torch.ones(2, dtype=dtype), torch.ones(64, 2, dtype=dtype)
    x[0] = 4096
    x[1:32] = 0
    sharded = shard(step, Mesh(data=1), microbatches=64)
    assert_close(sharded(w, x), torch.full_like(w, 4096 + 32), rtol=0, atol=0)
    assert sharded.plan(w, x).microbatches == 64


def two_towers(batch):
    def loss(params, images, texts):
        first, second = (
            F.normalize((x @ params[name]).tanh() @ params[name].T)
            for name, x in [("a", images), ("b", texts)]
        )
        scores, labels = 10 * first @ second.T, torch.arange(len(images))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    torch.manual_seed(0)
    params = {name: torch.randn(4, 2048, dtype=torch.float64) / 8 for name in "ab"}
    return grad_and_value(loss), (params, *torch.randn(2, batch, 4, dtype=torch.float64))


def test_a_contrastive_loss_gets_a_second_loop_that_recomputes():
    step, args = two_towers(128)
    sharded = shard(step, Mesh(data=1), microbatches=16)
    assert_close(sharded(*args), step(*args))
    plan, whole = sharded.plan(*args), shard(step, Mesh(data=1)).plan(*args)
    assert len(plan.events.loops) == 2 and plan.recomputation_time > 0
    assert plan.peak_memory < whole.peak_memory / 4
    assert "needs all the slices" in str(plan)


def with_batch_norms():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8)
    ).double()

    def step(params, buffers, x):
        def loss(params):
            updated = {name: buffer.clone() for name, buffer in buffers.items()}
            return functional_call(model, (params, updated), x).sin().sum(), updated

        return torch.func.grad(loss, has_aux=True)(params)

    params = {name: x.detach() for name, x in model.named_parameters()}
    return step, (params, dict(model.named_buffers()), torch.randn(256, 6, dtype=torch.float64))


def test_batch_norm_stays_right_and_is_named():
    step, args = with_batch_norms()
    sharded = shard(step, MESH, microbatches=3)
    assert_close(sharded(*args), step(*args))
    assert "since batch_norm" in str(sharded.plan(*args))
    with pytest.raises(PlanError, match="Microbatches help little, since batch_norm"):
        shard(step, MESH, memory_limit=100).plan(*args)


def llama_step(dtype=torch.float64, vocabulary=32, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype)

    def loss(params, tokens, mask):
        arguments = {"attention_mask": mask, "labels": tokens.masked_fill(~mask, -100), "use_cache": False}
        return functional_call(model, params, tokens, arguments).loss

    return grad_and_value(loss), {name: x.detach() for name, x in model.named_parameters()}


def ragged(batch, length, vocabulary=32):
    lengths = torch.arange(2, batch + 2)
    return torch.randint(vocabulary, (batch, length)), torch.arange(length) < lengths[:, None]


def test_a_language_model_at_every_size():
    step, params = llama_step(torch.float32)
    sharded = shard(step, MESH, in_specs=(None, P("data"), P("data")), microbatches=3)
    with counting() as counts:
        for sizes in (12, 8), (14, 9), (6, 5), (16, 7), (4, 11):
            args = params, *ragged(*sizes)
            assert_close(sharded(*args), step(*args))
    assert counts.captures.call_count == counts.searches.call_count == 2
    assert len(sharded.plan(*args).events.loops) == 1


def test_the_planner_finds_a_count_that_fits_and_uses_none_if_it_need_not():
    step, args = grad_and_value(mean_loss), classifier(4096, width=64)
    whole = shard(step, MESH).plan(*args)
    assert whole.microbatches == 1 and "loops" not in str(whole)
    limit = whole.peak_memory // 8
    with pytest.raises(PlanError, match="No plan fits"):
        shard(step, MESH, memory_limit=limit, microbatches=1).plan(*args)
    sharded = shard(step, MESH, memory_limit=limit)
    assert_close(sharded(*args), step(*args))
    plan = sharded.plan(*args)
    assert plan.peak_memory <= limit and 8 <= plan.microbatches <= 32 and plan.recomputation_time == 0


def distilling(params, x, teacher):
    student, target = (x @ params).log_softmax(-1), (x @ teacher).softmax(-1)
    return -(target * student).sum(-1).mean()


@pytest.mark.parametrize("kind", ["language model", "distillation"])
def test_a_single_sequences_logits_are_made_in_slices_of_tokens(kind):
    if kind == "distillation":
        weights = torch.randn(2, 4, 2048, dtype=torch.float64)
        step, args = grad_and_value(distilling), (weights[0], torch.randn(1, 64, 4).double(), weights[1])
    else:
        step, params = llama_step(vocabulary=2048)
        args = params, torch.randint(2048, (1, 128)), torch.ones(1, 128, dtype=torch.bool)
    whole = shard(step, Mesh(data=1)).plan(*args)
    sharded = shard(step, Mesh(data=1), memory_limit=int(0.6 * whole.peak_memory))
    assert_close(sharded(*args), step(*args), rtol=1e-4, atol=1e-6)
    plan = sharded.plan(*args)
    assert len(plan.events.loops) == 1
    assert "mm" not in {op.name for op in plan.events.ops if op.phase == "recompute"}


def test_the_smallest_peak_that_an_error_names_counts_slices_of_the_logits():
    weights = torch.empty(2, 4, 2048, device="meta")
    step, args = torch.func.grad(distilling), (weights[0], torch.empty(1, 1024, 4, device="meta"), weights[1])
    with pytest.raises(PlanError, match="No plan fits") as caught:
        shard(step, Mesh(data=1), memory_limit=1).plan(*args)
    assert caught.value.peak < 1024 * 2048 * 4 / 8
    assert shard(step, Mesh(data=1), memory_limit=caught.value.peak).plan(*args).microbatches > 16


def test_backward_may_come_later_and_from_only_some_results():
    def model(params, x, labels):
        h = hidden(params, x)
        return F.cross_entropy(h @ params["last"], labels), h * h.sin()

    sharded, (params, x, labels) = shard(model, MESH, microbatches=4), classifier(14)
    leaves = [each.requires_grad_() for each in (*params.values(), x)]
    for used in [0], [1], [0, 1]:
        found = []
        for function in sharded, model:
            results = function(params, x, labels)
            total = sum(results[index].sum() for index in used)
            found.append((results, torch.autograd.grad(total, leaves, allow_unused=True)))
        assert_close(*found)
    assert sharded.plan(params, x, labels).microbatches == 4


def with_clamped_gradient(params, x, labels):
    h = hidden(params, x)
    h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.cross_entropy(h @ params["last"], labels)


@pytest.mark.parametrize(
    ("loss", "runs_early"),
    [(mean_loss, True), (weighted_loss, True), (with_balancing_loss, True), (with_clamped_gradient, False)],
)
def test_a_later_backward_pass_from_a_loss_runs_in_forwards_loop_if_it_is_linear(loss, runs_early):
    sharded, (params, x, labels) = shard(loss, MESH, microbatches=4), classifier(14)
    leaves = [each.requires_grad_() for each in (*params.values(), x)]
    found, expected = sharded(params, x, labels), loss(params, x, labels)
    for scale in 0.3, -70.0:
        gradients = [torch.autograd.grad(scale * y, leaves, retain_graph=True) for y in (found, expected)]
        assert_close(*gradients)
    ops = sharded.plan(params, x, labels).events.ops
    assert runs_early != any(op.name == "mm" and op.phase == "backward" for op in ops)


@pytest.mark.parametrize("spec", [P(), P("data")], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_early_backward_pass_under_autocast(dtype, spec):
    params, x, labels = classifier(14, dtype)
    leaves = [each.requires_grad_() for each in params.values()]
    sharded = shard(mean_loss, MESH, in_specs=(spec, P("data"), P("data")), microbatches=3)
    with torch.autocast("cpu", torch.bfloat16):
        losses = [function(params, x, labels) for function in (sharded, mean_loss)]
    assert_close(*(torch.autograd.grad(3 * loss, leaves) for loss in losses), rtol=0.05, atol=0.05)


def test_float16_gradients_wait_for_the_losss_scale():
    def loss(w, x):
        return ((x @ w).float() * 1e-9).sum()

    w, x = torch.ones(4, 4, dtype=torch.float16, requires_grad=True), torch.ones(8, 4, dtype=torch.float16)
    found, expected = (
        torch.autograd.grad(1e8 * f(w, x), w) for f in (shard(loss, MESH, microbatches=2), loss)
    )
    assert_close(found, expected)
    assert found[0].all()


def on_real_ranks():
    mesh = Mesh(data=2)
    for step, batch in zip(STEPS, (12, 7, 10, 13, 9)):
        args = classifier(batch)
        sharded = shard(step, mesh, in_specs=(P(), P("data"), P("data")), microbatches=3)
        for _ in range(2):
            assert_close(funcpar.gather(sharded(*args)), step(*args))
    step, args = grad_and_value(mean_loss), classifier(12, torch.bfloat16)
    sharded = shard(step, mesh, in_specs=(P("data"), P("data"), P("data")), microbatches=3)
    assert_close(funcpar.gather(sharded(*args)), step(*args), rtol=0.03, atol=0.03)

    params, x, labels = classifier()
    labels[-1] = 5  # only one rank sees it, in its last turn
    with pytest.raises(Exception, match="Target 5"):
        shard(clipped_step, mesh, in_specs=(P(), P("data"), P("data")), microbatches=3)(params, x, labels)


def test_on_real_ranks():
    run_on_ranks(2, on_real_ranks)


def test_inductor_compiles_a_loops_body():
    step, args = torch.func.grad(lambda w, x: (x * w).sin().sum()), (torch.randn(4), torch.randn(6, 4))
    sharded = shard(step, Mesh(data=1), microbatches=3, compile=True)
    for _ in range(2):
        assert_close(sharded(*args), step(*args))


def test_a_failure_in_a_late_turn_costs_no_donated_argument():
    params, x, labels = classifier()
    before, labels[-1] = {name: each.clone() for name, each in params.items()}, 5
    with pytest.raises(IndexError, match="Target 5"):
        shard(clipped_step, MESH, microbatches=3, donate_argnums=0)(params, x, labels)
    assert_close(params, before)


def test_a_plan_file_carries_its_loops(tmp_path):
    step, args = two_towers(8)
    plan = shard(step, MESH, microbatches=2).plan(*args)
    plan.save(tmp_path / "plan.json")
    loaded = funcpar.load_plan(tmp_path / "plan.json")
    assert (str(loaded), loaded.microbatches) == (str(plan), 2)
    with counting() as counts:
        assert_close(shard(step, MESH, plan=loaded)(*args), step(*args))
    assert counts.searches.call_count == 0
    with pytest.raises(PlanError, match="The plan has microbatches=2, but this is 4"):
        shard(step, MESH, plan=loaded, microbatches=4)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ArgumentError), (2.0, ArgumentTypeError), (True, ArgumentTypeError)]
)
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match="must be the number of slices"):
        shard(torch.sum, MESH, microbatches=count)


def test_a_function_that_cannot_be_sliced_says_so():
    sharded, x = shard(functools.partial(torch.cumsum, dim=0), MESH, microbatches=2), torch.randn(8)
    with pytest.warns(UserWarning, match="runs whole, and not in microbatches=2"):
        assert_close(sharded(x), x.cumsum(0))
