"""Calls whose sizes keep changing share a capture and a plan, and give eager's numbers at each size."""

import copy
import functools
import json
import logging
import math
import numbers
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from benchmarks.measuring import peak_bytes
from funcpar import Mesh, P, shard, shard_module
from funcpar.api.planning import search
from funcpar.errors import PlanError, RankError
from tests.captures import counting
from tests.layouts import eager_to_split
from tests.ranks import run_on_ranks

MESH = Mesh(a=2)
pytestmark = pytest.mark.filterwarnings("error:.*(captured again|each new size)")


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


def check_sizes(fn, shapes, **options):
    sharded = shard(fn, MESH, **options)
    for shape in shapes:
        x = rows(*shape)
        assert_close(sharded(x), fn(x))
    return sharded


def tiny(kind, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes, initializer_range=0.3)
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def padded(batch, length):
    tokens = torch.randint(1, 37, (batch, length), generator=torch.Generator().manual_seed(length))
    is_real = torch.arange(length) < length - torch.arange(batch)[:, None] % (length - 1)
    return {
        "input_ids": tokens,
        "attention_mask": is_real.long(),
        "labels": tokens.masked_fill(~is_real, -100),
    }


def assert_same_step(model, plain, batch, **tolerances):
    for each in model, plain:
        each.zero_grad()
    ours, theirs = model(**batch), plain(**batch)
    (ours.loss + theirs.loss).backward()
    assert_close(funcpar.gather((ours.loss, ours.logits)), (theirs.loss, theirs.logits), **tolerances)
    gradients = [[p.grad for p in each.parameters()] for each in (model, plain)]
    assert_close(funcpar.gather(gradients[0]), gradients[1], **tolerances)


def test_the_second_size_of_a_dimension_is_its_last_capture(counts):
    sharded = shard(lambda x, y: (x @ y.T).softmax(0).sum(1), MESH, in_specs=(P("a"), None))
    seen = []
    for count, width in [(4, 3), (4, 3), (6, 3), (9, 3), (2, 3), (5, 7), (3, 4), (4, 3), (1, 5), (1, 8)]:
        x, y = rows(count, width), rows(count, width)
        assert_close(sharded(x, y), (x @ y.T).softmax(0).sum(1))
        seen.append(counts.captures.call_count)
    assert seen == [1, 1, 2, 2, 2, 3, 3, 3, 4, 4]

    x, y = rows(5, 4), rows(3, 4)  # sizes that were always equal part
    assert_close(sharded(x, y), (x @ y.T).softmax(0).sum(1))
    with pytest.raises(RuntimeError, match=r"reduction dim|cannot be multiplied"):
        sharded(rows(5, 4), rows(5, 6))
    assert_close(sharded(y, x), (y @ x.T).softmax(0).sum(1))


def test_a_branch_on_a_size_gets_a_capture_for_each_side(counts):
    def fn(x):
        if x.shape[0] == 7:
            return x + 1
        return x * 2 if x.shape[0] > 10 else x[: x.shape[0] // 2] / x.shape[0]

    check_sizes(fn, [(size, 2) for size in (4, 8, 12, 9, 20, 7, 10, 11, 7, 6)])
    assert counts.captures.call_count == 4


def test_code_that_asks_for_a_sizes_type_takes_eagers_branch(counts):
    def fn(x):
        size = x.shape[0]
        assert isinstance(size / 2, float) and (size > 1) is True and np.isscalar(size)
        x = x[: math.ceil(size / 1.5)] * round(size / 3) * sum(divmod(size, 2)) * divmod(9, size)[1]
        return x * size if isinstance(size, int) and isinstance(size, numbers.Integral) else -x

    check_sizes(fn, [(3,), (4,), (5,), (8,)])
    assert counts.captures.call_count == 2


@pytest.mark.parametrize(
    "number",
    [
        lambda x: len(x),
        lambda x: sum(range(x.shape[0])),
        lambda x: math.sqrt(x.shape[0]),
        lambda x: float(np.sqrt(x.shape[0])),
        lambda x: {3: 1, 4: 2, 5: 4, 6: 8}[x.shape[0]],
        lambda x: {"3": 1, "4": 2}.get(f"{x.shape[0]}", 0),
        lambda x: str(x.shape).count("5"),
        lambda x: len(f"{x.shape[0]:b}"),
    ],
)
def test_code_that_fixes_a_size_is_right_and_named_once(number):
    with pytest.warns(UserWarning, match="for each new size") as caught:
        check_sizes(lambda x: x * number(x), [(3,), (4,), (5,), (6,), (4,)])
    (warning,) = caught
    assert f"line {number.__code__.co_firstlineno}\n    lambda x:" in str(warning.message)


def test_code_that_suits_only_a_few_sizes_is_named_once_that_shows():
    with pytest.warns(UserWarning, match=r"range\(x.shape\[0\] // 3\)") as caught:
        check_sizes(lambda x: x * len(range(x.shape[0] // 3)), [(size,) for size in range(5, 24, 2)])
    assert len(caught) == 1


@functools.cache
def warn_once(message):
    logging.getLogger(__name__).warning(message)


def test_a_message_that_is_logged_only_once_costs_no_capture(counts, caplog):
    def fn(x):
        warn_once("Beware.")
        return x * 2

    check_sizes(fn, [(3,), (3,), (4,), (5,)])
    assert caplog.text.count("Beware.") == 1 and counts.captures.call_count == 2


def scaled_by_type(x):
    return x * (2 if type(x.shape[0]) is int else 3)


def picked_by_type(x):
    choices = {int: x.sin()}
    return choices.get(type(x.shape[0]), x.cos()).sum(0)


def returned_by_type(x):
    doubled = x * 2
    return doubled if type(x.shape[0]) is int else x


def with_caught_error(x):
    try:
        json.dumps(x.shape[0])
    except TypeError:
        return x.relu()
    return x.relu().neg()


@pytest.mark.parametrize("fn", [scaled_by_type, picked_by_type, returned_by_type, with_caught_error])
def test_code_that_tells_a_symbolic_size_from_an_int_keeps_eagers_branch(fn):
    with pytest.warns(UserWarning, match="tells a symbolic size from an `int`"):
        check_sizes(fn, [(2, 3), (3, 3), (4, 3)])


def test_a_fixed_size_leaves_the_others_symbolic(counts):
    with pytest.warns(UserWarning, match="len"):
        check_sizes(lambda x: x / len(x), [(2, 3), (3, 4), (4, 5), (4, 6), (4, 7), (4, 9), (4, 8)])
    assert counts.captures.call_count == 4


def test_sizes_in_results_state_views_and_messages_are_the_calls_own(counts):
    state = nn.Module()
    state.shape = state.share = None

    def fn(x):
        if not (x < 100).all():
            raise ValueError(f"Too large, among {x.shape[0]} rows.")
        state.shape, state.share = x.shape, 1 / x.shape[0]
        y = x * 2
        return y, y[1:].T, x[-1], x.numel(), x.shape[0] / 4

    sharded = shard(fn, MESH)
    for size in 3, 4, 5, 8:
        x = rows(size, 2)
        y, view, last, *numbers = sharded(x)
        assert (state.shape, state.share) == (x.shape, 1 / size) and type(state.shape) is torch.Size
        assert_close((y, view, last, *numbers), fn(x))
        assert view.data_ptr() == y[1].data_ptr() and last.data_ptr() == x[-1].data_ptr()
    with pytest.raises(ValueError, match="among 6 rows"):
        sharded(rows(6, 2) + 200)
    assert counts.captures.call_count == 2


def test_a_mask_that_is_causal_at_one_length_only_is_not_taken_for_causal_at_others():
    def fn(x):
        distance = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (distance >= 0) & (distance < 6))

    def by_comparison(x):
        queries, keys = torch.arange(x.shape[2])[:, None], torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (keys <= queries) & (keys > queries - 6))

    for each in fn, by_comparison:
        check_sizes(each, [(2, 2, length, 4) for length in (3, 4, 6, 7, 12, 5)])


def test_an_input_that_is_changed_in_place_may_have_gaps_or_another_order():
    def fn(x):
        x[0] += x.sum()
        return x * 2

    sharded = shard(fn, MESH)
    for make in [lambda: rows(3, 2), lambda: rows(4, 2), lambda: rows(2, 5).T, lambda: rows(6, 2)]:
        x = make()
        expected = x.clone()
        assert_close((sharded(x), x), (fn(expected), expected))
    wide = rows(7, 4)
    expected = wide.clone()
    with pytest.warns(UserWarning, match="'x' has gaps"):
        assert_close((sharded(wide[:, :2]), wide), (fn(expected[:, :2]), expected))


@pytest.mark.parametrize("kind, dtype", [("gpt2", torch.float32), ("bert", torch.bfloat16)])
def test_dropout_and_fused_ops_give_what_a_capture_at_that_size_gives(kind, dtype, counts):
    plain = tiny(kind).to(dtype).train()
    mesh = Mesh(a=3, hardware=eager_to_split(random.Random(0)))
    model = shard_module(copy.deepcopy(plain), mesh, (), padded(3, 4))
    for size in (4, 6), (5, 5), (2, 9):
        batch = padded(*size)
        torch.manual_seed(1)
        ours = model(**batch)
    assert (counts.captures.call_count, counts.searches.call_count) == (2, 2)
    assert all(model.forward.plan(**batch).kernels[name] for name in ("bias_gelu", "bias_dropout_add"))

    alone = shard_module(plain, Mesh(a=1), (), batch)
    torch.manual_seed(1)
    theirs = alone(**batch)
    (ours.loss + theirs.loss).backward()
    tolerance = {"rtol": 0.1, "atol": 0.05} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5}
    assert_close(ours.logits, theirs.logits, **tolerance)
    assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)), **tolerance)


def chain(weights, x):
    for weight in weights:
        x = (x @ weight).sin()
    return x.square().mean()


def test_a_size_that_would_pass_the_memory_limit_is_planned_again(counts):
    weights, gradient, limit = [rows(32, 32) for _ in range(6)], torch.func.grad(chain), 3_000_000
    sharded = shard(gradient, Mesh(a=1), memory_limit=limit, microbatches=1)
    searches, recomputes = [], []
    for size in 200, 300, 400, 900, 800, 350:
        x = rows(size, 32)
        assert_close(sharded(weights, x), gradient(weights, x))
        plan = sharded.plan(weights, x)
        arguments = x.nbytes + sum(weight.nbytes for weight in weights)
        assert arguments + peak_bytes(lambda: sharded(weights, x)) <= plan.peak_memory * 1.01  # noqa: B023
        assert plan.peak_memory <= limit
        searches.append(counts.searches.call_count)
        recomputes.append(bool(plan.schedule.recomputed))
    assert searches == [1, 2, 2, 3, 3, 3] and recomputes == [False, False, False, True, True, False]
    with pytest.raises(PlanError, match="No plan fits"):
        sharded(weights, rows(9000, 32))
    assert_close(sharded(weights, x), gradient(weights, x))
    assert counts.captures.call_count == 2


def test_the_plan_of_a_later_size_has_its_shapes_and_serves_from_a_file(tmp_path, counts):
    def fn(x):
        return (x.flatten(0, 1).sin() * x.shape[1]).view(x.shape).sum(0)

    sharded = check_sizes(fn, [(4, 3, 2), (6, 4, 2)], in_specs=(P("a"),))
    x = rows(5, 7, 2)
    plan = sharded.plan(x)
    assert plan is sharded.plan(x) and "float64[5, 7, 2]" in str(plan)
    assert (counts.captures.call_count, counts.searches.call_count) == (2, 2)
    assert_close(plan.program.module()(x), fn(x))

    plan.save(tmp_path / "plan.json")
    following = shard(fn, MESH, plan=funcpar.load_plan(tmp_path / "plan.json"))
    assert_close(following(x), fn(x))
    with pytest.raises(PlanError, match="another graph"):
        following(rows(6, 7, 2))


def test_a_short_last_batch_does_not_choose_the_layout(counts):
    with mock.patch.object(search, "search", wraps=search.search) as searching:
        check_sizes(torch.sin, [(64, 8), (64, 9), (3, 7), (64, 12)])
    assert (counts.captures.call_count, counts.searches.call_count) == (3, 3)
    request, *_ = searching.call_args.args
    assert request.graph.values[0].shape == (64, 9)


def test_transforms_around_the_call_and_parameters_of_other_shapes(counts):
    sharded = shard(lambda w, x: (x @ w).sin().sum(), MESH)
    for size in 3, 4, 5, 7:
        w, x = rows(2, 2), rows(size, 2)
        assert_close(torch.func.grad(sharded)(w, x), torch.func.grad(sharded.__wrapped__)(w, x))
    assert counts.captures.call_count == 2
    for width in 3, 4:  # a parameter's sizes are known to its kernels
        sharded(nn.Parameter(rows(2, width)), x)
    assert counts.captures.call_count == 4


def test_compiled_code_serves_other_sizes(monkeypatch):
    from funcpar.lower import sized_stretch

    compiled = []
    compile_boxed = sized_stretch.compile_boxed
    monkeypatch.setattr(sized_stretch, "compile_boxed", lambda *a: compiled.append(a) or compile_boxed(*a))

    def fn(x):
        return (x.flatten().sin() / x.shape[1]).view(x.shape)[:, 1:] * 2

    sharded = shard(fn, Mesh(a=1), compile=True)
    for shape in (3, 4), (5, 7), (4, 9), (6, 6), (2, 11):
        x = rows(*shape)
        assert_close(sharded(x), fn(x))
    assert len(compiled) == 1


def train_on_ragged_batches():
    plain, mesh = tiny("llama").double(), Mesh(a=3, hardware=eager_to_split(random.Random(0)))
    with counting() as counts:
        model = shard_module(copy.deepcopy(plain), mesh, (), padded(6, 5), in_specs=None)
        for size in (6, 8), (5, 7), (2, 9), (4, 4), (7, 10), (6, 5):
            batch = padded(*size)
            assert_same_step(model, plain, batch, rtol=1e-5, atol=1e-6)
    assert counts.captures.call_count == 3
    assert model.forward.plan(**batch).collectives

    # A call that differs between the ranks leaves no trace, and an error in one reaches all.
    def fn(x, index):
        return x[index].sum(0)

    sharded = shard(fn, mesh, in_specs=(P(), P("a")))
    x = torch.arange(8.0).view(4, 2)
    with pytest.raises(RankError, match="different calls"):
        sharded(x, torch.arange(2 + dist.get_rank()))
    for size in 3, 4, 6:
        index = torch.arange(size) % 4
        assert_close(funcpar.gather(sharded(x, index)), fn(x, index))
    with pytest.raises(RankError, match="different calls"):
        sharded(x, torch.arange(5 + dist.get_rank()) % 4)
    with pytest.raises((IndexError, RankError), match="out of bounds"):
        sharded(x, torch.tensor([0, 1, 2, 3, 0, 1, 2, 99]))

    # One rank alone fixes a size.
    rank = dist.get_rank()

    def printing(x):
        if rank == 0:
            f"{x.shape[0]}".strip()
        return x * 2

    sharded = shard(printing, mesh, in_specs=(P("a"),))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in 3, 4, 5:
            assert_close(funcpar.gather(sharded(torch.ones(size))), torch.full((size,), 2.0))
    assert len(caught) == 1


def test_real_ranks_with_uneven_and_empty_pieces():
    run_on_ranks(3, train_on_ragged_batches)
