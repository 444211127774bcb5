"""The warm-up schedules, against transformers' own."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import optimization

import funcpar
from funcpar import Mesh, optim

PEAK = 0.3
KINDS = [
    (optim.warmup_cosine, optimization.get_cosine_schedule_with_warmup),
    (optim.warmup_linear, optimization.get_linear_schedule_with_warmup),
]


def their_rates(make, count, *args, **kwargs):
    scheduler = make(torch.optim.SGD([torch.zeros(1)], PEAK), *args, **kwargs)
    return [PEAK * scheduler.lr_lambdas[0](step) for step in range(count)]


def our_rates(schedule, count):
    return [schedule(torch.tensor(step)).item() for step in range(count)]


@pytest.mark.parametrize(("warmup", "total"), [(3, 11), (0, 7), (1, 2), (4, 4), (0, 0)])
@pytest.mark.parametrize(("ours", "theirs"), KINDS)
def test_rates_are_transformers_and_then_stay_at_the_end(ours, theirs, warmup, total):
    """Past the end transformers' linear schedule stays at 0 too, but its cosine rises again."""
    expected = their_rates(theirs, total, warmup, total) + [0.0] * 20
    assert our_rates(ours(PEAK, warmup, total), total + 20) == pytest.approx(expected, abs=1e-15)


def test_the_end_need_not_be_zero():
    cosine = their_rates(optimization.get_cosine_with_min_lr_schedule_with_warmup, 12, 3, 11, min_lr=0.02)
    assert our_rates(optim.warmup_cosine(PEAK, 3, 11, 0.02), 30) == pytest.approx(cosine + [0.02] * 18)
    linear = their_rates(optimization.get_polynomial_decay_schedule_with_warmup, 30, 3, 11, lr_end=0.02)
    assert our_rates(optim.warmup_linear(PEAK, 3, 11, end=0.02), 30) == pytest.approx(linear)


def test_a_schedule_pickles_takes_a_number_and_counts_beyond_float32():
    schedule = pickle.loads(pickle.dumps(optim.warmup_linear(1.0, 0, 2**30)))
    assert float(schedule(2**30 - 1)) == 2**-30


@pytest.mark.parametrize(
    ("make", "reference"), [(optim.sgd, torch.optim.SGD), (optim.adamw, torch.optim.AdamW)]
)
@pytest.mark.parametrize(("ours", "theirs"), KINDS)
def test_a_sharded_update_follows_a_schedule_with_one_capture(ours, theirs, make, reference, counts):
    optimizer, w = make(ours(PEAK, 2, 6)), torch.randn(5).double()
    plain = reference([twin := w.clone()], PEAK)
    scheduler = theirs(plain, 2, 6)
    state, update = optimizer.init(w), funcpar.shard(optimizer.update, Mesh(a=2))
    for _ in range(7):
        twin.grad = torch.randn(5).double()
        w, state = update(w, twin.grad, state)
        plain.step()
        scheduler.step()
    assert_close(w, twin, rtol=1e-12, atol=1e-12)
    assert counts.captures.call_count == 1
    assert not update.plan(w, twin.grad, state).fallbacks


@pytest.mark.parametrize("make", [optim.warmup_cosine, optim.warmup_linear])
def test_mistakes(make):
    for args, words in [
        ((-1, 1, 2), "peak must be"),
        ((1, 1, 2, float("nan")), "end must be"),
        ((1, 0.1, 100), "warmup_steps must be a whole"),
        ((1, -1, 100), "warmup_steps must be a whole"),
        ((1, 1, None), "total_steps must be a whole"),
        ((1, 1, float("inf")), "total_steps must be a whole"),
        ((1, 100, 10), "includes the warm-up"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            make(*args)
