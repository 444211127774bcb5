"""Libraries' checks of values, which a program makes when it runs, against eager PyTorch."""

import copy
import re

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import _assert as imported_assert
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard, shard_module
from tests.models.checking import assert_positive, image_batch, llava, speech_batch, wav2vec2
from tests.ranks import run_on_ranks

MESH = Mesh(data=2)
GOOD = torch.linspace(0.1, 0.9, 15, dtype=torch.float64).view(5, 3)
BAD = GOOD.index_put((torch.tensor(4), torch.tensor(1)), torch.tensor(-2.0, dtype=torch.float64))


def transformers_check(x):
    from transformers.utils import torch_compilable_check

    torch_compilable_check(x.ndim == 2, f"never shown: {x.sum()}")
    torch_compilable_check(x > 0, f"{(x <= 0).sum()} bad, down to {x.min():.2f}", IndexError)


class TooLow(ValueError):
    def __init__(self, value, limit):
        super().__init__(f"{value} is below {limit}")


def branches(x):
    if x.ndim == 2 and (x.isnan().any().item() or x.max() > 5):
        raise RuntimeError
    for limit in (-3, 0):
        if x.min() >= limit:
            continue
        lowest = x.min()
        raise TooLow(lowest, limit)


CHECKS = {
    "branches": branches,
    "assert statement": assert_positive,
    "all": lambda x: torch._check_tensor_all(x > 0),
    "message": lambda x: torch._check_tensor_all(x > 0, lambda: f"as low as {x.min().item():.1f}"),
    "type": lambda x: torch._check_tensor_all_with(KeyError, x > 0, lambda: f"{x.argmin()!r} is bad"),
    "assert": lambda x: torch._assert((x > 0).all(), "not positive"),
    "imported": lambda x: imported_assert((x > 0).all(), "not positive"),
    "async": lambda x: torch._assert_async((x > 0).all()),
    "async message": lambda x: torch._assert_async(x.min().clamp(min=0), f"has {x.min()}"),
    "second": lambda x: [torch._assert(x.min() > low, f"below {low}") for low in (-3, -1, 0)],
    "distribution": lambda x: D.Exponential(x.min()),
    "transformers": transformers_check,
}


def checked(check):
    def loss(x):
        check(x.detach())
        return x.sin().sum()

    return loss


def error_of(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_and_fails_as_in_eager(name):
    step = torch.func.grad(checked(CHECKS[name])) if name in ("all", "assert") else checked(CHECKS[name])
    sharded = shard(step, MESH, in_specs=(P("data"),))
    assert_close(sharded(GOOD), step(GOOD))
    assert error_of(sharded, BAD) == error_of(step, BAD)
    assert_close(sharded(GOOD), step(GOOD))


def test_a_tensor_serves_as_the_condition_of_torch_check():
    sharded = shard(checked(lambda x: torch._check_value((x > 0).all(), lambda: "negative")), MESH)
    assert_close(sharded(GOOD), GOOD.sin().sum())
    assert error_of(sharded, BAD) == (ValueError, "negative")


def test_a_message_that_needs_data_gives_way_to_the_line():
    sharded = shard(checked(lambda x: torch._check_tensor_all(x > 0, lambda: f"{x[x < 0].tolist()}")), MESH)
    sharded(GOOD)
    with pytest.raises(RuntimeError, match=r"(?s)has failed.*test_value_checks.py.*_check_tensor_all"):
        sharded(BAD)


def test_functions_with_one_graph_keep_their_own_messages():
    sharded = shard(lambda x, names: torch._assert(x.min() > 0, names[0]), MESH)
    assert [error_of(sharded, BAD, [name])[1] for name in "aba"] == list("aba")


def test_a_check_is_made_under_vmap_and_in_backward():
    mapped = shard(torch.vmap(checked(CHECKS["all"])), MESH)
    assert_close(mapped(GOOD), GOOD.sin().sum(1))
    assert error_of(mapped, BAD) == error_of(CHECKS["all"], BAD)

    def hooked(x):
        (y := x * 2).register_hook(lambda grad: torch._assert((grad > 0).all(), "a negative gradient"))
        return y * 3

    sharded, x = shard(hooked, MESH), GOOD.clone().requires_grad_()
    sharded(x).backward(GOOD)
    assert error_of(sharded(x).backward, BAD) == (AssertionError, "a negative gradient")
    assert_close(x.grad, 6 * GOOD)


def test_a_failed_check_costs_no_donated_argument():
    def step(weight, x):
        return weight - torch.func.grad(lambda weight: checked(CHECKS["all"])(x * weight))(weight)

    weight, sharded = torch.ones(3, dtype=torch.float64), shard(step, MESH, donate_argnums=0)
    assert error_of(sharded, weight, BAD) == error_of(step, weight, BAD)
    expected = step(weight, GOOD)
    assert_close(sharded(weight, GOOD), expected)


def test_a_check_between_backward_and_the_update_costs_no_donated_argument():
    def step(weight, state, x):
        grad = torch.func.grad(lambda weight: (x * weight).sqrt().sum())(weight)
        grad, norm = funcpar.optim.clip_by_global_norm(grad, 1.0)
        torch._assert(norm.isfinite(), "skip this batch")
        return optimizer.update(weight, grad, state)

    optimizer, weight = funcpar.optim.adamw(), torch.ones(3, dtype=torch.float64)
    state, sharded = optimizer.init(weight), shard(step, MESH, donate_argnums=(0, 1))
    assert error_of(sharded, weight, state, BAD) == (AssertionError, "skip this batch")
    expected = step(weight, state, GOOD)
    assert_close(sharded(weight, state, GOOD), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.one_hot((3 * x).long(), 3),
        lambda x: F.one_hot((x * x).long(), num_classes=4),
        torch.func.grad(lambda x: (x[..., None] * F.one_hot((x * x).long(), 4)).square().sum()),
        lambda x: torch.bernoulli(x.round()),
        lambda x: x.square().round().bernoulli(),
        lambda x: torch.full_like(x, 5).bernoulli_(x.round()),
        lambda x: torch.normal(x, std=x.clamp(max=0)),
        lambda x: F.gaussian_nll_loss(x.sin(), x.cos(), x),
    ],
)
def test_an_operand_out_of_range_is_an_error_as_in_eager(fn):
    sharded = shard(fn, MESH, in_specs=(P("data"),))
    assert_close(sharded(GOOD), fn(GOOD))
    assert error_of(sharded, BAD)[0] is error_of(fn, BAD)[0]


def test_one_hot_checks_nothing_under_vmap_as_in_eager():
    fn, classes = torch.vmap(lambda x: F.one_hot(x, 3)), torch.tensor([0, -100, 3])
    assert_close(shard(fn, MESH)(classes), fn(classes))


def test_a_check_gathers_nothing_and_changes_no_bit():
    def loss(x, validate):
        return D.Normal(x.sin(), x.exp(), validate_args=validate).log_prob(x).sum()

    x, sharded = torch.randn(512, 1024), shard(loss, MESH, in_specs=(P("data"), None))
    assert torch.equal(sharded(x, True), sharded(x, False))
    assert sum(each.bytes for each in sharded.plan(x, True).collectives) < 64
    with pytest.raises(ValueError, match=r"Expected parameter loc .*\n<a tensor of shape \[512, 1024\]"):
        sharded(x * torch.nan, True)


def covariance(x):
    return x[:, :, None] * x[:, None] + torch.eye(3, dtype=x.dtype)


DISTRIBUTIONS = {
    "Normal": lambda x: D.Normal(x.log(), x),
    "LogNormal": lambda x: D.LogNormal(1.0, x),
    "Uniform": lambda x: D.Uniform(-x, x + 1),
    "Exponential": lambda x: D.Exponential(x),
    "Gamma": lambda x: D.Gamma(x + 1, x),
    "Beta": lambda x: D.Beta(x + 1, x + 0.5),
    "Dirichlet": lambda x: D.Dirichlet(x + 1),
    "Bernoulli": lambda x: D.Bernoulli(probs=x),
    "Geometric": lambda x: D.Geometric(x),
    "Categorical": lambda x: D.Categorical(probs=x),
    "OneHotCategorical": lambda x: D.OneHotCategorical(probs=x),
    "Independent": lambda x: D.Independent(D.Laplace(0.0, x), 1),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, covariance(x) * x[:, 1, None, None]),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_gives_eagers_numbers_and_errors(name):
    make = DISTRIBUTIONS[name]

    def terms(x, value):
        p = make(x)
        total = p.log_prob(value).sum() + p.entropy().sum() + D.kl_divergence(p, make(x / 2)).sum()
        return total, p.rsample() if p.has_rsample else p.sample()

    torch.manual_seed(0)
    value, x, sharded = make(GOOD / 2).sample(), GOOD.clone().requires_grad_(), shard(terms, MESH)
    (total, drawn), (expected, _) = sharded(x, value), terms(x, value)
    assert_close((total, torch.autograd.grad(total, x)), (expected, torch.autograd.grad(expected, x)))
    assert drawn.shape == value.shape and make(GOOD).support.check(drawn).all()

    for args in [
        (BAD.clone().requires_grad_(), value),
        (x, value + 7 if name.startswith("Cat") else value / 0),
    ]:
        try:
            terms(*args)
        except ValueError as error:
            first_line = re.split(r"\n|tensor\(", str(error))[0]
            with pytest.raises(ValueError, match=re.escape(first_line)):
                sharded(*args)


def test_a_constraint_on_matrices_gives_eagers_answers():
    positive, signs = D.constraints.positive_definite, torch.tensor([1, -1, 1, 1, 1])[:, None, None]
    symmetric = covariance(GOOD) * signs
    for matrices in (symmetric, torch.cat([symmetric[:4], symmetric[4:].tril()]), symmetric[..., :2]):
        assert torch.equal(shard(lambda x: positive.check(x), MESH)(matrices), positive.check(matrices))


def ctc_batch(dtype):
    torch.manual_seed(0)
    return torch.randn(7, 3, 5, dtype=dtype, requires_grad=True), torch.randint(1, 5, (3, 4))


@pytest.mark.parametrize(
    ("dtype", "reduction", "as_lengths", "joined"),
    [
        (torch.float64, "mean", tuple, False),
        (torch.float64, "none", torch.tensor, True),
        (torch.float32, "sum", list, True),
        (torch.bfloat16, "mean", torch.tensor, False),
    ],
)
def test_ctc_loss(dtype, reduction, as_lengths, joined):
    def loss(x, targets, frames, lengths):
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            losses = F.ctc_loss(x.log_softmax(-1), targets, frames, lengths, 0, reduction, zero_infinity=True)
        return losses.square().sum()

    (x, targets), sharded = ctc_batch(dtype), shard(loss, MESH, in_specs=(P(None, "data"), None, None, None))
    for frames, lengths in [
        ((7, 5, 6), (4, 0, 2)),
        ((2, 7, 7), (3, 2, 1)),
    ]:  # two frames are too few for three
        given = torch.cat([row[:n] for row, n in zip(targets, lengths)]) if joined else targets
        args = x, given, as_lengths(frames), as_lengths(lengths)
        actual, expected = sharded(*args), loss(*args)
        pairs = [(each, torch.autograd.grad(each, x)) for each in (actual, expected)]
        assert_close(*pairs, **({"rtol": 0.03, "atol": 0.03} if dtype is torch.bfloat16 else {}))
    assert not sharded.plan(*args).fallbacks
    if joined:
        with pytest.raises(RuntimeError, match="must add up"):
            sharded(x, given, as_lengths(frames), as_lengths((3, 2, 2)))


def test_ctc_loss_of_one_sample_under_grad():
    x, targets = ctc_batch(torch.float64)
    step = torch.func.grad(lambda x, y: nn.CTCLoss()(x.log_softmax(-1), y, torch.tensor(6), torch.tensor(4)))
    assert_close(shard(step, MESH)(x[:, 0].detach(), targets[0]), step(x[:, 0].detach(), targets[0]))


@pytest.mark.parametrize("use", [lambda y: y, len, torch.sum, lambda y: y.shape])
def test_selected_labels_serve_ctc_loss_alone(use):
    def select(labels):
        return use(labels.masked_select(labels > 1))

    with pytest.raises(funcpar.Error, match=r"(?s)depends on data.*labels.masked_select"):
        shard(select, MESH)(torch.arange(6))


def test_selected_labels_are_not_left_in_python_state():
    kept = []
    with pytest.raises(funcpar.Error, match="depends on data"):
        shard(lambda labels: kept.append(labels[labels > 1]), MESH)(torch.arange(6))
        kept[0].tolist()


def test_a_layer_drop_that_is_turned_off_is_no_branch():
    sharded = shard(lambda x, rate: x if torch.rand([]) < rate else x.sin(), MESH)
    assert_close(sharded(GOOD, 0.0), GOOD.sin())
    with pytest.raises(funcpar.Error, match="control flow"):
        sharded(GOOD, 0.01)


def test_a_binomial_is_drawn():
    drawn = shard(lambda x: D.Binomial(1000, x).sample(), MESH)(GOOD)
    assert_close(drawn, 1000 * GOOD, rtol=0, atol=100)


@pytest.mark.parametrize(("mask", "size"), [(GOOD > 0.5, 9), (GOOD[:, :1] > 0.5, 9), (GOOD[:, :1] > 0.5, 7)])
def test_masked_scatter_after_a_check(mask, size):
    step = torch.func.grad(lambda x, y: checked(CHECKS["all"])(x.masked_scatter(mask, y)), (0, 1))
    source = torch.rand(size, dtype=torch.float64) + 1
    assert_close(shard(step, MESH)(GOOD, source), step(GOOD, source))


def assert_trains_alike(model, batch, mesh, loss_of=lambda output: output.loss, **tolerances):
    sharded = shard_module(copy.deepcopy(model), mesh, (), batch)
    losses = []
    for each in (sharded, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.02)
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(funcpar.gather(loss_of(each(**batch))))
            losses[-1].backward()
            optimizer.step()
    assert_close(losses[:2], losses[2:], **tolerances)
    assert_close(
        *(list(funcpar.gather(each.state_dict()).values()) for each in (sharded, model)), **tolerances
    )
    return sharded


def test_a_transformer_with_a_causal_mask_trains():
    x = torch.randn(4, 5, 8, dtype=torch.float64)
    batch = dict(
        src=x, tgt=x.cos(), tgt_mask=nn.Transformer.generate_square_subsequent_mask(5, dtype=x.dtype)
    )
    model = nn.Transformer(8, 2, 1, 1, 8, dropout=0.0, batch_first=True).double()
    assert_trains_alike(model, batch, MESH, lambda output: output.sin().sum())


def test_llava_trains_and_counts_its_image_tokens():
    model, batch = llava().double(), image_batch(torch.float64)
    sharded = assert_trains_alike(model, batch, MESH, rtol=1e-5, atol=1e-6)  # its loss is in float32
    for token in (0, model.config.image_token_id):
        wrong = batch | {"input_ids": torch.full_like(batch["input_ids"], token)}
        assert error_of(lambda: sharded(**wrong)) == error_of(lambda: model(**wrong))  # noqa: B023


def test_wav2vec2_trains_with_its_ctc_head():
    assert_trains_alike(wav2vec2(), speech_batch(), MESH, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("option", [{"layerdrop": 0.1}, {"apply_spec_augment": True}])
def test_a_refusal_names_both_lines_and_the_option(option):
    model = wav2vec2(**option)
    words = (
        rf"(?s)test_value_checks.py.*model\(\*\*batch\).*modeling_wav2vec2.py.*avoid.*{next(iter(option))}"
    )
    with pytest.raises(funcpar.Error, match=words):
        shard(lambda batch: model(**batch).loss, MESH)(speech_batch())


class Positive(D.constraints.Constraint):
    def check(self, value):
        return value > 0 if (value == 0).any() else value >= 0


class Branching(D.Distribution):
    arg_constraints = {"rate": Positive()}  # noqa: RUF012

    def __init__(self, rate):
        self.rate = rate
        super().__init__()


class Branches(nn.Module):
    forward = staticmethod(branches)


def falls_back(x):
    try:
        Branches()(x)
    except ValueError:
        return -x
    return x


def counts_failures(x):
    if x.min() < 0:
        counts_failures.count = 1
        raise ValueError
    return x


def needs_both(x):
    if x.min() < 0 and x.max() > 1:
        raise ValueError
    return x


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: Branching(x).rate, r"\(value == 0\).any\(\).*validate_args=False"),
        (lambda x: (str(x), D.Exponential(x).rate), "prints or formats"),
        (falls_back, "control flow.*x.isnan"),
        (counts_failures, "control flow.*x.min"),
        (needs_both, "control flow.*x.min"),
        (lambda x: D.VonMises(x, x).sample(), r"D.VonMises.*von_mises.py.*done.all"),
        (lambda x: x * float(f"{x.sum()}"), r"prints or formats.*x \* float"),
    ],
)
def test_a_branch_is_not_taken_for_a_check(fn, words):
    with pytest.raises(funcpar.Error, match=f"(?s){words}"):
        shard(fn, MESH)(GOOD)


@torch.library.custom_op("checks::fails_on_negative", mutates_args=())
def fails_on_negative(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise torch.OutOfMemoryError("no room")
    return x.clone()


def _on_ranks():
    mesh = Mesh(data=2)
    for name in ("message", "distribution"):
        fn = checked(CHECKS[name])
        sharded = shard(fn, mesh, in_specs=(P("data"),))
        for _ in range(2):  # a first call, and a steady one
            assert error_of(sharded, BAD) == error_of(fn, BAD)
            assert_close(sharded(GOOD), fn(GOOD))

    # A rank that has failed sends zeros, which must not pass for a failed check.
    fails_on_negative.register_fake(torch.empty_like)
    funcpar.register_rule(fails_on_negative, "... -> ...")

    def centered(x):
        rows = P("data")
        y = funcpar.constrain(fails_on_negative(funcpar.constrain(x + x.sum() * 0, rows)), rows)
        torch._assert((y > 0).all(), "zeros")
        return y.sum()

    sharded = shard(centered, mesh, in_specs=(P("data"),))
    with pytest.raises(torch.OutOfMemoryError):
        sharded(BAD)
    assert_close(sharded(GOOD), GOOD.sum())

    x, targets = ctc_batch(torch.float32)
    lengths = torch.tensor([[7, 5, 6], [4, 0, 2]])
    step = torch.func.grad(lambda x: F.ctc_loss(x.log_softmax(-1), targets, *lengths))
    actual = shard(step, mesh, in_specs=(P(None, "data"),))(x.detach())
    assert_close(funcpar.gather(actual), step(x.detach()))


def test_real_ranks_all_raise_the_checks_own_error():
    run_on_ranks(2, _on_ranks)
